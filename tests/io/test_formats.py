import os
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

import sparsefuse as sf
from sparsefuse.cli import main
from sparsefuse.io import Scan
from sparsefuse.io.files import format_of, read_chunks
from sparsefuse.io.format import Chunking
from tests import downloads
from tests.conftest import require

WRITTEN = [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".csv", ".txt", ".xyz", ".pts"]


def random_scan(count=200):
    rng = np.random.default_rng(0)
    fields = {"intensity": rng.random(count), "Classification": rng.integers(40, size=count)}
    fields["prediction"] = rng.integers(-1, 40, count, np.int16)
    return Scan((rng.random((count, 3)) * 90 + [5e5, 5.4e6, 0]).round(3), rng.integers(256, size=(count, 3)), fields)


@pytest.mark.parametrize("suffix", WRITTEN)
def test_what_is_written_reads_back(tmp_path, suffix):
    scan = random_scan()
    sf.io.write(tmp_path / f"a{suffix.upper()}", scan)
    back = sf.io.read(tmp_path / f"a{suffix.upper()}")
    np.testing.assert_allclose(back.xyz, scan.xyz, rtol=0, atol=1e-8 if suffix in (".las", ".laz") else 0)
    assert np.array_equal(back.rgb, scan.rgb) and set(os.listdir(tmp_path)) - {"a.PTS.fields"} == {f"a{suffix.upper()}"}
    for name, values in scan.fields.items():
        assert np.array_equal(back.values(back.find(f"original_{name}") or name), values)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".pts"])
