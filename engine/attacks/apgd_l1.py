"""l1-APGD (Croce and Hein, 2021), the variant of Auto-PGD that `APGD` runs under L1.

Each step moves only the k features with the largest gradient, by equal amounts:

    x_adv <- project(x_adv + size * sign(top_k(gradient)) / k)

At a checkpoint after every 4% of the steps, k becomes the number of features that the best iterate has
changed, divided by 1.5. If that number has fallen by more than 5%, the step size goes back to epsilon and the
run continues from the best iterate. Otherwise the step size is divided by 1.5, down to epsilon/10.

The losses and the early stopping depart from the authors' code as `apgd.py` describes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.apgd_common import Iterate, LossKnobKernel, percent_of_steps
from jostle.engine.attacks.kernel import Reply, Task, tree_where
from jostle.engine.threats import Ball
from jostle.engine.threats.solvers import bisect


class L1APGDState(NamedTuple):
    """A step moves `top_k` features. At the last checkpoint the best iterate had changed `support`."""

    x: Array
    best: Iterate
    size: Array
    top_k: Array
    support: Array


class L1APGDKernel(LossKnobKernel[L1APGDState]):
    """l1-APGD at a fixed radius."""

    def init(self, threat: Ball, task: Task, classes: int) -> L1APGDState:
        radius, features = self._radius(task, jnp.zeros(())), jnp.float32(task.x.size)
        x = threat.project(task.x, task.x + jax.random.normal(task.key, task.x.shape, task.x.dtype), radius)
        return L1APGDState(x, Iterate.unqueried(x), radius, 0.2 * features, features)

    def step(self, threat: Ball, task: Task, state: L1APGDState, reply: Reply) -> L1APGDState:
        radius, next_radius = self._radius(task, reply.number), self._radius(task, reply.number + 1)
        current = Iterate(state.x, reply.loss, reply.gradient)
        best = tree_where(reply.loss > state.best.loss, current, state.best)
        support = jnp.sum(best.x != task.x, dtype=jnp.float32)

        checkpoint = (reply.number > 0) & (reply.number % self._checkpoint_interval(task) == 0)
        new_phase = next_radius < radius
        reset = new_phase | (checkpoint & (support < 0.95 * state.support))
        size = jnp.where(checkpoint, jnp.maximum(state.size / 1.5, radius / 10), state.size)
        size = jnp.where(reset, next_radius, size)
        top_k = jnp.where(checkpoint, support / 1.5, state.top_k)
        current = tree_where(reset, best, current)

        # A new phase starts from the best iterate of the last, projected onto the smaller ball.
        step = jnp.where(new_phase, 0, size * threat.unit(_largest_signs(current.gradient, top_k)))
        x = threat.project(task.x, current.x + step, next_radius)
        changed = jnp.sum(x != task.x, dtype=jnp.float32)
        restarted = L1APGDState(x, Iterate.unqueried(x), size, changed / 1.5, changed)
        continued = L1APGDState(x, best, size, top_k, jnp.where(checkpoint, support, state.support))
        return tree_where(new_phase, restarted, continued)

    def _radius(self, task: Task, number: Array) -> Array:
        return task.eps

    def _checkpoint_interval(self, task: Task) -> Array:
        return percent_of_steps(task, 4)


class ShrinkingL1APGDKernel(L1APGDKernel):
    """Spends 30% of the steps at three times the radius and 30% at twice, to find the right features."""

    leaves_ball = True

    def _radius(self, task: Task, number: Array) -> Array:
        progress = number / task.queries
        return task.eps * (1 + (progress < 0.3) + (progress < 0.6))

    def _checkpoint_interval(self, task: Task) -> Array:
        # This is 4% of one of the three phases, instead of 4% of the whole run.
        return jnp.maximum(percent_of_steps(task, 4) // 3, 1)


def _largest_signs(gradient: Array, count: Array) -> Array:
    """Returns the signs of the `count` largest entries, or of at least one, and zero elsewhere."""
    size = jnp.abs(gradient)
    below, _ = bisect(lambda least: jnp.sum(size > least) < jnp.maximum(count, 1), jnp.max(size))
    return jnp.where(size > below, jnp.sign(gradient), 0)
