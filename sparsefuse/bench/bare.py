"""A config's training step with no loader and no Lightning. For each line of its input it prints the seconds of one.

It runs as a script in a process of its own, on this version of the package or on another. Each line names the file
that holds the step's batch.
"""

import sys
from itertools import chain
from time import perf_counter

import torch

from sparsefuse.config import as_dict, load_config
from sparsefuse.process import set_up_process
from sparsefuse.registry import build
from sparsefuse.structures import Points
from sparsefuse.training.optimizers import build_optimizer


def time_steps(name: str, device: str, amp: bool) -> None:
    config = as_dict(load_config(name))
    first_line = sys.stdin.readline()
    config["model"]["in_channels"] = torch.load(first_line.strip())[1].shape[1]  # another version may read other inputs
    model, loss = build(config["model"]).to(device), build(config["loss"])
    optimizer = build_optimizer(config["optimizer"], model.parameters(), fused=True)
    for line in chain([first_line], sys.stdin):
        coord, feat, offset, label = torch.load(line.strip(), device)
        points, start = Points(coord, feat, offset), perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=amp):
            value = loss(model(points), label)
        value.backward()
        optimizer.step()
        value.item()
        print(perf_counter() - start, flush=True)


if __name__ == "__main__":
    set_up_process()
    time_steps(sys.argv[1], sys.argv[2], amp="--amp" in sys.argv)
