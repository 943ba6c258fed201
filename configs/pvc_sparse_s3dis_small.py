"""A narrow PVC that trains on two CPU cores in minutes."""

_base_ = "pvc_sparse_s3dis.py"

model = dict(in_channels="auto", width=0.375, neighbors=16)
preprocess = dict(
    height=5.0, align=True, spacing=0.04, points=4096, features=["color", "position", "storey_height", "local_shape"]
)
augment = [
    dict(type="RandomTurnAndFlip"),
    dict(type="ColorJitter"),
    dict(type="JoinRooms", probability=0.2),
    dict(type="StackRooms", probability=0.2),
    dict(type="RandomWindow", size=3.0, height="${preprocess.height}", points="${preprocess.points}"),
    dict(type="RandomRotate", probability=0.2),
    dict(type="RandomScale"),
    dict(type="RandomThinning", probability=0.2),
    dict(type="RandomStrayPoints", probability=0.2),
]
loader = dict(batch_size=4, steps_per_epoch=100)
loss = dict(jaccard=4.0)
optimizer = dict(type="Muon", lr=1.5e-2, weight_decay=0.1)
schedule = dict(_delete_=True, type="WarmupCosine")
freeze_norms = 0.3
evaluation = dict(overlap=0.5, votes=4)
trainer = dict(max_epochs=20, check_val_every_n_epoch=20)
