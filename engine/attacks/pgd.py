"""Projected gradient descent, PGD (Madry et al., 2018).

From a random point of the threat set, each step is

    x_adv <- project(x_adv + size * direction(gradient of the loss))

Departures from the paper, which uses a constant step on cross-entropy and returns the last iterate:

- Every iterate is tested, and the best one is kept.
- By default the step size follows a cosine schedule, and the loss changes from restart to restart.
- A run may begin with a few steps of output-diversified initialisation, which `odi.py` describes.
- With `soft_gates`, the gradient is that of `gradients/soft_gates.py`, and becomes the true one by the end.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.attacks.base import RestartAttack, Rounds, target_count
from jostle.engine.attacks.kernel import Kernel, Reply, Task, cosine
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Round, Run
from jostle.engine.core.errors import (
    MAX_COUNT,
    InputError,
    first_line,
    require_choice,
    require_count,
    require_positive,
)
from jostle.engine.core.losses import ALL, LOSSES, loss_by_number
from jostle.engine.gradients.soft_gates import Softness
from jostle.engine.threats import Ball

if TYPE_CHECKING:
    import optax

UserLoss = Callable[[Array, Any, Array], Array]
STEP_RULES = ("steepest", "sign", "normalised")
# Soft gates narrow as this power of the share of the run that is left. A high power spends some steps at
# every order of magnitude, so that the first width matters little.
_ANNEALING_POWER = 4
# The first activation starts this many times wider than the last. The best ratio differs by model.
_TAPER = 3.0


def pgd_step(threat: Ball, x: Array, x_adv: Array, gradient: Array, size: Array, eps: Array) -> Array:
    """Moves `x_adv` by `size` in the direction of steepest ascent, and projects it back onto the threat set.

    This is a pure function of one example. Use `jax.vmap` for a batch.

    Args:
        threat: The norm, the bounds and the mask.
        x: The clean input, which is the centre of the ball.
        x_adv: The current iterate.
        gradient: The gradient of the loss that is being maximised.
        size: The length of the step, in input units.
        eps: The radius of the ball.
    """
    return threat.project(x, x_adv + size * threat.steepest(gradient), eps)


def annealed(knobs: Any, number: Array, queries: Array) -> Softness:
    """Returns the soft gates at query `number` of a run whose knobs give those of its first query."""
    left = (1 - number / jnp.maximum(queries - 1, 1)) ** _ANNEALING_POWER
    return Softness(left * knobs.first_width, left * knobs.last_width, knobs.jitter)


class Knobs(NamedTuple):
    """The settings of one PGD run.

    Attributes:
        loss: An index into `LOSSES`, or `TEXTBOOK`.
        step_size: The step is `step_size + step_fraction * eps`.
        step_fraction: See `step_size`.
        cosine: Whether the step decays to zero on a cosine schedule.
        random_start: Whether to start at a random point instead of `Task.start`.
        odi_steps: How many of the first steps are those of output-diversified initialisation.
        tempered: Whether to scale the logits to a typical size for cross-entropy.
        first_width: `Softness.first` at the first query, if the kernel has soft gates.
        last_width: The same for `Softness.last`.
        jitter: `Softness.jitter`.
    """

    loss: Any
    step_size: Any = 0.0
    step_fraction: Any = 2.0
    cosine: Any = True
    random_start: Any = True
    odi_steps: Any = 0
    tempered: Any = False
    first_width: Any = 0.0
    last_width: Any = 0.0
    jitter: Any = 0.0


class PGDState(NamedTuple):
    """The iterate, the run's random weights on the logits for ODI, and the state of any optax rule."""

    x: Array
    odi_weights: Array
    optimiser: Any


