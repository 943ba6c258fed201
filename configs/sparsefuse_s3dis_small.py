"""A narrow SparseFuseNet on coarse voxels that trains on two CPU cores in minutes."""

_base_ = "sparsefuse_s3dis.py"

model = dict(voxel_size=0.1, channels=[32, 48, 64, 96, 96], depths=[0, 1, 1, 1, 1])
preprocess = dict(spacing=0.08)
augment = [
    dict(type="RandomTurnAndFlip"),
    dict(type="ColorJitter"),
    dict(type="JoinRooms"),
    dict(type="StackRooms"),
    dict(type="RandomRotate", probability=0.2),
    dict(type="RandomCrop", least=0.4, vertical=0.2),
    dict(type="SphereCrop", points=30_000),
    dict(type="RandomScale", low=0.9, high=1.1),
    dict(type="RandomThinning", probability=0.3),
    dict(type="RandomStrayPoints"),
]
optimizer = dict(lr=1.5e-2)
trainer = dict(max_epochs=28, check_val_every_n_epoch=28)
