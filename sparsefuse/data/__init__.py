"""Data sets of rooms and of shapes, and the way from either to a batch."""

from sparsefuse.data import augment, features
from sparsefuse.data.base import LabelledData
from sparsefuse.data.blocks import Blocks, TrainingBlocks
from sparsefuse.data.generated import GeneratedRooms
from sparsefuse.data.modelnet import ModelNet10, ModelNet40
from sparsefuse.data.preprocessing import Batch, Preprocessing
from sparsefuse.data.room import Room, RoomDataset
from sparsefuse.data.s3dis import S3DIS
from sparsefuse.data.sample import IGNORE, Sample
from sparsefuse.data.scannet import ScanNet
from sparsefuse.data.scans import LabelledScans
from sparsefuse.data.shapenetpart import ShapeNetPart
from sparsefuse.data.shapes import Shape, ShapeDataset, Shapes, ShapeSet, TrainingShapes

__all__ = [
    "IGNORE", "S3DIS", "Batch", "Blocks", "GeneratedRooms", "LabelledData", "LabelledScans", "ModelNet10", "ModelNet40",
    "Preprocessing", "Room", "RoomDataset", "Sample", "ScanNet", "Shape", "ShapeDataset", "ShapeNetPart", "ShapeSet",
    "Shapes", "TrainingBlocks", "TrainingShapes", "augment", "features",
]  # fmt: skip
