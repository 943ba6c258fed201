"""What a run writes while it trains."""

from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar

from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.training.module import Learner


class RunFiles(Checkpoint):
    """`config.py` at the start, `last.ckpt` after every epoch, and `best.ckpt` whenever the score rises."""

    def __init__(self, folder: Path, config_source: str, checkpoints: bool) -> None:
        self.folder, self.config_source, self.checkpoints = folder, config_source, checkpoints
        self.best = read_checkpoint(folder / "best.ckpt").score if (folder / "best.ckpt").exists() else None

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        """The config marks the folder as a run's, so it waits until a step has shown that the run can start."""
        if self.config_source and trainer.is_global_zero:
            (self.folder / "config.py").write_text(self.config_source, encoding="utf-8")
        self.config_source = ""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "last.ckpt", weights_only=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = cast(Learner, pl_module).score
        if score is not None and (self.best is None or score > self.best):
            self.best = score
            self._save(trainer, "best.ckpt", weights_only=True)

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        if not self.checkpoints:
            return
        partial = self.folder / f".{name}.partial"  # renamed within its folder, so the last good file is never torn
        trainer.save_checkpoint(partial, weights_only)
        if trainer.is_global_zero:
            partial.replace(self.folder / name)


class ProgressBar(TQDMProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)  # without Lightning's version number, which is always the same
