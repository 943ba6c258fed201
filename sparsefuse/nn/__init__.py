"""Layers. They move features along the neighbour tables and kernel maps that `sparsefuse.structures` computes."""

from sparsefuse.nn.aggregation import AttentiveAggregation
from sparsefuse.nn.apcf import APCF
from sparsefuse.nn.apcf_heads import PyramidClassificationHead, PyramidSegmentationHead
from sparsefuse.nn.blocks import Block, DenseConvBlock, LinearBlock, SparseConvBlock
from sparsefuse.nn.channel_attention import ChannelAttention
from sparsefuse.nn.conv import SparseConv3d, SparseConvTranspose3d, SubmanifoldConv3d
from sparsefuse.nn.encoder import SparseEncoder
from sparsefuse.nn.fsm import FSM
from sparsefuse.nn.ladders import Ladder, PointLadder, SparseLadder
from sparsefuse.nn.pointconv import PointConv, PointDeconv
from sparsefuse.nn.pool import GlobalAvgPool, GlobalMaxPool, SparseAvgPool3d, SparseMaxPool3d
from sparsefuse.nn.pvc import PVCLayer
from sparsefuse.nn.residual import ResidualBlock
from sparsefuse.nn.selection import SelectionUnit

__all__ = [
    "APCF", "FSM", "AttentiveAggregation", "Block", "ChannelAttention", "DenseConvBlock", "GlobalAvgPool",
    "GlobalMaxPool", "Ladder", "LinearBlock", "PVCLayer", "PointConv", "PointDeconv", "PointLadder",
    "PyramidClassificationHead", "PyramidSegmentationHead", "ResidualBlock", "SelectionUnit", "SparseAvgPool3d",
    "SparseConv3d", "SparseConvBlock", "SparseConvTranspose3d", "SparseEncoder", "SparseLadder", "SparseMaxPool3d",
    "SubmanifoldConv3d",
]  # fmt: skip
