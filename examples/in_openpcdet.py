"""Builds our 3-D backbone from OpenPCDet's table and takes a step. Run it where `import pcdet` works."""

import torch
from pcdet.models import backbones_3d

import sparsefuse.integrations.openpcdet  # noqa: F401  the one line for OpenPCDet's tools/train.py and test.py

backbone = backbones_3d.__all__["APCFBackBone8x"](model_cfg={}, input_channels=4, grid_size=[64, 48, 40])
coords = (torch.rand(2, 40, 48, 64) < 0.005).nonzero()
batch = backbone({"voxel_features": torch.randn(len(coords), 4), "voxel_coords": coords, "batch_size": 2})
dense = batch["encoded_spconv_tensor"].dense()
dense.square().mean().backward()
print(f"A bird's-eye volume of {list(dense.shape)}")
