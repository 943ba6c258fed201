"""Two real processes on loopback, whose gradients and statistics must equal one process's on the joined batch."""

import os
import sys
from copy import deepcopy

import torch
from torch import distributed, nn

import sparsefuse as sf
from sparsefuse.training.losses import CrossEntropy
from sparsefuse.training.norms import synchronize_norms
from tests.models.test_point_networks import SMALL
from tests.oracles import close, in_type, random_points

MODELS = {name: SMALL[name] for name in ("SparseFuseNet", "APCFSegmenter")} | {"PVCSegmenter": SMALL["PVCClassifier"]}


class OwnNorms(nn.Module):
    """A plugin that calls torch's norms itself."""

    def __init__(self):
        super().__init__()
        self.linear, self.rows = nn.Linear(3, 20), nn.BatchNorm1d(20, affine=False, momentum=None)
        self.image = nn.BatchNorm2d(5, track_running_stats=False)

    def forward(self, points):
        hidden = self.rows(self.linear(points.feat)).tanh()
        return sf.models.Prediction.single(self.image(hidden.view(-1, 5, 2, 2)).tanh().sum((2, 3)))


def cases():
    torch.manual_seed(0)
    yield OwnNorms().double(), in_type(random_points([90, 40]), torch.float64), torch.randint(-1, 5, (130,))
    for name, options in MODELS.items():
        for sizes in ([90, 40], [90, 0]):
            options = {**options, **({"dropout": 0.0} if name == "APCFSegmenter" else {})}
            model = sf.build({"type": name, "in_channels": 3, "num_classes": 5, **options}).double()
            points = random_points(sizes)
            yield (
                model,
                sf.Points(points.coord.double(), points.feat.double(), points.offset),
                torch.randint(-1, 5, (len(points),)),
            )


def work(rank, meeting):
    torch.set_num_threads(1)
    loss, work = CrossEntropy(jaccard=1.0), list(cases())
    alone = [deepcopy(model) for model, _, _ in work]
    for model, (_, points, label) in zip(alone, work, strict=True):
        loss(model(points), label).backward()
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    for expected, (model, points, label) in zip(alone, work, strict=True):
        synchronize_norms(model)
        own, shared = points.clouds.batch == rank, nn.parallel.DistributedDataParallel(model)
        loss(shared(sf.Points(points.coord[own], points.feat[own])), label[own]).backward()
        for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
            close(ours.grad, theirs.grad, 1e-6, name)
        for ours, theirs in zip(model.buffers(), expected.buffers(), strict=True):
            close(ours.double(), theirs, 1e-6)
    distributed.destroy_process_group()
    print(f"rank {rank} agrees")


if __name__ == "__main__":
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(work, (sys.argv[1],), 2)
