"""SparseFuseNet on airborne LAS tiles, sized for two CPU cores. Start here for a data set of your own.

It reads coordinates alone, so it labels a scan in any format.
"""

model = dict(
    type="SparseFuseNet",
    in_channels="auto",
    num_classes="auto",
    voxel_size=0.6,
    channels=[24, 32, 48, 64],
    depths=[0, 1, 1, 1],
    engine="auto",
)
data = dict(
    type="LabelledScans",
    root="data/lidar",
    label="classification",
    classes=dict(ground=2, low_vegetation=3, medium_vegetation=4, high_vegetation=5, building=6),
    ignore=[0, 1],
)
preprocess = dict(
    type="Blocks",
    size=32.0,
    height=100.0,
    padding=0.0,
    spacing=0.25,
    points=100_000,
    features=["ground_height"],
    fields=[],
)
augment = [
    dict(type="RandomTurnAndFlip"),
    dict(type="RandomRotate"),
    dict(type="RandomScale"),
    dict(type="RandomThinning"),
    dict(type="RandomTerrain"),
    dict(type="RandomStrayPoints", distance=15.0),
]
loader = dict(batch_size=2, steps_per_epoch=100)
loss = dict(type="CrossEntropy", jaccard=2.0)
optimizer = dict(type="Muon", lr=1e-2, weight_decay=0.1)
schedule = dict(type="WarmupCosine")
freeze_norms = 0.3
evaluation = dict(batch_size=3, overlap=0.05)
trainer = dict(max_epochs=25, check_val_every_n_epoch=25)
