"""The full PVC on ModelNet40, by the paper's recipe: 2,048 points, and normals alone."""

_base_ = "apcf_modelnet40.py"

model = dict(type="PVCClassifier", width=1.0, engine="auto")
preprocess = dict(points=2048)
augment = [dict(type="RandomRotate"), dict(type="RandomJitter", sigma=0.01)]
loader = dict(batch_size=16, steps_per_epoch=616)
optimizer = dict(_delete_=True, type="Adam", lr=1e-3)
schedule = dict(type="StepDecay", epochs=20, factor=0.5)
trainer = dict(max_epochs=100)
