"""Reads the weights in a checkpoint, without running any code in it."""

from jostle.models.checkpoints.state import read_checkpoint
from jostle.models.checkpoints.weights import Weights

__all__ = ["Weights", "read_checkpoint"]
