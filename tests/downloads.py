"""Tiny data sets in the layouts that their makers publish, written without the package's help."""

import json

import h5py
import laspy
import numpy as np

CUBE = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n1 0 1\n1 1 1\n0 1 1\n"
CUBE_FACES = "4 0 3 2 1\n4 4 5 6 7\n4 0 1 5 4\n4 2 3 7 6\n4 1 2 6 5\n4 0 4 7 3\n"
NYU40 = [0, 1, 2, 13, 14, 39, 40, 50, 149]


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def s3dis(root):
    rng = np.random.default_rng(0)
    for area in (1, 5):
        table = np.c_[rng.random((150, 3)) * 2, rng.integers(256, size=(150, 3)), rng.integers(13, size=150)]
        np.save(made(root / f"Area_{area}_office_1.npy"), table)
    return root


def scannet_mesh(path, xyz, rgb, label=None):
    columns = [(name, "<f4", "float") for name in "xyz"] + [
        (name, "u1", "uchar") for name in ("red", "green", "blue", "alpha")
    ]
    columns += [] if label is None else [("label", "<u2", "ushort")]
    table = np.rec.fromarrays([*xyz.T, *rgb.T, rgb[:, 0], label][: len(columns)], [column[:2] for column in columns])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(xyz)}"]
    header += [f"property {kind} {name}" for name, _, kind in columns]
    header += ["element face 1", "property list uchar int vertex_indices", "end_header\n"]
    made(path).write_bytes("\n".join(header).encode() + table.tobytes() + b"\3" + np.int32([0, 1, 2]).tobytes())


def scannet_scene():
    rng = np.random.default_rng(0)
    return np.float32(rng.random((180, 3)) * [2.4, 1.7, 2] - 1), rng.integers(256, size=(180, 3)), np.resize(NYU40, 180)


def scannet(root):
    xyz, rgb, label = scannet_scene()
    for group, scene in (("scans", "scene0000_00"), ("scans", "scene0011_01"), ("scans_test", "scene0707_00")):
        folder = root / group / scene
        scannet_mesh(folder / f"{scene}_vh_clean_2.ply", xyz, rgb)
        (folder / f"{scene}.txt").write_text("axisAlignment = 0 1 0 0 -1 0 0 0 0 0 1 0 0 0 0 1\n")
        if group == "scans":
            scannet_mesh(folder / f"{scene}_vh_clean_2.labels.ply", xyz, rgb * 0, label)
    return root


def box_mesh(sides, header="OFF\n8 6 0\n"):
    corners = np.loadtxt(CUBE.splitlines()) * sides
    return header + "".join(f"{x} {y} {z}\n" for x, y, z in corners) + CUBE_FACES


def modelnet(root):
    """Beds are flat boxes and chairs tall ones, in units of all sizes."""
    for name, sides in (("bed", [2, 2, 0.4]), ("chair", [0.5, 0.5, 2])):
        for number, (split, size) in enumerate(
            [("train", 0.1), ("train", 114_330), ("test", 7), ("test", 1), ("test", 9)]
        ):
            header = "OFF8 6 0\n" if number % 2 else "OFF\n8 6 0\n"
            made(root / "ModelNet" / name / split / f"{name}_{number:04}.off").write_text(
                box_mesh(size * np.array(sides), header)
            )
    (root / "ModelNet" / ".DS_Store").write_bytes(b"\0")
    return root


def modelnet_tables(root, names=("chair", "bed"), normals=False):
    rng = np.random.default_rng(0)
    made(root / "shape_names.txt").write_text("\r\n".join(names))
    for split in ("train", "test"):
        with h5py.File(root / f"ply_data_{split}0.h5", "w") as file:
            file["data"], file["label"] = rng.random((3, 50, 3), np.float32), np.uint8([[0], [1], [1]])
            if normals:
                file["normal"] = np.tile(np.float32([0, 0, 1]), (3, 50, 1))
    return root


def shapenetpart(root):
    """The last table has a single part."""
    rng = np.random.default_rng(0)
    made(root / "synsetoffset2category.txt").write_text("Skateboard\t04225987\nTable\t04379243\n")
    shapes = {"train": [("04225987", [44, 45])], "val": [("04379243", [47, 48])]}
    shapes["test"] = [("04225987", [44, 45, 46]), ("04379243", [47, 48]), ("04379243", [47])]
    for split, own in shapes.items():
        names = [f"shape_data/{synset}/{split}{number}" for number, (synset, _) in enumerate(own)]
        made(root / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(names))
        for number, (synset, parts) in enumerate(own):
            rows = np.c_[
                rng.random((60 + number, 3)), np.tile([0, 1, 0], (60 + number, 1)), np.resize(parts, 60 + number)
            ]
            np.savetxt(made(root / synset / f"{split}{number}.txt"), rows, "%.6f")
    return root


def terrain(side=24, count=3000, seed=0, origin=(0, 0, 0), point_format=3, version="1.2"):
    """A LAS tile of ground (2) with flat roofs (6), trees (5) and some unclassified points (1)."""
    rng = np.random.default_rng(seed)
    x, y = rng.random((2, count)) * side
    label = np.where((x % 12 < 5) & (y % 12 < 5), 6, np.where(rng.random(count) < 0.25, 5, 2))
    z = np.select([label == 6, label == 5], [4, rng.uniform(6, 9, count)], 0) + rng.normal(0, 0.02, count)
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.01), np.array(origin, float)
    tile = laspy.LasData(header)
    tile.X, tile.Y, tile.Z = (np.round(100 * axis).astype(np.int32) for axis in (x, y, z))
    tile.classification = np.where(rng.random(count) < 0.03, 1, label)
    tile.intensity, tile.gps_time = rng.integers(1000, size=count), rng.random(count)
    tile.return_number = tile.number_of_returns = np.ones(count, np.uint8)
    return tile


def lidar(root, count=300):
    for seed, split in enumerate(("train", "train", "val")):
        terrain(count=count, seed=seed).write(made(root / split / f"tile{seed}.laz"))
    return root


WRITERS = {
    "S3DIS": s3dis,
    "ScanNet": scannet,
    "ModelNet40": modelnet,
    "ModelNet10": modelnet,
    "ShapeNetPart": shapenetpart,
    "LabelledScans": lidar,
}
