"""Lightning's callbacks and loggers, by the names that a config's `trainer` section gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import callbacks, loggers

from sparsefuse.registry import build, register, takes

for _name in ("EarlyStopping", "EMAWeightAveraging", "ModelCheckpoint", "WeightAveraging"):
    register("callback")(getattr(callbacks, _name))
for _name in ("CSVLogger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"):
    register("logger")(getattr(loggers, _name))


def build_loggers(section: Any, folder: Path) -> list[loggers.Logger]:
    """From `trainer.logger`: true for TensorBoard, false for none, or one or more parts. They write into `folder`."""
    if section is True:
        return [loggers.TensorBoardLogger(folder, name="", version="tensorboard", default_hp_metric=False)]
    return [
        build({**({"save_dir": str(folder)} if takes(spec, "save_dir", "logger") else {}), **spec}, kind="logger")
        for spec in _as_list(section)
    ]


def build_callbacks(section: Any, score: str) -> list[callbacks.Callback]:
    """From `trainer.callbacks`. Lightning would look for the lowest value of what they monitor, even of a score."""
    built = []
    for spec in _as_list(section):
        is_score = takes(spec, "mode", "callback") and spec.get("monitor") in (score, "oa")
        built.append(build({**({"mode": "max"} if is_score else {}), **spec}, kind="callback"))
    return built


def _as_list(section: Any) -> list[Mapping[str, Any]]:
    return section if isinstance(section, list) else [section] if section else []
