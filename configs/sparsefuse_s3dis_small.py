"""A narrow SparseFuseNet on coarse voxels that trains on two CPU cores in minutes."""

_base_ = "sparsefuse_s3dis.py"

model = dict(voxel_size=0.1, channels=[32, 48, 64, 96], depths=[0, 1, 1, 1])
preprocess = dict(points=16_000, spacing=0.0)
optimizer = dict(lr=1.5e-2)
evaluation = dict(votes=8)
trainer = dict(max_epochs=20, check_val_every_n_epoch=20)
