"""A quarter-width PVC on generated rooms. It needs no download."""

_base_ = "pvc_sparse_s3dis_small.py"

model = dict(num_classes=9, width=0.25)
data = dict(_delete_=True, type="GeneratedRooms")
preprocess = dict(points=2048)
loader = dict(steps_per_epoch=75)
evaluation = dict(votes=1)
trainer = dict(max_epochs=4, check_val_every_n_epoch=2)
