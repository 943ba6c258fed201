"""The point-voxel convolution layer."""

from typing import Any

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.errors import InputError
from sparsefuse.nn.aggregation import AttentiveAggregation
from sparsefuse.nn.blocks import DenseConvBlock, LinearBlock, SparseConvBlock
from sparsefuse.nn.checks import check_features
from sparsefuse.nn.conv import SubmanifoldConv3d
from sparsefuse.nn.fsm import FSM
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.structures import Geometry, Grid, Points, SparseTensor, foreign
from sparsefuse.validation import PositiveInt, validated


class PVCLayer(nn.Module):
    """A point-voxel convolution: a point MLP and two voxel convolutions in parallel, fused by `FSM` (PVC section 3.1).

    Each cloud is voxelized into `grid`³ cells. A voxel's input comes from `AttentiveAggregation`, which takes
    `neighbors` and `dilation`; without `local_aggregation` it is the mean of the voxel's points. Without `fsm` the two
    branches are added. `sparse=False` convolves the whole grid with `torch.nn.Conv3d`, and needs no engine.
    """

    @validated
    def __init__(
        self,
        in_channels: PositiveInt,
        out_channels: PositiveInt,
        grid: PositiveInt = 32,
        dilation: int = 1,
        neighbors: PositiveInt = 32,
        *,
        sparse: bool = True,
        local_aggregation: bool = True,
        fsm: bool = True,
        engine: str = "auto",
        scatter: str = "auto",
    ) -> None:
        super().__init__()
        self.in_channels, self.grid, self.sparse = in_channels, grid, sparse
        self.scatter = ops.scatter_backend(scatter)
        in_widths = in_channels, out_channels
        self.aggregate = AttentiveAggregation(in_channels, neighbors, dilation) if local_aggregation else None
        self.voxel = nn.Sequential()
        for width in in_widths:
            if sparse:
                self.voxel.append(SparseConvBlock(SubmanifoldConv3d(width, out_channels, engine=engine)))
            else:
                self.voxel.append(DenseConvBlock(width, out_channels))
        self.point = nn.Sequential(*(LinearBlock(width, out_channels) for width in in_widths))
        self.fsm = FSM(out_channels, scatter) if fsm else None

    def forward(self, feat: Any, geometry: Geometry | None = None) -> Any:
        """Maps the features [N, C] of the points in `geometry` to [N, D].

        Without `geometry`, `feat` must be `Points` or a sparse tensor of sparsefuse, spconv or MinkowskiEngine, and the
        result has the same type. The voxels of a sparse tensor are treated as points.
        """
        if geometry is None:
            return self._forward_standalone(feat)
        check_features(self, feat, self.in_channels, len(geometry.unit.coord))
        voxels = geometry.voxels(self.grid)  # eq. 1-2
        if self.aggregate is None:
            voxel = ops.scatter(feat, voxels.rows, len(voxels.centres), "mean", self.scatter)
        else:
            voxel = self.aggregate(feat, geometry, voxels)  # eq. 3-4
        if self.sparse:
            voxel = self.voxel(SparseTensor(voxel, voxels.grid)).feat
        else:
            voxel = self._dense_voxel_branch(voxel, voxels.grid)
        point = self.point(feat)
        if self.fsm is None:
            return point + ops.gather(voxel, voxels.rows).to(point.dtype)
        return self.fsm(point, voxel, geometry.clouds, voxels.rows)  # eq. 5-9

    def _forward_standalone(self, x: Any) -> Any:
        if isinstance(x, Points):
            return Points.unchecked(x.coord, self(x.feat, Geometry(x, acc_dtype(x.feat))), x.offset)
        if not foreign.is_sparse(x):
            raise InputError("PVCLayer needs a Geometry beside plain features, or else Points or a sparse tensor")
        voxels, inverse = foreign.adopt(x).ordered()
        points = Points.unchecked(voxels.coords[:, 1:].double(), voxels.feat, voxels.clouds.ptr[1:])
        out = self._forward_standalone(points).feat
        return foreign.with_feat(x, out if inverse is None else ops.gather(out, inverse))

    def _dense_voxel_branch(self, feat: Tensor, grid: Grid) -> Tensor:  # [V, C] -> [V, D]
        box = grid.sites.box
        batch, x, y, z = grid.coords.long().clamp(min=0).unbind(1)  # a padding row holds zeros, so it adds nothing
        flat_index = ((batch * self.grid + x) * self.grid + y) * self.grid + z
        dense = feat.new_zeros((box.cells, feat.shape[1])).index_add(0, flat_index, feat)
        return self.voxel(dense.view(*box.shape, -1)).flatten(0, 3).index_select(0, flat_index)
