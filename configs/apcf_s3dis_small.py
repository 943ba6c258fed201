"""A narrow APCF-Net that trains on two CPU cores in minutes."""

_base_ = "apcf_s3dis.py"

model = dict(width=0.5, filters=16, samples=[512, 128, 32, 12], neighbors=[16, 16, 16, 16], dropout=0.0)
preprocess = dict(size=2.0, points=2048, features=["color", "position", "room_bounds", "local_shape"])
loader = dict(steps_per_epoch=100)
loss = dict(jaccard=4.0)
optimizer = dict(type="Muon", lr=1.5e-2, weight_decay=0.1)
evaluation = dict(overlap=0.5)
trainer = dict(max_epochs=14, check_val_every_n_epoch=14)
