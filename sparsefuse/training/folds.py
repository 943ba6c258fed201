"""`pool`: one score for the folds of a cross-validation, from the sum of their counts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from sparsefuse.errors import InputError
from sparsefuse.inference.scores import scores_from_counts
from sparsefuse.training.report import report


def pool_folds(folders: Sequence[Path], json_file: Path | None = None) -> dict[str, Any]:
    folds = [_read_metrics(folder) for folder in folders]
    classes = list(folds[0]["counts"])
    folder_by_truths: dict[tuple[int, ...], Path] = {}
    for folder, fold in zip(folders, folds, strict=True):
        if set(fold["counts"]) != set(classes):
            raise InputError(f"'{folder}' has other classes than '{folders[0]}'")
        if (truths := tuple(fold["counts"][name][1] for name in classes)) in folder_by_truths:
            raise InputError(f"'{folder}' and '{folder_by_truths[truths]}' have scored the same data")
        folder_by_truths[truths] = folder
    metrics = scores_from_counts(
        {name: np.sum([fold["counts"][name] for fold in folds], 0).tolist() for name in classes}
    )
    metrics |= {unit: sum(fold.get(unit, 0) for fold in folds) for unit in ("rooms", "shapes") if unit in folds[0]}
    metrics["coverage"] = "\n".join([f"Pooled from {len(folds)} folds:", *(fold["coverage"] for fold in folds)])
    Console(markup=False, highlight=False, soft_wrap=True).print(*report(metrics), sep="\n")
    if json_file:
        with json_file.open("x", encoding="utf-8") as file:
            print(json.dumps(metrics, indent=2), file=file)
    return metrics


def _read_metrics(folder: Path) -> dict[str, Any]:
    file = folder if folder.is_file() else folder / "metrics.json"
    try:
        metrics = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"'{file}' is not a run's metrics.json: {error}") from None
    if not isinstance(metrics, dict) or "counts" not in metrics:
        raise InputError(f"'{file}' holds no counts: score that fold's checkpoint with `sparsefuse test`")
    return metrics
