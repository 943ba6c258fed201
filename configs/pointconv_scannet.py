"""PointConv, the baseline of APCF-Net, on ScanNet v2."""

_base_ = "apcf_scannet.py"

model = dict(type="PointConvSegmenter")
