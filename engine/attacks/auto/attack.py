"""The default attack: its settings, and its choice of schedule. `docs/auto.md` describes the method."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.attacks.auto import config, schedules, stochastic
from jostle.engine.attacks.auto.bandit import Bandit
from jostle.engine.attacks.base import Attack, Rounds
from jostle.engine.attacks.grid import Grid
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.view import SearchView
from jostle.engine.core.errors import InputError, require_positive
from jostle.engine.threats import Ball, Threat


def _ball(search: SearchView, threat: Ball, budget: float) -> Rounds:
    """Chooses the plan under a norm ball, which depends on what the model gives."""
    if search.gradients.original.labels_only:
        return schedules.by_labels(search, threat, budget)
    if search.stochastic:
        return stochastic.rounds(search, threat, budget)
    return Bandit(search, threat).rounds(budget)


def _staged_queries(search: SearchView, threat: Threat, budget: float) -> float:
    return _typical(search, config.TYPICAL_STAGED_QUERIES * budget)


def _ball_queries(search: SearchView, threat: Ball, budget: float) -> float:
    if search.gradients.original.labels_only:
        return _staged_queries(search, threat, budget)
    if search.stochastic:
        return stochastic.main_attack(budget).expected_queries(search, threat)
    return _typical(search, config.TYPICAL_QUERIES * math.sqrt(budget))


def _typical(search: SearchView, each: float) -> float:
    """Estimates the total queries from a typical number for each survivor, and from the work so far."""
    typical = np.count_nonzero(search.frontier()) * each
    return float(max(typical, config.PROGRESS_LEAD * search.queries_on_unbroken()))


class Schedule(NamedTuple):
    """The rounds under one kind of threat, their expected queries, and whether they need scores."""

    rounds: Callable[[SearchView, Any, float], Rounds]
    expected_queries: Callable[[SearchView, Any, float], float] = _staged_queries
    needs_scores: bool = True


SCHEDULES: dict[str | None, Schedule] = {
    "ball": Schedule(_ball, _ball_queries),
    "pixels": Schedule(schedules.pixels),
    "patch": Schedule(schedules.patch),
    "grid": Schedule(
        schedules.grid, lambda search, threat, _: Grid().expected_queries(search, threat), False
    ),
    "poses": Schedule(schedules.poses, needs_scores=False),
    "random poses": Schedule(schedules.random_poses, needs_scores=False),
}
"""What the default attack runs under a threat, by the threat's `schedule`."""


@dataclasses.dataclass(frozen=True)
class Auto(Attack):
    """jostle's adaptive attack, which is the default. It is not AutoAttack.

    It runs cheap attacks on every example, and then spends its model passes on the attacks and examples that
    are most likely to give an adversarial example. If the gradients look masked, it tries other ways to get
    them, such as BPDA, transfer and smoothing.

    Attributes:
        budget: A multiple of the default effort. At 4 the attack goes on four times as long without finding
            an adversarial example before it stops. A larger budget never reports a higher accuracy.
    """

    budget: float = 1.0
    threats = (Threat,)

    def __post_init__(self) -> None:
        require_positive("budget", self.budget)
        if self.budget > (most := config.MAX_BUDGET):
            raise InputError(
                f"budget is a multiple of the default effort, up to {most:,}; not {self.budget:g}"
            )

    @property
    def adapts(self) -> bool:
        return True

    def with_budget(self, budget: float) -> "Auto":
        return dataclasses.replace(self, budget=budget)

    def require_threat(self, threat: Threat) -> None:
        if threat.schedule not in SCHEDULES:
            advice = "derive it from Ball or Posed, or name another attack"
            raise InputError(f"the attack auto has no schedule for {threat.name}; {advice}")

    def check(self, search: SearchView, threat: Threat) -> None:
        if not (search.gradients.original.labels_only and SCHEDULES[threat.schedule].needs_scores):
            return
        if search.stochastic:
            raise InputError("the model gives only labels and is stochastic; auto has no attack for that")
        if not LabelOnly().supports(threat):
            raise InputError(f"the model gives only labels, for which there is no attack under {threat.name}")

    def rounds(self, search: SearchView, threat: Threat) -> Rounds:
        return SCHEDULES[threat.schedule].rounds(search, threat, self.budget)

    def expected_queries(self, search: SearchView, threat: Threat) -> float:
        return SCHEDULES[threat.schedule].expected_queries(search, threat, self.budget)
