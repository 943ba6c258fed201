"""The Lightning module: random samples in training, and the task's held-out data in scoring."""

from collections.abc import Iterator
from math import ceil, isfinite
from signal import Signals
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import suggested_max_num_workers
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from sparsefuse.config import LoaderSettings
from sparsefuse.data import Batch
from sparsefuse.errors import InputError
from sparsefuse.inference.predictor import Predictor
from sparsefuse.inference.tasks import Task
from sparsefuse.models.checkpoint import Spacing, describe
from sparsefuse.process import release_memory
from sparsefuse.registry import build
from sparsefuse.training.losses import Loss
from sparsefuse.training.norms import freeze_norms, synchronize_norms
from sparsefuse.training.optimizers import build_optimizer, group_parameters, run_length

_ADVICE = "The checkpoints are from before it. Check that data, or lower optimizer.lr"
_MAX_WORKERS = 12
_CHECK_EVERY = 10  # steps, on a GPU, where reading a loss waits for the device


class TrainingModule(LightningModule):
    """Lightning's view of a model and its task."""

    loss: Loss  # set for training
    last_loss: float | None = None  # that has been read from the device
    spacing: Spacing | None = None
    stop_signal: Signals | None = None  # this rank has had a signal to stop
    is_stopped = False  # and all ranks have agreed that one of them has

    def __init__(self, model: nn.Module, config: dict[str, Any], task: Task) -> None:
        super().__init__()
        self.model, self.config, self.task = model, config, task
        self.schedule, self.loader = build(config["schedule"]), LoaderSettings(**config["loader"])
        self.samples_seen = 0
        self.metrics: dict[str, Any] = {}  # of the present weights; empty until they are scored
        self._predictor: Predictor | None = None
        self._pending_losses: list[tuple[Tensor, int, int]] = []  # losses, with their steps and first samples

    def train_dataloader(self) -> DataLoader:
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        workers = self.loader.workers
        if isinstance(workers, str):  # on a CPU the network wants every core
            workers = min(_MAX_WORKERS, suggested_max_num_workers(self.trainer.num_devices)) if on_gpu else 0
        return DataLoader(
            self.task.training_samples(self.config["seed"]),
            self.loader.batch_size,
            sampler=_UnseenSamples(self),
            num_workers=workers,
            collate_fn=self.task.preprocess.collate,
            pin_memory=on_gpu,
            persistent_workers=workers > 0,
        )

    def on_train_start(self) -> None:
        if self.trainer.world_size > 1:
            synchronize_norms(self.model)
        # A fused optimizer trusts its resumed state to lie in memory as the weights do, which a checkpoint's need not.
        for parameter, state in self.trainer.optimizers[0].state.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim > 1:
                    state[key] = torch.empty_like(parameter).copy_(value)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, Batch):
            return batch
        return Batch(*(part.to(device, non_blocking=device.type == "cuda") for part in batch))  # type: ignore[arg-type]

    def on_train_batch_start(self, batch: Batch, index: int) -> None:
        """The last `freeze_norms` share of a run trains on the norms' running statistics, which inference will use."""
        if self.global_step >= (1 - self.config["freeze_norms"]) * self.trainer.max_steps:
            freeze_norms(self.model)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        seed = np.random.SeedSequence([self.config["seed"], self.samples_seen, self.global_rank]).generate_state(1)
        torch.manual_seed(int(seed[0]))  # Lightning restores no random state, and dropout must resume too
        loss = self.loss(self.model(batch.points), batch.label)
        self.metrics = {}
        self._pending_losses.append((loss.detach(), self.global_step + 1, self.samples_seen))
        if loss.is_cpu or len(self._pending_losses) == _CHECK_EVERY:
            self._check_losses()
        self.samples_seen += len(batch.points.offset) * self.trainer.world_size
        self.log("loss", loss, batch_size=len(batch.points.offset))
        return loss

    def must_stop(self) -> bool:
        """Every rank must ask together."""
        self.is_stopped = self.trainer.strategy.reduce_boolean_decision(self.stop_signal is not None, all=False)
        return self.is_stopped

    def _check_losses(self) -> None:
        pending, self._pending_losses = self._pending_losses, []
        values = torch.stack([loss for loss, _, _ in pending]).tolist() if pending else []
        self.last_loss = values[-1] if values else self.last_loss
        for value, (_, step, first) in zip(values, pending, strict=True):
            if not isfinite(value):
                indices = range(first, first + self.loader.batch_size * self.trainer.world_size)
                samples = self.task.training_samples(self.config["seed"])
                sources = dict.fromkeys(self.task.name_of(samples.cloud_number(index)) for index in indices)
                raise InputError(
                    f"the loss is {value} at step {step}, on training samples {first} to {indices[-1]} "
                    f"({', '.join(sources)}). {_ADVICE}"
                )

    def configure_optimizers(self) -> Any:
        length = run_length(self.loader.steps_per_epoch, self.config["trainer"])
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        named = [(name.removeprefix("model."), parameter) for name, parameter in self.named_parameters()]
        spec = dict(self.config["optimizer"])
        groups = group_parameters(named, spec.pop("groups", ()))
        optimizer = build_optimizer(spec, groups, fused)
        factor = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule(step, *length))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": factor, "interval": "step"}}

    def val_dataloader(self) -> DataLoader:
        """Step numbers. Every rank gets equally many, and skips those past the last."""
        ranks = self.trainer.world_size
        numbers = range(self.global_rank, ceil(self.task.num_steps / ranks) * ranks, ranks)
        return DataLoader(numbers, batch_size=None)  # type: ignore[arg-type]

    def on_validation_epoch_start(self) -> None:
        self._check_losses()
        self.task.reset()
        self._predictor = self.task.predictor(self.model, self.device)

    def validation_step(self, number: int, index: int) -> None:
        if number < self.task.num_steps and self.stop_signal is None:
            assert self._predictor is not None
            self.task.score(self._predictor, number)

    def on_validation_epoch_end(self) -> None:
        self._predictor = None
        release_memory()  # scoring takes other sizes on other threads, which training would never use again
        if self.must_stop():  # some steps were skipped
            self.trainer.should_stop = True
        elif not self.trainer.sanity_checking:
            self.metrics = self.task.result(self.device)
            logged = {key: self.metrics[key] for key in (self.task.headline, "oa") if key in self.metrics}
            self.log_dict(logged, prog_bar=True, batch_size=1)

    @property
    def score(self) -> float | None:
        return self.metrics.get(self.task.headline)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_losses()
        if not all(value.isfinite().all() for value in checkpoint["state_dict"].values()):
            raise InputError(f"the weights are not finite after step {self.global_step}. {_ADVICE}")
        data = self.task.data
        facts = {"miou": self.metrics.get("miou"), "score": self.score}
        if self.spacing:
            facts |= {"spacing": self.spacing.usual, "sparsest_spacing": self.spacing.sparsest}
        labels = {"label_values": list(data.label_values), "ignore_value": data.ignore_value}
        checkpoint.update(describe(self.config, self.task.classes, **facts, **labels), blocks_seen=self.samples_seen)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.samples_seen = checkpoint["blocks_seen"]


class _UnseenSamples(Sampler[int]):
    """This rank's share of the next epoch of samples. It starts where training stands, even in mid-epoch."""

    def __init__(self, module: TrainingModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return self.module.loader.steps_per_epoch * self.module.loader.batch_size

    def __iter__(self) -> Iterator[int]:
        first, ranks = self.module.samples_seen + self.module.global_rank, self.module.trainer.world_size
        yield from range(first, first + len(self) * ranks, ranks)
