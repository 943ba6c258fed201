"""LAS and LAZ files as other programs have written them. laspy is the oracle wherever it can read the file."""

import os
import struct
import subprocess
import sys
from io import BytesIO

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import ExtraBytesStruct

import sparsefuse as sf
from sparsefuse.io import Scan
from sparsefuse.io.files import annotate
from sparsefuse.io.format import Chunking
from tests import downloads

US_FOOT = 1200 / 3937


def as_bytes(tile, **options):
    tile.write(file := BytesIO(), **options)
    return bytearray(file.getvalue())


def labelled(path, suffix=".laz"):
    def new_fields(rows, existing):
        count = rows.stop - rows.start
        return {"prediction": np.full(count, 6, np.uint8), "confidence": np.full(count, 0.5, np.float32)}

    annotate(path, out := path.with_name(f"out{suffix}"), suffix, Chunking(700), new_fields)
    return out


def point_bytes(las):
    return las.points.array.view(np.uint8).reshape(len(las.points), -1)


def geo_keys(keys, doubles=()):
    entries = [(key, 34736 if key == 3077 else 0, 1, value) for key, value in keys.items()]
    directory = np.array([(1, 1, 0, len(keys)), *entries], "<u2").tobytes()
    numbers = [laspy.VLR("LASF_Projection", 34736, record_data=np.array(doubles).tobytes())] if doubles else []
    return [laspy.VLR("LASF_Projection", 34735, record_data=directory), *numbers]


@pytest.mark.parametrize(
    ("keys", "unit", "name"),
    [
        ({1024: 1, 3072: 26915, 4096: 6360}, (1, US_FOOT), "NAD83 / UTM zone 15N + NAVD88 height (ftUS)"),
        ({1024: 1, 3072: 26915, 4096: 5703, 4099: 9002}, (1, 0.3048), "NAD83 / UTM zone 15N"),
        ({1024: 1, 2048: 4269, 3072: 32767}, None, None),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, (US_FOOT, US_FOOT), None),
        ({1024: 1, 3072: 32767, 3076: 32767, 3077: 0}, (0.2, 0.2), None),
        ({1024: 1, 3072: 32767, 3076: 9005}, (0.3047972654, 0.3047972654), None),
        ({1024: 2, 2048: 4326}, (np.nan, 1), "WGS 84"),
        ({1024: 3, 2048: 4978}, (1, 1), "WGS 84"),
        ({3072: 65535}, None, None),
    ],
)
def test_geotiff_keys(tmp_path, keys, unit, name):
    tile = downloads.terrain(count=5)
    tile.header.vlrs.extend(geo_keys(keys, [0.2]))
    tile.write(tmp_path / "a.las")
    scan = sf.io.read(tmp_path / "a.las")
    assert scan.unit == (unit and pytest.approx(unit, nan_ok=True))
    assert (scan.crs and pyproj.CRS(scan.crs).name) == name


