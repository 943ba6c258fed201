"""Packs weights into the layout that a kernel reads, and caches the result where that is safe.

A weight is packed again for each call, because a write through `.data` or by a fused optimizer cannot be detected. Only
the weights of an inference copy, which have been passed to `freeze`, keep their packed form.
"""

from collections.abc import Callable, Hashable, Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# For each frozen storage, the packed forms of its views, each with the version of the weight it was made from.
_CACHE: "WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[int, Tensor]]]" = WeakKeyDictionary()


def freeze(weights: Iterable[Tensor]) -> None:
    """Lets `packed` cache these weights.

    They must then change only by in-place ops that raise their version counter, such as those of `load_state_dict`.
    """
    for weight in weights:
        _CACHE.setdefault(weight.untyped_storage(), {})


def packed(pack: Callable[..., Tensor], weight: Tensor, *options: Hashable) -> Tensor:
    """Returns `pack(weight, *options)`, from the cache if `weight` is frozen. It may be any view of a parameter."""
    if torch.compiler.is_compiling():
        return pack(weight, *options)
    cached = _CACHE.get(weight.untyped_storage())
    if cached is None or weight.requires_grad:
        return pack(weight, *options)
    key = pack, weight.storage_offset(), weight.shape, weight.stride(), options
    if key not in cached or cached[key][0] != weight._version:
        with torch.inference_mode(False):
            result = pack(weight, *options)
        # Caching a view of the weight itself would keep the weight alive for ever.
        if result.untyped_storage() is weight.untyped_storage():
            return result
        cached[key] = weight._version, result
    return cached[key][1]


def contiguous_as(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The simplest `pack` function: `weight` contiguous and in `dtype`, with at most one copy."""
    return weight.to(dtype, memory_format=torch.contiguous_format).contiguous()
