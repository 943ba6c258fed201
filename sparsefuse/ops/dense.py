"""Dense matrix products over many rows.

On a CPU they are posed as 1×1 convolutions. torch gives those to oneDNN, which uses AVX-512 on any processor that
has it; its matrix products go to MKL, which on AMD processors runs at under half that speed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from sparsefuse.ops.dispatch import autocast

# Below this many multiplications, setting up a oneDNN primitive for a new shape costs more than it saves.
ONEDNN_WORK = 1 << 23
_IDLE = (2, 1)  # a dilation that changes nothing, without which torch passes oneDNN over on a single thread
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def linear(x: Tensor | Sequence[Tensor], weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`x·weightᵀ + bias`: [N, C], [D, C], [D] -> [N, D]. Several `x` act as their concatenation, which is not made."""
    first, *others = (autocast(part) for part in ([x] if isinstance(x, Tensor) else x))
    weight = weight.to(first.dtype)
    bias = None if bias is None else bias.to(first.dtype)
    if not others:
        if relu and first.is_cuda and bias is not None and not torch.is_grad_enabled():
            return torch._addmm_activation(bias, first, weight.T)  # the ReLU runs in cuBLAS's epilogue
        out = _product(first, weight, bias)
    else:
        weights = weight.split([part.shape[1] for part in (first, *others)], dim=1)
        out = _product(first, weights[0], bias)
        for part, columns in zip(others, weights[1:], strict=True):
            out = out.addmm_(part, columns.T) if part.is_cuda else out + _product(part, columns, None)
    return out.relu_() if relu else out


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    """`aᵀ·b`: [N, C], [N, D] -> [C, D]."""
    if not _suits_onednn(b, a.shape[1]):
        return a.T @ b
    return conv2d_weight(_image(b), (a.shape[1], b.shape[1], 1, 1), _image(a), dilation=_IDLE).flatten(1)


def pad_rows(x: Tensor, rows: int) -> Tensor:
    """[n, C] followed by zeros, [rows, C]."""
    return x if len(x) == rows else functional.pad(x, (0, 0, 0, rows - len(x)))


def bucket(size: int) -> int:
    """`size` rounded up to one of eight steps in each doubling, so that what is built for one shape is used again."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(x, len(weight)):
        return functional.linear(x, weight, bias)
    out = functional.conv2d(_image(x), weight[:, :, None, None], bias, dilation=_IDLE)
    return out.permute(0, 2, 3, 1).reshape(len(x), -1)


def _suits_onednn(x: Tensor, width: int) -> bool:
    return x.is_cpu and _HAS_ONEDNN and x.dtype == torch.float32 and x.numel() * width >= ONEDNN_WORK


def _image(x: Tensor) -> Tensor:
    """[N, C] as a channels-last image [1, C, 1, N], without a copy."""
    return x.contiguous().view(1, 1, len(x), -1).permute(0, 3, 1, 2)
