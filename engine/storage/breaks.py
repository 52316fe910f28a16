"""Hands the breaks of a saved result to a new search, which verifies them again and keeps those that hold.

A break is a verified adversarial example.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import tables
from jostle.engine.results.result import Result

# The inputs are read this many at a time.
_CHUNK = 256


def outcomes(result: Result) -> Iterator[Outcomes]:
    """Yields a row per stored adversarial input. Its candidate has no verdict yet."""
    verdicts, keys, radii = result.verdicts, iter(result.store), np.array(result.eps)
    while chunk := list(itertools.islice(keys, _CHUNK)):
        examples, slots = np.array(chunk).T
        cells = (examples, slots if result.stochastic else np.full_like(slots, len(radii) - 1))
        eps, distance, passes = radii[cells[1]], verdicts.distance[examples], verdicts.broken_after[cells]
        yield Outcomes.of(
            len(chunk),
            example=examples,
            eps=eps,
            reach=np.maximum(eps, distance),
            # A minimum-norm attack also stores breaks beyond the largest radius, where `broken_by` is -1.
            name=tables.objects(result.attacks)[np.maximum(verdicts.broken_by[cells], 0)],
            passes=np.where(passes >= 0, passes, result.cost.passes),
            distance=distance,
            x_adv=tables.objects(result.store.take(chunk)),
            pose=None if verdicts.pose is None else tables.objects(verdicts.pose[cells]),
        )
