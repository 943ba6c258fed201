"""PVC's local aggregation, which gathers point features onto voxel centres."""

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.structures import Geometry, Voxels


class AttentiveAggregation(nn.Module):
    """Gives each voxel the attention-weighted mean of the points nearest to its centre (PVC eq. 3-4).

    The points come from a dilated kNN search with `neighbors` results. Eq. 4 is linear before its ReLU, so its feature
    term is computed once per point and not once per neighbour.
    """

    def __init__(self, channels: int, neighbors: int = 32, dilation: int = 1) -> None:
        super().__init__()
        self.neighbors, self.dilation = neighbors, dilation
        self.feature = nn.Linear(channels, channels)
        self.position = nn.Linear(3, channels, bias=False)

    def forward(self, feat: Tensor, geometry: Geometry, voxels: Voxels) -> Tensor:  # [N, C] -> [V, C]
        neighbors = geometry.neighbors(voxels, self.neighbors, self.dilation)
        score = ops.linear(feat, self.feature.weight, self.feature.bias)
        return ops.attentive_aggregate(
            feat, score, self.position.weight, geometry.unit.coord, voxels.centres, neighbors
        )
