"""APCF-Net on ScanNet v2, as in the paper: coordinates alone, in 1.5 m columns, with five votes every 0.5 m."""

model = dict(type="APCFSegmenter", in_channels="auto", num_classes="auto")
data = dict(type="ScanNet", root="data/scannet")
preprocess = dict(type="Blocks", size=1.5, padding=0.0, points=8192, features=["position"])
augment = [dict(type="RandomRotate")]
loader = dict(batch_size=8, steps_per_epoch=150)
loss = dict(type="CrossEntropy")
optimizer = dict(type="AdamW", lr=2e-3, weight_decay=0.02)
schedule = dict(type="WarmupCosine")
evaluation = dict(batch_size=16, overlap=2 / 3, votes=5)
trainer = dict(max_epochs=600, check_val_every_n_epoch=100)
