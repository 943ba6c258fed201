import pickle

import h5py
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import sparsefuse as sf
from sparsefuse.data import ModelNet10, ModelNet40, ShapeNetPart, Shapes, TrainingSamples
from sparsefuse.models.checkpoint import read_checkpoint
from sparsefuse.training import run
from tests import downloads


def categories(shapes):
    return [shape.category[0] for shape in shapes]


def test_meshes_of_any_size_are_sampled_by_area_with_their_normals(tmp_path):
    data = ModelNet40(downloads.modelnet(tmp_path), points=3000)
    shapes = data.shapes("train")
    assert [data.classes[category] for category in categories(shapes)] == ["bed", "bed", "chair", "chair"]
    for number in (0, 1):
        coord, normal = shapes[number].coord, shapes[number].normal
        assert np.linalg.norm(coord, axis=1).max() == pytest.approx(1) and abs(coord.mean(0)).max() < 1e-5
        assert np.ptp(coord, axis=0) / np.ptp(coord[:, 0]) == pytest.approx([1, 1, 0.2], abs=0.01)
        assert (abs(normal).sum(1) == 1).all() and ((coord * normal).sum(1) > 0.1).all()
        assert abs(normal[:, 2]).mean(dtype=float) == pytest.approx(8 / 11.2, abs=0.03)
    assert "6 of the 2468 official" in data.coverage(len(data.shapes("val")))


def test_resampled_text_serves_both_sets(tmp_path):
    rows = np.c_[np.random.default_rng(0).random((30, 3)), np.tile([0, 0.6, 0.8], (30, 1))]
    for name in ("night_stand_0001", "xbox_0002"):
        np.savetxt(downloads.made(tmp_path / name[:-5] / f"{name}.txt"), rows, "%.6f", ",")
    (tmp_path / "modelnet40_test.txt").write_text("night_stand_0001\nxbox_0002\n")
    (tmp_path / "modelnet10_test.txt").write_text("night_stand_0001\n")
    assert categories(ModelNet40(tmp_path).shapes("val")) == [23, 39]
    shapes = ModelNet10(tmp_path, points=20).shapes("val")
    assert (categories(shapes), len(shapes[0])) == ([6], 20)
    np.testing.assert_allclose(shapes[0].normal, [[0, -0.8, 0.6]] * 20, atol=1e-3)


def write_tables(root, is_y_up):
    """Tops on four legs, in HDF5."""
    rng = np.random.default_rng(0)
    coord = rng.uniform(-1, 1, (4, 400, 3)) * [1, 0.6, 0]
    coord[:, 300:] = np.dstack([rng.choice([-1, 1], (4, 100, 2)) * [1, 0.6], -rng.random((4, 100))])
    root.mkdir()
    for split in ("train", "test"):
        with h5py.File(root / f"{split}.h5", "w") as file:
            file["data"] = (
                Rotation.from_euler("x", -90 * is_y_up, degrees=True).apply(coord.reshape(-1, 3)).reshape(4, -1, 3)
            )
            file["label"] = [ModelNet10.classes.index("table")] * 4
    return root


def test_copies_with_y_up_and_with_z_up_give_the_same_shapes(tmp_path):
    z_up, y_up = (ModelNet10(write_tables(tmp_path / name, name == "y")).shapes("val") for name in "zy")
    for one, other in zip(z_up, pickle.loads(pickle.dumps(y_up)), strict=True):
        np.testing.assert_allclose(one.coord, other.coord, atol=1e-6)
        assert np.ptp(one.coord[:300, 2]) < 1e-6 < one.coord[0, 2]


def test_a_checkpoint_that_trained_on_the_files_own_axes_keeps_them(tmp_path):
    changes = {"data.root": write_tables(tmp_path / "y", True), "trainer.max_steps": 1, "trainer.limit_val_batches": 0}
    run.train("pvc_modelnet10_small", tmp_path / "run", overrides={**changes, "loader.batch_size": 2})
    stored = torch.load(tmp_path / "run/last.ckpt")
    del stored["sparsefuse"]["turns_shapes_upright"]
    torch.save(stored, tmp_path / "earlier.ckpt")
    for file, up in (("run/last.ckpt", 2), ("earlier.ckpt", 1)):
        shape = sf.build(read_checkpoint(tmp_path / file).config["data"]).shapes("val")[0]
        assert np.ptp(shape.coord[:300], axis=0).argmin() == up


def test_hdf5_labels_count_in_the_files_own_list(tmp_path):
    data = ModelNet10(downloads.modelnet_tables(tmp_path))
    assert [data.classes[category] for category in categories(data.shapes("val"))] == ["chair", "bed", "bed"]
    with pytest.raises(sf.InputError, match="unknown ModelNet10 class 'xbox'"):
        ModelNet10(downloads.modelnet_tables(tmp_path, ["bed", "xbox"])).shapes("val")
    with pytest.raises(sf.InputError, match=r"test0\.h5' has the label 1, outside 0-0"):
        ModelNet10(downloads.modelnet_tables(tmp_path, ["bed"])).shapes("val")


@pytest.mark.parametrize(
    ("config", "write", "changes"),
    [
        ("pvc_modelnet40", downloads.modelnet_tables, {"model.width": 0.125}),
        ("pvc_sparse_s3dis", downloads.s3dis, {"preprocess.features": ["normal"], "model.width": 0.125}),
    ],
)
def test_a_config_that_needs_normals_says_so(tmp_path, config, write, changes):
    with pytest.raises(sf.InputError, match=r"needs normals \(nx, ny and nz\), which (shape|room) "):
        run.train(config, tmp_path / "run", overrides={"data.root": write(tmp_path), **changes})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (downloads.box_mesh([1, 1, 1])[:-21], "cut off"),
        (downloads.box_mesh([0, 0, 1]), "no area"),
        ("solid", "does not start with 'OFF'"),
    ],
    ids=["cut", "flat", "other"],
)
def test_a_broken_mesh_is_named(tmp_path, text, message):
    (downloads.modelnet(tmp_path) / "ModelNet/bed/test/bed_0002.off").write_text(text)
    with pytest.raises(sf.InputError, match=rf"bed_0002\.off.*{message}"):
        ModelNet40(tmp_path).shapes("val")


def test_each_pass_holds_every_shape_once(tmp_path):
    shapes = ModelNet40(downloads.modelnet(tmp_path), points=50).shapes("val")
    samples = pickle.loads(pickle.dumps(TrainingSamples(shapes, Shapes(99), [], 0)))
    firsts = [float(samples[index].coord[:, 0].max()) for index in range(12)]
    assert len(set(firsts)) == 6 and sorted(firsts[:6]) == sorted(firsts[6:]) and firsts[:6] != firsts[6:]


def test_shapenetpart(tmp_path):
    data = ShapeNetPart(downloads.shapenetpart(tmp_path))
    assert (len(data.classes), data.parts["skateboard"], data.parts["table"]) == (50, range(44, 47), range(47, 50))
    assert categories(data.shapes("train")) == [14, 15]
    single = data.shapes("val")[2]
    assert len(single) == 62 and set(single["label"]) == {47} and (single["normal"] == [0, 1, 0]).all()
    np.savetxt(tmp_path / "04379243/test1.txt", [[0, 0, 0, 0, 0, 1, 3]])
    with pytest.raises(sf.InputError, match=r"test1\.txt' has the part 3.*a table has \[47, 48, 49\]"):
        data.shapes("val")
