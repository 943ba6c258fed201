"""A narrow APCF-Net that learns ModelNet10 on two CPU cores in minutes, from coordinates alone."""

_base_ = "apcf_modelnet40.py"

model = dict(width=0.25, filters=8, samples=[128, 32, 1], neighbors=[16, 16, 32], radii=[0.15, 0.3, 0.6], dropout=0.2)
data = dict(type="ModelNet10", root="data/modelnet10")
preprocess = dict(points=512, features=["position"])
augment = [dict(type="RandomScale", low=0.9, high=1.1, per_axis=True), dict(type="RandomShift", distance=0.05)]
loader = dict(steps_per_epoch=125)
loss = dict(smoothing=0.1)
optimizer = dict(lr=4e-3, weight_decay=0.05)
evaluation = dict(votes=3)
trainer = dict(max_epochs=8, check_val_every_n_epoch=4)
