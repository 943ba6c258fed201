"""After `pip install examples/plugin`, run `sparsefuse train examples/plugin/config.py`."""

_base_ = "sparsefuse_airborne_small"

model = dict(voxel_size=0.2, channels=[16, 16], depths=[1, 1], block=dict(type="Bottleneck"), engine="looping")
data = dict(_delete_=True, type="Slopes")
preprocess = dict(spacing=0.0, features=["position"], fields=[])
augment = [dict(type="RandomTurnAndFlip")]
trainer = dict(max_steps=50)
