"""Shape checks on a layer's input, so that a mistake gives a readable error and not a device-side assert."""

from torch import Tensor, nn

from sparsefuse.errors import InputError


def check_features(layer: nn.Module, feat: Tensor, channels: int, num_points: int | None = None) -> None:
    """Raises an `InputError` that names `layer` unless `feat` is [num_points, channels]."""
    name = type(layer).__name__
    if feat.ndim != 2 or feat.shape[1] != channels:
        raise InputError(f"{name} has in_channels={channels}, but the features are {list(feat.shape)}")
    if num_points is not None and len(feat) != num_points:
        raise InputError(f"{name} got {len(feat)} rows of features for {num_points} points")
