"""Builds our backbone and neck from mmdetection3d's registry and takes a step."""

import torch
from mmdet3d.registry import MODELS
from mmengine import Config

CONFIG = """
custom_imports = dict(imports=["sparsefuse.integrations.mmdet3d"])
backbone = dict(type="SparseFuseBackbone", in_channels=4, channels=[16, 32, 64], depths=[1, 1, 1])
neck = dict(type="APCFNeck", in_channels=[16, 32, 64], out_channels=96)
"""

config = Config.fromstring(CONFIG, ".py")
backbone, neck = MODELS.build(config.backbone), MODELS.build(config.neck)
coors = (torch.rand(2, 16, 16, 16) < 0.2).nonzero().int()
features = neck(backbone(torch.randn(len(coors), 4), coors))
features.square().mean().backward()
print(f"Features of {features.shape[1]} channels for the decode head")
