import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sparsefuse as sf
from sparsefuse.training import run
from tests.oracles import close

# A tiny PVC after three steps on generated rooms, as format 1 was first written. It must open in every release.
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1.ckpt"


def probe():
    values = torch.arange(50 * 15, dtype=torch.float64).mul(0.7).sin().view(50, 15)
    return sf.Points(values[:, :3], values[:, 3:].float())


def test_format_1_gives_the_logits_that_it_always_did():
    expected = torch.tensor(json.loads(FORMAT_1.with_suffix(".json").read_text()))
    close(sf.load(FORMAT_1)(probe()).logits[::10], expected, 1e-4)


def test_format_1_predicts_scores_and_resumes(tmp_path):
    assert sf.predict(FORMAT_1, probe().coord, rgb=torch.full((50, 3), 99)).prediction.shape == (50,)
    assert run.test(FORMAT_1, tmp_path / "test")["rooms"] == 1
    (tmp_path / "last.ckpt").write_bytes(FORMAT_1.read_bytes())
    overrides = torch.load(FORMAT_1)["sparsefuse"]["config"] | {"trainer.max_steps": 4}
    assert run.train("pvc_sparse_demo", tmp_path, resume=True, overrides=overrides)["resumed_from_step"] == 3


class LargestStorage(TorchDispatchMode):
    """The most bytes behind any tensor that an op returns in real memory."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not out.is_meta:
            self.size = max(self.size, out.untyped_storage().nbytes())
        return out


def set_model(**changes):
    return lambda stored: stored["sparsefuse"]["config"]["model"].update(changes)


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (set_model(type="this.Zen"), "unknown model 'this.Zen'"),
        (set_model(engine="this"), "unknown engine 'this'"),
        (set_model(width=1e4), "weights do not fit its model at"),
        (set_model(width=1.0), "weights do not fit its model at"),
        (set_model(grids=[2] * 20, dilations=[1] * 20), "far more layers"),
        (lambda stored: stored["sparsefuse"].pop("classes"), "is damaged: KeyError"),
        (lambda stored: stored["state_dict"].update(big=torch.zeros(1).expand(10**6, 10**6)), "larger than the file"),
    ],
)
def test_a_strangers_checkpoint_imports_and_allocates_nothing(tmp_path, tamper, message):
    stored = torch.load(FORMAT_1)
    tamper(stored)
    torch.save(stored, tmp_path / "bad.ckpt")
    with pytest.raises(sf.InputError, match=message), LargestStorage() as largest:
        sf.load(tmp_path / "bad.ckpt")
    assert "this" not in sys.modules and 0 < largest.size < FORMAT_1.stat().st_size


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "a\\${oc.env:HOME}"])
def test_a_strangers_checkpoint_does_not_read_the_environment(tmp_path, text):
    stored = torch.load(FORMAT_1)
    stored["sparsefuse"]["config"]["data"] = {"type": "S3DIS", "root": text}
    torch.save(stored, tmp_path / "a.ckpt")
    with pytest.raises(sf.InputError, match=re.escape(f"'{text}' is not a folder")):
        run.test(tmp_path / "a.ckpt")


def test_a_strangers_checkpoint_does_not_choose_where_files_go(tmp_path):
    from tests import downloads

    stored = torch.load(FORMAT_1)
    data = {"type": "S3DIS", "root": str(downloads.s3dis(tmp_path)), "cache": str(tmp_path / "theirs")}
    stored["sparsefuse"]["config"] |= {"data": data, "trainer": {"default_root_dir": str(tmp_path / "theirs")}}
    stored["sparsefuse"]["classes"] = list(sf.data.S3DIS.classes)
    set_model(num_classes=13)(stored)
    model = sf.build(stored["sparsefuse"]["config"]["model"])
    torch.save(stored | {"state_dict": model.state_dict()}, tmp_path / "a.ckpt")
    assert run.test(tmp_path / "a.ckpt")["rooms"] == 1 and not (tmp_path / "theirs").exists()
