"""What every data set says of itself, and how they all find their files."""

from abc import ABC
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from sparsefuse.data.preprocessing import Preprocessing
from sparsefuse.data.sample import IGNORE
from sparsefuse.errors import InputError

Split = Literal["train", "val"]
Found = TypeVar("Found")


class LabelledData(ABC):
    classes: Sequence[str]
    ignore_value = IGNORE  # what a prediction holds for a point without coordinates

    @property
    def label_values(self) -> list[int]:
        """What a prediction holds for each class."""
        return list(range(len(self.classes)))

    def serve(self, preprocess: Preprocessing) -> None:  # noqa: B027
        """Learns which inputs will be asked of it, before any data is."""


def official_coverage(scored: int, official: int, what: str, verb: str = "Scored") -> str:
    """The report's sentence on how much of an official split was scored."""
    sentence = f"{verb} {scored} of the {official} official {what}."
    return sentence if scored == official else f"{sentence} This is not comparable with published scores."


def words(file: Path) -> list[str]:
    """Of a list of names."""
    return file.read_text(encoding="utf-8-sig", errors="replace").split()


def listing(folder: Path) -> list[Path]:
    """Its entries in order, without hidden ones; none if it is not a folder."""
    if not folder.is_dir():
        return []
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))


def entries(folder: Path) -> dict[str, Path]:
    """The same by lower-case name."""
    return {entry.name.lower(): entry for entry in listing(folder)}


def locate(root: Path, look: Callable[[Path], Found], name: str, download: str) -> Found:
    """What `look` finds in `root`, or else in the one folder there that an archive has unpacked to."""
    if found := look(root):
        return found
    nested = {folder.name: found for folder in listing(root) if (found := look(folder))}
    if len(nested) > 1:
        raise InputError(f"'{root}' holds several copies of {name}; set data.root to one of: {', '.join(nested)}")
    if not nested:
        raise InputError(
            f"{name} not found: '{root}' {'holds none of its layouts' if root.is_dir() else 'is not a folder'}. "
            f"{download} into that folder, or pass --cfg-options data.root=FOLDER"
        )
    return nested.popitem()[1]
