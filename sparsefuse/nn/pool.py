"""Pooling layers. They have no weights and only read sparsefuse's own tables, so they are the same on every engine."""

from typing import ClassVar

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.conv import checked_rule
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
        self.sites = checked_rule(sites)

    def forward(self, x: SparseTensor) -> SparseTensor:
        coarse, x = x.grid.coarser(self.window, self.sites), x.merged()
        return SparseTensor(ops.gather_pool(x.feat, x.grid.link(coarse, self.window).down(), self.reduce), coarse)


class SparseMaxPool3d(_LocalPool):
    """The maximum of the voxels in each window, on `SparseConv3d`'s sites. Empty cells do not count as zeros."""

    reduce = "max"


class SparseAvgPool3d(_LocalPool):
    """The mean of the voxels in each window, on `SparseConv3d`'s sites. Empty cells do not count as zeros."""

    reduce = "mean"


class _GlobalPool(nn.Module):
    def forward(self, x: SparseTensor, batch_size: int | None = None) -> Tensor:
        """[V, C] -> [B, C], with zeros for an empty cloud. Without `batch_size`, the last cloud with voxels ends B."""
        x = x.merged()
        batch = x.grid.sites.real[:, 0].long()
        least = x.grid.sites.box.high[0] + 1 if len(batch) else 0
        if batch_size is not None and batch_size < least:
            raise InputError(f"batch_size is {batch_size}, but the voxels belong to {least} clouds")
        return self._reduce(x.feat[: len(batch)], batch, least if batch_size is None else batch_size)

    def _reduce(self, feat: Tensor, batch: Tensor, size: int) -> Tensor:
        raise NotImplementedError


class GlobalMaxPool(_GlobalPool):
    """The maximum over each cloud's voxels."""

    def _reduce(self, feat: Tensor, batch: Tensor, size: int) -> Tensor:
        return ops.scatter(feat, batch, size, "max")


class GlobalAvgPool(_GlobalPool):
    """The mean over each cloud's voxels, summed in float32."""

    def _reduce(self, feat: Tensor, batch: Tensor, size: int) -> Tensor:
        if size == 0:
            return feat
        batch, order = batch.sort(stable=True)
        return ops.segment_mean(ops.gather(feat, order), ops.Segments.from_batch(batch, size)).to(feat.dtype)
