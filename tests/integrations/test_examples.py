import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conftest import require

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=280)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_convert_spconv():
    require("spconv")
    first, last = map(float, re.findall(r"\d+\.\d+", python(EXAMPLES / "convert_spconv.py")))
    assert last < 0.8 * first


def test_fuse_minkowski():
    require("MinkowskiEngine")
    assert python(EXAMPLES / "fuse_minkowski.py") == "SparseTensor with 20 channels\n"


@pytest.mark.parametrize(
    ("package", "script", "printed"),
    [
        ("pointcept", "in_pointcept.py", "Worker 0 had a loss of"),
        ("mmdet3d", "in_mmdet3d.py", "Features of 96 channels"),
        ("pcdet", "in_openpcdet.py", "volume of [2, 128, 2, 6, 8]"),
    ],
)
def test_in_a_framework(package, script, printed):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not on the path")
    assert printed in python(EXAMPLES / script)


def test_a_package_adds_parts_through_entry_points(tmp_path):
    source, site = shutil.copytree(EXAMPLES / "plugin", tmp_path / "plugin"), tmp_path / "site"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, source)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    python("-m", "sparsefuse", "train", source / "config.py", "--work-dir", tmp_path / "run", PYTHONPATH=path)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["oa"] > 0.9
    script = """
import sys, sparsefuse as sf
sf.build(dict(type="SparseUNet", in_channels=3, num_classes=2, encoder=[4, 4], decoder=[4], depths=[0]))
print("example_plugin" in sys.modules, type(sf.build(dict(type="PointMLP", in_channels=3, num_classes=2))).__name__)
model = sf.load(sys.argv[1])
print(type(model.encoder.stages[0][1]).__name__, *{engine.name for engine in sf.engines.engines_of(model)})
"""
    assert python("-c", script, tmp_path / "run/last.ckpt", PYTHONPATH=path) == "False PointMLP\nBottleneck looping\n"


def test_a_plugin_that_does_not_load_is_named(tmp_path, monkeypatch):
    import sparsefuse as sf

    (folder := tmp_path / "broken-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[sparsefuse.model]\nGone = not_there:Gone\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sf.InputError, match=r"the plugin 'Gone' \(not_there:Gone\) does not load: ModuleNotFoundError"):
        sf.build({"type": "Gone"})
    with pytest.raises(sf.InputError, match="did you mean 'Gone'"):
        sf.build({"type": "Gonne"})
