"""`train` and `test`: from a config or a checkpoint to a work folder of results."""

import json
import logging
import os
import signal
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import Callback, LearningRateMonitor
from lightning.pytorch.plugins.environments import SLURMEnvironment
from omegaconf import DictConfig
from rich.console import Console

from sparsefuse.config import as_dict, as_literal, as_source, load_config, make_config
from sparsefuse.data import LabelledData
from sparsefuse.data.variations import Variation, varied_rooms
from sparsefuse.engines import engines_of
from sparsefuse.errors import InputError
from sparsefuse.inference.tasks import build_task
from sparsefuse.io.files import atomic
from sparsefuse.io.scratch import scratch_folder
from sparsefuse.models.checkpoint import Checkpoint, read_checkpoint
from sparsefuse.models.transfer import initialize
from sparsefuse.ops.dispatch import has_fast_bfloat16, has_tensor_cores
from sparsefuse.registry import build, takes
from sparsefuse.training.callbacks import AtomicCheckpointIO, RunFiles, StopOnSignal
from sparsefuse.training.class_weights import class_weights
from sparsefuse.training.folders import claim, folder_to_resume, new_folder
from sparsefuse.training.lightning_parts import build_callbacks, build_loggers
from sparsefuse.training.module import TrainingModule
from sparsefuse.training.optimizers import run_length
from sparsefuse.training.progress_bar import RunProgress
from sparsefuse.training.report import class_table, report, variations_table
from sparsefuse.validation import check_arguments

_SECTIONS = ("model", "data", "preprocess", "loss", "optimizer", "schedule")
_TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "log_every_n_steps": 10, "enable_model_summary": False}
_log = logging.getLogger(__name__)