@pytest.mark.parametrize("version", ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"])
@pytest.mark.parametrize(
    ("crs", "unit"),
    [
        ("2263+6360", (US_FOOT, US_FOOT)),
        ("26915+6360", (1, US_FOOT)),
        ("2992+5703", (0.3048, 1)),
        ("26915+6357", (1, -1)),
    ],
)
def test_each_axis_of_a_compound_crs_has_its_own_unit(tmp_path, version, crs, unit):
    tile = downloads.terrain(count=5, point_format=6, version="1.4")
    text = pyproj.CRS(f"EPSG:{crs}").to_wkt(version)
    tile.header.vlrs.append(laspy.VLR("LASF_Projection", 2112, record_data=text.encode() + b"\0"))
    tile.write(tmp_path / "a.laz")
    assert sf.io.read(tmp_path / "a.laz").unit == pytest.approx(unit)


@pytest.mark.parametrize("code", ["2154", "2263+6360", "4979"])
def test_a_new_file_holds_the_first_version_of_wkt(tmp_path, code):
    sf.io.write(tmp_path / "a.las", Scan(np.eye(3), crs=pyproj.CRS(f"EPSG:{code}").to_wkt()))
    header = laspy.read(tmp_path / "a.las").header
    assert header.vlrs[0].string.startswith(("PROJCS[", "COMPD_CS[", "GEOGCS[")) and header.global_encoding.wkt


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("size", [1, 8, 25])
def test_undescribed_bytes_are_kept(tmp_path, suffix, size):
    tile = downloads.terrain(point_format=6, version="1.4")
    tile.add_extra_dims([laspy.ExtraBytesParams(f"b{n}", "u1") for n in range(size)])
    point_bytes(tile)[:, 30:] = np.random.default_rng(0).integers(256, size=(3000, size))
    (tmp_path / "a.las").write_bytes(as_bytes(tile).replace(b"LASF_Spec", b"a_vendors"))
    out = laspy.read(labelled(tmp_path / "a.las", suffix))
    assert np.array_equal(point_bytes(out)[:, : 30 + size], point_bytes(tile)) and set(out.prediction) == {6}
    assert len(out.header.vlrs.get_by_id("a_vendors")[0].record_data) == 192 * size


def test_descriptors_in_several_records_are_all_kept_as_they_are(tmp_path):
    tile = downloads.terrain(point_format=6, version="1.4")
    tile.add_extra_dims([laspy.ExtraBytesParams("echo", "i2"), laspy.ExtraBytesParams("confidence", "u1")])
    tile.echo, tile.confidence = tile.intensity, tile.intensity % 100
    echo = ExtraBytesStruct(b"echo", 4, "width µs".encode(), scale=[0.1], offset=[3], no_data=[-32768])
    second = ExtraBytesStruct(b"confidence", 1, b"of the sensor")
    tile.header.vlrs[:] = [laspy.VLR("LASF_Spec", 4, record_data=bytes(own)) for own in (echo, second)]
    tile.write(tmp_path / "a.laz")
    out = laspy.read(labelled(tmp_path / "a.laz"))
    (record,) = out.header.vlrs.get("ExtraBytesVlr")
    assert bytes(record.extra_bytes_structs[0]) == bytes(echo) and record.extra_bytes_structs[0].no_data == [-32768]
    assert record.extra_bytes_structs[1].description == b"of the sensor"
    assert np.array_equal(out.original_confidence, tile.confidence) and set(out.confidence) == {0.5}
    np.testing.assert_allclose(out.echo, tile.intensity / 10 + 3)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_version_1_0_and_text_in_another_encoding(tmp_path, suffix):
    tile = downloads.terrain(point_format=1)
    tile.add_extra_dim(laspy.ExtraBytesParams("angle", "u1", "in degreesX"))
    tile.header.generating_software = "GXodXsie"
    tile.header.vlrs.append(laspy.VLR("survey", 1, "relevX", b"data"))
    data, texts = as_bytes(tile), {b"degreesX": b"degrees\xb0", b"GXodXsie": b"G\xe9od\xe9sie", b"relevX": b"relev\xe9"}
    for old, new in texts.items():
        data = data.replace(old, new)
    data[25] = 0
    (tmp_path / "a.las").write_bytes(data)
    out = labelled(tmp_path / "a.las", suffix)
    assert out.read_bytes()[:94] == data[:94] and all(text in out.read_bytes() for text in texts.values())
    assert np.array_equal(sf.io.read(out).xyz, tile.xyz)


def test_the_header_describes_the_points_that_were_written(tmp_path):
    tile = downloads.terrain(origin=(6e5, 8e5, 9), point_format=6, version="1.4")
    tile.return_number = np.arange(3000) % 9 + 1
    tile.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 9, record_data=b"x" * 70_000)])
    tile.write(tmp_path / "a.laz")
    sf.io.write(tmp_path / "b.laz", sf.io.read(tmp_path / "a.laz").take(slice(100)))
    out = laspy.read(tmp_path / "b.laz")
    np.testing.assert_allclose([out.header.mins, out.header.maxs], [tile.xyz[:100].min(0), tile.xyz[:100].max(0)])
    assert out.header.number_of_points_by_return.tolist() == [12, *[11] * 8, *[0] * 6]
    assert out.evlrs[0].record_data == b"x" * 70_000


def test_a_laz_of_the_oldest_kind_has_no_chunks(tmp_path):
    data = as_bytes(tile := downloads.terrain(), do_compress=True)
    start, settings = struct.unpack_from("<I", data, 96)[0], data.index(b"laszip encoded") + 52
    struct.pack_into("<H", data, settings, 1)
    struct.pack_into("<I", data, settings + 12, 0)
    (tmp_path / "a.laz").write_bytes(data[:start] + data[start + 8 : struct.unpack_from("<q", data, start)[0]])
    assert np.array_equal(sf.io.read(tmp_path / "a.laz").xyz, tile.xyz)


def test_a_panic_in_the_decompressor_is_an_error_that_names_the_file(tmp_path):
    data = as_bytes(downloads.terrain(), do_compress=True)
    start = struct.unpack_from("<I", data, 96)[0]
    struct.pack_into("<I", data, data.index(b"laszip encoded") + 64, 2**32 - 1)
    (tmp_path / "a.laz").write_bytes(data[: struct.unpack_from("<q", data, start)[0]])
    with pytest.raises(sf.InputError, match=r"a\.laz': it is cut off or damaged"):
        sf.io.read(tmp_path / "a.laz")


@pytest.mark.parametrize("do_compress", [True, False])
def test_a_header_that_was_never_finished_does_not_pass_for_an_empty_file(tmp_path, do_compress):
    data = as_bytes(downloads.terrain(), do_compress=do_compress)
    struct.pack_into("<I", data, 107, 0)
    (tmp_path / "a.laz").write_bytes(data)
    with pytest.raises(sf.InputError, match="holds points but states none"):
        sf.io.read(tmp_path / "a.laz")


def test_rows_without_coordinates_are_left_out_and_counted(tmp_path, caplog):
    xyz = np.array([[1, 2, 3], [np.nan, 0, 0], [4, 5, 6], [0, np.inf, 0]])
    sf.io.write(tmp_path / "a.laz", Scan(xyz, np.full((4, 3), 9), {"id": np.arange(4)}))
    out = laspy.read(tmp_path / "a.laz")
    assert out.id.tolist() == [0, 2] and np.allclose(out.xyz, xyz[::2]) and caplog.messages[-1].endswith("left out: 2")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_reads_and_writes_laz(tmp_path):
    downloads.terrain(count=120_000).write(tmp_path / "a.laz")
    script = """
import os, signal, sys
from sparsefuse import io
io.write(sys.argv[1], io.read(sys.argv[1]))
if os.fork() == 0:
    signal.alarm(30)
    io.write(sys.argv[1], io.read(sys.argv[1]))
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a.laz"], timeout=60).returncode == 0
