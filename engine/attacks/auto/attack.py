"""The default attack's settings. `docs/auto.md` describes the method."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jostle.engine.attacks.auto import schedules
from jostle.engine.attacks.auto.planner import Planner
from jostle.engine.attacks.auto.stochastic import StochasticPlanner, main_attack
from jostle.engine.attacks.base import Attack, Round
from jostle.engine.errors import InputError, require_positive
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import Ball, Threat

MAX_BUDGET = 10_000
_TYPICAL_QUERIES = 250


@dataclasses.dataclass(frozen=True)
class Auto(Attack):
    """Cheap attacks on every example, then passes for whichever attack and examples promise most.

    Attributes:
        budget: How far to go. A budget of 4 carries on until breaks are four times as dear, or four times
            as much has been spent. A larger budget never reports a higher accuracy.
    """

    budget: float = 1.0
    threats = (Threat,)

    def __post_init__(self) -> None:
        require_positive("budget", self.budget)
        if self.budget > MAX_BUDGET:
            raise InputError(
                f"budget is a multiple of the default effort, up to {MAX_BUDGET:,}; not {self.budget:g}"
            )

    @property
    def adapts(self) -> bool:
        return True

    def check(self, ledger: Ledger, threat: Threat) -> None:
        schedules.check(ledger, threat)

    def rounds(self, ledger: Ledger, threat: Threat) -> Iterator[Round]:
        if not isinstance(threat, Ball) or ledger.lenses.true.labels_only:
            return schedules.rounds(ledger, threat, self.budget)
        if ledger.stochastic:
            return StochasticPlanner(ledger, threat).rounds(self.budget)
        return Planner(ledger, threat).rounds(self.budget)

    def expected_queries(self, ledger: Ledger, threat: Threat) -> float:
        if not isinstance(threat, Ball) or ledger.lenses.true.labels_only:
            return schedules.expected_queries(ledger, threat, self.budget)
        if ledger.stochastic:
            return main_attack(self.budget).expected_queries(ledger, threat)
        # The end is not known in advance, so stay ahead of what has been spent.
        typical = np.count_nonzero(ledger.frontier()) * _TYPICAL_QUERIES * math.sqrt(self.budget)
        return float(max(typical, 1.15 * (ledger.queries.sum() - ledger.queries_on_broken())))
