"""What the two kernels of Auto-PGD, in `apgd.py` and `apgd_l1.py`, have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.kernel import Kernel, State, Task
from jostle.engine.core.losses import ALL, loss_by_number


class Iterate(NamedTuple):
    """An input with its loss and gradient, so that going back to it costs no query."""

    x: Array
    loss: Array
    gradient: Array

    @staticmethod
    def unqueried(x: Array) -> "Iterate":
        """Returns a stand-in for the best iterate, which any query will improve on."""
        return Iterate(x, jnp.float32(-jnp.inf), jnp.zeros_like(x))


@dataclasses.dataclass(frozen=True)
class LossKnobKernel(Kernel[State]):
    """A kernel whose one knob is an index into `LOSSES`, and is among `losses`."""

    losses: tuple[int, ...] = ALL

    def loss(self, task: Task, state: State, number: Array, logits: Array, aux: Any) -> Array:
        return loss_by_number(task.knobs[0], logits, task.loss_classes, task.scale, self.losses)


def percent_of_steps(task: Task, percent: int) -> Array:
    """Returns this percentage of the run's steps, rounded down, and at least 1."""
    return jnp.maximum((task.queries - 1) * percent // 100, 1)
