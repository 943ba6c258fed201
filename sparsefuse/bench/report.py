"""Writes the benchmark's results as a table, as JSON and as a plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table
from rich.text import Text

from sparsefuse.io.files import atomic

_COLUMNS = {
    "ms": ("ms", ",.2f"),
    "peak_mib": ("peak MiB", ",.0f"),
    "speedup": ("× best peer", ".2f"),
    "over_floor": ("× floor", ",.1f"),
}


def table(title: str, rows: list[dict[str, Any]]) -> Table:
    result = Table("", title=Text(title), title_justify="left", min_width=79)
    for heading, _ in _COLUMNS.values():
        result.add_column(heading, justify="right")
    for row in rows:
        note = ""
        if "error" in row:
            note = f" failed: {row['error']}"
        elif row["is_wrong"]:
            note = f" ({row['wrong_rows']:.2%} wrong)"
        cells = ("" if row.get(key) is None else format(row[key], spec) for key, (_, spec) in _COLUMNS.items())
        result.add_row(Text(row["name"] + note), *cells)
    return result


def save_json(path: Path, setting: str, rows: list[dict[str, Any]]) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps({"setting": setting, "rows": rows}, indent=2) + "\n", encoding="utf-8")


def save_plot(path: Path, setting: str, rows: list[dict[str, Any]]) -> None:
    """Plots, for each case that has a baseline, the speedup of its first sparsefuse contender over the best one."""
    speedups: dict[str, float] = {}
    for row in rows:
        if row.get("speedup") and not row["peer"]:
            speedups.setdefault(row["case"], row["speedup"])
    figure = Figure(figsize=(10, 1.3 + 0.27 * len(speedups)), layout="constrained")
    axes, values = figure.subplots(), list(speedups.values())
    colors = ["tab:blue" if value >= 1 else "tab:red" for value in values]
    bars = axes.barh(range(len(values)), [value - 1 for value in values], left=1, color=colors)
    axes.bar_label(bars, [f"{value:.2g}×" if value < 10 else f"{value:.0f}×" for value in values], padding=3)
    axes.set_xscale("log", base=2)
    axes.set_yticks(range(len(values)), list(speedups))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(
        xlabel="Speed over the best peer's",
        xlim=(min([1, *values]) / 2, max([2, *values]) * 1.6),
        ylim=(len(values), -1),
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="grey", linewidth=0.8, linestyle=":")
    figure.suptitle(setting, size=8, parse_math=False)
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=100)
