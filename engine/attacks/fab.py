"""The fast adaptive boundary attack, FAB (Croce and Hein, 2020).

Each step linearises the decision boundary at the iterate, and finds the shortest moves to that hyperplane
from the iterate (d) and from the clean input (d_clean). It then steps just across, with a bias towards the
clean input:

    alpha = min(|d| / (|d| + |d_clean|), 0.1)
    x_adv <- (1 - alpha) * (x_adv + 1.05 * d) + alpha * (x + 1.05 * d_clean)

If the new point is adversarial, a backward step follows: x_adv <- x + 0.9 * (x_adv - x).

Departures from the authors' code:

- The query that tests a step also gives the next gradient, so only a backward step costs a second query.
- One run serves every epsilon, and stops once it has a break within the smallest.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.base import MAX_TARGETS, DistanceAttack
from jostle.engine.attacks.kernel import Kernel, Reply, Task
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Run
from jostle.engine.core import losses
from jostle.engine.core.errors import require_count
from jostle.engine.threats import Ball

_MAX_BIAS = 0.1
_OVERSHOOT = 1.05
_BACKWARD_STEP = 0.9


class Knobs(NamedTuple):
    """A step compares `planes` boundaries, at one query each: one per wrong class, or only the target's."""

    steps: Any
    planes: Any
    random_start: Any


class FABState(NamedTuple):
    """The state of a run.

    Attributes:
        x: The current iterate.
        steps_left: The steps still to take, or -1 once the last has been tested.
        just_stepped: Whether `x` is new, so that a backward step is due if it is adversarial.
        plane: The number of the boundary that this query linearises.
        gradient: The normal of the nearest hyperplane found so far at `x`.
        margin: The margin that belongs to that hyperplane.
        gap: The distance to it.
    """

    x: Array
    steps_left: Array
    just_stepped: Array
    plane: Array
    gradient: Array
    margin: Array
    gap: Array


class FABKernel(Kernel[FABState]):
    leaves_ball = True

    def init(self, threat: Ball, task: Task, classes: int) -> FABState:
        knobs, zero = task.unpack(Knobs), jnp.zeros((), jnp.float32)
        x = jnp.where(knobs.random_start > 0, threat.sample(task.key, task.x, task.eps / 2), task.x)
        first_plane = jnp.zeros((), jnp.int32)
        return FABState(x, knobs.steps, jnp.array(False), first_plane, jnp.zeros_like(x), zero, zero)

    def loss(self, task: Task, state: FABState, number: Array, logits: Array, aux: Any) -> Array:
        # The planes number the wrong classes, so those from the label onwards are shifted by one.
        wrong_class = state.plane + (state.plane >= task.loss_classes.source)
        target = jnp.where(task.unpack(Knobs).planes > 1, wrong_class, task.loss_classes.target)
        return losses.margin(logits, task.loss_classes._replace(target=target))

    def step(self, threat: Ball, task: Task, state: FABState, reply: Reply) -> FABState:
        gap = threat.linear_distance(reply.gradient, jnp.abs(reply.loss))
        nearer = (state.plane == 0) | (gap < state.gap)
        gradient = jnp.where(nearer, reply.gradient, state.gradient)
        margin, gap = jnp.where(nearer, reply.loss, state.margin), jnp.where(nearer, gap, state.gap)

        backward = state.just_stepped & (reply.margin > 0)
        moves = ~backward & (state.plane + 1 >= task.unpack(Knobs).planes)
        x = jnp.where(moves, _cross(threat, task.x, state.x, gradient, margin), state.x)
        x = jnp.where(backward, task.x + _BACKWARD_STEP * (state.x - task.x), x)
        steps_left = jnp.where(state.steps_left == 0, -1, state.steps_left - moves)
        plane = jnp.where(moves | backward, 0, state.plane + 1)
        return FABState(jnp.clip(x, *threat.box(task.x)), steps_left, moves, plane, gradient, margin, gap)

    def finished(self, state: FABState) -> Array:
        return state.steps_left < 0


def _cross(threat: Ball, x: Array, x_adv: Array, gradient: Array, margin: Array) -> Array:
    """Returns a point just past the hyperplane, between the crossings nearest to `x_adv` and to `x`."""
    margin = jnp.where(jnp.isfinite(margin), margin, 0)
    from_here = threat.shortest_move(x, x_adv, gradient, -margin)
    from_clean = threat.shortest_move(x, x, gradient, -margin - jnp.sum(gradient * (x - x_adv)))
    near, far = (jnp.maximum(threat.norm(move), 1e-8) for move in (from_here, from_clean))
    bias = jnp.minimum(near / (near + far), _MAX_BIAS)
    return (1 - bias) * (x_adv + _OVERSHOOT * from_here) + bias * (x + _OVERSHOOT * from_clean)


@dataclasses.dataclass(frozen=True)
class FAB(DistanceAttack):
    """The fast adaptive boundary attack (Croce and Hein, 2020), for deterministic models.

    One run serves every epsilon, and stops once it finds an adversarial example within the smallest.

    Attributes:
        steps: Steps per run.
        restarts: Runs per example and target class. The first starts at the clean input, and the others at a
            random point within half of epsilon.
        targets: How many wrong classes to target in turn. With 0, each step compares the boundaries of all
            wrong classes, at the cost of one gradient each.
    """

    steps: int = 100
    restarts: int = 1
    targets: int = MAX_TARGETS
    minimal: bool = dataclasses.field(default=False, init=False, repr=False)

    @property
    def name(self) -> str:
        return "FAB(targeted)" if self.targets else "FAB"

    def check(self, search: SearchView, threat: Ball) -> None:
        super().check(search, threat)
        require_count("FAB's steps times the classes that each step compares", self._queries(search))

    def kernel(self, threat: Ball) -> FABKernel:
        return FABKernel()

    def runs(self, search: SearchView, threat: Ball) -> Iterator[Run]:
        for run in super().runs(search, threat):
            knobs = Knobs(self.steps, self._planes(search), random_start=run.restart > 0)
            yield run._replace(queries=self._queries(search), knobs=knobs)

    def _queries(self, search: SearchView) -> int:
        return self.steps * (self._planes(search) + 1) + 1

    def _planes(self, search: SearchView) -> int:
        return 1 if self.targets or search.targeted else search.clean_logits.shape[1] - 1
