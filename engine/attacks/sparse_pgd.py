"""A gradient attack under L0. It is jostle's own, and not a port of a published attack of this name.

It keeps a running mean of the normalised gradients. As in Frank-Wolfe, the next query is the point of the
threat set that is best for that linear model of the loss:

    mean  <- mean + rate * (gradient / max|gradient| - mean)
    x_adv <- x, with the epsilon pixels that raise mean . x_adv most set to a corner of the bounds
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.base import RestartAttack, target_count
from jostle.engine.attacks.kernel import Kernel, Reply, Task, cosine
from jostle.engine.attacks.view import SearchView
from jostle.engine.threats import L0
from jostle.engine.threats.solvers import scale_to_unit_max

# The weight of the newest gradient in the running mean, at the start of a run and at its end.
_AVERAGING_RATE = (0.3, 0.03)


class SparsePGDState(NamedTuple):
    x: Array
    mean_gradient: Array


class SparsePGDKernel(Kernel[SparsePGDState]):
    def init(self, threat: L0, task: Task, classes: int) -> SparsePGDState:
        noise = jax.random.uniform(task.key, task.x.shape, task.x.dtype, -1, 1)
        return SparsePGDState(_best_vertex(threat, task, noise), noise / noise.size)

    def step(self, threat: L0, task: Task, state: SparsePGDState, reply: Reply) -> SparsePGDState:
        rate = cosine(reply.number / task.queries, *_AVERAGING_RATE)
        gradient = scale_to_unit_max(reply.gradient)
        mean_gradient = state.mean_gradient + rate * (gradient - state.mean_gradient)
        return SparsePGDState(_best_vertex(threat, task, mean_gradient), mean_gradient)


def _best_vertex(threat: L0, task: Task, mean_gradient: Array) -> Array:
    """Returns the point of the threat set that has the largest product with `mean_gradient`."""
    lower, upper = threat.box(task.x)
    corner = jnp.where(mean_gradient > 0, upper, lower)
    gains = threat.per_pixel(mean_gradient * (corner - task.x))
    # Break ties, because pixels that tie for the last position would all be left out.
    order = jnp.arange(gains.size, dtype=gains.dtype).reshape(gains.shape) / gains.size
    return threat.keep_best(task.x, corner, gains * (1 + 1e-3 * order), task.eps)


@dataclasses.dataclass(frozen=True)
class SparsePGD(RestartAttack):
    """A gradient-guided search over sets of epsilon pixels under `L0`. It is exact on a linear model.

    Attributes:
        steps: Gradient steps per run.
        restarts: Runs per example and epsilon. The first is untargeted, and the next ones target the
            likeliest wrong classes in turn.
    """

    steps: int = 40
    restarts: int = 10
    threats = (L0,)

    def kernel(self, threat: L0) -> SparsePGDKernel:
        return SparsePGDKernel()

    def period(self, search: SearchView) -> int | None:
        return super().period(search) and target_count(search) + 1

    def run_ranks(self, search: SearchView, restart: int) -> Sequence[int]:
        return [restart % (target_count(search) + 1)]
