"""Fixtures that choose where code runs.

`device` is the CPU, and each GPU test runs on CUDA too where there is one. `path` adds Triton's interpreter, which
runs the GPU's kernels and padded shapes on CPU tensors.
"""

import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsefuse.ops import dispatch
from sparsefuse.registry import lookup

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def require(package):
    """Skips a test whose package is absent, except in CI, which must have them all."""
    if find_spec(package) is None:
        (pytest.fail if os.environ.get("SPARSEFUSE_REQUIRE_ALL") else pytest.skip)(f"{package} is not installed")


def use_kernels_on_cpu(monkeypatch):
    original = dispatch.uses_kernels
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("sparsefuse.") and vars(module).get("uses_kernels") is original:
            monkeypatch.setattr(module, "uses_kernels", lambda tensor: tensor.dtype != torch.float64)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setenv("SPARSEFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def two_threads():
    """For what only goes wrong, or only runs, on more than one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def kernels(monkeypatch):
    """The device on which ops run as Triton kernels. Fresh buffers hold NaN, so a row left unwritten shows."""
    require("triton")
    import sparsefuse.inference  # noqa: F401  every module that asks `uses_kernels` must be loaded to be patched

    if HAS_GPU:
        return torch.device("cuda")
    use_kernels_on_cpu(monkeypatch)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        out = new_empty(*args, **kwargs)
        return out.fill_(float("nan") if out.is_floating_point() else 99)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return torch.device("cpu")


@pytest.fixture(params=["portable", "kernels"])
def path(request):
    return torch.device("cpu") if request.param == "portable" else request.getfixturevalue("kernels")


@pytest.fixture(params=["native", "spconv", "minkowski"])
def engine(request):
    engine = lookup(request.param, "engine")()
    require(engine.package)
    for name in {"device", "kernels"} & set(request.fixturenames):
        if not engine.runs_on(request.getfixturevalue(name)):
            pytest.skip(f"{engine.name} is not built for a GPU")
    return engine.name
