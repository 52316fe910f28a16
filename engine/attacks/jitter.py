"""PGD that takes each gradient at a noisy copy of its iterate, often well outside the ball.

A model trained against one norm can be flat around the data, so that gradients inside a ball of another
norm lead nowhere. Noise reaches past the flat part, and short steps average it out. The noise fades, and
the last queries are the iterates themselves.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.base import Kernel, Reply, Task, cosine
from jostle.engine.threats import Ball

_NOISY_SHARE = 0.85


class Knobs(NamedTuple):
    """At first the noise is `noise` times as long as the perturbation, and a step `step_fraction` epsilon."""

    noise: Any
    step_fraction: Any


class JitterState(NamedTuple):
    x: Array
    iterate: Array
    noisy: Array


@dataclasses.dataclass(frozen=True)
class JitterKernel(Kernel[JitterState]):
    def init(self, threat: Ball, task: Task, classes: int) -> JitterState:
        start = threat.sample(task.key, task.x, task.eps)
        return JitterState(start, start, jnp.array(False))

    def step(self, threat: Ball, task: Task, state: JitterState, reply: Reply) -> JitterState:
        knobs, progress = task.unpack(Knobs), reply.number / (task.queries - 1)
        decay = cosine(progress)
        move = knobs.step_fraction * task.eps * decay * threat.steepest(reply.gradient)
        iterate = threat.project(task.x, state.iterate + move, task.eps)
        size = knobs.noise * decay * jnp.linalg.norm((iterate - task.x).ravel())
        noise = size / math.sqrt(task.x.size) * jax.random.normal(reply.key, task.x.shape, task.x.dtype)
        noisy = progress < _NOISY_SHARE
        query = jnp.where(noisy, jnp.clip(iterate + noise, *threat.box(task.x)), iterate)
        return JitterState(query, iterate, noisy)

    def scouting(self, state: JitterState) -> Array:
        return state.noisy
