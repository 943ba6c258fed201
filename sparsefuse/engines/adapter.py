"""What every engine built on another package needs around it."""

from abc import abstractmethod

import torch
from torch import Tensor

from sparsefuse.engines.base import Engine
from sparsefuse.errors import InputError
from sparsefuse.ops import Epilogue
from sparsefuse.ops.dense import pad_rows
from sparsefuse.ops.dispatch import autocast
from sparsefuse.structures import Link


class Adapter(Engine):
    """Keeps autocast, padding rows, empty tensors, pointwise kernels and the bias away from the package."""

    @abstractmethod
    def run(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool) -> Tensor:
        """`convolve` on real rows only, of which each side has some. A submanifold link is never `transposed`."""

    def convolve(self, feat: Tensor, weight: Tensor, link: Link, transposed: bool, epilogue: Epilogue) -> Tensor:
        device, dtypes = feat.device, self.dtypes(feat.device)
        if not self.runs_on(device):
            raise InputError(
                f"engine '{self.name}' is not built for {device.type}: run `{self.remedy}`, or use 'native'"
            )
        feat = autocast(feat)
        if feat.dtype not in dtypes:
            if not torch.is_autocast_enabled(device.type):
                raise InputError(f"engine '{self.name}' has no {feat.dtype} on {device.type}; engine 'native' has")
            feat = feat.float()  # as autocast does for torch's own ops that lack its type
        weight = weight.to(feat.dtype)
        if transposed and link.is_submanifold:  # the same convolution, mirrored
            weight, transposed = weight.flip(2, 3, 4), False
        source, target = (link.coarse, link.fine) if transposed else (link.fine, link.coarse)
        with torch.autocast(device.type, enabled=False):
            if len(source.real) == 0 or len(target.real) == 0 or _reads_nothing(link):
                out = feat[:0] @ weight[:, :, 0, 0, 0].T  # no rows, yet both get their zero gradients
            elif link.window.volume == 1:  # both packages take this for a plain product, each with its own layout
                out = feat @ weight.flatten(1).T
                if not link.is_submanifold:
                    out = take_rows(out, (link.up() if transposed else link.down()).rows)
            else:
                feat = feat if source.num_valid is None else feat[: len(source.real)]
                out = self.run(feat.contiguous(), weight, link, transposed)
        return epilogue.apply(pad_rows(out, len(target.coords)))


def take_rows(feat: Tensor, rows: Tensor) -> Tensor:
    """[V, C] at a table's single column, [V_out, 1], with zeros for -1."""
    return feat.index_select(0, rows[:, 0].clamp(min=0)).masked_fill_(rows < 0, 0)


def _reads_nothing(link: Link) -> bool:
    """Whether no output has any input. Only a window that steps over cells can miss them all."""
    kernel, stride, _, dilation = link.window
    steps_over = any(s > 1 and (k < s or d > 1) for k, s, d in zip(kernel, stride, dilation, strict=True))
    return steps_over and not bool((link.down().rows >= 0).any())
