"""PGD that takes each gradient at a noisy copy of its iterate. It is jostle's own, and part of `Auto`.

    velocity <- momentum * velocity + (1 - momentum) * gradient(iterate + noise)
    iterate  <- project(iterate + size * direction(velocity))

A model can be flat around the data, so that gradients inside the ball lead nowhere, and a ReLU network has
many small local maxima. The noise, which often leaves the ball, reaches past both, and momentum averages it
out. It decays to zero, and only the last queries, which are the iterates themselves, can be candidates.

The gradients go through soft gates, since the two kinds of smoothing together break more than either.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.kernel import Kernel, Reply, Task, cosine
from jostle.engine.attacks.pgd import annealed, pgd_step
from jostle.engine.gradients.soft_gates import Softness
from jostle.engine.threats import Ball

# The noise reaches zero after this share of the run.
_NOISY_SHARE = 0.8


class Knobs(NamedTuple):
    """The settings of one run.

    Attributes:
        noise: The initial L2 length of the noise, as a multiple of that of the perturbation.
        step_fraction: The first step as a fraction of epsilon. Later ones follow a cosine schedule.
        momentum: The weight of the previous velocity.
        random_start: Whether to start at a random point instead of `Task.start`, which may be outside the
            ball.
        first_width: `Softness.first` at the first query.
        last_width: The same for `Softness.last`.
        jitter: `Softness.jitter`.
    """

    noise: Any
    step_fraction: Any
    momentum: Any = 0.4
    random_start: Any = True
    first_width: Any = 0.0
    last_width: Any = 0.0
    jitter: Any = 0.0


class NoisyPGDState(NamedTuple):
    """The query `x` is `iterate` plus noise for as long as `noisy` is set."""

    x: Array
    iterate: Array
    velocity: Array
    noisy: Array


class NoisyPGDKernel(Kernel[NoisyPGDState]):
    @property
    def has_soft_gates(self) -> bool:
        return True

    def softness(self, task: Task, number: Array) -> Softness:
        return annealed(task.unpack(Knobs), number, task.queries)

    def init(self, threat: Ball, task: Task, classes: int) -> NoisyPGDState:
        random = task.unpack(Knobs).random_start > 0
        start = jnp.where(random, threat.sample(task.key, task.x, task.eps), task.start)
        return NoisyPGDState(start, start, jnp.zeros_like(start), ~random)

    def step(self, threat: Ball, task: Task, state: NoisyPGDState, reply: Reply) -> NoisyPGDState:
        knobs, progress = task.unpack(Knobs), reply.number / (task.queries - 1)
        velocity = knobs.momentum * state.velocity + (1 - knobs.momentum) * reply.gradient
        size = knobs.step_fraction * task.eps * cosine(progress)
        iterate = pgd_step(threat, task.x, state.iterate, velocity, size, task.eps)
        length = knobs.noise * (1 - progress / _NOISY_SHARE) * jnp.linalg.norm((iterate - task.x).ravel())
        # Uniform draws from -1 to 1 have a variance of a third.
        draws = jax.random.uniform(reply.key, task.x.shape, task.x.dtype, -1, 1)
        noise, noisy = length * math.sqrt(3 / task.x.size) * draws, progress < _NOISY_SHARE
        query = jnp.where(noisy, jnp.clip(iterate + noise, *threat.box(task.x)), iterate)
        return NoisyPGDState(query, iterate, velocity, noisy)

    def gradient_only(self, state: NoisyPGDState) -> Array:
        return state.noisy
