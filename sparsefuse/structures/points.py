"""A ragged batch of point clouds."""

from typing import Any

import torch
from torch import Tensor

from sparsefuse.errors import InputError
from sparsefuse.ops import Segments

MAX_POINTS = 2**31 - 1  # neighbour tables hold int32 rows


class Points:
    """A batch of point clouds: `coord` [N, 3], `feat` [N, C] and `offset` [B], as in Pointcept.

    `offset` holds the cumulative end of each cloud; without it, all points form one cloud. Tensors and arrays are both
    accepted. All values are checked here, once, so that a forward pass need not check them.

    Pass coordinates that are far from the origin as float64: they are moved to the origin before any rounding.
    """

    __slots__ = ("coord", "feat", "offset")
    coord: Tensor
    feat: Tensor
    offset: Tensor

    def __init__(self, coord: Any, feat: Any, offset: Any = None) -> None:
        coord, feat = torch.as_tensor(coord), torch.as_tensor(feat)
        if coord.ndim != 2 or coord.shape[1] != 3:
            raise InputError(f"coord must be [N, 3], not {list(coord.shape)}")
        if len(coord) > MAX_POINTS:
            raise InputError(f"a batch holds at most {MAX_POINTS:,} points, not {len(coord):,}")
        if feat.ndim != 2 or len(feat) != len(coord):
            raise InputError(f"feat must be [{len(coord)}, C] to match coord, not {list(feat.shape)}")
        if not feat.is_floating_point():
            raise InputError(f"feat must be floating point, not {feat.dtype}")
        if feat.device != coord.device:
            raise InputError(f"coord is on {coord.device} but feat is on {feat.device}")
        for name, values in (("coord", coord), ("feat", feat)):
            if not (values.sum().isfinite() or values.isfinite().all()):  # the sum is far quicker, but may overflow
                first_row = int((~values.isfinite()).nonzero()[0, 0])
                raise InputError(f"{name} holds NaN or infinity, first in row {first_row}")
        self.coord = coord if coord.is_floating_point() else coord.double()
        self.feat = feat
        self.offset = _checked_offset([len(coord)] if offset is None else offset, len(coord)).to(coord.device)

    @classmethod
    def unchecked(cls, coord: Tensor, feat: Tensor, offset: Tensor) -> "Points":
        """Wraps tensors known to be valid, with an int64 `offset`. It skips the checks, which wait for a GPU."""
        points = object.__new__(cls)
        points.coord, points.feat, points.offset = coord, feat, offset
        return points

    @property
    def clouds(self) -> Segments:
        return Segments.from_offset(self.offset, len(self))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Points":
        return self.unchecked(*(tensor.to(torch.device(device), non_blocking=non_blocking) for tensor in self._tensors))

    def pin_memory(self) -> "Points":
        return self.unchecked(*(tensor.pin_memory() for tensor in self._tensors))

    @property
    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.coord, self.feat, self.offset

    def __len__(self) -> int:
        return len(self.coord)

    def __repr__(self) -> str:
        return f"Points({len(self)} points, {self.feat.shape[1]} features, {len(self.offset)} clouds)"


def _checked_offset(offset: Any, num_points: int) -> Tensor:
    ends = torch.as_tensor(offset)
    if ends.ndim != 1 or len(ends) == 0 or ends.is_floating_point():
        raise InputError(f"offset must be integers [B], not {ends.dtype} {list(ends.shape)}")
    values = ends.tolist()
    if values[0] < 0 or values != sorted(values) or values[-1] != num_points:
        raise InputError(f"offset must be the clouds' cumulative ends, rising to {num_points}, not {values}")
    return ends.long().contiguous()
