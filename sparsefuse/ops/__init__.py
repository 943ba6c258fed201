"""Functions on tensors. Each has its definition here and, where it pays, kernels in `cpu/` and in `kernels/`."""

from sparsefuse.ops.aggregate import attentive_aggregate
from sparsefuse.ops.conv import Epilogue, gather_conv
from sparsefuse.ops.dense import linear
from sparsefuse.ops.gram import segment_gram, segment_linear
from sparsefuse.ops.interpolate import interpolate
from sparsefuse.ops.knn import NeighborSearch
from sparsefuse.ops.neighborhood import Neighborhood, neighborhood
from sparsefuse.ops.norm import batch_norm
from sparsefuse.ops.pool import gather_pool
from sparsefuse.ops.reduce import gather, scatter, scatter_backend, scatter_softmax
from sparsefuse.ops.sampling import farthest_points
from sparsefuse.ops.segments import Segments, segment_gate, segment_max, segment_mean, segment_mix
from sparsefuse.ops.tables import NeighborTable
from sparsefuse.ops.voxels import cloud_corners, normalize, voxelize, voxelize_unit_cube
from sparsefuse.ops.weighted import weighted_aggregate
from sparsefuse.ops.window import Window

__all__ = [
    "Epilogue", "NeighborSearch", "NeighborTable", "Neighborhood", "Segments", "Window", "attentive_aggregate",
    "batch_norm", "cloud_corners", "farthest_points", "gather", "gather_conv", "gather_pool", "interpolate", "linear",
    "neighborhood", "normalize", "scatter", "scatter_backend", "scatter_softmax", "segment_gate", "segment_gram",
    "segment_linear", "segment_max", "segment_mean", "segment_mix", "voxelize",
    "voxelize_unit_cube", "weighted_aggregate",
]  # fmt: skip
