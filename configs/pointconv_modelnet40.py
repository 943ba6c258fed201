"""PointConv, the baseline of APCF-Net, on ModelNet40."""

_base_ = "apcf_modelnet40.py"

model = dict(type="PointConvClassifier")
