"""One block's or one shape's points on their way to the network."""

from dataclasses import dataclass, field

import numpy as np

IGNORE = -1  # the label of a point that is neither trained on nor scored


@dataclass
class Sample:
    """What the data lacks is None."""

    coord: np.ndarray  # float32 [n, 3]. A block's x and y are from its centre, and z from the room's lowest point.
    color: np.ndarray | None  # float32 [n, 3], in 0-1
    place: np.ndarray | None  # float32 [n, 3]: the distance to the room's nearer bound along x, along y, and to its top
    label: np.ndarray  # int64 [n], with IGNORE in a block's padding; [1] for a shape that is classified
    normal: np.ndarray | None = None  # float32 [n, 3]
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # float32 [n], a scan's own

    def transform(self, matrix: np.ndarray) -> None:
        """Maps each point `p` to `matrix·p`. Normals stay perpendicular to their surfaces."""
        self.coord = self.coord @ matrix.T.astype(np.float32)
        if self.normal is not None:
            normal = self.normal @ np.linalg.inv(matrix).astype(np.float32)
            self.normal = normal / np.maximum(np.linalg.norm(normal, axis=1, keepdims=True), np.float32(1e-12))

    def keep(self, rows: np.ndarray) -> None:
        self.label = self.label[rows] if len(self.label) == len(self.coord) else self.label
        self.fields = {name: values[rows] for name, values in self.fields.items()}
        for name in ("coord", "color", "place", "normal"):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values[rows])
