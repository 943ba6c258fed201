"""Scores from counts."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sparsefuse.errors import InputError


def class_scores(confusion: np.ndarray, classes: Sequence[str], set_aside: np.ndarray | int = 0) -> dict[str, Any]:
    """Fractions from counts [truth, prediction]. A class with no true point is named and left out of the means.

    `set_aside` [truth] counts the points that got no prediction, which are misses.
    """
    counts = np.column_stack([confusion.diagonal(), confusion.sum(1) + set_aside, confusion.sum(0)])
    return scores_from_counts(dict(zip(classes, counts.tolist(), strict=True)))


def scores_from_counts(counts: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """From each class's number of points that are right, that are truly in it, and that are predicted to be."""
    hits, truths, guesses = map(sum, zip(*counts.values(), strict=True))
    per_class = {
        name: {"iou": hit / (truth + guess - hit), "accuracy": hit / truth, "points": truth}
        for name, (hit, truth, guess) in counts.items()
        if truth
    }
    if not per_class:
        raise InputError("no validation point has a label, so there is nothing to score")
    return {
        "miou": fmean(row["iou"] for row in per_class.values()),
        "oa": hits / truths,
        "macc": fmean(row["accuracy"] for row in per_class.values()),
        "per_class": per_class,
        "absent_classes": [name for name in counts if name not in per_class],
        "points": truths,
        "isolated_points": truths - guesses,
        "counts": dict(counts),
    }


def part_iou(predicted: np.ndarray, truth: np.ndarray, parts: range) -> float:
    """One shape's mean IoU over its category's parts. A part in neither its truth nor its prediction scores 1."""
    guessed, true = predicted[:, None] == parts, truth[:, None] == parts
    union = (guessed | true).sum(0)
    return float(np.where(union > 0, (guessed & true).sum(0) / np.maximum(union, 1), 1).mean())


def part_scores(totals: np.ndarray, categories: Sequence[str]) -> dict[str, Any]:
    """From [categories, 2]: the sum of the shapes' `part_iou`, and their number."""
    rows = zip(categories, totals.tolist(), strict=True)
    per_category = {name: {"miou": total / count, "shapes": int(count)} for name, (total, count) in rows if count}
    return {
        "instance_miou": float(totals[:, 0].sum() / totals[:, 1].sum()),
        "class_miou": fmean(row["miou"] for row in per_category.values()),
        "per_category": per_category,
    }
