"""Scores, and their report."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor
from torchmetrics import Metric

from sparsefuse.errors import InputError


def scores(confusion: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Fractions from counts [truth, prediction]. A class with no true point is named and left out of the means."""
    hits, truths, guesses = confusion.diagonal().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist()
    per_class = {
        name: {"iou": hit / (truth + guess - hit), "accuracy": hit / truth, "points": truth}
        for name, hit, truth, guess in zip(classes, hits, truths, guesses, strict=True)
        if truth
    }
    if not per_class:
        raise InputError("no validation point has a label, so there is nothing to score")
    return {
        "miou": fmean(row["iou"] for row in per_class.values()),
        "oa": sum(hits) / sum(truths),
        "macc": fmean(row["accuracy"] for row in per_class.values()),
        "per_class": per_class,
        "absent_classes": [name for name in classes if name not in per_class],
        "points": sum(truths),
    }


class PartIoU(Metric):
    """Each shape's mean IoU over its category's parts. A part in neither its truth nor its prediction scores 1."""

    totals: Tensor  # float64 [categories, 2]: the sum of the shapes' scores, and their number

    def __init__(self, parts: Mapping[str, range]) -> None:
        super().__init__()
        self.names, self.parts = list(parts), list(parts.values())
        self.add_state("totals", torch.zeros(len(parts), 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predicted: np.ndarray, truth: np.ndarray, category: int) -> None:
        guessed, true = (labels[:, None] == self.parts[category] for labels in (predicted, truth))
        union = (guessed | true).sum(0)
        iou = np.where(union > 0, (guessed & true).sum(0) / np.maximum(union, 1), 1)
        self.totals[category] += self.totals.new_tensor([iou.mean(), 1])

    def compute(self) -> dict[str, Any]:
        rows = zip(self.names, self.totals.tolist(), strict=True)
        per_category = {name: {"miou": total / count, "shapes": int(count)} for name, (total, count) in rows if count}
        return {
            "instance_miou": float(self.totals[:, 0].sum() / self.totals[:, 1].sum()),
            "class_miou": fmean(row["miou"] for row in per_category.values()),
            "per_category": per_category,
        }


def report(metrics: dict[str, Any]) -> list[Table | str]:
    """A table and a few sentences."""
    if "per_category" in metrics:
        rows = {name: [row["miou"], row["shapes"]] for name, row in metrics["per_category"].items()}
        table = _table(["category", "mIoU %", "shapes"], rows, [metrics["class_miou"], metrics["shapes"]])
        summary = f"Instance mIoU {100 * metrics['instance_miou']:.1f}, class mIoU {100 * metrics['class_miou']:.1f}."
        return [table, f"{summary} {metrics['coverage']}"]
    if "per_class" not in metrics:
        return [metrics["coverage"]]
    unit, noun = ("shapes", "shapes") if "shapes" in metrics else ("points", "rooms")
    rows = {name: [row["iou"], row["accuracy"], row["points"]] for name, row in metrics["per_class"].items()}
    table = _table(["class", "IoU %", "accuracy %", unit], rows, [metrics["miou"], metrics["macc"], metrics["points"]])
    miou, oa, macc = (f"{100 * metrics[key]:.1f}" for key in ("miou", "oa", "macc"))
    summary = (
        f"mIoU {miou}, overall accuracy {oa}" if unit == "points" else f"Overall accuracy {oa}, class accuracy {macc}"
    )
    absent = [f"Not in these {noun}, and left out of the mean: {', '.join(metrics['absent_classes'])}."]
    return [table, f"{summary}. {metrics['coverage']}", *absent * bool(metrics["absent_classes"])]


def _table(headings: list[str], rows: Mapping[str, list[float]], mean: list[float]) -> Table:
    """Each row is fractions, and then a count."""
    table = Table(headings[0])
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for number, (name, (*fractions, count)) in enumerate([*rows.items(), ("mean", mean)], 1):
        cells = [f"{100 * fraction:.1f}" for fraction in fractions]
        table.add_row(Text(name), *cells, f"{count:,}", end_section=number == len(rows))
    return table
