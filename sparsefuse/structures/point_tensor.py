"""Features on sampled points: what `SparseTensor` and `Grid` are to voxels."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.ops.dispatch import wide
from sparsefuse.ops.keys import constant
from sparsefuse.structures.points import Points


class Neighborhood(NamedTuple):
    rows: Tensor  # int32 [M, K], nearest first; -1 where the cloud has fewer points
    offsets: Tensor  # [M, K, 3], from the centre to each neighbour


class PointSet:
    """Coordinates [N, 3] in clouds of `sizes`, with their samples and neighbours cached.

    The sizes are kept on the host, so nothing here waits for a GPU.
    """

    def __init__(self, coord: Tensor, sizes: list[int], is_sampled: bool = False) -> None:
        self.coord, self.sizes, self._is_sampled = coord, sizes, is_sampled
        self.clouds = ops.Segments.from_offset(constant(list(accumulate(sizes)), coord), len(coord))
        self._own: dict[Hashable, Any] = {}
        self._towards: WeakKeyDictionary[PointSet, dict[Hashable, Any]] = WeakKeyDictionary()

    def sampled(self, count: int) -> "PointSet":
        """Up to `count` points of each cloud, by farthest-point sampling."""
        return self._cached(None, ("sampled", count), lambda: self._sample(count))

    def centroids(self) -> "PointSet":
        """One point for each cloud that has any: their mean."""

        def build() -> PointSet:
            filled = constant([cloud for cloud, size in enumerate(self.sizes) if size], self.coord).long()
            return PointSet(ops.segment_mean(self.coord, self.clouds)[filled], [min(1, size) for size in self.sizes])

        return self._cached(None, "centroids", build)

    def density(self, radius: float, variance: float) -> Tensor:
        """Each point's Gaussian density within `radius`, [N]. It is at least 1, the point's own share."""
        return self._cached(None, ("density", radius, variance), lambda: self._search.density(radius, variance))

    def around(self, centres: "PointSet", k: int) -> Neighborhood:
        """The `k` points of this set that are nearest to each of `centres`."""

        def build() -> Neighborhood:
            rows = self._nearest(centres, k)
            return Neighborhood(rows, ops.neighbor_offsets(self.coord, centres.coord, rows))

        return self._cached(centres, ("around", k), build)

    def interpolation(self, target: "PointSet") -> tuple[Tensor, Tensor]:
        """The three rows that each point of `target` is interpolated from, and their weights, each [N, 3]."""

        def build() -> tuple[Tensor, Tensor]:
            rows = self._nearest(target, 3)
            return rows, ops.inverse_distance_weights(self.coord, target.coord, rows)

        return self._cached(target, "interpolation", build)

    @cached_property
    def _search(self) -> ops.NeighborSearch:
        return ops.NeighborSearch(self.coord, self.clouds)

    def _nearest(self, centres: "PointSet", k: int) -> Tensor:
        if [size > 0 for size in centres.sizes] != [size > 0 for size in self.sizes]:
            raise InputError(f"both levels must hold the same clouds, not sizes {self.sizes} and {centres.sizes}")
        return self._search.query(centres.coord, centres.clouds.owner, k)

    def _sample(self, count: int) -> "PointSet":
        sizes = [min(count, size) for size in self.sizes]
        out = PointSet(self.coord.new_empty((sum(sizes), 3)), sizes, is_sampled=True)
        bounds, owner = out.clouds
        rank = torch.arange(len(owner), device=owner.device) - bounds[owner]
        if self._is_sampled:  # sampling a sample again would choose its points in the order that they already have
            rows = self.clouds.bounds[owner] + rank
        else:
            rows = ops.farthest_points(self.coord, self.clouds, count)[owner, rank]
        torch.index_select(self.coord, 0, rows, out=out.coord)
        return out

    def _cached(self, other: "PointSet | None", key: Hashable, build: Callable[[], Any]) -> Any:
        store = self._own if other is None else self._towards.setdefault(other, {})
        if key not in store:
            store[key] = build()
        return store[key]


class PointTensor:
    """`feat` [N, C] on the points of a `PointSet`."""

    __slots__ = ("feat", "sites")

    def __init__(self, feat: Tensor, sites: PointSet) -> None:
        if feat.ndim != 2 or feat.shape[0] != sites.coord.shape[0]:
            raise InputError(f"feat must be [{len(sites.coord)}, C] to match the points, not {list(feat.shape)}")
        self.feat, self.sites = feat, sites

    @classmethod
    def from_points(cls, points: Points) -> "PointTensor":
        """Each cloud is moved to the origin before its coordinates are rounded. This reads the clouds' sizes."""
        clouds, coord = points.clouds, points.coord.detach().to(wide(points.coord))
        coord = coord - ops.cloud_corners(coord, clouds)[0].index_select(0, clouds.owner)
        return cls(points.feat, PointSet(coord.to(wide(points.feat)), clouds.bounds.diff().tolist()))

    @property
    def clouds(self) -> ops.Segments:
        return self.sites.clouds

    def with_feat(self, feat: Tensor) -> "PointTensor":
        return PointTensor(feat, self.sites)

    def interpolated(self, target: PointSet) -> "PointTensor":
        """These features on other points of the same clouds, each from its three nearest."""
        return PointTensor(ops.interpolate(self.feat, *self.sites.interpolation(target)), target)

    def __repr__(self) -> str:
        return f"PointTensor({len(self.feat)} points, {self.feat.shape[1]} channels)"
