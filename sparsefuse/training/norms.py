"""What a run does to every batch norm of a model, whether it is one of our blocks' or a plugin's own."""

from functools import partial

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparsefuse.ops.norm import synchronized_norm


def freeze_norms(model: nn.Module) -> None:
    """Makes them use their running statistics, until the model's mode is set again."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.eval()


def synchronize_norms(model: nn.Module) -> None:
    """Makes them take their statistics over all ranks. Unlike torch's `SyncBatchNorm`, that also works on a CPU."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.is_synchronized = True  # type: ignore[assignment]  # for `ops.batch_norm`, which skips `forward`
            if type(module).forward is _BatchNorm.forward:
                module.forward = partial(_synchronized_forward, module)  # type: ignore[method-assign]


def _synchronized_forward(norm: _BatchNorm, x: Tensor) -> Tensor:  # [N, C, ...] -> [N, C, ...]
    if not norm.training:
        return _BatchNorm.forward(norm, x)
    channels_last = x.movedim(1, -1)
    return synchronized_norm(channels_last.flatten(0, -2), norm).view(channels_last.shape).movedim(-1, 1).contiguous()
