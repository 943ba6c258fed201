"""Signs of life for a log file, where a progress bar cannot be redrawn."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERVAL = 20.0  # seconds
_log = logging.getLogger(__name__)


@contextmanager
def heartbeat(status: Callable[[], str]) -> Iterator[None]:
    """Logs `status()` every `INTERVAL`, from a thread of its own, so that one long step does not silence it."""
    is_done = threading.Event()

    def beat() -> None:
        while not is_done.wait(INTERVAL):
            _log.info("%s", status())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
