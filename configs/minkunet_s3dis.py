"""A MinkUNet34C-shaped sparse U-Net in 5 cm voxels, with the recipe of `sparsefuse_s3dis`."""

_base_ = "sparsefuse_s3dis.py"

model = dict(
    _delete_=True,
    type="SparseUNet",
    in_channels="auto",
    num_classes="auto",
    voxel_size=0.05,
    encoder=[32, 32, 64, 128, 256],
    decoder=[96, 96, 128, 256],
    depths=[2, 3, 4, 6],
    engine="auto",
    scatter="auto",
)
