"""Running a trained model: the fast copy, whole rooms and shapes, users' scans, and pictures."""

from sparsefuse.inference.labeller import Labeller, Labels, predict
from sparsefuse.inference.optimize import optimize
from sparsefuse.inference.rooms import room_probabilities
from sparsefuse.inference.shapes import shape_probabilities
from sparsefuse.inference.voter import Voter

__all__ = ["Labeller", "Labels", "Voter", "optimize", "predict", "room_probabilities", "shape_probabilities"]
