"""What a model can do, beyond mapping `Points` to a `Prediction`."""

from typing import Any, NamedTuple


class Capabilities(NamedTuple):
    """A model declares any of these as a class attribute of the same name, and has the default otherwise.

    `per_cloud`: it classifies whole clouds, and gives one row for each.
    `capturable`: no shape in its pass depends on the coordinates, so a CUDA graph can hold it.
    `cpu_batch_points`: how many points an inference pass on a CPU takes before its activations outgrow the cache.
    """

    per_cloud: bool = False
    capturable: bool = False
    cpu_batch_points: int = 8192

    @classmethod
    def of(cls, model: Any) -> "Capabilities":
        """From a model or its class."""
        return cls._make(getattr(model, name, default) for name, default in cls._field_defaults.items())