def test_missing_empty_and_cut_off_files(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    with pytest.raises(sf.InputError, match=rf"a\{suffix}' does not exist"):
        sf.io.read(path)
    sf.io.write(path, random_scan())
    whole = path.read_bytes()
    for size in (len(whole) - 99, len(whole) // 2, 60, 0):
        path.write_bytes(whole[:size])
        with pytest.raises(sf.InputError, match=rf"a\{suffix}'.*(cut off|is empty|at least x)"):
            sf.io.read(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a.las").write_text("old")
    with pytest.raises(sf.InputError, match="LAS cannot hold the text in the field 'code'"):
        sf.io.write(tmp_path / "a.las", Scan(np.zeros((1, 3)), fields={"code": ["oak"]}))
    assert os.listdir(tmp_path) == ["a.las"] and (tmp_path / "a.las").read_text() == "old"


@pytest.mark.parametrize(
    ("stored", "expected"), [([9, 200, 255], [9, 200, 255]), ([9, 200, 65535], [0, 0, 255]), ([0] * 3, None)]
)
def test_las_colour_has_one_depth_for_the_file(tmp_path, stored, expected):
    tile = downloads.terrain(count=3)
    tile.red = tile.green = tile.blue = stored
    tile.write(tmp_path / "a.las")
    for scans in ([sf.io.read(tmp_path / "a.las")], list(read_chunks(tmp_path / "a.las", Chunking(1)))):
        assert [
            None if scan.rgb is None else int(red)
            for scan in scans
            for red in (scan.xyz if scan.rgb is None else scan.rgb)[:, 0]
        ] == (expected or [None] * 3)


@pytest.mark.parametrize(("point_format", "version"), [(3, "1.2"), (8, "1.4")])
def test_las_is_written_back_as_it_was(tmp_path, point_format, version):
    tile = downloads.terrain(origin=(6e5, 8e5, 9), point_format=point_format, version=version)
    tile.header.add_crs(pyproj.CRS(2992))
    tile.add_extra_dims(
        [laspy.ExtraBytesParams("echo", "i2", scales=[0.1], offsets=[3.0]), laspy.ExtraBytesParams("v", "3f4")]
    )
    tile.red, tile.echo = tile.intensity * 60, tile.intensity / 10
    tile.write(tmp_path / "a.laz")
    scan = sf.io.read(tmp_path / "a.laz")
    sf.io.write(tmp_path / "b.laz", scan)
    back = laspy.read(tmp_path / "b.laz")
    assert scan.unit == (0.3048, 0.3048) and back.header.parse_crs().to_epsg() == 2992
    assert np.array_equal(back.points.array, tile.points.array) and back.header.offsets.tolist() == [6e5, 8e5, 9]


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_a_ply_mesh_keeps_its_faces_and_gets_a_scalar_field(tmp_path, encoding):
    mesh = trimesh.creation.icosphere(1)
    mesh.visual.vertex_colors = np.arange(42 * 4).reshape(42, 4)
    (tmp_path / "a.ply").write_bytes(mesh.export(file_type="ply", encoding=encoding))
    scan = sf.io.read(tmp_path / "a.ply")
    scan.fields["prediction"] = np.arange(42)
    sf.io.write(tmp_path / "b.ply", scan)
    back = trimesh.load(tmp_path / "b.ply", process=False)
    assert np.array_equal(back.faces, mesh.faces) and np.array_equal(
        back.visual.vertex_colors, mesh.visual.vertex_colors
    )
    assert b"property int scalar_prediction\n" in (tmp_path / "b.ply").read_bytes()
    assert sf.io.read(tmp_path / "b.ply").fields["prediction"].tolist() == list(range(42))


def test_big_endian_ply_with_mixed_faces_first(tmp_path):
    header = "PLY\r\nformat binary_big_endian 1.0\r\nelement face 2\r\nproperty list uchar int vertex_indices\r\n"
    header += "element vertex 1\r\n" + "".join(
        f"property float32 {n}\r\n" for n in ("X", "Y", "Z", "r", "g", "b", "scalar_Label")
    )
    faces = b"\3" + bytes(12) + b"\4" + bytes(16)
    (tmp_path / "a.ply").write_bytes(
        f"{header}end_header\r\n".encode() + faces + np.array([1, 2, 3, 1, 0.2, 0, 7], ">f4").tobytes()
    )
    scan = sf.io.read(tmp_path / "a.ply")
    assert (scan.xyz.tolist(), scan.rgb.tolist(), scan.values("label").tolist()) == ([[1, 2, 3]], [[255, 51, 0]], [7])


@pytest.mark.parametrize("encoding", [Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_colour_is_unpacked_and_nan_rows_stay(tmp_path, encoding):
    rgb = np.tile(np.uint8([[255, 128, 1], [3, 2, 200]]), (50, 1))
    xyz = np.tile(np.float32([[1, 2, 3], [np.nan] * 3]), (50, 1))
    PointCloud.from_xyzrgb_points(np.c_[xyz, PointCloud.encode_rgb(rgb)]).save(tmp_path / "a.pcd", encoding)
    scan = sf.io.read(tmp_path / "a.pcd")
    assert np.array_equal(scan.rgb, rgb) and np.array_equal(scan.xyz, xyz, equal_nan=True)


def test_old_ascii_pcd_keeps_the_digits_it_has(tmp_path):
    header = "VERSION .5\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 1\nHEIGHT 1\nPOINTS 1\nDATA ascii\n"
    (tmp_path / "a.pcd").write_text(f"{header}289814.15\t4320978.61  1 {np.uint32(0x102030).view('f4')}\n")
    scan = sf.io.read(tmp_path / "a.pcd")
    assert (scan.xyz.tolist(), scan.rgb.tolist()) == ([[289814.15, 4320978.61, 1]], [[16, 32, 48]])


def test_each_scan_of_an_e57_is_moved_by_its_pose(tmp_path):
    require("pye57")
    import pye57

    data = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), np.array([[1.0, 2], [0, 0], [5, 5]]), strict=True))
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw({**data, "cartesianInvalidState": np.int8([0, 2])})
        file.write_scan_raw(data, rotation=np.array([1, 0, 0, 1]) / 2**0.5, translation=np.array([100.0, 0, 0]))
    scan = sf.io.read(tmp_path / "a.e57")
    np.testing.assert_allclose(scan.xyz, [[1, 0, 5], [np.nan] * 3, [100, 1, 5], [100, 2, 5]], atol=1e-6)
    (tmp_path / "a.e57").write_bytes((tmp_path / "a.e57").read_bytes()[:1500])
    with pytest.raises(sf.InputError, match=r"a\.e57': it is cut off"):
        sf.io.read(tmp_path / "a.e57")


def test_numpy_tables_and_archives(tmp_path):
    scan = random_scan()
    np.save(tmp_path / "a.npy", np.c_[scan.xyz, scan.rgb, scan.fields["Classification"]])
    np.savez(tmp_path / "a.npz", coord=scan.xyz, color=scan.rgb / 255, segment=scan.fields["Classification"])
    for name, field in (("a.npy", "column_7"), ("a.npz", "segment")):
        back = sf.io.read(tmp_path / name)
        assert np.array_equal(back.rgb, scan.rgb) and np.array_equal(back.fields[field], scan.fields["Classification"])
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(sf.InputError, match=r"a\.npy"):
        sf.io.read(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.ply",
            "ply\nformat binary_little_endian 1.0\nelement vertex 99999999999\nproperty float x\nend_header\n1234",
        ),
        ("a.ply", "ply\nformat ascii 1.0\nelement vertex 99999999999\nproperty float x\nend_header\n1\n"),
        ("a.pcd", "FIELDS x\nSIZE 4\nTYPE F\nWIDTH 1\nPOINTS 99999999999\nDATA binary\n1234"),
        ("a.off", "OFF\n99999999999 0 0\n1 2 3\n"),
    ],
)
def test_a_header_that_lies_is_refused_without_allocating(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    format_of(tmp_path / name)  # so that its library is loaded
    for read in (sf.io.read, lambda path: list(sf.io.read_chunks(path))):
        tracemalloc.start()
        with pytest.raises(sf.InputError, match="states 99,999,999,999"):
            read(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


@pytest.mark.parametrize("place", ["records", "extended records", "offset", "points", "chunk size", "chunks"])
def test_a_laz_header_that_lies_is_refused_under_a_memory_cap(tmp_path, place):
    """In a process of its own, since lazrs aborts where it cannot allocate."""
    downloads.terrain(point_format=6, version="1.4").write(tmp_path / "a.laz")
    data = bytearray((tmp_path / "a.laz").read_bytes())
    (table,) = struct.unpack_from("<q", data, struct.unpack_from("<I", data, 96)[0])
    places = {"records": 100, "extended records": 243, "offset": 96, "points": 247, "chunks": table + 4}
    struct.pack_into("<I", data, places.get(place, data.index(b"laszip encoded") + 64), 2 * 10**9)
    (tmp_path / "a.laz").write_bytes(data)
    script = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 31,) * 2)"
    script += "; from sparsefuse.cli import main; main()"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script, "info", tmp_path / "a.laz"], capture_output=True, timeout=60, env=environment
    )
    assert result.returncode == 1 and result.stderr.startswith(b"error: cannot read")


