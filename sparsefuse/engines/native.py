"""The built-in engine."""

import torch
from torch import Tensor

from sparsefuse import ops
from sparsefuse.engines.base import Engine
from sparsefuse.registry import register
from sparsefuse.structures import Link


@register("engine", "native")
class NativeEngine(Engine):
    """The default engine, "native": Triton kernels on a GPU and Numba kernels on a CPU. It needs no other package."""

    name = "native"
    remedy = "apt-get install gcc python3-dev"  # Triton builds its launcher with them; nothing else can be missing
    capturable = True

    def dtypes(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.float16, torch.bfloat16, torch.float64

    def convolve(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool, epilogue: ops.Epilogue) -> Tensor:
        weight_by_offset = weight.flatten(2).permute(2, 0, 1)
        if transposed:
            return ops.gather_conv(feat, weight_by_offset, link.up(), link.down, epilogue)
        return ops.gather_conv(feat, weight_by_offset, link.down(), None if link.is_submanifold else link.up, epilogue)
