"""The shape of a sliding window, as `torch.nn.Conv3d` defines it."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from sparsefuse.errors import InputError

Triple = tuple[int, int, int]
Size = int | Sequence[int]


class Window(NamedTuple):
    """Output site `o` reads the input at `o·stride − padding + k·dilation`, for each offset `k` of the kernel."""

    kernel: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)

    @classmethod
    def of(cls, kernel_size: Size, stride: Size = 1, padding: Size | None = None, dilation: Size = 1) -> "Window":
        """Builds a window from `Conv3d`'s arguments, each one integer or three.

        Without `padding`, an odd kernel is centred on its site and an even one starts there.
        """
        kernel = _triple("kernel_size", kernel_size, 1)
        dilations = _triple("dilation", dilation, 1)
        if padding is None:
            padding = [size // 2 * step if size % 2 else 0 for size, step in zip(kernel, dilations, strict=True)]
        return cls(kernel, _triple("stride", stride, 1), _triple("padding", padding, 0), dilations)

    @property
    def volume(self) -> int:
        return prod(self.kernel)

    @property
    def is_centred(self) -> bool:
        """Whether each output lies on the middle offset of its window."""
        odd = all(size % 2 for size in self.kernel)
        return odd and self.stride == (1, 1, 1) and [2 * pad for pad in self.padding] == self.span

    @property
    def span(self) -> list[int]:
        """The distance in cells from the first offset to the last, along each axis."""
        return [(size - 1) * step for size, step in zip(self.kernel, self.dilation, strict=True)]

    def output_shape(self, shape: Sequence[int]) -> list[int]:
        """How many windows fit along each axis of a dense input."""
        return [
            (n + 2 * p - span - 1) // s + 1
            for n, s, p, span in zip(shape, self.stride, self.padding, self.span, strict=False)
        ]


def _triple(name: str, value: Size, minimum: int) -> Triple:
    values = list(value) if isinstance(value, Sequence) else [value] * 3
    if len(values) != 3 or any(item != int(item) or item < minimum for item in values):
        raise InputError(f"{name} must be one integer or three, each {minimum} or more, not {value}")
    return int(values[0]), int(values[1]), int(values[2])