def test_info(tmp_path, capsys):
    tile = downloads.terrain(side=20, count=8000)
    tile.header.add_crs(pyproj.CRS(2154))
    tile.write(tmp_path / "[red]a.laz")
    main(["info", str(tmp_path)])
    out = capsys.readouterr().out
    assert all(
        part in out for part in ("[red]a.laz: 8,000 points", "Unit: m", "Lambert-93", "Colour: none", "gps_time")
    )
    assert "Density: 20" in out and "square m" in out and f"{(np.array(tile.classification) == 6).sum():,}" in out


def test_info_sums_up_a_folder(tmp_path, capsys):
    for name, x in (("a", 0), ("b", 20)):
        downloads.terrain(side=20, count=8000, origin=(x, 0, 0)).write(tmp_path / f"{name}.laz")
    (tmp_path / "c.laz").write_text("LASF")
    main(["info", str(tmp_path)])
    out = capsys.readouterr().out
    assert all(part in out for part in ("16,000 points in 2 files", "Extent: 40 × ", "Density: 20", "Left out: "))


@pytest.mark.skipif(
    "SPARSEFUSE_FORMATS" not in os.environ, reason="SPARSEFUSE_FORMATS names no folder with a points.tsv"
)
def test_other_libraries_files():
    root = Path(os.environ["SPARSEFUSE_FORMATS"])
    stated = dict(line.split("\t") for line in (root / "points.tsv").read_text().splitlines()[1:])
    assert {name: str(len(sf.io.read(root / name))) for name in stated} == stated
