"""SparseFuseNet on S3DIS: the model we recommend. A block of 12 m is nearly always the whole room."""

model = dict(
    type="SparseFuseNet",
    in_channels="auto",
    num_classes="auto",
    voxel_size=0.05,
    channels=[32, 64, 96, 128, 192],
    depths=[0, 1, 1, 2, 2],
    fsm=True,
    engine="auto",
)
data = dict(type="S3DIS", root="data/s3dis", val_areas=[5])
preprocess = dict(
    type="Blocks", size=12.0, height=8.0, align=True, padding=0.0, spacing=0.03, points=600_000, features=["color"]
)
augment = [
    dict(type="RandomTurnAndFlip"),
    dict(type="ColorJitter"),
    dict(type="JoinRooms"),
    dict(type="StackRooms"),
    dict(type="RandomRotate", probability=0.2),
    dict(type="RandomCrop", least=0.4, vertical=0.2),
    dict(type="SphereCrop", points=200_000),
    dict(type="RandomScale", low=0.9, high=1.1),
    dict(type="RandomThinning", probability=0.3),
    dict(type="RandomStrayPoints"),
]
loader = dict(batch_size=4, steps_per_epoch=100)
loss = dict(type="CrossEntropy", jaccard=4.0)
optimizer = dict(type="Muon", lr=1e-2, weight_decay=0.1)
schedule = dict(type="WarmupCosine")
freeze_norms = 0.3
evaluation = dict(batch_size=2, overlap=0.2, votes=4)
trainer = dict(max_epochs=150, check_val_every_n_epoch=25)
