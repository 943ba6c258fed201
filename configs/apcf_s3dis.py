"""APCF-Net on S3DIS, with colour."""

_base_ = "apcf_scannet.py"

data = dict(type="S3DIS", root="data/s3dis", val_areas=[5])
preprocess = dict(features=["color", "position"])
augment = [dict(type="RandomTurnAndFlip"), dict(type="RandomScale"), dict(type="ColorJitter")]
evaluation = dict(votes=1)
trainer = dict(max_epochs=200, check_val_every_n_epoch=20)
