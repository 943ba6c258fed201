import numpy as np
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparsefuse as sf

XYZ = np.array([[289814.15, 5400978.61, 170.76], [289814.64, 5400978.84, -0.5], [289815.0, 5400979.06, 170.0]])
RGB = np.array([[200, 70, 64], [0, 255, 67], [120, 127, 103]])
LABEL = np.array([2, 6, 2])


def read(tmp_path, text, name="scan.txt"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return sf.io.read(tmp_path / name)


def rows(*columns, separator=" ", end="\n"):
    parts = [np.reshape(column, (3, -1)).tolist() for column in columns]
    return "".join(
        separator.join(str(value) for part in row for value in part) + end for row in zip(*parts, strict=True)
    )


@given(
    separator=st.sampled_from([" ", "   ", "\t", ",", ", ", ";", "; ", "|", " \t"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n"]),
    title=st.sampled_from(["", "\ufeff", "Survey of 3 May 2021, block 7\n", "# exported\n\n", "\n"]),
    header=st.sampled_from(
        ["x y z red green blue Class", "X Y Z R G B class", '"X" "Y" "Z" "Red" "Green" "Blue" "CLASS"']
    ),
    decimal_comma=st.booleans(),
    last_separator=st.booleans(),
)
def test_any_dialect_reads_like_the_clean_file(tmp_path, separator, end, title, header, decimal_comma, last_separator):
    end = separator + end if last_separator else end
    body = rows(XYZ, RGB, LABEL, separator=separator, end=end)
    body = body.replace(".", ",") if decimal_comma and "," not in separator else body
    scan = read(tmp_path, title + header.replace(" ", separator) + end + body, "SCAN.CSV")
    assert np.array_equal(scan.xyz, XYZ) and np.array_equal(scan.rgb, RGB)
    assert len(scan.fields) == 1 and np.array_equal(scan.values("class"), LABEL)


def test_cloudcompare_text_is_read_by_name(tmp_path):
    scan = read(tmp_path, "//X Y Z Classification R G B Intensity\n3\n" + rows(XYZ, LABEL * 1.0, RGB, LABEL * 9))
    assert np.array_equal(scan.rgb, RGB) and list(scan.fields) == ["Classification", "Intensity"]
    scan = read(
        tmp_path, "id,Northing,Easting,Height (ft),code\n" + rows(LABEL, XYZ, ["a b", "007x", "=1"], separator=",")
    )
    assert np.array_equal(scan.xyz, XYZ[:, [1, 0, 2]]) and scan.fields["code"].tolist() == ["a b", "007x", "=1"]
    assert read(tmp_path, "x [ft];y [ft];z [m]\n" + rows(XYZ, separator=";")).unit == (0.3048, 1)


@pytest.mark.parametrize("count", ["", "3\n"])
def test_pts(tmp_path, count):
    assert np.array_equal(read(tmp_path, count + rows(XYZ), "a.pts").xyz, XYZ)
    scan = read(tmp_path, count + rows(XYZ, LABEL), "a.pts")
    assert scan.rgb is None and np.array_equal(scan.fields["intensity"], LABEL)
    scan = read(tmp_path, count + rows(XYZ, LABEL + 100, RGB), "a.pts")
    assert np.array_equal(scan.rgb, RGB) and np.array_equal(scan.fields["intensity"], LABEL + 100)


def test_a_pts_of_several_scans(tmp_path):
    assert np.array_equal(read(tmp_path, ("3\n" + rows(XYZ)) * 2, "a.pts").xyz, np.r_[XYZ, XYZ])


def test_unnamed_columns(tmp_path):
    assert np.array_equal(read(tmp_path, rows(XYZ, RGB * 1.0)).rgb, RGB)
    assert np.array_equal(read(tmp_path, rows(XYZ, RGB, LABEL)).rgb, RGB)
    assert np.array_equal(read(tmp_path, rows(XYZ, -LABEL, RGB)).rgb, RGB)
    with_normals = read(tmp_path, rows(XYZ, np.eye(3)))
    assert with_normals.rgb is None and np.array_equal(with_normals.normals, np.eye(3))
    unclear = read(tmp_path, rows(XYZ, RGB, LABEL + 100))
    assert unclear.rgb is None and len(unclear.fields) == 4 and "column 4 or 5" in unclear.doubt


def test_rows_without_coordinates_keep_their_place(tmp_path):
    scan = read(tmp_path, "x,y,z,i\n1,2,3,4\n,,,5\n,,,\n#N/A,NaN,nan,6\n7,8,9,\n")
    assert np.isnan(scan.xyz[:, 0]).tolist() == [False, True, True, False]
    np.testing.assert_array_equal(scan.fields["i"], [4, 5, 6, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5\n" + rows(XYZ), "states 5 points and holds 3"),
        (rows(XYZ, RGB)[:-9], "the row '289815.0 5400979.06 170.0 120' lacks its 6 columns"),
        (rows(XYZ) + "1 two 3\n", "column 2 holds 'two'"),
        (rows(XYZ) + rows(XYZ, RGB) * 3, "line 1 is not 6 columns of numbers"),
        ("1.5x 2.5 3\n" + rows(XYZ), "line 1 is not 3 columns of numbers"),
        (rows(XYZ) + "#DIV/0! 2 3\n", "column 1 holds '#DIV/0!'"),
        ("x y z x\n" + rows(XYZ, LABEL), "names a column twice"),
        ("id u v\n" + rows(XYZ), "has no x, y and z"),
        (rows(XYZ[:, :2]), "at least x, y and z"),
        (rows(XYZ).encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, text, message):
    with pytest.raises(sf.InputError, match=rf"scan\.txt'.*{message}"):
        read(tmp_path, text)


def test_arrow_is_given_no_memory_of_pythons(tmp_path, monkeypatch):
    """A thread of its own that lets go of such a buffer while Python exits aborts the process."""
    buffers, allocate, read_csv = [], pyarrow.allocate_buffer, pyarrow.csv.read_csv
    monkeypatch.setattr(pyarrow, "allocate_buffer", lambda size: buffers.append(allocate(size)) or buffers[-1])

    def checked_read(source, *options):
        assert source is buffers[-1]
        return read_csv(source, *options)

    monkeypatch.setattr(pyarrow.csv, "read_csv", checked_read)
    assert np.array_equal(read(tmp_path, rows(XYZ)).xyz, XYZ)
