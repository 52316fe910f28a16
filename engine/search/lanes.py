"""One step of a pool's lanes: the model answers every lane's query, and the kernel proposes the next."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jostle.engine.attacks.kernel import AnyThreat, Kernel, Reply, Task, tree_where
from jostle.engine.core import losses
from jostle.engine.core.outputs import Outputs
from jostle.engine.core.random import kernel_key
from jostle.engine.gradients import soft_gates
from jostle.engine.search.oracle import Answer, Oracle, repair
from jostle.engine.threats import Threat

# The number of a key that stays the same throughout a run. The keys of the steps never count this far.
_RUN_KEY = 2**31 - 1
# When the nearest break is chosen, one that holds only by rounding counts as this many times farther away.
_UNCLEAR_PENALTY = 1.002
_TYPICAL_LARGEST_LOGIT = 4.0
MASKED = -1e30
"""A logit below this rules its class out."""
# On a model that abstains, each run weighs being accepted by a random factor between these powers of 10.
_ACCEPTANCE_WEIGHTS = (-1.5, 1.0)


class LaneStats(NamedTuple):
    """What the host reads of a lane.

    Attributes:
        queries: How many queries it has made.
        running: False once it has finished, or has paused to have a candidate verified.
        finished: Whether its run has ended.
        promising: Whether the best iterate looks adversarial, or is too close to call.
        score: The best iterate's margin, or minus its distance if the kernel leaves the ball.
        margin: The best margin seen inside the ball.
        had_signal: Whether a gradient was nonzero or, with no gradients, the loss has changed.
        slope: The dual norm of the first gradient.
        inconclusive_from: The smallest radius at which the model gave NaN, or infinity.
        bad_gradients: How many gradient entries were NaN or infinite.
    """

    queries: Array
    running: Array
    finished: Array
    promising: Array
    score: Array
    margin: Array
    had_signal: Array
    slope: Array
    inconclusive_from: Array
    bad_gradients: Array


class Lane(NamedTuple):
    """The kernel's state, and what the search keeps track of beside it.

    `last_loss` is None for a kernel that uses gradients, so that a loss which it never reads is not computed.
    """

    state: Any
    best_x: Array
    best_pose: Array | None
    last_loss: Array | None
    stats: LaneStats


class Controls(NamedTuple):
    """Settings of a trip. Margins are relative to the largest logit.

    Attributes:
        draws: Per query, for a stochastic model.
        clearance: The margin that makes a break safe from rounding.
        pause: Whether a lane stops at such a break.
        offer_all: Whether every run has a candidate for the verifier, as on a stochastic model.
        patience: Return once lanes have waited for the host for this many queries in all.
        refusal_unit: The typical size of the model's score for refusing an input.
        units: The `Units` of the model's activations, if the kernel has soft gates.
    """

    draws: Any
    clearance: Any
    pause: Any
    offer_all: Any
    patience: Any
    refusal_unit: Any
    units: Any = None


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Starts and steps a batch of lanes, for one kernel and model.

    Attributes:
        branches: Whether to skip work that is seldom needed. An accelerator would wait for the host at each
            such branch.
        masks: Whether the model may rule out classes with minus infinity or the lowest float.
    """

    kernel: Kernel[Any]
    oracle: Oracle
    classes: int
    branches: bool
    masks: bool = True

    def start(self, threat: Threat, tasks: Task) -> Lane:
        """Returns running lanes that hold the first queries of these tasks."""

        def one(task: Task) -> Lane:
            no, zero, infinity = jnp.zeros((), bool), jnp.zeros((), jnp.int32), jnp.float32(jnp.inf)
            stats = LaneStats(zero, ~no, no, no, -infinity, -infinity, no, jnp.float32(0), infinity, zero)
            state = self.kernel.init(threat, _with_key(task, 0), self.classes)
            last_loss = None if self.kernel.uses_gradient else infinity
            return Lane(state, task.x, self.kernel.pose(state), last_loss, stats)

        return jax.vmap(one)(tasks)

    def step(
        self, weights: list[Any], threat: AnyThreat, controls: Controls, tasks: Task, lanes: Lane
    ) -> Lane:
        """Makes one query in every lane, whether it is running or not."""
        index = lanes.stats.queries
        model_keys = jax.vmap(_with_key)(tasks, 2 * index + 1).key
        run_keys = jax.vmap(_with_key, in_axes=(0, None))(tasks, _RUN_KEY).key
        tasks = jax.vmap(_with_key)(tasks, 2 * index + 2)
        score_lanes = jax.vmap(functools.partial(self._score, threat, controls))
        score = functools.partial(score_lanes, tasks, run_keys, lanes.state, index)
        x, oracle = lanes.state.x, self.oracle

        def near(keys: Array) -> Any:
            return jax.vmap(threat.sample)(keys, x, oracle.source.smoothing_radius * tasks.eps)

        def soften(program: ClosedJaxpr) -> Any:
            softness = jax.vmap(self.kernel.softness)(tasks, index)
            seeds = jax.random.key_data(run_keys)[:, 0].astype(jnp.int32)
            return soft_gates.soften(program, controls.units, softness, tasks.eps, seeds)

        request = (score, self.kernel.uses_gradient, near, soften if controls.units else None)
        answer = oracle.ask(weights, x, model_keys, controls.draws, *request)
        slope = jnp.zeros_like(tasks.eps)
        if answer.gradient is None:
            gradient, bad = jnp.zeros_like(tasks.x), jnp.zeros_like(index)
            had_signal = (index > 0) & (answer.loss != lanes.last_loss) | (not self.kernel.needs_signal)
        else:
            gradient, bad = repair(jax.vmap(threat.free)(answer.gradient), self.branches)
            slopes = functools.partial(jax.vmap(threat.slope), gradient)
            # This sum per lane costs a small model a tenth of its time on a CPU.
            unsure = jnp.any(lanes.stats.running & ~lanes.stats.had_signal)
            slope = lax.cond(unsure, slopes, lambda: slope) if self.branches else slopes()
            had_signal = slope > 0
        stats = lanes.stats._replace(
            had_signal=lanes.stats.had_signal | had_signal,
            slope=jnp.where(index == 0, slope, lanes.stats.slope),
            bad_gradients=lanes.stats.bad_gradients + bad,
        )
        update = jax.vmap(functools.partial(self._update_lane, threat, controls))
        return update(tasks, lanes._replace(stats=stats), answer._replace(gradient=gradient))

    def _score(
        self,
        threat: Threat,
        controls: Controls,
        task: Task,
        run_key: Array,
        state: Any,
        number: Array,
        outputs: Outputs,
    ) -> tuple[Array, Array]:
        """Returns one lane's logits and loss, adjusted so that a refused input is no success."""
        logits = _with_floor(outputs.logits) if self.masks else outputs.logits
        logits = for_loss = own = threat.criterion.for_losses(logits, jnp.maximum(*task.goal))
        if outputs.refusal is not None:
            acceptance = -outputs.refusal / controls.refusal_unit * task.scale
            logits = losses.with_acceptance(own, task.goal, acceptance)
            if self.oracle.source.heeds_refusal and self.kernel.heeds_refusal:
                weight = 10 ** jax.random.uniform(run_key, (), logits.dtype, *_ACCEPTANCE_WEIGHTS)
                for_loss = losses.with_acceptance(own, task.goal, weight * acceptance, task.scale)
        return logits, self.kernel.loss(task, state, number, for_loss, outputs.aux)

    def _update_lane(
        self, threat: AnyThreat, controls: Controls, task: Task, lane: Lane, answer: Answer
    ) -> Lane:
        """Gives one lane's kernel the answer to its query, and keeps the best iterate."""
        assert answer.gradient is not None
        stats, x_adv = lane.stats, lane.state.x
        margin, largest = losses.margin_and_largest(answer.logits, task.goal)
        # Rounding moves the leading logits in proportion to their size, or to that of the terms which cancel
        # in them. The size of a masked class has no bearing on it.
        size = jnp.maximum(jnp.abs(largest), _TYPICAL_LARGEST_LOGIT * task.scale)
        clearance = controls.clearance * size
        finite = jnp.isfinite(largest) & ~jnp.isnan(jnp.sum(answer.logits))
        margin = jnp.where(finite, margin, -jnp.inf)
        clear = margin > clearance
        if self.kernel.leaves_ball:
            radius = threat.distance(task.x, x_adv)
            promising = margin > 0
            score = jnp.where(promising, -radius * jnp.where(clear, 1, _UNCLEAR_PENALTY), -jnp.inf)
        else:
            gradient_only = self.kernel.gradient_only(lane.state)
            radius = jnp.where(gradient_only, jnp.inf, task.eps)
            score = jnp.where(gradient_only, -jnp.inf, margin)
            promising = margin >= -clearance
        better, inside = score > stats.score, radius <= task.eps

        loss = jnp.where(jnp.isnan(answer.loss), -jnp.inf, answer.loss)
        reply = Reply(answer.logits, margin, loss, answer.gradient, stats.queries, task.key, clearance)
        state = self.kernel.step(threat, task, lane.state, reply)
        finished = (stats.queries + 1 >= task.queries) | self.kernel.finished(state)
        stats = stats._replace(
            queries=stats.queries + 1,
            running=~finished & ~(controls.pause & clear & better & inside),
            finished=finished,
            promising=jnp.where(better, promising, stats.promising),
            score=jnp.maximum(score, stats.score),
            margin=jnp.where(inside, jnp.maximum(margin, stats.margin), stats.margin),
            inconclusive_from=jnp.fmin(jnp.where(finite, jnp.inf, radius), stats.inconclusive_from),
        )
        queried = (x_adv, self.kernel.pose(lane.state))
        best_x, best_pose = tree_where(better, queried, (lane.best_x, lane.best_pose))
        return Lane(state, best_x, best_pose, None if self.kernel.uses_gradient else answer.loss, stats)


def _with_floor(logits: Array) -> Array:
    """Raises masked logits, which would turn some losses into NaN, to a value well below the others."""
    masked, fixed = logits < MASKED, lax.stop_gradient(logits)
    lowest = jnp.min(jnp.where(masked, jnp.inf, fixed))
    return jnp.where(masked, lowest - 8 * (jnp.max(fixed) - lowest) - jnp.abs(lowest) - 1, logits)


def _with_key(task: Task, use: Array | int) -> Task:
    """Replaces the task's key data by a JAX key for one numbered use."""
    return task._replace(key=jax.random.fold_in(kernel_key(task.key), use))


def select(chosen: Array, new: Any, old: Any) -> Any:
    """Takes the `chosen` lanes from the pytree `new`, and the others from `old`."""

    def where(new: Array, old: Array) -> Array:
        if new is old:
            return old
        return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype), old)

    return jax.tree.map(where, new, old)
