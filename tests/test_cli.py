import subprocess
import sys
from pathlib import Path

import pytest

from sparsefuse.cli import main

ROOT = Path(__file__).parents[1]


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


def test_imports_are_lazy():
    script = """
import sys, sparsefuse, sparsefuse.cli
assert "torch" not in sys.modules
import sparsefuse.nn, sparsefuse.models.checkpoint
print(sorted({"lightning", "spconv", "MinkowskiEngine", "torch_scatter", "omegaconf", "matplotlib"} & set(sys.modules)))
"""
    assert python("-c", script).stdout == "[]\n"


def test_loading_a_config_and_optimizing_a_model_load_no_trainer_and_no_readers():
    script = """
import sys, sparsefuse as sf
for name in ("sparsefuse_s3dis", "pvc_modelnet40", "sparsefuse_airborne_small"):
    sf.optimize(sf.build(sf.load_config(name).model))
print(sorted({"lightning", "torchmetrics", "h5py", "pyarrow", "matplotlib"} & set(sys.modules)))
"""
    assert python("-c", script).stdout == "[]\n"


def test_without_data_the_tool_says_where_to_get_it(tmp_path):
    result = python(ROOT / "tools/train.py", ROOT / "configs/pvc_sparse_s3dis.py", cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(part in line for part in ("error: S3DIS not found: 'data/s3dis'", "stanford.edu", "data.root="))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["train", "pvc_sparse_dem"], "did you mean 'pvc_sparse_demo'"),
        (["train", "pvc_sparse_demo", "--cfg-options", "seed"], "takes KEY=VALUE"),
        (
            ["train", "pvc_sparse_demo", "--cfg-options", "model.in_channels=4"],
            "model.in_channels is 4, but preprocess",
        ),
        (["train", "pvc_sparse_demo", "--cfg-options", "model.num_classes=4"], "the data has 9 classes"),
        (["train", "pvc_sparse_demo", "--cfg-options", "preprocess.features=[colour]"], "did you mean 'color'"),
        (["train", "pvc_sparse_demo", "--cfg-options", "trainer.precision=7"], "trainer.precision should be"),
        (["train", "pvc_sparse_demo", "--cfg-options", "trainer.max_step=1"], "did you mean 'trainer.max_steps'"),
        (["train", "pvc_sparse_demo", "--resume"], "holds no run"),
        (["test", "none.ckpt"], "checkpoint 'none.ckpt' does not exist"),
        (["bench", "--baselines", "none"], "'none' is not a folder"),
    ],
)
def test_mistakes_get_one_line(argv, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        main(argv)
