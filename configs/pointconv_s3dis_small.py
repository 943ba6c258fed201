"""PointConv, given the minutes that `apcf_s3dis_small` takes."""

_base_ = "apcf_s3dis_small.py"

model = dict(type="PointConvSegmenter")
trainer = dict(max_epochs=15, check_val_every_n_epoch=15)