@dataclasses.dataclass(frozen=True)
class PGDKernel(Kernel[PGDState]):
    """PGD.

    Attributes:
        user_loss: The `loss` of `PGD`, if that is a function.
        step_rule: That of `PGD`.
        losses: The values of `Knobs.loss` that its runs may have.
        soft: Whether it has soft gates.
    """

    user_loss: UserLoss | None = None
    step_rule: Any = "steepest"
    losses: tuple[int, ...] = ALL
    soft: bool = False

    @property
    def built_in(self) -> bool:
        return super().built_in and self.user_loss is None and isinstance(self.step_rule, str)

    @property
    def has_soft_gates(self) -> bool:
        return self.soft

    def softness(self, task: Task, number: Array) -> Softness:
        return annealed(task.unpack(Knobs), number, task.queries)

    @property
    def heeds_refusal(self) -> bool:
        return self.user_loss is None

    def init(self, threat: Ball, task: Task, classes: int) -> PGDState:
        start_key, odi_key = jax.random.split(task.key)
        random_point = threat.sample(start_key, task.x, task.eps)
        x = jnp.where(task.unpack(Knobs).random_start > 0, random_point, task.start)
        optimiser = None if isinstance(self.step_rule, str) else self.step_rule.init(x - task.x)
        return PGDState(x, jax.random.uniform(odi_key, (classes,), x.dtype, -1, 1), optimiser)

    def loss(self, task: Task, state: PGDState, number: Array, logits: Array, aux: Any) -> Array:
        knobs = task.unpack(Knobs)
        if self.user_loss is None:
            settings = (task.scale, self.losses, knobs.tempered > 0)
            loss = loss_by_number(knobs.loss, logits, task.loss_classes, *settings)
        else:
            loss = _call_user_loss(self.user_loss, logits, aux, jnp.maximum(*task.goal))
        return jnp.where(number < knobs.odi_steps, jnp.sum(state.odi_weights * logits), loss)

    def step(self, threat: Ball, task: Task, state: PGDState, reply: Reply) -> PGDState:
        knobs = task.unpack(Knobs)
        progress = (reply.number - knobs.odi_steps) / (task.queries - 1 - knobs.odi_steps)
        decay = jnp.where(knobs.cosine > 0, cosine(progress), 1)
        size = (knobs.step_size + knobs.step_fraction * task.eps) * decay
        diversifying = reply.number < knobs.odi_steps
        if self.step_rule == "steepest":
            size = jnp.where(diversifying, task.eps, size)
            return state._replace(x=pgd_step(threat, task.x, state.x, reply.gradient, size, task.eps))
        gradient, optimiser = threat.free(reply.gradient), None
        if isinstance(self.step_rule, str):
            direction = threat.unit(jnp.sign(gradient) if self.step_rule == "sign" else gradient)
        else:
            direction, optimiser = self.step_rule.update(-gradient, state.optimiser, state.x - task.x)
        step = jnp.where(diversifying, task.eps * threat.steepest(gradient), size * direction)
        return PGDState(threat.project(task.x, state.x + step, task.eps), state.odi_weights, optimiser)


