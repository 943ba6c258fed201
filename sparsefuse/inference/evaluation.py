"""`sparsefuse evaluate`: the scores of labelled files against one of their own fields."""

import csv
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from sparsefuse import io
from sparsefuse.errors import InputError, unknown
from sparsefuse.inference.outputs import read_receipt
from sparsefuse.io import asprs
from sparsefuse.io.files import atomic
from sparsefuse.io.format import Chunking
from sparsefuse.io.scan import as_numbers, match

_MAX_CODES = 256
_MAX_MATRIX_SHOWN = 12
_METRICS = "iou", "precision", "recall", "f1"

type Pairs = Counter[tuple[int, int | None]]  # points for each true and predicted code, which is None for no label


def evaluate(
    scans: Sequence[str | Path],
    truth: str = "classification",
    field: str = "prediction",
    merge: Mapping[int, Collection[int]] | None = None,
    ignore: Collection[int] | None = None,
    is_corrected: bool = False,
) -> dict[str, Any]:
    """The pooled scores, with each file's under `files`. The arguments are the command's."""
    if match(truth, [field]):
        raise InputError(f"'{field}' cannot be scored against itself: name the true labels with --truth")
    merged: dict[int, int] = {}
    for code, others in (merge or {}).items():
        if twice := [other for other in (code, *others) if merged.setdefault(other, code) != code]:
            raise InputError(f"the code {twice[0]} is in two of --merge's groups")
    counted = {str(file): _count(file, truth, field, is_corrected) for file, _ in io.find(scans)}
    predicted = {code for pairs in counted.values() for _, code in pairs if code is not None}
    is_classification = truth.lower().endswith("classification")
    if ignore is None:
        ignore = (asprs.UNCLASSIFIED | asprs.NOISE) - predicted - set(merged) if is_classification else ()
    by_file = {name: _merged(pairs, merged, ignore) for name, pairs in counted.items()}
    if not (pooled := sum(by_file.values(), Counter())):
        raise InputError(f"no point has a '{truth}' that is not ignored, so there is nothing to score")
    is_named = is_classification and asprs.are_asprs({*predicted, 2})
    files = {name: _scores(pairs, is_named) for name, pairs in by_file.items() if pairs}
    return {"truth": truth, "field": field, "ignored": sorted(ignore), **_scores(pooled, is_named), "files": files}


def _count(file: Path, truth: str, field: str, is_corrected: bool) -> Pairs:
    pairs: Pairs = Counter()
    wanted = [truth, field, "confidence", "withheld", "original_classification"]
    for scan in io.read_chunks(file, Chunking(wanted=wanted)):
        if match(truth, ["classification"]) and not is_corrected:
            _refuse_our_own(file, scan)
        true, predicted = (_codes(scan, name, file) for name in (truth, field))
        if match(field, ["prediction"]) and scan.find("confidence"):
            predicted[scan.values("confidence") == 0] = np.nan
        is_scored = ~np.isnan(true) & ~asprs.is_flagged(scan, ())
        (true_codes, rows), (predicted_codes, columns) = (
            np.unique(codes[is_scored], return_inverse=True) for codes in (true, predicted)
        )
        if max(len(true_codes), len(predicted_codes)) > _MAX_CODES:
            raise InputError(f"'{truth}' or '{field}' of '{file}' has over {_MAX_CODES} values, too many for labels")
        counts = np.bincount(rows * len(predicted_codes) + columns)
        for cell in np.flatnonzero(counts):
            row, column = divmod(cell, len(predicted_codes))
            guess = None if np.isnan(predicted_codes[column]) else int(predicted_codes[column])
            pairs[int(true_codes[row]), guess] += int(counts[cell])
    return pairs


def _refuse_our_own(file: Path, scan: io.Scan) -> None:
    has_original = scan.find("original_classification")
    if has_original or read_receipt(file).get("from", {}).get("classification"):
        raise InputError(
            f"the 'classification' of '{file}' was written by predict, so it is no truth: pass "
            f"{'--truth original_classification, or ' if has_original else ''}--corrected if it was corrected since"
        )


