"""A narrow PVC that learns ModelNet10 on two CPU cores in minutes, from coordinates alone."""

_base_ = "apcf_modelnet10_small.py"

model = dict(
    _delete_=True,
    type="PVCClassifier",
    in_channels="auto",
    num_classes="auto",
    width=0.25,
    grids=[8, 6, 4, 2],
    dilations=[1, 1, 2, 4],
    neighbors=8,
    engine="auto",
)
