"""The tables that a run prints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text


def class_table(classes: Sequence[str], counts: Mapping[Any, np.ndarray], weights: Sequence[float] | None) -> Table:
    """Each class's count in each split, and its weight in the loss."""
    columns = {split: [f"{count:,}" for count in values] for split, values in counts.items()}
    if weights:
        columns["weight"] = [f"{weight:.2f}" for weight in weights]
    table = Table("class")
    for heading in columns:
        table.add_column(heading, justify="right")
    for name, *cells in zip(classes, *columns.values(), strict=True):
        table.add_row(Text(name), *cells)
    return table


def report(metrics: dict[str, Any]) -> list[Table | str]:
    """The scores as a table and a few sentences."""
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
    if unit == "points":
        lines = [f"mIoU {miou}, overall accuracy {oa}. {metrics['coverage']}"]
    else:
        lines = [f"Overall accuracy {oa}, class accuracy {macc}. {metrics['coverage']}"]
    if metrics["absent_classes"]:
        lines.append(f"Not in these {noun}, and left out of the mean: {', '.join(metrics['absent_classes'])}.")
    if metrics["isolated_points"]:
        lines.append(f"Isolated points, which got no label and count as errors: {metrics['isolated_points']:,}.")
    return [table, *lines]


def variations_table(metrics: dict[str, Any]) -> Table:
    """The scores of each variation, beside those of the data as it is."""
    table = Table("held-out data")
    for heading in ("mIoU %", "change", "accuracy %"):
        table.add_column(heading, justify="right")
    for name, row in {"as it is": metrics, **metrics["variations"]}.items():
        change = "" if row is metrics else f"{100 * (row['miou'] - metrics['miou']):+.1f}"
        table.add_row(name, f"{100 * row['miou']:.1f}", change, f"{100 * row['oa']:.1f}")
    return table


def _table(headings: list[str], rows: Mapping[str, list[float]], mean: list[float]) -> Table:
    """Each row is fractions, and then a count."""
    table = Table(headings[0])
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for number, (name, (*fractions, count)) in enumerate([*rows.items(), ("mean", mean)], 1):
        cells = [f"{100 * fraction:.1f}" for fraction in fractions]
        table.add_row(Text(name), *cells, f"{count:,}", end_section=number == len(rows))
    return table
