"""A 3-D backbone with APCF for OpenPCDet: import this module, and set `BACKBONE_3D.NAME: APCFBackBone8x`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pcdet.models import backbones_3d
from pcdet.utils.spconv_utils import spconv
from torch import nn

from sparsefuse.errors import InputError
from sparsefuse.nn import APCF, ResidualBlock, SparseConv3d, SparseConvBlock, SparseLadder, SubmanifoldConv3d
from sparsefuse.structures import SparseTensor


class APCFBackBone8x(nn.Module):
    """A drop-in replacement for `VoxelBackBone8x`, with the same output indices, shapes, strides and widths.

    Axes are (batch, z, y, x). `model_cfg` may hold `CHANNELS`, `OUT_CHANNELS`, `ENGINE`, `last_pad`, and keyword
    arguments for `APCF` under `APCF`.
    """

    def __init__(self, model_cfg: Mapping[str, Any], input_channels: int, grid_size: Sequence[int], **_: Any) -> None:
        super().__init__()
        widths, engine = list(model_cfg.get("CHANNELS", (16, 32, 64, 64))), model_cfg.get("ENGINE", "auto")
        if len(widths) != 4:
            raise InputError(f"CHANNELS must hold the widths of four levels, not {widths}")
        self.model_cfg, self.num_point_features = model_cfg, model_cfg.get("OUT_CHANNELS", 128)
        self.sparse_shape = [int(grid_size[2]) + 1, int(grid_size[1]), int(grid_size[0])]
        self.backbone_channels = {f"x_conv{level}": width for level, width in enumerate(widths, 1)}
        self.stem = SparseConvBlock(SubmanifoldConv3d(input_channels, widths[0], engine=engine))
        self.blocks = nn.ModuleList(ResidualBlock(width, width, engine) for width in widths)
        self.down = nn.ModuleList(
            SparseConvBlock(SparseConv3d(fine, coarse, 3, 2, padding, engine=engine))
            for fine, coarse, padding in zip(widths, widths[1:], ((1, 1, 1), (1, 1, 1), (0, 1, 1)), strict=False)
        )
        self.apcf = APCF(widths, SparseLadder(engine=engine), **model_cfg.get("APCF", {}))
        window = {"kernel_size": (3, 1, 1), "stride": (2, 1, 1), "padding": model_cfg.get("last_pad", 0)}
        self.out = SparseConvBlock(SparseConv3d(widths[-1], self.num_point_features, **window, engine=engine))

    def forward(self, batch_dict: dict[str, Any]) -> dict[str, Any]:
        x = SparseTensor(batch_dict["voxel_features"], batch_dict["voxel_coords"].int())
        pyramid, shapes = [self.blocks[0](self.stem(x))], [self.sparse_shape]
        for down, block in zip(self.down, self.blocks[1:], strict=True):
            x, shape = _strided(down, pyramid[-1], shapes[-1])
            pyramid.append(block(x))
            shapes.append(shape)
        levels = list(zip(self.apcf(pyramid), shapes, strict=True))
        levels.append(_strided(self.out, *levels[-1]))
        *multi_scale, encoded = (
            spconv.SparseConvTensor(x.feat, x.coords.int(), shape, batch_dict["batch_size"]) for x, shape in levels
        )
        batch_dict.update(
            encoded_spconv_tensor=encoded,
            encoded_spconv_tensor_stride=8,
            multi_scale_3d_features=dict(zip(self.backbone_channels, multi_scale, strict=True)),
            multi_scale_3d_strides={name: 2**level for level, name in enumerate(self.backbone_channels)},
        )
        return batch_dict


def _strided(block: Any, x: SparseTensor, shape: list[int]) -> tuple[SparseTensor, list[int]]:
    """Runs a strided block onto the output indices that spconv would give. Returns the result and its shape."""
    shape = block.op.window.output_shape(shape)
    grid = x.grid.coarser(block.op.window, "touched").within(shape)
    return block(x, SparseTensor(x.feat.new_empty((len(grid.coords), 0)), grid)), shape


backbones_3d.__all__[APCFBackBone8x.__name__] = APCFBackBone8x
