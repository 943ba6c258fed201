import json

import pytest
import torch

from sparsefuse import ops
from sparsefuse.cli import main
from tests import downloads

BASELINE = """
import torch

class Network(torch.nn.Linear):
    def __init__(self, sparse):
        super().__init__(6, 13)

    def forward(self, xyz, feat):
        assert xyz.shape[1:] == (64, 3)
        return super().forward(feat)
"""


@pytest.mark.parametrize("case", ["PVC inference", "PVC training"])
def test_bench_takes_baselines_from_a_folder(case, tmp_path):
    (tmp_path / "my_pvc.py").write_text(BASELINE)
    out = tmp_path / "rows.json"
    main(
        ["bench", "--only", case, "--points", "64", "--repeats", "1", "--baselines", str(tmp_path), "--json", str(out)]
    )
    ours, *_, peer = json.loads(out.read_text())["rows"]
    assert peer["name"].startswith("my_pvc")
    assert ours["speedup"] == pytest.approx(peer["ms"] / ours["ms"])


@pytest.fixture
def bench(tmp_path):
    """On a small scan of the user's own."""
    downloads.terrain(count=1500).write(tmp_path / "scan.laz")

    def run(case, *options):
        own = ["--data", tmp_path / "scan.laz", "--json", tmp_path / "rows.json", "--points", 64, "--repeats", 1]
        main(["bench", "--only", case, "--device", "cpu", *map(str, [*own, *options])])
        return json.loads((tmp_path / "rows.json").read_text())["rows"]

    return run


@pytest.mark.parametrize(
    "case",
    [
        "1 room × 32",
        "Down and up forward, 1 room",
        "Scatter cloud",
        "8 × 64 points",
        "32 × 72",
        "Scaling SparseFuseNet inf",
    ],
)
def test_every_installed_peer_is_checked_and_timed(bench, case):
    rows = bench(case)
    assert [row.get("error") for row in rows] == [None] * len(rows)
    assert all(row["ms"] > row["floor_ms"] > 0 for row in rows)
    assert all(row["wrong_rows"] == 0 for row in rows if row["name"] not in ("spconv", "plain torch", "fpsample"))


def test_a_wrong_result_is_not_timed(bench, tmp_path, monkeypatch):
    interpolate = ops.interpolate
    monkeypatch.setattr(ops, "interpolate", lambda *args: interpolate(*args).index_fill(0, torch.tensor(5), 9))
    with pytest.raises(SystemExit, match="differ from their oracle, and were not timed: sparsefuse in 'Interpolation"):
        bench("Interpolation forward, 32 ×", "--plot", tmp_path / "plot.png")
    ours, peer = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert ours["wrong_rows"] == 1 / 32 and "ms" not in ours and peer["ms"] > 0


def test_commands_and_the_plot(bench, tmp_path):
    help_row, ours, peer = bench("help|Caching", "--plot", tmp_path / "plot.png")
    assert help_row["ms"] > 0 and ours["speedup"] == pytest.approx(peer["ms"] / ours["ms"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
