"""spconv 2.3 as an engine, with guards for what it gets wrong or leaves unchecked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from sparsefuse.engines.adapter import Adapter, take_rows
from sparsefuse.errors import InputError
from sparsefuse.ops import Window
from sparsefuse.ops.dispatch import needs_grad
from sparsefuse.ops.packing import contiguous_as, packed
from sparsefuse.registry import register
from sparsefuse.structures import Link, Sites

_IS_CUDA_TORCH = torch.version.cuda is not None
_GPU_BUILD = "spconv-cu118" if str(torch.version.cuda).startswith("11.") else "spconv-cu126"
_MAX_CELLS = 2**31 - 1  # on a CPU, spconv's int32 keys overflow in a larger grid


@register("engine", "spconv")
class SpconvEngine(Adapter):
    """The engine "spconv", which convolves with spconv 2.3: in float32 or float16 on a GPU, and float32 on a CPU.

    On a CPU it runs on one thread, because spconv's results are wrong on more.
    """

    name = package = "spconv"
    remedy = f"pip uninstall -y spconv cumm && pip install {_GPU_BUILD}" if _IS_CUDA_TORCH else "pip install -U spconv"

    def runs_on(self, device: torch.device) -> bool:
        from spconv.cppconstants import CPU_ONLY_BUILD

        return device.type == "cpu" or (device.type == "cuda" and not CPU_ONLY_BUILD)

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.float32, torch.float16) if device.type == "cuda" else (torch.float32,)

    def run(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool) -> Tensor:
        spconv_link = link.cached(_SpconvLink)
        convolve = spconv_link.up if transposed else spconv_link.down
        inputs = feat, packed(contiguous_as, weight.movedim(1, -1), feat.dtype)
        if feat.is_cuda:
            return convolve(*inputs)
        if needs_grad(*inputs):
            return _SingleThreadedCall.apply(convolve, *inputs)
        with _one_thread():
            return convolve(*inputs)


class _SpconvLink:
    """A `Link` as spconv needs it: non-negative int32 indices, in a spatial shape that crops no output."""

    def __init__(self, link: Link) -> None:
        self.window, self.submanifold = link.window, link.is_submanifold
        fine, self.coarse, (batch, *shape) = link.fine.compact(link.coarse, link.window, _MAX_CELLS)
        if batch * prod(shape) > (2**62 if fine.is_cuda else _MAX_CELLS):
            raise InputError(f"engine 'spconv' cannot index {batch} grids of {shape} cells; engine 'native' can")
        self.fine: dict[str, Any] = {"indices": fine.int().contiguous(), "spatial_shape": shape, "batch_size": batch}
        self.last_output: Any = None  # kept without its features, for spconv's output indices and indice pairs

    def down(self, feat: Tensor, weight: Tensor) -> Tensor:
        """Convolves `feat` [V_fine, C] with `weight` [D, kx, ky, kz, C], and returns [V_coarse, D]."""
        from spconv.pytorch import SparseConvTensor

        pairs = self.last_output.indice_dict if self.last_output is not None and self.submanifold else None
        class_name = "SubMConv3d" if self.submanifold else "SparseConv3d"
        out = self._call(class_name, SparseConvTensor(feat, **self.fine, indice_dict=pairs), weight)
        self.last_output = out.replace_feature(out.features.new_empty((len(out.features), 0)))
        return out.features if self.submanifold else _rows_at(out.features, out.indices, self.coarse)

    def up(self, feat: Tensor, weight: Tensor) -> Tensor:
        """Convolves `feat` [V_coarse, C] with `weight` [D, kx, ky, kz, C] in reverse, and returns [V_fine, D]."""
        if self.last_output is None:  # an inverse convolution needs the indice pairs of a forward one
            self.down(feat.new_zeros((len(self.fine["indices"]), 8)), feat.new_zeros((8, *self.window.kernel, 8)))
        x = self.last_output.replace_feature(_rows_at(feat, self.coarse, self.last_output.indices))
        return self._call("SparseInverseConv3d", x, weight).features

    def _call(self, class_name: str, x: Any, weight: Tensor) -> Any:
        layer = _weightless_layer(class_name, weight.shape[-1], len(weight), self.window)
        # The first argument is `training`. On a GPU, spconv computes no gradients without it.
        return layer._conv_forward(torch.is_grad_enabled(), x, weight, None)


def _rows_at(feat: Tensor, coords: Tensor, query_coords: Tensor) -> Tensor:
    """Looks up `feat`, which lies on `coords`, at `query_coords`. A missing voxel gives zeros."""
    return take_rows(feat, Sites(coords).find(Sites(query_coords), Window()))


@cache
def _weightless_layer(class_name: str, c_in: int, c_out: int, window: Window) -> Any:
    """Builds a spconv layer on the meta device. The weight is passed with each call."""
    import spconv.pytorch

    options: dict[str, Any] = {} if class_name == "SparseInverseConv3d" else {"dilation": list(window.dilation)}
    if class_name == "SparseConv3d":
        options["stride"] = list(window.stride)
    with torch.device("meta"):
        return getattr(spconv.pytorch, class_name)(
            c_in, c_out, list(window.kernel), bias=False, indice_key="link", **options
        )


@contextmanager
def _one_thread() -> Iterator[None]:
    """Limits torch to one thread. On a CPU, spconv's threads race and corrupt different rows on each call."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _without_cuda_stream() -> Iterator[None]:
    """Stubs out the CUDA stream that spconv's backward pass asks for. It is unused on a CPU, and raises with no GPU."""
    from spconv.pytorch import ops as spconv_ops

    get_current_stream = spconv_ops.get_current_stream
    spconv_ops.get_current_stream = lambda: 0
    try:
        yield
    finally:
        spconv_ops.get_current_stream = get_current_stream


class _SingleThreadedCall(torch.autograd.Function):
    """Runs a spconv call on a CPU, so that both its forward and its backward pass use one thread."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.inputs = [x.detach().requires_grad_() for x in inputs]
        with _one_thread(), torch.enable_grad():
            ctx.out = function(*ctx.inputs)
        return ctx.out.detach().clone()  # callers may write to it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with _one_thread(), _without_cuda_stream():
            return None, *torch.autograd.grad(ctx.out, ctx.inputs, grad, retain_graph=True)