@dataclasses.dataclass(frozen=True)
class PGD(RestartAttack):
    """Projected gradient descent (Madry et al., 2018) with restarts. Every iterate is tested.

    Attributes:
        steps: Gradient steps per restart.
        restarts: Runs per example and epsilon. They stop at the first verified adversarial example.
        step_size: The step in input units. Give this or `step_fraction`. With neither, the step decays from 2
            epsilon on a cosine schedule.
        step_fraction: The step as a fraction of epsilon, such as 1/10.
        schedule: "constant" or "cosine". The default is constant if a step or an optax rule is given.
        loss: "mixed", "cross_entropy", "margin", "probability_margin", "dlr", or a function `(logits, aux, y)
            -> scalar` of one example, to maximise; `y` is the label, or the target in a targeted evaluation.
            "mixed" uses the probability margin in the first restart and targets each of the nine likeliest
            wrong classes in the next ones. It then repeats that cycle from ODI starts.
        step_rule: "steepest" for steepest ascent in the threat's norm, "sign", "normalised", or an optax
            transformation, whose updates are multiplied by the step if one is given.
        random_start: Start at a random point of the threat set instead of the clean input.
        odi_steps: Steps of output-diversified initialisation before each run.
        frontier: With several epsilons, make the restarts after the first only at each example's largest
            unbroken epsilon. An example that survives there counts as surviving the smaller ones too.
        soft_gates: If above 0, the backward pass uses each activation's average slope over an interval, which
            shrinks to nothing during a restart. This is its first half-width, as a multiple of how far a
            perturbation typically moves the activation's input. Values from 2 to 20 work well.
    """

    steps: int = 40
    restarts: int = 10
    _: dataclasses.KW_ONLY
    step_size: float | None = None
    step_fraction: float | None = None
    schedule: str | None = None
    loss: str | UserLoss = "mixed"
    step_rule: "str | optax.GradientTransformation" = "steepest"
    random_start: bool = True
    odi_steps: int = 0
    frontier: bool = False
    soft_gates: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("odi_steps", self.odi_steps, least=0, most=MAX_COUNT // 4)
        if self.step_size is not None and self.step_fraction is not None:
            raise InputError("give step_size or step_fraction, not both")
        for name in ("step_size", "step_fraction"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.soft_gates != 0:
            require_positive("soft_gates", self.soft_gates)
        if self.schedule is not None:
            require_choice("schedule", self.schedule, ("constant", "cosine"))
        if not callable(self.loss):
            require_choice("loss", self.loss, ("mixed", *LOSSES))
        if not _is_from_optax(self.step_rule):
            require_choice("step_rule, unless an optax transformation,", self.step_rule, STEP_RULES)

    def kernel(self, threat: Ball) -> PGDKernel:
        kernel = PGDKernel(
            self.loss if callable(self.loss) else None, self.step_rule, soft=self.soft_gates > 0
        )
        # The runs of a user's subclass may choose any loss.
        if callable(self.loss) or not self.built_in:
            return kernel
        names = ("margin", "probability_margin") if self.loss == "mixed" else (self.loss,)
        return dataclasses.replace(kernel, losses=tuple(map(LOSSES.index, names)))

    def describe(self) -> dict[str, Any]:
        # Saved results list `soft_gates` only where it was set, and must match to be resumed.
        return {name: value for name, value in super().describe().items() if name != "soft_gates" or value}

    def rounds(self, search: SearchView, threat: Ball) -> Rounds:
        if not self.frontier:
            return (yield from super().rounds(search, threat))
        yield from dataclasses.replace(self, restarts=1, frontier=False).rounds(search, threat)
        attacked = np.zeros(len(search.data))
        # A break moves an example's frontier down, where it gets its restarts again.
        for done_above in (np.inf, 0):
            while True:
                radii = search.frontier(done_above)
                examples = np.flatnonzero((radii != attacked) & (radii > 0))
                if not len(examples):
                    break
                work = self.work(search, threat, examples, radii[examples])
                yield Round(self.kernel(threat), work.from_restart(1))
                attacked = radii
        return None

    def period(self, search: SearchView) -> int | None:
        return super().period(search) and (max(target_count(search), 1) + 1 if self.loss == "mixed" else 1)

    def runs(self, search: SearchView, threat: Ball) -> Iterator[Run]:
        knobs, targets = self._knobs(), target_count(search)
        for restart in range(self.restarts):
            run_knobs, rank = knobs, 0
            if self.loss == "mixed":
                cycle, rank = divmod(restart, max(targets, 1) + 1)
                loss = LOSSES.index("margin" if rank else "probability_margin")
                # These ODI steps come out of the run's own steps, so that every restart costs the same.
                odi_steps = self.odi_steps or (min(2, self.steps // 5) if cycle else 0)
                run_knobs = knobs._replace(loss=loss, odi_steps=odi_steps)
            yield Run(self.name, restart, self.odi_steps + self.steps + 1, run_knobs, min(rank, targets))

    def with_explicit_step(self) -> "PGD":
        """Returns the same attack with its default step and schedule written out."""
        if self.step_size or self.step_fraction:
            return dataclasses.replace(self, schedule=self.schedule or "constant")
        if isinstance(self.step_rule, str):
            return dataclasses.replace(self, step_fraction=2.0, schedule=self.schedule or "cosine")
        return dataclasses.replace(self, step_size=1.0, schedule=self.schedule or "constant")

    def _knobs(self) -> Knobs:
        step = self.with_explicit_step()
        loss = LOSSES.index(self.loss) if self.loss in LOSSES else -1
        size, fraction = step.step_size or 0.0, step.step_fraction or 0.0
        knobs = Knobs(loss, size, fraction, step.schedule == "cosine", self.random_start, self.odi_steps)
        return knobs._replace(first_width=self.soft_gates, last_width=self.soft_gates / _TAPER)


def _call_user_loss(loss: UserLoss, logits: Array, aux: Any, y: Array) -> Array:
    contract = "a loss takes the logits, aux and label of one example and returns one number"
    try:
        return jnp.asarray(loss(logits, aux, y), logits.dtype).reshape(())
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{contract}; this one failed with {first_line(error)}") from error


def _is_from_optax(rule: object) -> bool:
    optax = sys.modules.get("optax")  # If the rule is from optax, the user has already imported it.
    return optax is not None and isinstance(rule, optax.GradientTransformation)
