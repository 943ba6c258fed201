"""Features on sampled points: what `SparseTensor` and `Grid` are to voxels."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.ops.keys import constant
from sparsefuse.structures.points import Points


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

    def around(self, centres: "PointSet", k: int, density: tuple[float, float] | None = None) -> ops.Neighborhood:
        """The `k` points of this set nearest to each of `centres`, weighed by a density of that radius and variance."""

        def build() -> ops.Neighborhood:
            if [size > 0 for size in centres.sizes] != [size > 0 for size in self.sizes]:
                raise InputError(f"both levels must hold the same clouds, not sizes {self.sizes} and {centres.sizes}")
            rows = self._search.query(centres.coord, centres.clouds.batch, k)
            own = None if density is None else self._cached(None, density, lambda: self._search.density(*density))
            return ops.neighborhood(self.coord, centres.coord, rows, own)

        return self._cached(centres, (k, density), build)

    @cached_property
    def _search(self) -> ops.NeighborSearch:
        return ops.NeighborSearch(self.coord, self.clouds)

    def _sample(self, count: int) -> "PointSet":
        sizes = [min(count, size) for size in self.sizes]
        out = PointSet(self.coord.new_empty((sum(sizes), 3)), sizes, is_sampled=True)
        ptr, batch = out.clouds
        rank = torch.arange(len(batch), device=batch.device) - ptr[batch]
        if self._is_sampled:  # sampling a sample again would choose its points in the order that they already have
            rows = self.clouds.ptr[batch] + rank
        else:
            # In float32 for features of any type, since one other choice would change all that follow it.
            rows = ops.farthest_points(self.coord.float(), self.clouds, count)[batch, rank]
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
        clouds, coord = points.clouds, points.coord.detach().to(acc_dtype(points.coord))
        coord = coord - ops.cloud_corners(coord, clouds)[0].index_select(0, clouds.batch)
        return cls(points.feat, PointSet(coord.to(acc_dtype(points.feat)), clouds.ptr.diff().tolist()))

    @property
    def clouds(self) -> ops.Segments:
        return self.sites.clouds

    def with_feat(self, feat: Tensor) -> "PointTensor":
        return PointTensor(feat, self.sites)

    def interpolated(self, target: PointSet) -> "PointTensor":
        """These features on other points of the same clouds, each from its three nearest."""
        near = self.sites.around(target, 3)
        return PointTensor(ops.interpolate(self.feat, near.rows, near.weights), target)

    def __repr__(self) -> str:
        return f"PointTensor({len(self.feat)} points, {self.feat.shape[1]} channels)"
