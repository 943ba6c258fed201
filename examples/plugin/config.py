"""After `pip install examples/plugin`, run `sparsefuse train examples/plugin/config.py`."""

_base_ = "sparsefuse_airborne_small"

model = dict(voxel_size=0.2, channels=[16, 16], depths=[1, 1], block=dict(type="Bottleneck"), engine="looping")
data = dict(_delete_=True, type="Slopes")
preprocess = dict(features=["position"], fields=[])
trainer = dict(max_steps=30)
