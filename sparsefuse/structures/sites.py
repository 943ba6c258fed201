"""A set of voxel sites: finding rows in it, and the coarser sites that a stride makes of it."""

from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefuse.ops.keys import MAX_CELLS, Box, close_gaps, constant, distinct, sort_keys
from sparsefuse.ops.sites import dense_index, find_rows, floor_cells, has_repeated_key, touched_along
from sparsefuse.ops.window import Window

# Rows are looked up in a dense table while the box has at most this many cells for each site, and searched otherwise.
_DENSE_CELLS = 128
_MAX_DENSE = 1 << 27


class _Index(NamedTuple):
    """Finds the row of a key: in a dense table, or by a search."""

    box: Box  # that the keys count in
    rows: Tensor  # int32: one for each cell of the box, or else [V] in the order of `sorted_keys`
    sorted_keys: Tensor | None


class Sites:
    """Integer `coords` [V, 4] as (batch, x, y, z). Its box and its index are computed when first needed.

    On a padded set, `num_valid` (int32 [1]) counts the real rows and `lookup` (int32 [B, G, G, G]) holds their numbers.
    """

    def __init__(
        self, coords: Tensor, box: Box | None = None, lookup: Tensor | None = None, num_valid: Tensor | None = None
    ) -> None:
        self.coords, self.num_valid = coords, num_valid
        self._box = box if lookup is None else Box([0] * 4, list(lookup.shape))
        self._index = None if lookup is None else _Index(self.box, lookup.flatten(), None)

    @property
    def box(self) -> Box:
        if self._box is None:
            self._box = Box.around(self.coords)
        return self._box

    @property
    def index(self) -> _Index:
        if self._index is None:
            box, keys = self._keys
            if self._is_dense(box):
                self._index = _Index(box, dense_index(keys, box.cells), None)
            else:
                sorted_keys, rows = sort_keys(keys, box.bits)
                self._index = _Index(box, rows, sorted_keys)
        return self._index

    @cached_property
    def _keys(self) -> tuple[Box, Tensor]:
        """A dense index gets a border of one cell, so that a small window around any site needs no bounds check."""
        bordered = self.box.grown(1)
        box = bordered if self._is_dense(bordered) else self.box
        return box, box.keys(self.coords)

    def _is_dense(self, box: Box) -> bool:
        return box.cells <= min(_MAX_DENSE, _DENSE_CELLS * self.coords.shape[0] + 4096)

    @cached_property
    def real(self) -> Tensor:
        """`coords` without its padding."""
        return self.coords if self.num_valid is None else self.coords[: int(self.num_valid)]

    def find(self, outputs: "Sites", window: Window) -> Tensor:
        """The row that each of `outputs` reads at each offset, in Conv3d's order, or -1: int32 [V_out, K]."""
        if self.box.cells > MAX_CELLS:
            fine, coarse, _ = self.compact(outputs, window, MAX_CELLS)
            return Sites(fine)._find(Sites(coarse), window._replace(padding=(0, 0, 0)))
        return self._find(outputs, window)

    def compact(self, outputs: "Sites", window: Window, cells: int) -> tuple[Tensor, Tensor, list[int]]:
        """Small coordinates for these sites and `outputs` that have the same neighbours with no padding, and their box.

        Every window that touches a site lies inside that box. Gaps are closed if it would hold more than `cells`.
        """
        stride, padding = [1, *window.stride], [0, *window.padding]
        margin = [-(-span // step) for span, step in zip([0, *window.span], stride, strict=True)]
        ends = [[(end + p) // s for end, p, s in zip(ends, padding, stride, strict=True)] for ends in self.box.ends]
        box = Box.between([*map(min, ends[0], outputs.box.low)], [*map(max, ends[1], outputs.box.high)])
        fine, coarse = self.real, outputs.real
        if prod((n + 2 * m) * s for n, m, s in zip(box.shape, margin, stride, strict=True)) > cells:
            steps, pads = constant([stride, padding], fine)
            whole = (fine + pads).div(steps, rounding_mode="floor")
            closed = close_gaps(torch.cat([whole, coarse]), margin[1:])
            fine, coarse, box = fine + (closed[: len(fine)] - whole) * steps, closed[len(fine) :], Box.around(closed)
        lead = [m - low for m, low in zip(margin, box.low, strict=True)]
        shifts = constant([[p + n * s for p, n, s in zip(padding, lead, stride, strict=True)], lead], fine)
        shape = [(n + 2 * m) * s for n, m, s in zip(box.shape, margin, stride, strict=True)]
        return fine + shifts[0], coarse + shifts[1], shape

    def _find(self, outputs: "Sites", window: Window) -> Tensor:
        box, rows, keys = self.index
        first = [-box.low[0], *(-low - pad for low, pad in zip(box.low[1:], window.padding, strict=True))]
        shape = [*window.kernel, *window.stride, *window.dilation]
        order = rows if outputs is self and keys is not None else None
        return find_rows(outputs.coords, outputs.num_valid, rows, keys, order, first, box.shape, shape)

    def has_repeats(self) -> bool:
        if self.box.cells > MAX_CELLS:
            return len(distinct(self.coords, self.box)[0]) < len(self.coords)
        _, rows, sorted_keys = self.index
        if sorted_keys is not None:
            return int(sorted_keys.diff().count_nonzero()) + 1 < len(sorted_keys)
        return has_repeated_key(self._keys[1], rows)

    def floored(self, stride: tuple[int, int, int]) -> "Sites":
        """The distinct `floor(c / stride)`: MinkowskiEngine's rule."""
        steps = [1, *stride]
        low, high = ([end // step for end, step in zip(ends, steps, strict=True)] for ends in self.box.ends)
        return self._distinct(floor_cells(self.real, steps), Box.between(low, high))

    def touched(self, window: Window) -> "Sites":
        """Every output whose window holds a site: spconv's rule, with no bound on any side."""
        cells = self.real.long()
        for axis, along in enumerate(zip(*window, strict=True), 1):
            cells = touched_along(cells, axis, *along)
            sites = self._distinct(cells, Box.around(cells))
            cells = sites.coords.long()
        return sites

    def reached(self, window: Window) -> "Sites":
        """Every input that a window on these sites reads: the sites that a generative transposed convolution makes."""
        steps = constant([[1, *window.stride], [0, *window.padding], [0, *window.dilation]], self.coords)
        offsets = constant([[0, *offset] for offset in product(*map(range, window.kernel))], self.coords)
        cells = (self.real[:, None] * steps[0] - steps[1] + offsets * steps[2]).flatten(0, 1)
        return self._distinct(cells, Box.around(cells))

    def _distinct(self, cells: Tensor, box: Box) -> "Sites":
        narrow = self.coords.dtype != torch.int64 and max(*box.high, -min(box.low)) < 2**31
        return Sites(distinct(cells, box)[0].to(torch.int32 if narrow else torch.int64), box if len(cells) else None)
