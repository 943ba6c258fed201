"""SparseFuseNet on ScanNet v2, whose rooms do not lie along the axes."""

_base_ = "sparsefuse_s3dis.py"

model = dict(voxel_size=0.04)
data = dict(_delete_=True, type="ScanNet", root="data/scannet")
preprocess = dict(spacing=0.02, features=["color", "elevation"])
augment = [
    dict(type=name) for name in ("RandomCrop", "RandomTurnAndFlip", "RandomRotate", "RandomScale", "ColorJitter")
]
loader = dict(batch_size=8, steps_per_epoch=150)
trainer = dict(max_epochs=400, check_val_every_n_epoch=50)
