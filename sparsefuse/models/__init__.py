"""Whole networks. Each takes `Points` and returns a `Prediction`."""

from sparsefuse.models.apcf_net import APCFClassifier, APCFSegmenter
from sparsefuse.models.capabilities import Capabilities
from sparsefuse.models.pointconv import PointConvBackbone, PointConvClassifier, PointConvSegmenter
from sparsefuse.models.prediction import Prediction
from sparsefuse.models.pvc import PVCBackbone, PVCClassifier, PVCHead, PVCSegmenter
from sparsefuse.models.sparsefuse_net import SparseFuseNet
from sparsefuse.models.unet import SparseUNet, UNetBackbone

__all__ = [
    "APCFClassifier", "APCFSegmenter", "Capabilities",
    "PVCBackbone", "PVCClassifier", "PVCHead", "PVCSegmenter", "PointConvBackbone",
    "PointConvClassifier", "PointConvSegmenter", "Prediction", "SparseFuseNet", "SparseUNet", "UNetBackbone",
]  # fmt: skip
