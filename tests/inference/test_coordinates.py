"""A tile in any unit and reference system gets the labels that it gets in metres."""

import laspy
import numpy as np
import pyproj
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.data.coordinates import frame_of
from sparsefuse.io import Scan
from tests import downloads
from tests.inference.conftest import predict, train

TILE = downloads.terrain(origin=(5e5, 6.65e6, 120))  # in UTM zone 33, at 60° north
US_FOOT = 1200 / 3937


def in_system(code, tile=TILE):
    target = pyproj.CRS(code)
    to_target = pyproj.Transformer.from_crs(pyproj.CRS(32633).to_3d(), target.to_3d(), always_xy=True)
    fields = {"intensity": np.array(tile.intensity), "classification": np.array(tile.classification)}
    return Scan(np.column_stack(to_target.transform(*tile.xyz.T)), fields=fields, crs=target.to_wkt())


@pytest.mark.parametrize("code", [4326, 4979, 4978, 3857, "ESRI:54008", 4087, 32633])
@given(longitude=st.floats(-180, 180), latitude=st.floats(-75, 75))
def test_distances_and_heights_are_those_on_the_ground(code, longitude, latitude):
    if code == 32633:
        longitude, latitude = 15 + longitude / 60, abs(latitude)
    geod, crs = pyproj.Geod(ellps="WGS84"), pyproj.CRS(code)
    around = geod.fwd([longitude] * 4, [latitude] * 4, [0, 0, 90, 200], [0, 50, 50, 50])[:2]
    to_file = pyproj.Transformer.from_crs(4979, crs.to_3d(), always_xy=True)
    scan = Scan(np.column_stack(to_file.transform(*around, [10, 10, 20, 30])), crs=crs.to_wkt())
    if crs.is_projected and np.ptp(scan.xyz[:, 0]) > 1e6:  # it straddles the edge of the map
        return
    xyz = frame_of(scan, "scan", None).to_metres(scan.xyz)
    np.testing.assert_allclose(np.linalg.norm(xyz[1:, :2] - xyz[0, :2], axis=1), 50, rtol=0.011)
    np.testing.assert_allclose(xyz[:, 2], [10, 10, 20, 30], atol=1e-3)


@pytest.mark.parametrize("code", [4326, 4978, 3857])
def test_a_tile_on_the_globe_is_labelled_level_and_written_back_unchanged(checkpoint, labeller, tmp_path, code):
    sf.io.write(tmp_path / "a.laz", in_system(code))
    predict(checkpoint, tmp_path / "a.laz", "-o", tmp_path / "b.laz")
    before, after = laspy.read(tmp_path / "a.laz"), laspy.read(tmp_path / "b.laz")
    assert np.array_equal(after.xyz, before.xyz) and after.header.parse_crs() == before.header.parse_crs()
    assert (after.prediction == labeller(in_system(32633)).prediction).mean() > 0.97


@pytest.mark.parametrize(
    ("scales", "crs", "unit"),
    [
        ([US_FOOT] * 3, "2263+6360", None),
        ([1, 1, US_FOOT], "32633+6360", "km,km"),
        ([1, 1, 0.3048], "32633", "m,ft"),
        ([0.3048, 0.3048, 1], None, "ft,m"),
        ([1, 1, 1], "2154", None),
        ([1, 1, 1], "4326", "m"),
    ],
)
def test_each_axis_is_taken_in_its_own_unit(checkpoint, labeller, scales, crs, unit):
    """The coordinates are local ones, far outside each system's own area."""
    tile = downloads.terrain(origin=(1000, 1000, 0))
    scan = Scan(tile.xyz / scales, fields={"intensity": tile.intensity}, crs=crs and f"EPSG:{crs}")
    expected = labeller(tile.xyz, intensity=tile.intensity).prediction
    assert np.array_equal(sf.predict(checkpoint, scan, unit=unit, device="cpu").prediction, expected)


def test_degrees_in_text(checkpoint, labeller, tmp_path):
    scan, expected = in_system(4326), labeller(in_system(32633)).prediction
    table = np.c_[scan.xyz[:, [1, 0, 2]], TILE.intensity]
    np.savetxt(tmp_path / "a.csv", table, "%.10f", ",", header="Latitude,Longitude,Altitude,Intensity", comments="")
    assert (labeller(tmp_path / "a.csv").prediction == expected).mean() > 0.97
    with pytest.raises(sf.InputError, match=r"is only .* across: give its unit with --unit .* or deg"):
        labeller(scan.xyz, intensity=TILE.intensity)
    found = sf.predict(checkpoint, scan.xyz, fields=scan.fields, unit="deg", device="cpu")
    assert (found.prediction == expected).mean() > 0.97
    with pytest.raises(sf.InputError, match="should be in degrees, but lies at 5000"):
        sf.predict(checkpoint, TILE.xyz, fields=scan.fields, unit="deg", device="cpu")


def test_geocentric_coordinates_are_known_without_a_crs_and_their_normals_point_up():
    scan = Scan(in_system(4978).xyz)
    up = scan.xyz[:1] / np.linalg.norm(scan.xyz[0])
    np.testing.assert_allclose(frame_of(scan, "scan", None).level(up), [[0, 0, 1]], atol=0.02)


def test_training_takes_tiles_in_any_system_and_leaves_out_their_noise(tmp_path):
    for name, code in (("train/a", 4326), ("train/b", 3857), ("val/c", 4978)):
        scan = in_system(code)
        scan.fields["classification"][:10], scan.fields["withheld"] = 7, np.arange(3000) >= 2990
        sf.io.write(tmp_path / f"{name}.laz", scan)
    data = sf.data.LabelledScans(tmp_path, {"ground": 2, "rest": [5, 6]}, ignore=[1])
    for room in (*data.rooms("train"), *data.rooms("val")):
        assert len(room) == 2980 and room.extent == pytest.approx([24, 24, 9], abs=0.3)
    assert train(tmp_path, trainer__max_steps=1)["points"] == (np.array(TILE.classification)[10:2990] != 1).sum()