def train(
    config: str | Path,
    work_dir: str | Path | None = None,
    resume: bool | Literal["auto"] = False,
    amp: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains, scores the last weights, and returns what it writes to `metrics.json`.

    It is the command `train`. `overrides` are `{"dotted.key": value}`, and `resume="auto"` is `--auto-resume`.
    """
    settings = load_config(config, overrides)
    if missing := [section for section in _SECTIONS if section not in settings]:
        raise InputError(f"config '{config}' has no '{missing[0]}' section")
    if amp:
        settings.trainer.precision = _mixed_precision(settings.trainer.get("accelerator", "auto"))
    default = Path("work_dirs", Path(config).stem)
    folder = folder_to_resume(work_dir, default, resume == "auto") if resume else new_folder(work_dir, default)
    last = read_checkpoint(folder / "last.ckpt") if resume and (folder / "last.ckpt").exists() else None

    seed_everything(settings.seed, verbose=False)
    values = as_dict(settings)
    check_arguments(Trainer, values["trainer"], "trainer")
    data = build(values["data"])
    if last:
        _check_unchanged(last, values, data, ("model", "preprocess", "optimizer"))
    module = _training_module(values, data, build(values["model"]))
    if values["init_from"] and not last:
        fresh = initialize(module.model, values, read_checkpoint(str(values["init_from"])), data.classes)
        _log.info("Starting from %s; new weights: %s", values["init_from"], ", ".join(fresh) or "none")
    module.task.load(data, ["train", "val"])
    _fit_to_data(module, last)

    files = RunFiles(folder, as_source(settings), values["trainer"].get("enable_checkpointing", True))
    with _trainer(settings, module, folder, files, bool(resume)) as trainer:
        trainer.fit(module, ckpt_path=folder / "last.ckpt" if last else None, weights_only=True)
        if module.is_stopped:
            _exit_after_signal(trainer, module.stop_signal or signal.SIGTERM)
        steps = {"step": trainer.global_step, "resumed_from_step": last.step if last else 0}
        return _score(trainer, module, folder, steps)


def _exit_after_signal(trainer: Trainer, cause: signal.Signals) -> NoReturn:
    _log.warning("Stopped by %s after step %d, which is saved: go on with --resume", cause.name, trainer.global_step)
    if cause != signal.SIGTERM and trainer.is_global_zero:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)
    raise SystemExit(128 + cause)


def test(
    checkpoint: str | Path,
    work_dir: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    variations: bool = False,
) -> dict[str, Any]:
    """Scores a checkpoint on the held-out data, and returns what it writes to `metrics.json`.

    With `variations`, it also scores that data turned, thinned, with stray points, and joined or on slopes.
    """
    stored = read_checkpoint(checkpoint)
    portable = {key: value for key, value in stored.config["data"].items() if key != "cache"}  # another machine's
    settings = make_config(as_literal({**stored.config, "data": portable, "trainer": {}}), overrides)
    values = as_dict(settings)
    check_arguments(Trainer, values["trainer"], "trainer")
    data = build(values["data"])
    _check_unchanged(stored, values, data, ("model", "preprocess"))
    folder = new_folder(work_dir, Path(checkpoint).with_name(f"test_{Path(checkpoint).stem}"))
    module = _training_module(values, data, stored.restore(**values["model"]))
    module.task.trained_precision = str(stored.config.get("trainer", {}).get("precision"))
    module.task.load(data, ["val"])
    module.task.check_scales()
    module.task.export_to = folder
    changes = module.task.variations() if variations else {}
    with _trainer(settings, module, folder) as trainer:
        metrics = _score(trainer, module, folder, {"step": stored.step, "noise": module.task.evaluation.noise})
        return _score_variations(trainer, module, folder, metrics, changes) if changes and module.metrics else metrics


def _training_module(config: dict[str, Any], data: LabelledData, model: torch.nn.Module) -> TrainingModule:
    task = build_task(config, data.classes, model)
    task.check(data, model)
    return TrainingModule(model, config, task)


def _fit_to_data(module: TrainingModule, last: Checkpoint | None) -> None:
    """Settles what depends on the training data: the input fields' scales and the classes' weights."""
    config, task = module.config, module.task
    statistics = task.statistics["train"]
    module.spacing = task.training_spacing()
    if statistics.scales:
        stored = last.config["preprocess"].get("scales", {}) if last else {}
        config["preprocess"]["scales"] = task.preprocess.scales = statistics.scales | task.preprocess.scales | stored
    task.check_scales()
    weights = class_weights(config["loss"].get("weights"), task.classes, statistics.class_counts)
    partial_labels = [list(classes) for classes in task.data.partial_labels]
    if partial_labels and not takes(config["loss"], "partial_labels", "loss"):
        raise InputError(f"the data has partial labels, and the loss {config['loss']['type']} takes no partial_labels")
    from_data = {"weights": weights, "partial_labels": partial_labels}
    module.loss = build(config["loss"] | {key: value for key, value in from_data.items() if value})
    counts = {split: measured.class_counts for split, measured in task.statistics.items()}
    Console(stderr=True).print(class_table(task.classes, counts, weights))
    if absent := [name for name, count in zip(task.classes, statistics.class_counts, strict=True) if not count]:
        _log.warning("Not in the training data, so never learnt: %s", ", ".join(absent))


def _launcher_options() -> dict[str, Any]:
    """The processes that torchrun or SLURM's srun has started, as the trainer's arguments."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        total, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect() and "SLURM_STEP_NUM_TASKS" in os.environ:
        total = int(os.environ["SLURM_STEP_NUM_TASKS"])
        local = total // int(os.environ["SLURM_STEP_NUM_NODES"])
    else:
        return {}
    return {"devices": local, "num_nodes": total // local, "strategy": "ddp"} if total > 1 else {}


def _accelerator(name: str) -> str:
    """Lightning's `auto` would also take Apple's GPU, which lacks float64 and some ops that the networks need."""
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def _mixed_precision(accelerator: str) -> str:
    on_gpu = _accelerator(accelerator) != "cpu" and torch.cuda.is_available()
    if has_tensor_cores() if on_gpu else has_fast_bfloat16():
        return "bf16-mixed"
    _log.info("This processor has no bfloat16 products, so --amp trains in float32, which is faster on it")
    return "32-true"


def _check_unchanged(stored: Checkpoint, config: dict[str, Any], data: LabelledData, sections: tuple[str, ...]) -> None:
    """Weights only mean something with the network, preprocessing and class order that they trained with."""
    for section in sections:
        before, now = stored.config[section], config[section]
        for key in {*before, *now} - {"engine", "scatter"}:
            if before.get(key) != now.get(key) and not (key == "scales" and key not in now):
                raise InputError(f"{section}.{key} is fixed by the checkpoint at {before.get(key)}, not {now.get(key)}")
    if list(data.classes) != stored.classes:
        raise InputError(f"the checkpoint's classes are {stored.classes}, but the data's are {list(data.classes)}")


@contextmanager
def _trainer(
    config: DictConfig, module: TrainingModule, folder: Path, files: RunFiles | None = None, resume: bool = False
) -> Iterator[Trainer]:
    """A trainer, with the work folder locked. Only a run that has `files` logs by default."""
    options = {**_TRAINER_DEFAULTS, **_launcher_options(), "logger": files is not None, **as_dict(config)["trainer"]}
    if fixed := options.keys() & {"plugins", "default_root_dir", "use_distributed_sampler"}:
        raise InputError(f"trainer.{fixed.pop()} is set by sparsefuse, and cannot be configured")
    callbacks: list[Callback] = [files, StopOnSignal()] if files else []
    if options.get("enable_progress_bar", True):
        callbacks.append(RunProgress())
    options.update(enable_checkpointing=files is not None, use_distributed_sampler=False)
    options["sync_batchnorm"] = False  # the module synchronises them itself, on any device
    options["accelerator"] = _accelerator(options.get("accelerator", "auto"))
    try:
        options["logger"] = build_loggers(options["logger"], folder) or False
        callbacks += [LearningRateMonitor()] if options["logger"] else []
        options["callbacks"] = callbacks + build_callbacks(options.get("callbacks"), module.task.headline)
        if files:  # Lightning counts an epoch that was cut short as a whole one, so a run's length goes by steps
            options.update(max_epochs=-1, max_steps=run_length(module.loader.steps_per_epoch, options)[1])
        trainer = Trainer(default_root_dir=folder, plugins=AtomicCheckpointIO(), **options)
    except (MisconfigurationException, ModuleNotFoundError, ValueError, TypeError) as error:
        raise InputError(f"trainer: {' '.join(str(error).split())}") from None

    with claim(folder, resume) if trainer.is_global_zero else nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", ".*(does not have many workers|smaller than the logging interval|LeafSpec|not resumable)"
        )
        engines = ", ".join(sorted({engine.name for engine in engines_of(module)})) or "none"
        size = sum(parameter.numel() for parameter in module.parameters()) / 1e6
        _log.info(
            "%.1f M parameters on %s; engine %s; work folder %s", size, trainer.strategy.root_device, engines, folder
        )
        yield trainer


def _score(trainer: Trainer, module: TrainingModule, folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    if not module.metrics:
        trainer.validate(module, verbose=False)
    metrics = {**module.metrics, **facts}
    if trainer.is_global_zero:
        _write_metrics(folder, metrics)
        if module.metrics:  # unless trainer.limit_val_batches is 0
            Console(markup=False, highlight=False, soft_wrap=True).print(*report(metrics), sep="\n")
            module.task.draw(folder)
            _log.info("Wrote %s, and pictures beside it", folder / "metrics.json")
    return metrics


def _score_variations(
    trainer: Trainer, module: TrainingModule, folder: Path, metrics: dict[str, Any], changes: Mapping[str, Variation]
) -> dict[str, Any]:
    """Adds `variations` to the metrics, which are those of the data as it is."""
    task, scores = module.task, {}
    rooms, task.export_to = task.clouds["val"], None
    with scratch_folder(folder) as scratch:
        for name, variation in changes.items():
            _log.info("Scoring the variation: %s", name)
            task.clouds["val"] = varied_rooms(rooms, variation, scratch)
            trainer.validate(module, verbose=False)
            scores[name] = {key: module.metrics[key] for key in ("miou", "oa")}
    metrics = {**metrics, "variations": scores}
    if trainer.is_global_zero:
        _write_metrics(folder, metrics)
        Console().print(variations_table(metrics))
    return metrics


def _write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with atomic(folder / "metrics.json") as partial:
        partial.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
