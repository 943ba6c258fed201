"""A narrow APCF-Net that trains on two CPU cores in minutes. As in the paper, it samples an eighth of its points."""

_base_ = "apcf_s3dis.py"

model = dict(
    width=0.5,
    filters=8,
    samples=[512, 128, 32, 16],
    neighbors=[16, 16, 16, 16],
    radii=[0.15, 0.3, 0.6, 1.2],
    dropout=0.0,
)
preprocess = dict(size=3.0, spacing=0.06, points=4096, features=["color", "position", "storey_height", "local_shape"])
loader = dict(batch_size=4, steps_per_epoch=100)
loss = dict(jaccard=4.0)
optimizer = dict(_delete_=True, type="Muon", lr=1.5e-2, weight_decay=0.1)
freeze_norms = 0.3
evaluation = dict(overlap=0.5, votes=4)
trainer = dict(max_epochs=22, check_val_every_n_epoch=22)
