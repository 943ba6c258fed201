"""Pooling layers. They have no weights and use sparsefuse's kernel maps, so they are the same on every engine."""

from typing import ClassVar

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.conv import checked_site_rule
from sparsefuse.ops.window import Size, Window
from sparsefuse.structures import SparseTensor
from sparsefuse.structures.grid import SiteRule


class _LocalPool(nn.Module):
    reduce: ClassVar[str]

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size | None = None,
        dilation: Size = 1,
        sites: SiteRule = "floor",
    ) -> None:
        super().__init__()
        self.window = Window.of(kernel_size, kernel_size if stride is None else stride, padding, dilation)
        self.sites = checked_site_rule(sites)

    def forward(self, x: SparseTensor) -> SparseTensor:
        coarse = x.grid.coarser(self.window, self.sites)
        x = x.merged()
        kernel_map = x.grid.link(coarse, self.window).down()
        return SparseTensor(ops.gather_pool(x.feat, kernel_map, self.reduce), coarse)


class SparseMaxPool3d(_LocalPool):
    """Max pooling over the voxels in each window. Empty cells are skipped, and do not count as zeros.

    The output coordinates are those of a `SparseConv3d` with the same arguments. `stride` defaults to `kernel_size`.
    """

    reduce = "max"


class SparseAvgPool3d(_LocalPool):
    """Average pooling over the voxels in each window. Empty cells are skipped, and do not count as zeros.

    The output coordinates are those of a `SparseConv3d` with the same arguments. `stride` defaults to `kernel_size`.
    """

    reduce = "mean"


class _GlobalPool(nn.Module):
    def forward(self, x: SparseTensor, batch_size: int | None = None) -> Tensor:
        """Pools [V, C] to [B, C], with zeros for an empty cloud. B defaults to the largest batch index plus one."""
        x = x.merged()
        batch = x.grid.sites.valid_coords[:, 0].long()
        num_clouds = x.grid.sites.box.high[0] + 1 if len(batch) else 0
        if batch_size is not None and batch_size < num_clouds:
            raise InputError(f"batch_size is {batch_size}, but the voxels belong to {num_clouds} clouds")
        return self._reduce(x.feat[: len(batch)], batch, num_clouds if batch_size is None else batch_size)

    def _reduce(self, feat: Tensor, batch: Tensor, batch_size: int) -> Tensor:
        raise NotImplementedError


class GlobalMaxPool(_GlobalPool):
    """Takes the maximum over each cloud's voxels. Call it with `(x, batch_size=None)` to get [B, C]."""

    def _reduce(self, feat: Tensor, batch: Tensor, batch_size: int) -> Tensor:
        return ops.scatter(feat, batch, batch_size, "max")


class GlobalAvgPool(_GlobalPool):
    """Takes the mean over each cloud's voxels, summed in float32. Call it with `(x, batch_size=None)` to get [B, C]."""

    def _reduce(self, feat: Tensor, batch: Tensor, batch_size: int) -> Tensor:
        if batch_size == 0:
            return feat
        batch, order = batch.sort(stable=True)
        return ops.segment_mean(ops.gather(feat, order), ops.Segments.from_batch(batch, batch_size)).to(feat.dtype)
