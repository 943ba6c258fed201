"""A narrow sparse U-Net, with the recipe and the minutes of `sparsefuse_s3dis_small`."""

_base_ = "sparsefuse_s3dis_small.py"

model = dict(
    _delete_=True,
    type="SparseUNet",
    in_channels="auto",
    num_classes="auto",
    voxel_size=0.08,
    encoder=[24, 32, 64, 96],
    decoder=[24, 32, 64],
    depths=[1, 1, 1],
    engine="auto",
)
trainer = dict(max_epochs=24, check_val_every_n_epoch=24)
