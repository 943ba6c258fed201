"""Points and voxels. Geometry lives here, apart from features, and is computed once for each batch."""

from sparsefuse.ops import Segments
from sparsefuse.structures.geometry import Geometry, Voxels
from sparsefuse.structures.grid import Grid, Link
from sparsefuse.structures.point_tensor import PointSet, PointTensor
from sparsefuse.structures.points import Points
from sparsefuse.structures.sites import Sites
from sparsefuse.structures.sparse_tensor import SparseTensor

__all__ = [
    "Geometry",
    "Grid",
    "Link",
    "PointSet",
    "PointTensor",
    "Points",
    "Segments",
    "Sites",
    "SparseTensor",
    "Voxels",
]
