"""What we write opens in PDAL and Open3D with the same points, and keeps every field."""

import struct
import subprocess

import numpy as np
import pyproj
import pytest

import sparsefuse as sf
from sparsefuse.io import Scan
from tests import downloads
from tests.conftest import require


def labelled_scan(origin, has_color=True):
    rng = np.random.default_rng(0)
    xyz = (rng.random((50, 3)) * 90).round(3) + origin if origin else rng.random((50, 3), np.float32)
    fields = {"intensity": rng.integers(2000, size=50), "prediction": rng.integers(9, size=50, dtype=np.uint8)}
    fields["confidence"] = rng.random(50, np.float32)
    return Scan(xyz, rng.integers(256, size=(50, 3)) if has_color else None, fields, crs=pyproj.CRS(32633).to_wkt())


def read_with_pdal(path, *options):
    require("pdal")
    out = path.with_name("pdal.csv")
    subprocess.run(["pdal", "translate", path, out, "--writers.text.precision=6", *options], check=True)
    return sf.io.read(out)


@pytest.mark.parametrize("origin", [None, (5e5, 5.4e6, 0)])
@pytest.mark.parametrize("has_color", [True, False])
@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".pts"])
def test_open3d(tmp_path, suffix, origin, has_color):
    require("open3d")
    import open3d

    sf.io.write(path := tmp_path / f"a{suffix}", scan := labelled_scan(origin, has_color))
    cloud = open3d.io.read_point_cloud(str(path))
    np.testing.assert_allclose(np.asarray(cloud.points), scan.xyz, rtol=0, atol=1e-7)
    assert np.array_equal((np.asarray(cloud.colors) * 255).round(), scan.rgb if has_color else np.empty((0, 3)))


@pytest.mark.parametrize("origin", [None, (5e5, 5.4e6, 0)])
@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".pts"])
def test_pdal(tmp_path, suffix, origin):
    sf.io.write(path := tmp_path / f"a{suffix}", scan := labelled_scan(origin))
    found = read_with_pdal(path)
    np.testing.assert_allclose(found.xyz, scan.xyz, rtol=0, atol=1e-5)
    assert suffix == ".pts" or np.array_equal(found.values("prediction"), scan.fields["prediction"])


def test_pdal_needs_an_option_to_see_extra_fields_before_las_1_4(tmp_path):
    downloads.terrain(count=50).write(tmp_path / "a.laz")
    sf.io.write(
        tmp_path / "b.laz", sf.io.read(tmp_path / "a.laz").with_fields({"prediction": np.full(50, 6, np.uint8)})
    )
    assert not read_with_pdal(tmp_path / "b.laz").find("prediction")
    assert set(read_with_pdal(tmp_path / "b.laz", "--readers.las.use_eb_vlr=true").values("prediction")) == {6}


def test_a_crs_survives_in_ply(tmp_path):
    sf.io.write(tmp_path / "a.ply", scan := labelled_scan(None))
    assert sf.io.read(tmp_path / "a.ply").crs == scan.crs


def test_an_ascii_pcd_keeps_its_digits_and_the_type_that_it_declared(tmp_path):
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA ascii\n"
    (tmp_path / "a.pcd").write_text(f"{header}0.0054216 0.11349 0.040749\n")
    sf.io.write(tmp_path / "b.pcd", sf.io.read(tmp_path / "a.pcd"))
    text = (tmp_path / "b.pcd").read_text()
    assert "SIZE 4 4 4\n" in text and text.endswith("DATA ascii\n0.0054216 0.11349 0.040749\n")


def test_a_compressed_pcd_holds_each_field_as_a_block_of_whole_rows(tmp_path):
    xyz, normals = np.arange(12, dtype="<f4").reshape(4, 3), np.arange(100, 108, dtype="<f4").reshape(4, 2)
    plain = xyz.T.tobytes() + normals.tobytes()
    literals = b"".join(bytes([15]) + plain[start : start + 16] for start in range(0, len(plain), 16))
    header = "FIELDS x y z pair\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nWIDTH 4\nHEIGHT 1\nPOINTS 4\n"
    sizes = struct.pack("<II", len(literals), len(plain))
    (tmp_path / "a.pcd").write_bytes(f"{header}DATA binary_compressed\n".encode() + sizes + literals)
    scan = sf.io.read(tmp_path / "a.pcd")
    assert np.array_equal(scan.xyz, xyz) and np.array_equal(scan.fields["pair"], normals)


