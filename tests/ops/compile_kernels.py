"""Builds every kernel for a GPU that need not be there: `python -m tests.ops.compile_kernels 80`.

The package's own launchers run on CPU tensors, against a stand-in driver that names the target. So each kernel is
compiled with the very constants, types and alignments that it gets in use. Prints what was built as JSON.
"""

import json
import pkgutil
import sys
from importlib import import_module

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import sparsefuse as sf
from sparsefuse import ops
from sparsefuse.models import APCFClassifier, PVCSegmenter
from sparsefuse.ops import kernels
from tests.conftest import use_backend
from tests.oracles import random_coords, random_points


class Driver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def exercise(scale):
    """Reaches every kernel. The values are meaningless, since nothing runs."""
    points = random_points([300 * scale, 211 * scale])
    pvc = PVCSegmenter(3, 13, width=2, grids=(8,), dilations=(2,))
    with torch.autocast("cpu", torch.bfloat16):
        pvc(points).heads.sum().backward()
    sf.optimize(pvc, torch.float16).model(sf.Points(points.coord.double(), points.feat))

    with torch.autocast("cpu", torch.bfloat16):
        APCFClassifier(3, 5, width=0.25, samples=(16 * scale, 8, 1), neighbors=(16, 64, 16))(
            points
        ).heads.sum().backward()

    feat = torch.randn(len(points), 32, requires_grad=True)
    ops.segment_gram(feat, None, points.clouds).sum().backward()
    coords = random_coords(len(points), 16) * 100  # searched for, not looked up
    x = sf.SparseTensor(feat, sf.structures.Grid(sf.structures.Sites(coords), distinct=True))
    sf.nn.ResidualBlock(32, 32)(x).feat.sum().backward()
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        sf.nn.SubmanifoldConv3d(32, 8, (5, 5, 7))(x)
        patch.setattr("sparsefuse.ops.conv._SORTED_WORK", 0)
        sf.nn.SubmanifoldConv3d(32, 32).half()(x.with_feat(feat.half()), residual=feat, relu=True)


def compile_only(capability):
    """From here on a launch compiles its kernel and runs nothing. Returns the growing record of what was built."""
    triton.runtime.driver.set_active(Driver(capability))
    patch, built, run = pytest.MonkeyPatch(), {}, triton.JITFunction.run

    def build(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        built[kernel.hash] = f"{function.__module__}.{function.__name__}", kernel

    use_backend(patch, "triton")
    patch.setattr(triton.JITFunction, "run", build)
    patch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    patch.setattr(torch, "empty_like", torch.zeros_like)
    return built


def main(capability):
    built = compile_only(capability)
    exercise(1)
    first = len(built)
    exercise(3)
    modules = [import_module(module.name) for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    report = {
        "defined": [
            f"{module.__name__}.{name}" for module in modules for name in vars(module) if name.endswith("_kernel")
        ],
        "built": [[name, len(kernel.asm["cubin"]), kernel.metadata.shared] for name, kernel in built.values()],
        "first": first,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
