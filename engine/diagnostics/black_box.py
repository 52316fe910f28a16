"""Square for the diagnostics: short runs on every example, and long ones where they came nearest."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jostle.engine.attacks import square
from jostle.engine.attacks.base import Attack, Item, Round, Run
from jostle.engine.search.ledger import Ledger, Outcome
from jostle.engine.threats import Ball

# The share of the examples, and the queries of each, stage by stage.
_STAGES = ((1.0, 300), (0.3, 1500), (0.1, 5000))
_LEAST_EXAMPLES = 8
_STOCHASTIC_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class PrunedSquare(Attack):
    """Runs at the largest epsilon. A stochastic model gets the first stage only."""

    def rounds(self, ledger: Ledger, threat: Ball) -> Iterator[Round]:
        eps, margins = ledger.eps[-1], np.full(len(ledger.data), -np.inf)

        def record(example: int, outcome: Outcome) -> None:
            margins[example] = max(margins[example], outcome.margin)

        for stage, (share, queries) in enumerate(_STAGES[: 1 if ledger.stochastic else None]):
            standing = ledger.unbroken(eps)
            count = max(math.ceil(share * len(standing)), _LEAST_EXAMPLES)
            nearest = standing[np.argsort(-margins[standing], kind="stable")][:count].tolist()
            run = Run("Square", stage, queries + 1, square.Knobs(pace=max(2000 / queries, 1)))
            items = [
                Item(example, eps, run, listener=functools.partial(record, example)) for example in nearest
            ]
            yield Round(square.square_kernel(threat), iter(items), draws=_STOCHASTIC_DRAWS)

    def expected_queries(self, ledger: Ledger, threat: Ball) -> float:
        return len(ledger.unbroken(ledger.eps[-1])) * sum(share * queries for share, queries in _STAGES)
