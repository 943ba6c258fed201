"""Pictures of labelled points and of a confusion matrix, drawn without a display."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib import colormaps, get_data_path
from matplotlib.colors import to_rgb
from PIL import Image, ImageDraw, ImageFont

from sparsefuse.io import asprs
from sparsefuse.io.files import atomic

MAX_POINTS = 400_000
_PANEL = np.array([500, 680])  # pixels, like the next three
_PAGE_WIDTH, _TITLE_HEIGHT, _LINE_HEIGHT = 1400, 40, 20
_MAX_CLASSES_SHOWN = 60
_RIGHT, _WRONG, _UNLABELLED = (0.82, 0.82, 0.82), (0.85, 0.1, 0.1), (0.0, 0.0, 0.0)


def palette(classes: int) -> np.ndarray:
    """A colour for each class, and a last one that the label -1 picks: [classes + 1, 3]."""
    shades = np.concatenate([colormaps[name](np.arange(20))[:, :3] for name in ("tab20", "tab20b", "tab20c")])
    return np.r_[np.resize(np.r_[shades[:20:2], shades[1:20:2], shades[20:]], (classes, 3)), [_UNLABELLED]]


def palette_for(values: Sequence[int]) -> np.ndarray:
    """`palette`, with the usual colours if the classes' label values are ASPRS codes."""
    colors = palette(len(values))
    for number, value in enumerate(values if asprs.are_asprs(values) else ()):
        colors[number] = to_rgb(asprs.CLASSES[value][1]) if value in asprs.CLASSES else colors[number]
    return colors


