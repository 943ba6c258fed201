"""Weights in the layout that a kernel reads.

A weight is packed anew for each call, since nothing tells of a write through `.data` or by a fused optimizer.
Only the weights of an inference copy, which are `frozen`, keep their packed form.
"""

from collections.abc import Callable, Hashable, Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_KEPT: "WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[int, Tensor]]]" = WeakKeyDictionary()


def freeze(weights: Iterable[Tensor]) -> None:
    """Promises that these change only by in-place ops, such as those of `load_state_dict`, which torch counts."""
    for weight in weights:
        _KEPT.setdefault(weight.untyped_storage(), {})


def packed(pack: Callable[..., Tensor], weight: Tensor, *options: Hashable) -> Tensor:
    """`pack(weight, *options)`, where `weight` may be any view of a parameter."""
    if torch.compiler.is_compiling() or (kept := _KEPT.get(weight.untyped_storage())) is None or weight.requires_grad:
        return pack(weight, *options)
    key = pack, weight.storage_offset(), weight.shape, weight.stride(), options
    if key not in kept or kept[key][0] != weight._version:
        with torch.inference_mode(False):
            own = pack(weight, *options)
        if own.untyped_storage() is weight.untyped_storage():  # keeping it would keep the weight alive for ever
            return own
        kept[key] = weight._version, own
    return kept[key][1]


def contiguous_as(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A packing, in at most one copy."""
    return weight.to(dtype, memory_format=torch.contiguous_format).contiguous()
