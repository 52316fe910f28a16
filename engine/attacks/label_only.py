"""The attack for models that give only labels. It chooses a kernel and a starting point for each run.

RayS (`rays.py`) serves untargeted attacks on images under Linf, and HopSkipJump (`hop_skip_jump.py`) all the
other cases.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import cast

import numpy as np

from jostle.engine.attacks.base import DistanceAttack, Rounds
from jostle.engine.attacks.hop_skip_jump import HopSkipJumpKernel
from jostle.engine.attacks.rays import RaySKernel
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, Restarts, Round
from jostle.engine.core.random import derive_key
from jostle.engine.threats import L2, Ball, Linf

# A run starts from the nearest of this many random examples that the model gives another class.
_STARTS = 32


@dataclasses.dataclass(frozen=True)
class LabelOnly(DistanceAttack):
    """Finds minimal Linf or L2 distances from the decisions of a deterministic model.

    It runs RayS (Chen and Gu, 2020) for an untargeted attack on images under Linf, and HopSkipJump (Chen et
    al., 2020) otherwise. A run starts from the nearest of a few other evaluated examples whose prediction
    would count as a success. If there is none, it starts from noise.

    Attributes:
        queries: Queries per run.
        restarts: Runs per example, each from another start.
        minimal: If False, stop on an example once it is broken at every epsilon.
    """

    queries: int = 5000
    restarts: int = 1
    threats = (Linf, L2)

    def kernel(self, threat: Ball) -> HopSkipJumpKernel:
        return HopSkipJumpKernel()

    def round(self, search: SearchView, threat: Ball) -> Round:
        work = super().round(search, threat)
        kernel = RaySKernel() if _uses_rays(search, threat) else work.kernel
        return Round(kernel, _with_starts(search, threat, cast(Restarts, work.items)))

    def rounds(self, search: SearchView, threat: Ball) -> Rounds:
        summary = yield from super().rounds(search, threat)
        # HopSkipJump takes over on the examples for which RayS found no adversarial input at any radius.
        lost = np.flatnonzero(np.isinf(search.distance) & (search.searched_radius() == 0))
        if _uses_rays(search, threat) and len(lost) and (radii := self.radii(search)):
            work = self.work(search, threat, lost, np.full(len(lost), radii[0]))
            yield Round(HopSkipJumpKernel(), _with_starts(search, threat, work))
        return summary


def _uses_rays(search: SearchView, threat: Ball) -> bool:
    """Whether to use RayS. Its rays end at corners of the bounds, where a given target is seldom found."""
    return threat.separable and not search.targeted and len(search.data.inputs.shape) > 1


def _with_starts(search: SearchView, threat: Ball, work: Restarts) -> Iterator[Item]:
    """Gives each run another example to start from, where there is one."""
    data = search.data

    @functools.cache
    def breaking(y: int) -> np.ndarray:
        """The examples whose clean input would count as a break of an example of class `y`."""
        return np.flatnonzero(threat.criterion.judge(search.clean_logits, np.full(len(data), y))[0])

    pairs = list(zip(work.examples.tolist(), work.eps.tolist(), strict=True))
    for run in work.runs:
        if not (pairs := [pair for pair in pairs if search.is_unbroken(*pair)]):
            return
        for item in (Item(*pair, run) for pair in pairs):
            yield item._replace(start=_start(search, breaking(data.goal_classes[item.example]), item))


def _start(search: SearchView, others: np.ndarray, item: Item) -> np.ndarray | None:
    """Returns the nearest to the item's example among a random few of `others`."""
    data, example = search.data, item.example
    if not len(others):
        return None
    random = np.random.default_rng(derive_key(search.seed, int(data.ids[example]), "start", item.run.restart))
    starts = data.inputs.read(np.unique(random.choice(others, _STARTS)))
    changes = (starts - data.inputs.read(np.array([example]))).reshape(len(starts), -1)
    nearest: np.ndarray = starts[np.argmin(np.linalg.norm(changes, axis=1))]
    return nearest
