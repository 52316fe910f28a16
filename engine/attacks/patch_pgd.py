"""A gradient attack that chooses a patch's position and contents for each example. It is jostle's own.

At a fixed position, the contents take sign steps with momentum:

    velocity <- momentum * velocity + gradient(contents + noise)
    contents <- clip(contents + size * sign(velocity))

Positions are searched on grids from coarse to fine. On each grid a survey takes a few steps at every
position, and then the positions with the best margins get longer runs.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It loads `spatial` on first use.
from jax import Array

from jostle.engine.attacks.base import Attack, RoundsOnly, target_count
from jostle.engine.attacks.kernel import Kernel, Reply, Task, cosine
from jostle.engine.attacks.outcomes import Outcome
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, Round, Run
from jostle.engine.core.errors import MAX_COUNT, require_count
from jostle.engine.threats import Patch

# Contents run from 0 to 1 across the bounds. In those units, the step decays from the first to the second.
_STEP = (1.0, 0.02)
_MOMENTUM = 0.7
# A run starts near the middle of the range, since a model can be flat towards its ends.
_START = (0.4, 0.6)
# Successive longer runs add noise of these widths to the contents at which they take their gradients. The
# noise reaches zero after this share of the run.
_NOISES, _NOISY_SHARE = (1.5, 0.7, 1.0), 0.8
_SURVEY_STEPS = 4
# A grid of up to this many positions is always tried in full.
_LEAST_SURVEYED = 1024


class Knobs(NamedTuple):
    """The row and column of the patch's top left corner, and the initial width of the noise."""

    top: Any
    left: Any
    noise: Any = 0.0


class PatchPGDState(NamedTuple):
    """`content` has the shape of the image and runs from 0 to 1. Only its part under the patch is used."""

    x: Array
    content: Array
    velocity: Array


class PatchPGDKernel(Kernel[PatchPGDState]):
    """Sign steps with momentum on the contents at one position."""

    def init(self, threat: Patch, task: Task, classes: int) -> PatchPGDState:
        content = jax.random.uniform(task.key, task.x.shape, task.x.dtype, *_START)
        x = threat.paste(task.x, content, task.unpack(Knobs)[:2], task.eps)
        return PatchPGDState(x, content, jnp.zeros_like(content))

    def step(self, threat: Patch, task: Task, state: PatchPGDState, reply: Reply) -> PatchPGDState:
        knobs, progress = task.unpack(Knobs), reply.number / (task.queries - 1)
        velocity = _MOMENTUM * state.velocity + reply.gradient
        content = jnp.clip(state.content + cosine(progress, *_STEP) * jnp.sign(velocity), 0, 1)
        width = knobs.noise * jnp.maximum(1 - progress / _NOISY_SHARE, 0)
        noisy = content + width * jax.random.uniform(reply.key, content.shape, content.dtype, -1, 1)
        return PatchPGDState(threat.paste(task.x, noisy, knobs[:2], task.eps), content, velocity)