def save_picture(
    path: Path,
    title: str,
    coord: np.ndarray,
    color: np.ndarray | None,
    predicted: np.ndarray,
    classes: Sequence[str],
    truth: np.ndarray | None = None,
    colors: np.ndarray | None = None,
) -> None:
    """The input and the prediction from above one corner, and then in plan view.

    With a `truth`, that and a map of the errors take the plan's place. `colors` replace the `palette`.
    """
    rows = np.arange(0, len(coord), -(-len(coord) // MAX_POINTS))
    shown, across, up = _view(coord[rows] - coord[rows].min(0))
    rows, pixels = rows[shown], _rasterize(across, up)
    colors = palette(len(classes)) if colors is None else colors
    if color is None:
        low, high = np.percentile(coord[rows, 2], [1, 99])
        panels = {"Input, by height": colormaps["viridis"]((coord[rows, 2] - low) / max(high - low, 1e-9))}
    else:
        panels = {"Input": color[rows] / 255}
    legend = {number: (classes[number], colors[number]) for number in np.unique(predicted[rows])}
    if truth is not None:
        panels["Truth"] = colors[truth[rows]]
        legend |= {n: (classes[n] if n >= 0 else "no label", colors[n]) for n in np.unique(truth[rows])}
    panels["Prediction"] = colors[predicted[rows]]
    if truth is not None:
        panels["Errors, in red"] = np.where(((truth != predicted) & (truth >= 0))[rows, None], _WRONG, _RIGHT)

    shades = {name: _as_bytes(np.r_[values[:, :3], [[1, 1, 1]]]) for name, values in panels.items()}
    images = {name: values[pixels] for name, values in shades.items()}
    if truth is None:
        order = coord[rows, 2].argsort()
        plan = np.append(order, -1)[_rasterize(*(coord[rows[order], :2] - coord[rows[0], :2]).T)]
        images |= {f"{name}, from above": values[plan] for name, values in shades.items()}
    page = _lay_out(title, images, [legend[number] for number in sorted(legend)[:_MAX_CLASSES_SHOWN]])
    with atomic(path) as partial:
        page.save(partial, "png", compress_level=1)


def _lay_out(title: str, panels: dict[str, np.ndarray], legend: list[tuple[str, np.ndarray]]) -> Image.Image:
    """Panels in two columns, above the legend. A Matplotlib figure would add half a second to each `predict`."""
    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 15)
    title, legend = _one_line(title), [(_one_line(name), color) for name, color in legend]
    row_height = _LINE_HEIGHT + int(_PANEL[0])
    legend_top = _TITLE_HEIGHT + len(panels) // 2 * row_height + _LINE_HEIGHT
    entry_width = min(_PAGE_WIDTH, 3 * _LINE_HEIGHT + int(max(font.getlength(name) for name, _ in legend)))
    per_line = min(len(legend), _PAGE_WIDTH // entry_width)
    page = Image.new("RGB", (_PAGE_WIDTH, legend_top + (len(legend) // per_line + 1) * _LINE_HEIGHT), "white")
    draw = ImageDraw.Draw(page)
    draw.text((_PAGE_WIDTH // 2, _TITLE_HEIGHT // 2), title, "black", font, anchor="mm")
    for number, (name, image) in enumerate(panels.items()):
        centre, top = _PAGE_WIDTH * (2 * (number % 2) + 1) // 4, _TITLE_HEIGHT + number // 2 * row_height
        draw.text((centre, top + _LINE_HEIGHT // 2), name, "black", font, anchor="mm")
        page.paste(Image.fromarray(image), (centre - image.shape[1] // 2, top + _LINE_HEIGHT))
    for number, (name, color) in enumerate(legend):
        line, column = divmod(number, per_line)
        left, middle = (
            (_PAGE_WIDTH - per_line * entry_width) // 2 + column * entry_width,
            legend_top + line * _LINE_HEIGHT,
        )
        draw.rectangle((left, middle - 6, left + _LINE_HEIGHT, middle + 6), tuple(_as_bytes(color).tolist()))
        draw.text((left + _LINE_HEIGHT + 6, middle), name, "black", font, anchor="lm")
    return page


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _as_bytes(colors: np.ndarray) -> np.ndarray:
    return (colors * 255).round().astype(np.uint8)


def save_confusion(path: Path, confusion: np.ndarray, classes: Sequence[str]) -> None:
    """Counts [truth, prediction], with each row as shares. Only the 60 most frequent classes that occur are drawn."""
    from matplotlib.figure import Figure  # `predict` draws none, and need not wait for it to load

    seen = confusion.sum(0) + confusion.sum(1)
    kept = np.sort(np.argsort(-seen, kind="stable")[: min(_MAX_CLASSES_SHOWN, np.count_nonzero(seen))])
    shares = 100 * confusion[np.ix_(kept, kept)] / np.maximum(confusion.sum(1)[kept, None], 1)
    side = 3.5 + 0.33 * len(kept)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    axes.set(xlabel="Prediction", ylabel="Truth", title="Per cent of each true class")
    axes.set_xticks(range(len(kept)), [classes[number] for number in kept], rotation=90, parse_math=False)
    axes.set_yticks(range(len(kept)), [classes[number] for number in kept], parse_math=False)
    for row, column in np.argwhere(shares >= 0.5):
        share = shares[row, column]
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", size=8, color="w" if share > 60 else "k")
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def _view(coord: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows to draw, far ones first, and their places. A room loses its ceiling and its two near walls."""
    x, y, z = coord.T
    top, shown = np.percentile(z, 99.5), np.ones(len(coord), bool)
    if 2 < top < 8 and (z > 0.85 * top).mean() > 0.1:
        shown = (z < 0.8 * top) & ((z < 0.15) | (np.minimum(x, y) > 0.2))
    rows = np.flatnonzero(shown | ~shown.any())
    x, y, z = coord[rows].T
    across, away = 0.82 * x - 0.57 * y, 0.57 * x + 0.82 * y
    order = np.argsort(0.57 * z - 0.82 * away)
    return rows[order], across[order], (0.57 * away + 0.82 * z)[order]


def _rasterize(across: np.ndarray, up: np.ndarray) -> np.ndarray:
    """The last point that covers each pixel, or -1. Matplotlib's own scatter takes seconds for this many."""
    position, radius = np.c_[up.max() - up, across - across.min()], int(np.clip(330 / len(up) ** 0.5, 0, 4) + 0.5)
    scale = ((_PANEL - 1 - 2 * radius) / np.maximum(position.max(0), 1e-9)).min()
    y, x = ((position - position.max(0) / 2) * scale + (_PANEL - 1) / 2).round().astype(int).T
    pixels, numbers = np.full(_PANEL, -1), np.arange(len(up))
    for dy, dx in product(range(-radius, radius + 1), repeat=2):
        if dy * dy + dx * dx <= radius * radius + 1:
            np.maximum.at(pixels, (y + dy, x + dx), numbers)
    return pixels
