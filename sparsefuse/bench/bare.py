"""A config's training step with no loader and no Lightning. For each line of its input it prints the seconds of one.

It runs as a script in a process of its own, on this version of the package or on another.
"""

import sys
from collections.abc import Iterator
from itertools import count
from time import perf_counter

import torch

from sparsefuse.config import as_dict, load_config
from sparsefuse.process import set_up_process
from sparsefuse.registry import build
from sparsefuse.training.optimizers import build_optimizer
from sparsefuse.training.tasks import Task


def step_seconds(name: str, root: str, device: str, amp: bool) -> Iterator[float]:
    config = as_dict(load_config(name, {"data.root": root}))
    task = Task.of(config, build(config["data"]))
    task.load(train=True)
    samples, size = task.training_samples(config["seed"]), config["loader"]["batch_size"]
    model, loss = build(config["model"]).to(device), build(config["loss"])
    optimizer = build_optimizer(config["optimizer"], model.parameters(), fused=True)
    for step in count():
        points, label = task.preprocess.collate([samples[step * size + n] for n in range(size)])
        points, label, start = points.to(device), label.to(device), perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=amp):
            value = loss(model(points), label)
        value.backward()
        optimizer.step()
        value.item()
        yield perf_counter() - start


if __name__ == "__main__":
    set_up_process()
    steps = step_seconds(sys.argv[1], sys.argv[2], sys.argv[3], amp="--amp" in sys.argv)
    for _, seconds in zip(sys.stdin, steps, strict=False):
        print(seconds, flush=True)