@dataclasses.dataclass(frozen=True)
class PatchPGD(Attack):
    """Gradient steps on the contents of a `Patch`, with a coarse-to-fine search over its position.

    Every position gets a few steps, and the most promising ones get longer runs.

    Attributes:
        steps: Gradient steps in each longer run.
        restarts: Longer runs per position. The first is untargeted, and the next ones target the likeliest
            wrong classes in turn.
        positions: How many positions get longer runs after each grid.
    """

    steps: int = 30
    restarts: int = 4
    positions: int = 4
    threats = (Patch,)

    def __post_init__(self) -> None:
        for name in ("steps", "restarts", "positions"):
            require_count(name, getattr(self, name), most=MAX_COUNT // 4)

    def rounds(self, search: SearchView, threat: Patch) -> RoundsOnly:
        for eps in filter(None, search.eps):
            yield from PatchSurvey(self, search, threat, eps, search.unbroken(eps)).rounds()

    def expected_queries(self, search: SearchView, threat: Patch) -> float:
        longer, shape = self.positions * self.restarts * (self.steps + 1), search.data.inputs.shape
        total = 0
        for eps in filter(None, search.eps):
            for grid in threat.grids(shape, eps):
                surveyed = min(len(grid), _most_surveyed(shape, eps))
                total += len(search.unbroken(eps)) * (surveyed * (_SURVEY_STEPS + 1) + longer)
        return total


def _most_surveyed(shape: tuple[int, ...], side: float) -> int:
    """Returns how many positions of one grid to try: all, unless neighbours overlap by more than half."""
    return max(_LEAST_SURVEYED, int(4 * shape[0] * shape[1] / side**2))


class PatchSurvey:
    """Plans `PatchPGD` for some examples at one epsilon, and remembers each position's best margin."""

    def __init__(
        self, attack: PatchPGD, search: SearchView, threat: Patch, eps: float, examples: np.ndarray
    ) -> None:
        self._attack, self._search, self._eps = attack, search, eps
        grids = threat.grids(search.data.inputs.shape, eps)
        self._corners, self._grid_ends = np.concatenate(grids), np.cumsum([len(grid) for grid in grids])
        self._most = _most_surveyed(search.data.inputs.shape, eps)
        # Per example, the best margin at each position that has been tried, and the longer runs made there.
        self._margins: dict[int, dict[int, float]] = {example: {} for example in examples.tolist()}
        self._runs: collections.Counter[tuple[int, int]] = collections.Counter()

    def rounds(self) -> RoundsOnly:
        """Surveys each grid, from coarse to fine, and makes longer runs after each."""
        for end in self._grid_ends.tolist():
            yield self._survey(end)
            yield self._refine(self._attack.positions)

    def more(self, times: int) -> RoundsOnly:
        """Surveys positions that were skipped on a large image, and makes longer runs at `times` as many."""
        for _ in range(times):
            yield self._survey(len(self._corners))
        yield self._refine(times * self._attack.positions)

    def _survey(self, end: int) -> Round:
        def runs(example: int) -> Iterator[tuple[int, Run]]:
            for position in self._untried(example, end).tolist():
                knobs = Knobs(*self._corners[position].tolist())
                yield position, Run("patch survey", position, _SURVEY_STEPS + 1, knobs)

        return self._round(runs)

    def _refine(self, positions: int) -> Round:
        attack, ranks = self._attack, target_count(self._search) + 1

        def runs(example: int) -> Iterator[tuple[int, Run]]:
            margins = self._margins[example]
            best = sorted(margins, key=lambda position: (-margins[position], position))[:positions]
            for _, position in itertools.product(range(attack.restarts), best):
                restart, (top, left) = self._runs[example, position], self._corners[position].tolist()
                self._runs[example, position] += 1
                knobs = Knobs(top, left, _NOISES[restart % len(_NOISES)])
                yield position, Run(attack.name, restart, attack.steps + 1, knobs, restart % ranks)

        return self._round(runs)

    def _untried(self, example: int, end: int) -> np.ndarray:
        """Returns the untried positions before `end`. If there are too many, those beside the best ones."""
        margins = self._margins[example]
        tried = sorted(margins)
        positions = np.setdiff1d(np.arange(end), tried)
        if len(positions) <= self._most or not tried:
            return positions
        tree = scipy.spatial.KDTree(self._corners[tried])
        _, neighbours = tree.query(self._corners[positions], k=[1, 2, 3, 4])
        # With fewer than four tried positions, a missing neighbour has the index one past the end.
        best_neighbour = np.array([*map(margins.get, tried), -np.inf])[neighbours].max(axis=1)
        return positions[np.argsort(-best_neighbour, kind="stable")[: self._most]]

    def _round(self, runs: Callable[[int], Iterator[tuple[int, Run]]]) -> Round:
        """Gives each unbroken example its first run, then each its second, and so on."""
        search, eps = self._search, self._eps
        self._margins = {each: self._margins[each] for each in self._margins if search.is_unbroken(each, eps)}

        def note(example: int, position: int, outcome: Outcome) -> None:
            margins = self._margins[example]
            margins[position] = max(margins.get(position, -np.inf), outcome.margin)

        def items(example: int) -> Iterator[Item]:
            for position, run in runs(example):
                if not search.is_unbroken(example, eps):
                    return
                yield Item(example, eps, run, listener=functools.partial(note, example, position))

        turns = itertools.zip_longest(*map(items, self._margins))
        return Round(PatchPGDKernel(), filter(None, itertools.chain.from_iterable(turns)))
