"""A file that is read in chunks gives the scan that it gives whole, whatever only a late row decides."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf
from sparsefuse.io.files import annotate, can_annotate
from sparsefuse.io.format import Chunking

ROWS = [f"{n} {n % 7} {n % 5}" for n in range(1500)]
TEXTS = {
    "a late fraction": [f"{row} 3" for row in ROWS] + ["1.5 2 3 0.25"],
    "a late value that no colour has": [f"{row} 10 20 30" for row in ROWS] + ["1 2 3 10 20 300"],
    "a late 16-bit colour": ["x y z r g b"] + [f"{row} 10 20 30" for row in ROWS] + ["1 2 3 60000 0 0"],
    "black for long": [f"{row} 0 0 0" for row in ROWS] + ["1 2 3 200 100 90"],
    "a late word": ["x y z id"] + [f"{row} 007" for row in ROWS] + ["1 2 3 none-such"],
    "a column that is filled late": [f"{row.replace(' ', ',')}," for row in ROWS] + ["1,2,3,4"],
    "normals": [f"{row} 0 0.6 0.8" for row in ROWS],
    "count lines and comments": ["700", *ROWS[:700], "", "# next", "800", *ROWS[700:], *[""] * 900],
}


def assert_same(chunks, whole):
    assert len(chunks) > 1 and np.array_equal(np.concatenate([chunk.xyz for chunk in chunks]), whole.xyz)
    for name, values in whole.fields.items():
        assert all(chunk.fields[name].dtype.kind == values.dtype.kind for chunk in chunks)
        np.testing.assert_array_equal(np.concatenate([chunk.fields[name] for chunk in chunks]), values)
    assert all(list(chunk.fields) == list(whole.fields) for chunk in chunks)
    assert all((chunk.rgb is None) == (whole.rgb is None) and chunk.unit == whole.unit for chunk in chunks)
    assert whole.rgb is None or np.array_equal(np.concatenate([chunk.rgb for chunk in chunks]), whole.rgb)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("points", [30, 500])
def test_text(tmp_path, name, points):
    (path := tmp_path / "a.txt").write_text("\n".join(TEXTS[name]))
    whole = sf.io.read(path)
    assert_same(list(sf.io.read_chunks(path, Chunking(points))), whole)

    def numbered(rows, existing):
        return {"row": np.arange(len(whole))[rows]}

    for suffix in (".csv", ".pts"):
        assert can_annotate(path, tmp_path / f"b{suffix}")
        annotate(path, tmp_path / f"b{suffix}", suffix, Chunking(points), numbered)
        sf.io.write(tmp_path / f"c{suffix}", whole.with_fields(numbered(slice(None), None)))
        assert (tmp_path / f"b{suffix}").read_bytes() == (tmp_path / f"c{suffix}").read_bytes()


def test_a_late_word_keeps_the_earlier_cells_as_they_were_written(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n".join(TEXTS["a late word"]))
    assert next(sf.io.read_chunks(path, Chunking(30))).fields["id"][0] == "007"


@pytest.mark.parametrize(
    ("lines", "message"), [(["1600", *ROWS], "states 1,600 points and holds 1,500"), ([*ROWS, "1 2"], "'1 2' lacks")]
)
def test_damage_at_the_end_is_found(tmp_path, lines, message):
    (path := tmp_path / "a.pts").write_text("\n".join(lines))
    with pytest.raises(sf.InputError, match=message):
        next(sf.io.read_chunks(path, Chunking(30)))


@given(
    suffix=st.sampled_from([".ply", ".npy", ".laz", ".csv"]),
    count=st.integers(41, 1200),
    peak=st.sampled_from([1, 255]),
)
def test_every_format_that_has_chunks(tmp_path, suffix, count, peak):
    rng = np.random.default_rng(count)
    color = np.zeros((count, 3), np.float32 if peak == 1 else np.uint8)
    color[-1] = peak
    fields = {"intensity": rng.integers(999, size=count).astype("u2"), "echo": rng.random(count).round(3)}
    scan = sf.io.Scan(rng.random((count, 3)).round(3), color, fields, stored_rgb=color)
    sf.io.write(path := tmp_path / f"a{suffix}", scan)
    assert_same(list(sf.io.read_chunks(path, Chunking(20))), sf.io.read(path))


def test_ascii_ply_and_a_plain_table(tmp_path):
    header = ["ply", "format ascii 1.0", "element vertex 1500", *(f"property float {axis}" for axis in "xyz")]
    (tmp_path / "a.ply").write_text("\n".join([*header, "end_header", *ROWS]))
    np.save(tmp_path / "a.npy", np.loadtxt(TEXTS["a late value that no colour has"]))
    for path in (tmp_path / "a.ply", tmp_path / "a.npy"):
        assert_same(list(sf.io.read_chunks(path, Chunking(400))), sf.io.read(path))
