"""A sequence that makes each item when it is asked for."""

from collections.abc import Callable, Sequence
from typing import Any


class LazySequence[Item](Sequence[Item]):
    """Item `n` is `load(keys[n])`. It is not kept. `load` must be picklable, since loader workers get a copy."""

    def __init__(self, load: Callable[[Any], Item], keys: Sequence[Any]) -> None:
        self._load, self._keys = load, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: Any) -> Any:
        keys = self._keys[position]
        return LazySequence(self._load, keys) if isinstance(position, slice) else self._load(keys)
