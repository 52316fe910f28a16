"""Auto-PGD, APGD (Croce and Hein, 2020). Its variant for L1 is in `apgd_l1.py`.

Each step is a PGD step with momentum, where alpha is 0.75:

    z     = project(x_adv + size * direction(gradient))
    x_adv <- project(x_adv + alpha * (z - x_adv) + (1 - alpha) * (x_adv - previous x_adv))

The step size starts at 2 epsilon. At a checkpoint it is halved, and the run goes back to its best iterate, if
at most 75% of the steps since the last checkpoint raised the loss, or if neither the size nor the best loss
has changed since then. The first checkpoint comes after 22% of the steps, and each later interval is shorter
by 3% of the steps, down to 6%.

Departures from the authors' code:

- A run starts uniformly inside the ball, not on its surface, and stops at its first break.
- The projection is exact, onto the ball and the bounds together.
- The loss of step 1 is compared with the starting loss, not with 0.
- Cross-entropy is computed as log-odds, so its gradient does not vanish on large logits.
- With too few classes for the DLR loss, the margin is used.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.apgd_common import Iterate, LossKnobKernel, percent_of_steps
from jostle.engine.attacks.apgd_l1 import L1APGDKernel, ShrinkingL1APGDKernel
from jostle.engine.attacks.base import RestartAttack
from jostle.engine.attacks.kernel import Kernel, Reply, Task, tree_where
from jostle.engine.attacks.pgd import pgd_step
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Round
from jostle.engine.core.errors import require_choice
from jostle.engine.core.losses import ALL, LOSSES
from jostle.engine.threats import Ball


class APGDState(NamedTuple):
    """The state of a run. A window is the stretch of steps between two checkpoints.

    Attributes:
        x: The current iterate.
        previous: The iterate before it, for momentum.
        best: The iterate with the highest loss so far.
        size: The step size.
        last_loss: The loss of the previous query.
        rises: How many steps of this window have raised the loss.
        elapsed: How many steps of this window have been taken.
        window: How many steps this window has.
        halved: Whether the step size was halved at the last checkpoint.
        checked_loss: The best loss at the last checkpoint.
    """

    x: Array
    previous: Array
    best: Iterate
    size: Array
    last_loss: Array
    rises: Array
    elapsed: Array
    window: Array
    halved: Array
    checked_loss: Array


class APGDKernel(LossKnobKernel[APGDState]):
    """Auto-PGD for Linf and L2."""

    def init(self, threat: Ball, task: Task, classes: int) -> APGDState:
        x, zero = threat.sample(task.key, task.x, task.eps), jnp.zeros((), jnp.int32)
        best, window = Iterate.unqueried(x), percent_of_steps(task, 22)
        return APGDState(x, x, best, 2 * task.eps, -best.loss, zero, zero, window, jnp.array(True), best.loss)

    def step(self, threat: Ball, task: Task, state: APGDState, reply: Reply) -> APGDState:
        current = Iterate(state.x, reply.loss, reply.gradient)
        best = tree_where(reply.loss > state.best.loss, current, state.best)
        rises, elapsed = state.rises + (reply.loss > state.last_loss), state.elapsed + (reply.number > 0)

        checkpoint = elapsed == state.window
        stalled = (rises <= 0.75 * state.window) | (~state.halved & (best.loss <= state.checked_loss))
        halve = checkpoint & stalled
        current, size = tree_where(halve, best, current), jnp.where(halve, state.size / 2, state.size)

        z = pgd_step(threat, task.x, current.x, current.gradient, size, task.eps)
        alpha = jnp.where(reply.number > 0, 0.75, 1.0)
        x = current.x + alpha * (z - current.x) + (1 - alpha) * (current.x - state.previous)
        state = state._replace(x=threat.project(task.x, x, task.eps), previous=current.x, best=best)
        state = state._replace(size=size, last_loss=reply.loss, rises=rises, elapsed=elapsed)

        window = jnp.maximum(state.window - percent_of_steps(task, 3), percent_of_steps(task, 6))
        fresh = state._replace(rises=0 * rises, elapsed=0 * elapsed, window=window)
        return tree_where(checkpoint, fresh._replace(halved=halve, checked_loss=best.loss), state)


@dataclasses.dataclass(frozen=True)
class APGD(RestartAttack):
    """Auto-PGD (Croce and Hein, 2020), which adapts its step size. Under L1 it is their l1-APGD (2021).

    Attributes:
        steps: Gradient steps per run.
        restarts: Runs per example, epsilon and target class.
        loss: "cross_entropy", "dlr", "margin" or "probability_margin".
        targets: How many wrong classes to target in turn, in the order of their clean logits. With 0 the run
            is untargeted.
        shrink: Under L1, start in a ball of 3 epsilon and shrink it to epsilon. This is ignored for a
            stochastic model.
    """

    steps: int = 100
    restarts: int = 1
    _: dataclasses.KW_ONLY
    loss: str = "cross_entropy"
    targets: int = 0
    shrink: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss", self.loss, LOSSES)

    @property
    def name(self) -> str:
        return f"APGD({'targeted ' * bool(self.targets)}{self.loss})"

    def kernel(self, threat: Ball) -> Kernel[Any]:
        losses = (LOSSES.index(self.loss),) if self.built_in else ALL
        if not threat.sparse:
            return APGDKernel(losses)
        return ShrinkingL1APGDKernel(losses) if self.shrink else L1APGDKernel(losses)

    def round(self, search: SearchView, threat: Ball) -> Round:
        # For a stochastic model the search compares candidates, so all of them must lie inside the ball.
        attack = dataclasses.replace(self, shrink=self.shrink and not search.stochastic)
        return RestartAttack.round(attack, search, threat)

    def run_knobs(self, restart: int) -> Sequence[float]:
        return [LOSSES.index(self.loss)]
