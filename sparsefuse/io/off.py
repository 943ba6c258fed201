"""OFF meshes, through trimesh. As a scan, a mesh is its vertices."""

from pathlib import Path

import numpy as np
import trimesh

from sparsefuse.errors import InputError
from sparsefuse.io.format import Format
from sparsefuse.io.scan import Scan


def read(path: Path) -> Scan:
    return Scan(_load(path)["vertices"])


def sample_surface(path: Path, count: int, seed: int) -> Scan:
    """Points spread evenly at random over the faces, each with its face's normal."""
    loaded = _load(path)
    vertices, faces = loaded["vertices"], np.asarray(loaded["faces"], np.int64).reshape(-1, 3)
    size = np.ptp(vertices, axis=0).max() if len(vertices) else 0
    mesh = trimesh.Trimesh(vertices / (size or 1), faces, process=False)  # its tolerances are absolute
    if not (len(faces) and mesh.area > 0):
        raise InputError("its faces have no area, or a vertex is not finite")
    points, chosen = trimesh.sample.sample_surface(mesh, count, seed=seed)[:2]
    return Scan(points * size, fields=dict(zip(("nx", "ny", "nz"), mesh.face_normals[chosen].T, strict=True)))


def _load(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        lines = [line for line in file.read().upper().splitlines() if line.partition(b"#")[0].strip()]
        file.seek(0)
        counts = b" ".join(lines[:2]).partition(b"OFF")[2].split()[:2]
        if len(counts) < 2:
            raise InputError("it does not start with 'OFF' and its counts")
        if len(lines) <= (stated := sum(map(int, counts))):  # trimesh would return the faces that are left
            raise InputError(f"it is cut off: it states {stated:,} vertices and faces, and has {len(lines):,} lines")
        return trimesh.exchange.off.load_off(file)


FORMAT = Format(read, sample_surface=sample_surface)
