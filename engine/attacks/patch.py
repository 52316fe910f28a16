"""Attacks that choose a patch's position and contents for each example."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.attacks.base import (
    Attack,
    Item,
    Kernel,
    Reply,
    RestartAttack,
    Round,
    Run,
    Task,
    cosine,
    rival_count,
)
from jostle.engine.errors import MAX_COUNT, require_count
from jostle.engine.search.ledger import Ledger, Outcome
from jostle.engine.threats import Patch
from jostle.engine.threats.patches import square

# As shares of the box: a step falls along a cosine from the first to the second.
_STEP = (1.0, 0.02)
_MOMENTUM = 0.5
_SURVEY_STEPS = 6
# A search proposes a new position this often, and otherwise repaints a square whose side shrinks.
_MOVE_SHARE, _FIRST_SIDE, _PATIENCE = 0.15, 0.6, 200


class Knobs(NamedTuple):
    top: Any
    left: Any


class PaintState(NamedTuple):
    x: Array
    shares: Array
    velocity: Array


@dataclasses.dataclass(frozen=True)
class PaintKernel(Kernel[PaintState]):
    """Sign steps with momentum on the contents at one position."""

    def init(self, threat: Patch, task: Task, classes: int) -> PaintState:
        shares = jax.random.uniform(task.key, task.x.shape)
        return PaintState(threat.paste(task.x, shares, task.unpack(Knobs), task.eps), shares, 0 * shares)

    def step(self, threat: Patch, task: Task, state: PaintState, reply: Reply) -> PaintState:
        size = _STEP[1] + (_STEP[0] - _STEP[1]) * cosine(reply.number / (task.queries - 1))
        velocity = _MOMENTUM * state.velocity + reply.gradient
        shares = jnp.clip(state.shares + size * jnp.sign(velocity), 0, 1)
        return PaintState(threat.paste(task.x, shares, task.unpack(Knobs), task.eps), shares, velocity)


@dataclasses.dataclass(frozen=True)
class PatchPGD(Attack):
    """A few gradient steps at every position of the grid, then longer runs at the most promising ones.

    Attributes:
        steps: Of a longer run.
        restarts: Longer runs per position. The first is untargeted, and the next aim at the likeliest wrong
            classes in turn.
        positions: How many positions get them.
    """

    steps: int = 30
    restarts: int = 4
    positions: int = 4
    threats = (Patch,)

    def __post_init__(self) -> None:
        for name in ("steps", "restarts", "positions"):
            require_count(name, getattr(self, name), most=MAX_COUNT // 4)

    def rounds(self, ledger: Ledger, threat: Patch) -> Iterator[Round]:
        for eps in filter(None, ledger.eps):
            corners = threat.corners(ledger.data.inputs.shape, eps).tolist()
            margins = np.full((len(ledger.data), len(corners)), -np.inf, np.float32)
            yield Round(PaintKernel(), self._survey(ledger, eps, corners, margins))
            best = np.argsort(-margins, axis=1, kind="stable")[:, : self.positions]
            yield Round(PaintKernel(), self._refine(ledger, eps, corners, best))

    def expected_queries(self, ledger: Ledger, threat: Patch) -> float:
        longer, shape = self.positions * self.restarts * (self.steps + 1), ledger.data.inputs.shape
        return sum(
            len(ledger.unbroken(eps)) * (len(threat.corners(shape, eps)) * (_SURVEY_STEPS + 1) + longer)
            for eps in filter(None, ledger.eps)
        )

    def _survey(self, ledger: Ledger, eps: float, corners: list[Any], margins: np.ndarray) -> Iterator[Item]:
        def note(example: int, place: int, outcome: Outcome) -> None:
            margins[example, place] = outcome.margin

        for place, corner in enumerate(corners):
            run = Run("patch survey", place, _SURVEY_STEPS + 1, corner)
            for example in ledger.unbroken(eps).tolist():
                yield Item(example, eps, run, listener=functools.partial(note, example, place))

    def _refine(self, ledger: Ledger, eps: float, corners: list[Any], best: np.ndarray) -> Iterator[Item]:
        for restart in range(self.restarts):
            rank = restart % (rival_count(ledger) + 1)
            for places in best.T:
                for example in ledger.unbroken(eps).tolist():
                    run = Run(self.name, restart, self.steps + 1, corners[places[example]], rank)
                    yield Item(example, eps, run)


class SearchState(NamedTuple):
    """The contents stand in the top left corner of `shares`, wherever the patch is."""

    x: Array
    shares: Array
    corner: Array
    best_shares: Array
    best_corner: Array
    best_loss: Array


@dataclasses.dataclass(frozen=True)
class RepaintKernel(Kernel[SearchState]):
    uses_gradient = False

    def init(self, threat: Patch, task: Task, classes: int) -> SearchState:
        place_key, colour_key = jax.random.split(task.key)
        shares = jax.random.bernoulli(colour_key, shape=task.x.shape).astype(task.x.dtype)
        corner = threat.corner(task.x.shape, task.eps, jax.random.uniform(place_key, (2,)))
        x = _placed(threat, task, shares, corner)
        return SearchState(x, shares, corner, shares, corner, jnp.float32(-jnp.inf))

    def step(self, threat: Patch, task: Task, state: SearchState, reply: Reply) -> SearchState:
        better, shape = reply.loss >= state.best_loss, task.x.shape
        best_shares = jnp.where(better, state.shares, state.best_shares)
        best_corner = jnp.where(better, state.corner, state.best_corner)
        draws = jax.random.uniform(reply.key, (5 + (shape[2] if len(shape) == 3 else 1),))
        moves = draws[4] < _MOVE_SHARE
        side = jnp.ceil(task.eps * _FIRST_SIDE / (1 + reply.number / _PATIENCE))
        brush = square(shape, jnp.floor(draws[2:4] * (task.eps - side + 1)), side) & ~moves
        shares = jnp.where(brush, jnp.round(draws[5:]), best_shares)
        corner = jnp.where(moves, threat.corner(shape, task.eps, draws[:2]), best_corner)
        loss = jnp.maximum(reply.loss, state.best_loss)
        return SearchState(
            _placed(threat, task, shares, corner), shares, corner, best_shares, best_corner, loss
        )


def _placed(threat: Patch, task: Task, shares: Array, corner: Array) -> Array:
    top, left = corner.astype(jnp.int32)
    return threat.paste(task.x, jnp.roll(jnp.roll(shares, top, 0), left, 1), corner, task.eps)


@dataclasses.dataclass(frozen=True)
class PatchSearch(RestartAttack):
    """Random search over place and contents, after Sparse-RS (Croce et al., 2022), with no gradients."""

    queries: int = 1000
    restarts: int = 1
    threats = (Patch,)

    def kernel(self, threat: Patch) -> RepaintKernel:
        return RepaintKernel()

    def runs(self, ledger: Ledger, threat: Patch) -> Iterator[Run]:
        return (Run(self.name, restart, self.queries) for restart in range(self.restarts))
