"""Shows how far the whole run has come: as a bar on a terminal, and as a line now and then anywhere else."""

import sys
from contextlib import ExitStack
from time import monotonic
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from sparsefuse.progress import heartbeat
from sparsefuse.training.module import TrainingModule


class _Stage:
    """Training or scoring, which starts when `done` of its `total` steps are done."""

    def __init__(self, name: str, done: int, total: int, is_drawn: bool) -> None:
        self.name, self.done, self.total, self.figures = name, done, total, ""
        self._clock: tuple[int, float] | None = None  # a step and its time: not the start, since kernels then compile
        self.bar = tqdm(desc=name, initial=done, total=total, unit="step", leave=None, disable=not is_drawn)

    def advance(self, done: int, figures: str = "") -> None:
        self.bar.set_postfix_str(figures, refresh=False)
        self.bar.update(done - self.done)
        self.done, self.figures = done, figures
        self._clock = self._clock or (done, monotonic())

    def __str__(self) -> str:
        parts = [f"{self.name}: step {self.done:,} of {self.total:,}", self.figures]
        first, started = self._clock or (self.done, 0.0)
        if self.done > first:
            seconds_per_step = (monotonic() - started) / (self.done - first)
            parts.append(f"{tqdm.format_interval(seconds_per_step * (self.total - self.done))} left")
        return ", ".join(filter(None, parts))


class RunProgress(ProgressBar):
    """Lightning's own bars count one epoch at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._stages: list[_Stage] = []
        self._cleanup = ExitStack()
        self._is_enabled = True

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("Training", trainer.global_step, trainer.max_steps)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        loss = cast(TrainingModule, pl_module).last_loss  # a logged one would have to be waited for
        figures = {**({} if loss is None else {"loss": loss}), **trainer.progress_bar_metrics}
        self._stages[0].advance(trainer.global_step, ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._start("Scoring", 0, int(sum(steps)))

    def on_validation_batch_end(self, *_: Any) -> None:  # type: ignore[override]
        self._stages[-1].advance(self._stages[-1].done + 1)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self._stages:
            self._finish()

    def _start(self, name: str, first: int, total: int) -> None:
        is_terminal = sys.stderr.isatty()
        self._stages.append(_Stage(name, first, total, is_drawn=self._is_enabled and is_terminal))
        if len(self._stages) == 1 and self._is_enabled and not is_terminal:
            self._cleanup.enter_context(heartbeat(lambda: str(self._stages[-1])))

    def _finish(self) -> None:
        if len(self._stages) == 1:
            self._cleanup.close()
        self._stages.pop().bar.close()
