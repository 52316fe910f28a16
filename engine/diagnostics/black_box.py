"""Square for the diagnostics: short runs on every example, and longer ones on those with the best margins."""

import dataclasses
import functools
import math

import numpy as np

from jostle.engine.attacks import square
from jostle.engine.attacks.base import Attack, RoundsOnly
from jostle.engine.attacks.outcomes import Outcome
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, Round, Run
from jostle.engine.threats import Ball

# For each stage, the share of the unbroken examples that it attacks, and the queries for each of them.
_STAGES = ((1.0, 300), (0.3, 1500), (0.1, 5000))
_LEAST_EXAMPLES = 8
_STOCHASTIC_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class PrunedSquare(Attack):
    """Square in stages, at the largest epsilon. A stochastic model gets only the first stage."""

    def rounds(self, search: SearchView, threat: Ball) -> RoundsOnly:
        eps, margins = search.eps[-1], np.full(len(search.data), -np.inf)

        def record(example: int, outcome: Outcome) -> None:
            margins[example] = max(margins[example], outcome.margin)

        for stage, (share, queries) in enumerate(_STAGES[: 1 if search.stochastic else None]):
            survivors = search.unbroken(eps)
            count = max(math.ceil(share * len(survivors)), _LEAST_EXAMPLES)
            nearest = survivors[np.argsort(-margins[survivors], kind="stable")][:count].tolist()
            run = Run("Square", stage, queries + 1, square.Knobs(pace=max(2000 / queries, 1)))
            items = [Item(each, eps, run, listener=functools.partial(record, each)) for each in nearest]
            yield Round(square.SquareKernel(), iter(items), draws=_STOCHASTIC_DRAWS)

    def expected_queries(self, search: SearchView, threat: Ball) -> float:
        return len(search.unbroken(search.eps[-1])) * sum(share * queries for share, queries in _STAGES)
