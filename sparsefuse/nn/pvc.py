"""The point-voxel convolution layer."""

from typing import Any

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError, require_positive
from sparsefuse.nn.aggregation import AttentiveAggregation
from sparsefuse.nn.blocks import DenseConvBlock, LinearBlock, SparseConvBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.nn.conv import SubmanifoldConv3d
from sparsefuse.nn.fsm import FSM
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.structures import Geometry, Grid, Points, SparseTensor, foreign


class PVCLayer(nn.Module):
    """A point MLP beside two voxel convolutions on a `grid`³ lattice, fused by FSM (PVC section 3.1).

    Without `local_aggregation` a voxel holds the mean of its own points, and without `fsm` the branches are added.
    `sparse=False` convolves the whole lattice with `torch.nn.Conv3d`, and needs no engine.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        grid: int = 32,
        dilation: int = 1,
        neighbors: int = 32,
        *,
        sparse: bool = True,
        local_aggregation: bool = True,
        fsm: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_channels=out_channels, grid=grid, neighbors=neighbors)
        self.in_channels, self.grid, self.sparse = in_channels, grid, sparse
        self.scatter = ops.scatter_backend(scatter)
        steps = [(in_channels, out_channels), (out_channels, out_channels)]
        self.aggregate = AttentiveAggregation(in_channels, neighbors, dilation) if local_aggregation else None
        self.voxel = nn.Sequential(
            *(SparseConvBlock(SubmanifoldConv3d(*io, engine=engine)) if sparse else DenseConvBlock(*io) for io in steps)
        )
        self.point = nn.Sequential(*(LinearBlock(*io) for io in steps))
        self.fsm = FSM(out_channels, scatter) if fsm else None

    def forward(self, feat: Any, geometry: Geometry | None = None) -> Any:
        """[N, C] -> [N, D]. Without `geometry`, it maps `Points`, or a sparse tensor of any host, to one of its type.

        A sparse tensor's voxels are then the points.
        """
        if geometry is None:
            return self._on_own_points(feat)
        check_features(self, feat, self.in_channels, len(geometry.unit.coord))
        voxels = geometry.voxels(self.grid)  # eq. 1-2
        if self.aggregate is None:
            voxel = ops.scatter(feat, voxels.rows, len(voxels.centres), "mean", self.scatter)
        else:
            voxel = self.aggregate(feat, geometry, voxels)  # eq. 3-4
        voxel = self.voxel(SparseTensor(voxel, voxels.grid)).feat if self.sparse else self._dense(voxel, voxels.grid)
        point = self.point(feat)
        if self.fsm is None:
            return point + ops.gather(voxel, voxels.rows).to(point.dtype)
        return self.fsm(point, voxel, geometry.clouds, voxels.rows)  # eq. 5-9

    def _on_own_points(self, x: Any) -> Any:
        if isinstance(x, Points):
            return Points.unchecked(x.coord, self(x.feat, Geometry(x, acc_dtype(x.feat))), x.offset)
        if not foreign.is_sparse(x):
            raise InputError("PVCLayer needs a Geometry beside plain features, or else Points or a sparse tensor")
        own, rows = foreign.adopt(x).ordered()
        out = self._on_own_points(Points.unchecked(own.coords[:, 1:].double(), own.feat, own.clouds.ptr[1:])).feat
        return foreign.with_feat(x, out if rows is None else ops.gather(out, rows))

    def _dense(self, feat: Tensor, grid: Grid) -> Tensor:  # [V, C] -> [V, D]
        box = grid.sites.box
        batch, x, y, z = grid.coords.long().clamp(min=0).unbind(1)  # a padding row holds zeros, so it adds nothing
        cells = ((batch * self.grid + x) * self.grid + y) * self.grid + z
        lattice = feat.new_zeros((box.cells, feat.shape[1])).index_add(0, cells, feat)
        return self.voxel(lattice.view(*box.shape, -1)).flatten(0, 3).index_select(0, cells)
