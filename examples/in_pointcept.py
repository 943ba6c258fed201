"""Builds PVC from Pointcept's registry and takes a step. Run it where `import pointcept` works."""

import torch
from pointcept.models.builder import build_model
from pointcept.utils.config import Config

CONFIG = """
custom_imports = dict(imports=["sparsefuse.integrations.pointcept"])
model = dict(
    type="DeepSupervisionSegmentor",
    backbone=dict(type="PVCSegmenter", in_channels=6, num_classes=13, width=0.25),
    criteria=[dict(type="CrossEntropyLoss", ignore_index=-1)],
)
"""


def step(rank: int, config: Config) -> None:
    coord = torch.rand(600, 3)
    batch = {"coord": coord, "grid_coord": (coord * 10).int(), "feat": torch.rand(600, 6)}
    batch |= {"offset": torch.tensor([200, 600]), "segment": torch.randint(-1, 13, (600,))}
    loss = build_model(config.model)(batch)["loss"]
    loss.backward()
    print(f"Worker {rank} had a loss of {loss.item():.2f}")


if __name__ == "__main__":
    torch.multiprocessing.spawn(step, (Config.fromstring(CONFIG, ".py"),))  # as Pointcept's launcher does
