"""PointConv, with the recipe of `apcf_s3dis_small`. Its steps cost more, so it takes fewer."""

_base_ = "apcf_s3dis_small.py"

model = dict(type="PointConvSegmenter")
trainer = dict(max_epochs=10, check_val_every_n_epoch=10)
