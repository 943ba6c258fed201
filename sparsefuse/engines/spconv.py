"""spconv 2.3 as an engine, with guards for what it gets wrong or leaves unchecked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from sparsefuse.engines.adapter import Adapter, take_rows
from sparsefuse.errors import InputError
from sparsefuse.ops import Window
from sparsefuse.ops.dispatch import needs_grad
from sparsefuse.ops.packing import contiguous_as, packed
from sparsefuse.registry import register
from sparsefuse.structures import Link, Sites

_FOR_CUDA = torch.version.cuda is not None
_GPU_BUILD = "spconv-cu118" if str(torch.version.cuda).startswith("11.") else "spconv-cu126"
_MAX_CELLS = 2**31 - 1  # its keys wrap past this on a CPU


@register("engine", "spconv")
class SpconvEngine(Adapter):
    name = package = "spconv"
    remedy = f"pip uninstall -y spconv cumm && pip install {_GPU_BUILD}" if _FOR_CUDA else "pip install -U spconv"

    def runs_on(self, device: torch.device) -> bool:
        from spconv.cppconstants import CPU_ONLY_BUILD

        return device.type == "cpu" or (device.type == "cuda" and not CPU_ONLY_BUILD)

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.float32, torch.float16) if device.type == "cuda" else (torch.float32,)

    def run(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool) -> Tensor:
        sites = link.cached(_Translation)
        convolve = sites.up if transposed else sites.down
        inputs = feat, packed(contiguous_as, weight.movedim(1, -1), feat.dtype)
        if feat.is_cuda:
            return convolve(*inputs)
        if needs_grad(*inputs):
            return _Guarded.apply(convolve, *inputs)
        with _one_thread():
            return convolve(*inputs)


class _Translation:
    """A link in spconv's terms: int32 coordinates from zero, in a box roomy enough that it drops no output."""

    def __init__(self, link: Link) -> None:
        self.window, self.submanifold = link.window, link.is_submanifold
        fine, self.coarse, (batch, *shape) = link.fine.compact(link.coarse, link.window, _MAX_CELLS)
        if batch * prod(shape) > (2**62 if fine.is_cuda else _MAX_CELLS):
            raise InputError(f"engine 'spconv' cannot index {batch} grids of {shape} cells; engine 'native' can")
        self.fine: dict[str, Any] = {"indices": fine.int().contiguous(), "spatial_shape": shape, "batch_size": batch}
        self.theirs: Any = None  # spconv's latest output, less its features: its own coarse sites, and its index pairs

    def down(self, feat: Tensor, weight: Tensor) -> Tensor:
        """[V_fine, C], [D, kx, ky, kz, C] -> [V_coarse, D]."""
        from spconv.pytorch import SparseConvTensor

        pairs = self.theirs.indice_dict if self.theirs is not None and self.submanifold else None
        kind = "SubMConv3d" if self.submanifold else "SparseConv3d"
        out = self._call(kind, SparseConvTensor(feat, **self.fine, indice_dict=pairs), weight)
        self.theirs = out.replace_feature(out.features.new_empty((len(out.features), 0)))
        return out.features if self.submanifold else _realign(out.features, out.indices, self.coarse)

    def up(self, feat: Tensor, weight: Tensor) -> Tensor:
        """[V_coarse, C], [D, kx, ky, kz, C] -> [V_fine, D]."""
        if self.theirs is None:  # spconv can only go back along the pairs of a convolution that it has run
            self.down(feat.new_zeros((len(self.fine["indices"]), 8)), feat.new_zeros((8, *self.window.kernel, 8)))
        x = self.theirs.replace_feature(_realign(feat, self.coarse, self.theirs.indices))
        return self._call("SparseInverseConv3d", x, weight).features

    def _call(self, kind: str, x: Any, weight: Tensor) -> Any:
        layer = _layer(kind, weight.shape[-1], len(weight), self.window)
        return layer._conv_forward(torch.is_grad_enabled(), x, weight, None)  # its eval mode has no gradients on a GPU


def _realign(feat: Tensor, coords: Tensor, wanted: Tensor) -> Tensor:
    """The rows of `feat` at the `wanted` sites, and zeros where it has none."""
    return take_rows(feat, Sites(coords).find(Sites(wanted), Window()))


@cache
def _layer(kind: str, c_in: int, c_out: int, window: Window) -> Any:
    """A spconv layer that holds no weights."""
    import spconv.pytorch

    options: dict[str, Any] = {} if kind == "SparseInverseConv3d" else {"dilation": list(window.dilation)}
    if kind == "SparseConv3d":
        options["stride"] = list(window.stride)
    with torch.device("meta"):
        return getattr(spconv.pytorch, kind)(c_in, c_out, list(window.kernel), bias=False, indice_key="link", **options)


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a CPU spconv's threads race, and corrupt different rows on each call."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Guarded(torch.autograd.Function):
    """Runs a spconv call and its backward pass on a CPU."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.inputs = [x.detach().requires_grad_() for x in inputs]
        with _one_thread(), torch.enable_grad():
            ctx.out = function(*ctx.inputs)
        return ctx.out.detach().clone()  # callers may write to it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Its backward pass asks for a CUDA stream, which it never uses here and which raises without a GPU.
        with _one_thread(), patch("spconv.pytorch.ops.get_current_stream", lambda: 0):
            return None, *torch.autograd.grad(ctx.out, ctx.inputs, grad, retain_graph=True)
