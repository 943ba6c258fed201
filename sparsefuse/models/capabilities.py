"""What a model can do, beyond mapping `Points` to a `Prediction`."""

from typing import Any, Literal, NamedTuple


class Capabilities(NamedTuple):
    """The optional properties of a model that training and inference read.

    A model declares one as a class attribute of the same name, and otherwise has the default.

    `per_cloud` means that it classifies whole clouds, and returns one row for each. `capturable` means that no shape in
    its forward pass depends on the coordinates, so a CUDA graph can capture it. `cpu_batch_points` is how many points
    one inference pass on a CPU can take before its activations outgrow the cache.

    `input_position` says where the input features lie in a layer that reads them beside other channels: `first` or
    `last`. Without it, such a layer starts afresh when `init_from` had other features.
    """

    per_cloud: bool = False
    capturable: bool = False
    cpu_batch_points: int = 8192
    input_position: Literal["first", "last"] | None = None

    @classmethod
    def of(cls, model: Any) -> "Capabilities":
        """Reads the capabilities of a model or of a model class."""
        values: dict[str, Any] = {name: getattr(model, name, default) for name, default in cls._field_defaults.items()}
        return cls(**values)
