"""The full PVC on ShapeNetPart, by the paper's recipe."""

_base_ = "pvc_modelnet40.py"

model = dict(type="PVCSegmenter")
data = dict(type="ShapeNetPart", root="data/shapenetpart")
augment = [dict(type="RandomJitter", sigma=0.01)]
loader = dict(steps_per_epoch=876)
evaluation = dict(batch_size=16)
trainer = dict(max_epochs=80)
