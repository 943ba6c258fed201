"""The CPU kernels as a library's: threads, forks, other processors, and the cache of compiled code."""

import multiprocessing
import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsefuse as sf
from sparsefuse.models import APCFSegmenter, PVCSegmenter, SparseFuseNet
from sparsefuse.ops.cpu import runtime
from sparsefuse.ops.cpu.threads import parallel_map
from tests.oracles import close, random_coords, random_points

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _threads_restored(two_threads):
    pass


def block_results(dtype=torch.float32):
    """The output and every gradient of a residual block, on enough rows for many tasks."""
    generator = torch.Generator().manual_seed(0)
    cells = torch.randint(24, (6000, 4), generator=generator) // torch.tensor([12, 1, 1, 1])
    block, feat = sf.nn.ResidualBlock(20, 70), torch.randn(6000, 20, generator=generator).requires_grad_()
    for parameter in block.parameters():
        parameter.data.normal_(generator=generator)
    out = block(sf.SparseTensor(feat.to(dtype), cells)).feat
    return [out.detach(), *torch.autograd.grad(out, [feat, *block.parameters()], out.detach())]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_same_bits_on_any_number_of_threads(dtype):
    expected = block_results(dtype)
    for threads in (1, 3, 7):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, block_results(dtype), expected))


@pytest.mark.parametrize("kind", [SparseFuseNet, PVCSegmenter, APCFSegmenter])
def test_a_networks_logits_are_the_same_on_any_number_of_threads(kind):
    model = sf.optimize(
        kind(3, 5, **({"channels": [8, 24], "depths": [0, 1]} if kind is SparseFuseNet else {"width": 0.25}))
    )
    points = random_points([5000, 1200])
    expected = model(points).logits
    torch.set_num_threads(1)
    assert torch.equal(model(points).logits, expected)


@runtime.Kernel
def _note_threads(task, noted, wait):
    total = 0.0
    for step in range(wait):
        total += np.sqrt(total + step)
    noted[task.id] = task.thread + (total < 0)


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_use_torchs_count_of_threads(threads, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(runtime, "GOMP_PARALLEL", None)
    torch.set_num_threads(threads)
    _note_threads[300, 1](noted := np.full(300, -1), 100_000)
    assert set(noted) == set(range(threads))


def test_calls_from_several_threads():
    expected = block_results()
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: block_results(), range(6)):
            assert all(map(torch.equal, results, expected))


def _send_output(connection):
    connection.send(block_results()[0].numpy())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_process_that_is_forked_after_kernels_have_run():
    expected, (ours, theirs) = block_results()[0], multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_output, args=(theirs,), daemon=True)
    child.start()
    assert ours.poll(60), "the child hangs"
    assert np.array_equal(ours.recv(), expected.numpy())
    child.join()


def test_jobs_side_by_side_keep_their_order_and_share_the_threads():
    torch.set_num_threads(4)
    together = threading.Barrier(2, timeout=30)

    def job(number):
        together.wait()
        return number, torch.get_num_threads()

    assert list(parallel_map(job, range(10), 2)) == [(number, 2) for number in range(10)]
    assert list(parallel_map(lambda _: torch.get_num_threads(), [0], 2)) == [4]
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda number: 1 / number, range(-3, 50), 4))
    assert torch.get_num_threads() == 4


def python(*words, **environment):
    result = subprocess.run(
        [sys.executable, *words], env={**os.environ, **environment}, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these builds are x86's")
@pytest.mark.parametrize(("name", "features", "lanes"), [("haswell", "+avx,+avx2,+fma", 8), ("generic", "", 4)])
def test_the_builds_for_narrower_processors(name, features, lanes):
    if lanes == 8 and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    processor = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    script = "from sparsefuse.ops.cpu.simd import *; print(LANES, HAS_BFLOAT16_DOT)"
    assert python("-c", script, **processor).stdout.split() == [str(lanes), "False"]
    files = [f"tests/ops/test_{name}.py" for name in ("cpu_kernels", "features", "points")]
    python(
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        *files,
        "tests/data/test_kernels.py",
        "-k",
        "not triton and not torch-",
        **processor,
    )


SORT = (
    "import torch; from sparsefuse.ops.keys import sort_keys; print(sort_keys(torch.tensor([2, 0, 1]), 2)[1].tolist())"
)


def test_the_first_compile_says_so_and_is_kept(tmp_path):
    first, second = (python("-c", SORT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "[1, 2, 0]\n"
    assert "Compiling kernels" in first.stderr and "Compiling" not in second.stderr


def test_an_install_with_nowhere_to_write(tmp_path):
    """Files stand where the folders would go, which stops root too."""
    package, blocked = tmp_path / "sparsefuse", tmp_path / "blocked"
    for file in (ROOT / "sparsefuse").rglob("*.py"):
        (copy := package / file.relative_to(ROOT / "sparsefuse")).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())
    blocked.touch(), (package / "ops/cpu/__pycache__").touch()
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {SORT}"
    result = python("-c", script, **dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked)))
    assert result.stdout == "[1, 2, 0]\n" and "Compiling" in result.stderr
    assert not list(tmp_path.rglob("*.nbi"))


CHANGES = {
    "a fused optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step(),
    "a load": lambda layer: layer.load_state_dict({"weight": torch.randn_like(layer.weight)}),
    "a write through .data": lambda layer: layer.weight.data.view(-1).normal_(),
    "a flat vector": lambda layer: torch.nn.utils.vector_to_parameters(
        torch.randn(layer.weight.numel()), [layer.weight]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_contiguous_and_never_stale(engine, change):
    layer, fresh = (sf.nn.SubmanifoldConv3d(5, 7, engine=name) for name in (engine, "native"))
    x = sf.SparseTensor(torch.randn(200, 5), random_coords(200, 6))
    layer(x).feat.sum().backward()
    assert layer.weight.is_contiguous() and layer.weight.grad.is_contiguous()
    with torch.no_grad():
        before = layer(x).feat
        CHANGES[change](layer)
        fresh.double().load_state_dict(layer.state_dict())
        close(layer(x).feat, fresh(x.with_feat(x.feat.double())).feat)
        assert not torch.allclose(layer(x).feat, before)


def test_an_optimized_copy_follows_a_load(engine):
    with torch.inference_mode():
        first, second = (sf.optimize(SparseFuseNet(3, 5, 0.2, [8, 16], [0, 1], engine=engine)) for _ in range(2))
        points = random_points([500])
        expected = second(points).logits
        assert not torch.allclose(first(points).logits, expected)
        first.load_state_dict(second.state_dict())
        close(first(points).logits, expected)
