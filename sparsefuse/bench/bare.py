"""A config's training step with no loader and no Lightning, in a process of its own. Prints the seconds of one."""

import sys
from time import perf_counter

from sparsefuse.config import as_dict, load_config
from sparsefuse.process import set_up_process
from sparsefuse.registry import build
from sparsefuse.training.optimizers import build_optimizer
from sparsefuse.training.tasks import Task


def step_seconds(name: str, root: str, device: str, warm_up: int, steps: int) -> float:
    config = as_dict(load_config(name, {"data.root": root}))
    task = Task.of(config, build(config["data"]))
    task.load(train=True)
    samples, size = task.training_samples(config["seed"]), config["loader"]["batch_size"]
    batches = [task.preprocess.collate([samples[step * size + n] for n in range(size)]) for step in range(steps)]
    ready = [(points.to(device), label.to(device)) for points, label in batches]
    model, loss = build(config["model"]).to(device), build(config["loss"])
    optimizer = build_optimizer(config["optimizer"], model.parameters(), fused=True)
    for part in (ready[:warm_up], ready[warm_up:]):
        start = perf_counter()
        for points, label in part:
            optimizer.zero_grad()
            (value := loss(model(points), label)).backward()
            optimizer.step()
        value.item()
    return (perf_counter() - start) / (steps - warm_up)


if __name__ == "__main__":
    set_up_process()
    print(step_seconds(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5])))
