"""What a run writes while it trains, and what stops it."""

import signal
import threading
from io import BytesIO
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from sparsefuse.io.files import atomic
from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.training.module import TrainingModule


class RunFiles(Checkpoint):
    """`config.py` at the start, `last.ckpt` after every epoch, and `best.ckpt` whenever the score rises."""

    def __init__(self, folder: Path, config_source: str, checkpoints: bool) -> None:
        self.folder, self.config_source, self.checkpoints = folder, config_source, checkpoints
        self.best = read_checkpoint(folder / "best.ckpt").score if (folder / "best.ckpt").exists() else None

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        """The config marks the folder as a run's, so it waits until a step has shown that the run can start."""
        if self.config_source and trainer.is_global_zero:
            with atomic(self.folder / "config.py") as partial:
                partial.write_text(self.config_source, encoding="utf-8")
        self.config_source = ""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "last.ckpt", weights_only=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = cast(TrainingModule, pl_module).score
        if score is not None and (self.best is None or score > self.best):
            self.best = score
            # Averaged weights, which are the ones that were scored, only go into a whole checkpoint.
            is_averaged = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)  # type: ignore[attr-defined]
            self._save(trainer, "best.ckpt", weights_only=not is_averaged)

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        if self.checkpoints:
            trainer.save_checkpoint(self.folder / name, weights_only)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, and does not wait for the disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, data := BytesIO())  # writing to a file, it would hide a full disk in a RuntimeError
        with atomic(Path(path)) as partial:
            partial.write_bytes(data.getbuffer())


class StopOnSignal(Callback):
    """Ends the epoch after the present step, which saves `last.ckpt`, at SIGTERM or at SLURM's signal to requeue.

    It replaces Lightning's handlers. One saves nothing, the other saves a file that later scoring would load in place
    of the last weights, and both start a collective wherever the signal finds a rank.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in [signal.SIGTERM, *([signal.SIGUSR1] if SLURMEnvironment.detect() else [])]:
                signal.signal(number, lambda number, _: setattr(pl_module, "stop_signal", signal.Signals(number)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:  # type: ignore[override]
        if (args[-1] + 1) % trainer.accumulate_grad_batches == 0 and cast(TrainingModule, pl_module).must_stop():
            trainer.should_stop, trainer.limit_val_batches = True, 0
