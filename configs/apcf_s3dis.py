"""APCF-Net on S3DIS, with colour."""

_base_ = "apcf_scannet.py"

data = dict(type="S3DIS", root="data/s3dis", val_areas=[5])
preprocess = dict(height=5.0, align=True, spacing=0.02, features=["color", "position", "storey_height"])
augment = [
    dict(type="RandomTurnAndFlip"),
    dict(type="ColorJitter"),
    dict(type="JoinRooms", probability=0.2),
    dict(type="StackRooms", probability=0.2),
    dict(type="RandomWindow", size="${preprocess.size}", height="${preprocess.height}", points="${preprocess.points}"),
    dict(type="RandomRotate", probability=0.2),
    dict(type="RandomScale"),
    dict(type="RandomThinning", probability=0.2),
    dict(type="RandomStrayPoints", probability=0.2),
]
evaluation = dict(votes=1)
trainer = dict(max_epochs=200, check_val_every_n_epoch=20)
