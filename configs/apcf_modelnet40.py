"""APCF-Net on ModelNet40, with the paper's input and augmentations."""

model = dict(type="APCFClassifier", in_channels="auto", num_classes="auto")
data = dict(type="ModelNet40", root="data/modelnet40")
preprocess = dict(type="Shapes", points=1024, features=["normal"])
augment = [
    dict(type="RandomScale", low=0.8, high=1.25, per_axis=True),
    dict(type="RandomShift", distance=0.1),
    dict(type="RandomDropout", share=0.2),
]
loader = dict(batch_size=32, steps_per_epoch=308)
loss = dict(type="CrossEntropy")
optimizer = dict(type="AdamW", lr=2e-3, weight_decay=0.02)
schedule = dict(type="WarmupCosine")
evaluation = dict(batch_size=32)
trainer = dict(max_epochs=250, check_val_every_n_epoch=10)
