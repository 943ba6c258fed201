_base_ = "minkunet_s3dis.py"
model = dict(
    _delete_=True,
    type="SparseFuseNet",
    in_channels="auto",
    num_classes=13,
    voxel_size=0.1,
    channels=[32, 48, 64, 96],
    depths=[0, 1, 1, 1],
)
preprocess = dict(points=16000, features=["color", "elevation", "room_bounds", "local_shape"])
augment = [
    dict(type="RandomCrop", least=0.4),
    dict(type="RandomTurnAndFlip"),
    dict(type="RandomScale", low=0.9, high=1.1),
    dict(type="ColorJitter"),
]
loader = dict(batch_size=4, steps_per_epoch=100)
loss = dict(jaccard=4.0)
optimizer = dict(type="Muon", lr=8e-3)
freeze_norms = 0.3
evaluation = dict(votes=4)
trainer = dict(max_epochs=5, check_val_every_n_epoch=100)