def test_pts_has_fixed_columns_and_its_other_fields_beside_it(tmp_path):
    scan = Scan(np.eye(3), np.full((3, 3), 7), {"intensity": [5, 60_000, 0], "prediction": [2, 6, 2]})
    sf.io.write(tmp_path / "a.pts", scan)
    assert (tmp_path / "a.pts").read_text() == "3\n1 0 0 5 7 7 7\n0 1 0 2047 7 7 7\n0 0 1 0 7 7 7\n"
    fields = sf.io.read(tmp_path / "a.pts").fields
    assert (fields["intensity"].tolist(), fields["prediction"].tolist()) == ([5, 60_000, 0], [2, 6, 2])
    (tmp_path / "a.pts").write_text("1\n1 2 3\n")
    with pytest.raises(sf.InputError, match=r"has 1 points, but 'a\.pts\.fields' has fields for 3"):
        sf.io.read(tmp_path / "a.pts")
    sf.io.write(tmp_path / "a.pts", Scan(np.eye(3)))
    assert not sf.io.read(tmp_path / "a.pts").fields


@pytest.mark.parametrize("suffix", [".pcd", ".ply", ".laz", ".csv", ".xyz", ".npy", ".npz"])
def test_fields_whose_names_would_meet_are_all_kept(tmp_path, suffix):
    names = ["slope [%]", "slope [°]", "echo width", "echo_width", "v_0", "Intensity", "intensity", "rgb", "file"]
    fields = {name: np.full(3, number, np.int32) for number, name in enumerate(names)}
    sf.io.write(tmp_path / f"a{suffix}", Scan(np.eye(3), fields=fields | {"v": np.full((3, 2), [20, 21], np.int32)}))
    found = {int(values[0]) for values in sf.io.read(tmp_path / f"a{suffix}").flat_fields().values()}
    assert found == {*range(len(names)), 20, 21}


@pytest.mark.parametrize("ids", [["007", "12", "0"], ["12", "5", "00"], ["1", "2", "123456789012345678901"]])
@pytest.mark.parametrize("row", ["{1},{0},2.5,3", "{0},2.5,3,{1}"])
def test_ids_stay_as_they_were_written(tmp_path, ids, row):
    lines = [row.format("x", "id").replace("2.5,3", "y,z"), *(row.format(1.5, own) for own in ids)]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    sf.io.write(tmp_path / "b.csv", sf.io.read(tmp_path / "a.csv"))
    assert [line.split(",")[3].strip('"') for line in (tmp_path / "b.csv").read_text().split()[1:]] == ids


def test_padded_colours_and_codes_still_serve_as_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,r,g,b,classification\n1,2,3,007,010,255,02\n")
    sf.io.write(tmp_path / "a.las", sf.io.read(tmp_path / "a.csv"))
    scan = sf.io.read(tmp_path / "a.las")
    assert (scan.rgb.tolist(), scan.fields["classification"].tolist()) == ([[7, 10, 255]], [2])


@pytest.mark.parametrize("unit", [(0.3048, 0.3048), (1.0, 1200 / 3937), (np.nan, 1.0)])
@pytest.mark.parametrize("suffix", [".csv", ".xyz", ".ply"])
def test_units_are_kept(tmp_path, unit, suffix):
    sf.io.write(tmp_path / f"a{suffix}", Scan(np.eye(3), unit=unit))
    assert sf.io.read(tmp_path / f"a{suffix}").unit == pytest.approx(unit, nan_ok=True)


@pytest.mark.parametrize(("highest", "stated"), [(4095, True), (1023, False), (255, True)])
def test_e57_colour_has_its_declared_range_and_a_pose_is_read_by_name(tmp_path, highest, stated):
    require("pye57")
    from pye57 import libe57

    image = libe57.ImageFile(str(tmp_path / "a.e57"), "w")

    def structure(**children):
        node = libe57.StructureNode(image)
        for name, child in children.items():
            node.set(name, libe57.FloatNode(image, child) if isinstance(child, float) else child)
        return node

    columns = {"cartesianX": [1, 2], "cartesianY": [0, 0], "cartesianZ": [5, 5]}
    colors = {f"color{name}": [highest, highest / 5] for name in ("Red", "Green", "Blue")}
    channels = {name: libe57.IntegerNode(image, 0, 0, 65535 if stated else highest) for name in colors}
    prototype = structure(**dict.fromkeys(columns, 0.0), **channels)
    points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
    rotation = structure(x=0.0, y=0.0, z=0.5**0.5, w=0.5**0.5)
    scan = structure(points=points, pose=structure(rotation=rotation, translation=structure(z=1.0, y=0.0, x=100.0)))
    if stated:
        scan.set("colorLimits", structure(colorRedMinimum=0.0, colorRedMaximum=float(highest)))
    image.root().set("data3D", scans := libe57.VectorNode(image, True))
    scans.append(scan)
    arrays = {name: np.round(own, 0).astype(float) for name, own in (columns | colors).items()}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(image, name, array, 2, True, True))
    writer = points.writer(buffers)
    writer.write(2)
    writer.close()
    image.close()
    found = sf.io.read(tmp_path / "a.e57")
    np.testing.assert_allclose(found.xyz, [[100, 1, 6], [100, 2, 6]], atol=1e-9)
    assert found.rgb.tolist() == [[255] * 3, [51] * 3]
