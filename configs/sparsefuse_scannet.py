"""SparseFuseNet on ScanNet v2."""

_base_ = "sparsefuse_s3dis.py"

model = dict(voxel_size=0.04)
data = dict(_delete_=True, type="ScanNet", root="data/scannet")
preprocess = dict(spacing=0.02)
loader = dict(batch_size=8, steps_per_epoch=150)
trainer = dict(max_epochs=400, check_val_every_n_epoch=50)
