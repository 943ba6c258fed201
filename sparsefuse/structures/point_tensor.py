"""Features on sampled points: the counterparts for points of `SparseTensor` and `Grid`."""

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
    """The coordinates [N, 3] of a batch of clouds, with their subsamples and neighbourhoods cached.

    `sizes` holds the number of points in each cloud. It stays on the host, so nothing here waits for a GPU.
    `is_sampled` says that the points are already in the order of farthest-point sampling.
    """

    def __init__(self, coord: Tensor, sizes: list[int], is_sampled: bool = False) -> None:
        self.coord, self.sizes, self._is_sampled = coord, sizes, is_sampled
        self.clouds = ops.Segments.from_offset(constant(list(accumulate(sizes)), coord), len(coord))
        self._cache: dict[Hashable, Any] = {}
        self._cache_by_target: WeakKeyDictionary[PointSet, dict[Hashable, Any]] = WeakKeyDictionary()

    def sampled(self, count: int) -> "PointSet":
        """Returns up to `count` points of each cloud, chosen by farthest-point sampling."""
        return self._cached(None, ("sampled", count), lambda: self._sample(count))

    def centroids(self) -> "PointSet":
        """Returns the mean point of each cloud. An empty cloud stays empty."""

        def build() -> PointSet:
            nonempty = constant([cloud for cloud, size in enumerate(self.sizes) if size], self.coord).long()
            return PointSet(ops.segment_mean(self.coord, self.clouds)[nonempty], [min(1, size) for size in self.sizes])

        return self._cached(None, "centroids", build)

    def around(self, centres: "PointSet", k: int, density: tuple[float, float] | None = None) -> ops.Neighborhood:
        """Finds the `k` points of this set that are nearest to each of `centres`.

        With `density`, a (radius, variance) pair, the neighbours are weighted by their inverse density. Without it they
        get interpolation weights.
        """

        def build() -> ops.Neighborhood:
            if [size > 0 for size in centres.sizes] != [size > 0 for size in self.sizes]:
                raise InputError(f"both levels must hold the same clouds, not sizes {self.sizes} and {centres.sizes}")
            idx = self._search.query(centres.coord, centres.clouds.batch, k)
            point_density = None
            if density is not None:
                point_density = self._cached(None, density, lambda: self._search.density(*density))
            return ops.neighborhood(self.coord, centres.coord, idx, point_density)

        return self._cached(centres, (k, density), build)

    @cached_property
    def _search(self) -> ops.NeighborSearch:
        return ops.NeighborSearch(self.coord, self.clouds)

    def _sample(self, count: int) -> "PointSet":
        sizes = [min(count, size) for size in self.sizes]
        out = PointSet(self.coord.new_empty((sum(sizes), 3)), sizes, is_sampled=True)
        ptr, batch = out.clouds
        rank = torch.arange(len(batch), device=batch.device) - ptr[batch]
        if self._is_sampled:  # farthest-point sampling of such a sample would pick its first points again
            idx = self.clouds.ptr[batch] + rank
        else:
            # Always in float32, since one pick that rounds differently would change every later pick.
            idx = ops.farthest_points(self.coord.float(), self.clouds, count)[batch, rank]
        torch.index_select(self.coord, 0, idx, out=out.coord)
        return out

    def _cached(self, target: "PointSet | None", key: Hashable, build: Callable[[], Any]) -> Any:
        store = self._cache if target is None else self._cache_by_target.setdefault(target, {})
        if key not in store:
            store[key] = build()
        return store[key]


class PointTensor:
    """Features `feat` [N, C] on the points of the `PointSet` `sites`. `PointConv` takes and returns these."""

    __slots__ = ("feat", "sites")

    def __init__(self, feat: Tensor, sites: PointSet) -> None:
        if feat.ndim != 2 or feat.shape[0] != sites.coord.shape[0]:
            raise InputError(f"feat must be [{len(sites.coord)}, C] to match the points, not {list(feat.shape)}")
        self.feat, self.sites = feat, sites

    @classmethod
    def from_points(cls, points: Points) -> "PointTensor":
        """Converts `Points`, moving each cloud to the origin before its coordinates are rounded.

        It copies the clouds' sizes to the host, which waits for the GPU.
        """
        clouds, coord = points.clouds, points.coord.detach().to(acc_dtype(points.coord))
        coord = coord - ops.cloud_corners(coord, clouds)[0].index_select(0, clouds.batch)
        return cls(points.feat, PointSet(coord.to(acc_dtype(points.feat)), clouds.ptr.diff().tolist()))

    @property
    def clouds(self) -> ops.Segments:
        return self.sites.clouds

    def with_feat(self, feat: Tensor) -> "PointTensor":
        return PointTensor(feat, self.sites)

    def interpolated(self, target: PointSet) -> "PointTensor":
        """Interpolates the features onto `target`, other points of the same clouds, from the three nearest points."""
        nearest = self.sites.around(target, 3)
        return PointTensor(ops.interpolate(self.feat, nearest.rows, nearest.weights), target)

    def __repr__(self) -> str:
        return f"PointTensor({len(self.feat)} points, {self.feat.shape[1]} channels)"