def _codes(scan: io.Scan, name: str, file: Path) -> np.ndarray:
    """Float64 [N], which are whole numbers or NaN."""
    if (values := scan.get(name)) is None:
        raise InputError(f"'{file}' has an {unknown('field', name, next(io.read_chunks(file)).fields)}")
    values = as_numbers(values)
    if values.ndim != 1 or values.dtype.kind not in "fiub" or (values.dtype.kind == "f" and np.nansum(values % 1)):
        raise InputError(f"the field '{name}' of '{file}' must hold whole numbers")
    return np.where(np.isinf(values), np.nan, values.astype(np.float64))


def _merged(pairs: Pairs, merged: Mapping[int, int], ignore: Collection[int]) -> Pairs:
    result: Pairs = Counter()
    for (true, predicted), count in pairs.items():
        if true not in ignore:
            result[merged.get(true, true), None if predicted is None else merged.get(predicted, predicted)] += count
    return result


def _scores(pairs: Pairs, is_named: bool) -> dict[str, Any]:
    """A point with no label is a miss. A code that is only predicted is listed, and left out of the mean."""
    codes = sorted({code for pair in pairs for code in pair if code is not None})
    confusion = np.array([[pairs[true, predicted] for predicted in (*codes, None)] for true in codes])
    per_class = {}
    for number, code in enumerate(codes):
        hits, true, guessed = (
            int(n) for n in (confusion[number, number], confusion[number].sum(), confusion[:, number].sum())
        )
        per_class[str(code)] = {
            "name": asprs.CLASSES[code][0] if is_named and code in asprs.CLASSES else "",
            "iou": hits / (true + guessed - hits),
            "precision": hits / guessed if guessed else None,
            "recall": hits / true if true else None,
            "f1": 2 * hits / (true + guessed),
            "points": true,
        }
    return {
        "miou": fmean(row["iou"] for row in per_class.values() if row["points"]),  # type: ignore[misc]
        "oa": float(confusion.trace() / confusion.sum()),
        "points": int(confusion.sum()),
        "unlabelled_points": int(confusion[:, -1].sum()),
        "per_class": per_class,
        "confusion": {"codes": codes, "counts": confusion[:, :-1].tolist()},
    }


def report(scores: Mapping[str, Any]) -> list[Table | Text]:
    classes = _table("class", "IoU %", "precision %", "recall %", "F1 %", "points")
    for code, row in scores["per_class"].items():
        classes.add_row(f"{code} {row['name']}", *(_percent(row[key]) for key in _METRICS), f"{row['points']:,}")
    lines = (
        f"mIoU {_percent(scores['miou'])}, overall accuracy {_percent(scores['oa'])}, on {scores['points']:,} points."
    )
    if scores["unlabelled_points"]:
        lines += f" {scores['unlabelled_points']:,} of them have no label, and count as misses."
    if scores["ignored"]:
        lines += f" Ignored codes: {', '.join(map(str, scores['ignored']))}."
    tables, codes = [classes], scores["confusion"]["codes"]
    if len(codes) <= _MAX_MATRIX_SHOWN:
        tables.append(_table("true \\ predicted", *map(str, codes)))
        for code, counts in zip(codes, scores["confusion"]["counts"], strict=True):
            tables[-1].add_row(str(code), *(f"{count:,}" for count in counts))
    if len(scores["files"]) > 1:
        tables.append(_table("file", "mIoU %", "accuracy %", "points"))
        for name, own in scores["files"].items():
            tables[-1].add_row(
                Text(name, overflow="fold"), _percent(own["miou"]), _percent(own["oa"]), f"{own['points']:,}"
            )
    return [*tables, Text(lines)]


def save_json(path: Path, scores: Mapping[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def save_csv(path: Path, scores: Mapping[str, Any]) -> None:
    """A row for each class: first pooled, with no file, and then in each file."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "code", "name", *_METRICS, "points"])
        for name, own in {"": scores, **scores["files"]}.items():
            name = f"./{name}" if name.startswith(tuple("=+-@\t\r")) else name  # a spreadsheet would run it
            writer.writerows([name, code, *row.values()] for code, row in own["per_class"].items())


def _table(first: str, *headings: str) -> Table:
    table = Table(first)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"
