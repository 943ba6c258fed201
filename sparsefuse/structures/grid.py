"""The sites of a sparse tensor, and everything that depends on them alone."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from sparsefuse.ops import NeighborTable, Segments, Window
from sparsefuse.ops.keys import constant, distinct
from sparsefuse.ops.voxels import Voxelization
from sparsefuse.structures.sites import Sites

Derived = TypeVar("Derived")
SiteRule = Literal["floor", "touched"]


class Link:
    """A window whose outputs lie on `coarse` and whose inputs lie on `fine`. For a submanifold they are one set."""

    def __init__(self, fine: Sites, coarse: Sites, window: Window) -> None:
        self.fine, self.coarse, self.window = fine, coarse, window
        self.is_submanifold = fine is coarse and window.is_centred
        self._down: NeighborTable | None = None
        self._up: NeighborTable | None = None
        self._derived: dict[Hashable, Any] = {}

    def down(self) -> NeighborTable:
        """The fine rows that each coarse row reads."""
        if self._down is None:
            self._down = NeighborTable(self.fine.find(self.coarse, self.window))
        return self._down

    def up(self) -> NeighborTable:
        """The coarse rows that each fine row feeds."""
        if self._up is None:
            self._up = self.down().reversed(len(self.fine.coords))
        return self._up

    def cached(self, build: "Callable[[Link], Derived]") -> Derived:
        """`build(self)`, computed once: an engine's own form of this link."""
        key = build, torch.is_grad_enabled()  # what was built for inference may lack what a backward pass needs
        if key not in self._derived:
            self._derived[key] = build(self)
        return self._derived[key]


class Grid:
    """Voxel sites, with their coarser grids and links cached. Nothing points back, so a batch is freed at once."""

    def __init__(self, sites: Sites, distinct: bool = False, ordered: bool = False) -> None:
        """`distinct` promises that no site repeats, and `ordered` that they also lie in (batch, x, y, z) order."""
        self.sites = sites
        self._has_repeats = False if distinct or ordered else None
        self.is_ordered = ordered
        self._unique: tuple[Grid, Tensor] | None = None
        self._coarser: dict[Hashable, Grid] = {}
        self._links: dict[Hashable, list[Link]] = {}

    @classmethod
    def from_voxels(cls, voxels: Voxelization) -> "Grid":
        return cls(Sites(voxels.coords, voxels.box), ordered=True)

    @property
    def coords(self) -> Tensor:
        return self.sites.coords

    @cached_property
    def clouds(self) -> Segments:
        """The rows of each cloud, up to the last that the box holds. The grid must be ordered."""
        assert self.is_ordered
        with torch.inference_mode(False):
            return Segments.from_batch(self.coords[:, 0].long().contiguous(), self.sites.box.high[0] + 1)

    @property
    def has_repeats(self) -> bool:
        """Whether several rows lie on one site."""
        if self._has_repeats is None:
            self._has_repeats = self.sites.has_repeats()
        return self._has_repeats

    def unique(self) -> "tuple[Grid, Tensor]":
        """The distinct sites in (batch, x, y, z) order, and the `inverse`: each row's place among them, int64 [V]."""
        if self._unique is None:
            with torch.inference_mode(False):
                coords, inverse = distinct(self.coords, self.sites.box)
            self._unique = Grid(Sites(coords, self.sites.box), ordered=True), inverse
        return self._unique

    def coarser(self, window: Window, rule: SiteRule = "floor") -> "Grid":
        """The output sites of a strided window, in (batch, x, y, z) order."""
        if window.kernel == window.stride and window.padding == (0, 0, 0) and window.dilation == (1, 1, 1):
            rule = "floor"  # the same sites, found sooner
        key = window.stride if rule == "floor" else tuple(window)
        if key not in self._coarser:
            sites = self.sites.floored(window.stride) if rule == "floor" else self.sites.touched(window)
            self._coarser[key] = Grid(sites, ordered=True)
        return self._coarser[key]

    def within(self, shape: Sequence[int]) -> "Grid":
        """The sites from zero up to `shape` along the three axes: this grid itself if that is all of them."""
        low, high = (ends[1:] for ends in self.sites.box.ends)
        if min(low) >= 0 and all(end < size for end, size in zip(high, shape, strict=True)):
            return self
        place = self.coords[:, 1:]
        inside = ((place >= 0) & (place < constant(list(shape), place))).all(1)
        return Grid(Sites(self.coords[inside]), self._has_repeats is False, self.is_ordered)

    def link(self, coarse: "Grid", window: Window) -> Link:
        """This grid as the input of `window`, and `coarse` as its output. Both must be free of repeats."""
        key = tuple(window)
        for link in self._links.get(key, ()):
            if link.coarse is coarse.sites:
                return link
        link = Link(self.sites, coarse.sites, window)
        self._links.setdefault(key, []).append(link)
        return link
