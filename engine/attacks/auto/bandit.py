"""Plans the default attack's rounds for a deterministic model under a norm ball.

For each family of arms, the bandit estimates the chance that a run breaks each survivor, and fills a round
with the likeliest runs. It plays the round that expects the most breaks per pass.

The budget decides only where the sequence of rounds ends, never what is in it. So a larger budget runs
everything that a smaller one does, and cannot report a higher accuracy.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.auto.arms import Arm, Family, gradient_arms, square_arms
from jostle.engine.attacks.auto.estimates import Calibration, Exploration, GainModel
from jostle.engine.attacks.auto.history import History, Work
from jostle.engine.attacks.auto.masking import MaskingCheck
from jostle.engine.attacks.auto.opening import open_examples
from jostle.engine.attacks.auto.probes import Probes
from jostle.engine.attacks.auto.stopping import Effort, budget_used
from jostle.engine.attacks.base import Rounds, Summary
from jostle.engine.attacks.view import SearchView
from jostle.engine.core.random import derive_key
from jostle.engine.threats import Ball


class _Proposal(NamedTuple):
    """A possible round and its expected yield. Its last `explored` runs are on randomly chosen examples."""

    family: Family
    work: Work
    breaks_per_pass: float
    explored: int


class _RadiusStats:
    """What has been learned at one epsilon, and what has been spent there.

    Attributes:
        gain_models: Keyed by the arm's name and by whether the example had already had a long run. An
            example's first long run gains far more than later ones do, so the two are modelled separately.
        calibration: For each family, how its estimates compare with the breaks that it found.
        explorations: For each arm, how often it has broken randomly chosen examples.
        rounds: How many rounds have been played.
        by_family: The passes that each family has had.
        by_square: Whether each of the latest breaks was made without gradients.
    """

    def __init__(self, examples: int) -> None:
        self.gain_models: dict[tuple[str, bool], GainModel] = collections.defaultdict(GainModel)
        self.calibration: dict[Family, Calibration] = collections.defaultdict(Calibration)
        self.explorations: dict[str, Exploration] = collections.defaultdict(Exploration)
        self.rounds = self._breaks = 0
        self.by_family: collections.Counter[Family] = collections.Counter()
        self.by_square = collections.deque([False] * config.LATEST_BREAKS, config.LATEST_BREAKS)
        # The passes of each example so far, and a snapshot of them at each of the last few breaks.
        self._passes, self._known = np.zeros(examples, int), np.zeros(examples, bool)
        self._at_breaks: list[np.ndarray] = []
        self._since_arrival = math.inf

    def record(self, work: Work, breaks: int, survivors: int) -> None:
        """Adds a finished round, which made `breaks` breaks among `survivors` examples."""
        self.rounds, self._breaks = self.rounds + 1, self._breaks + breaks
        arm = work.arms[0]
        np.add.at(self._passes, work.examples, arm.passes)
        self.by_family[arm.family] += work.passes
        self._since_arrival += work.passes
        if breaks:
            self.by_square.extend([not arm.kernel.uses_gradient] * breaks)
            self._at_breaks += [self._passes.copy()] * breaks
            del self._at_breaks[: -1 - int(config.IGNORED_SHARE * survivors)]

    def effort(self, examples: np.ndarray, masked: bool) -> Effort:
        """Returns what has been spent on these survivors, and notes if any of them is new at this epsilon."""
        if self.rounds and not self._known[examples].all():
            self._since_arrival = 0
        self._known[examples] = True
        spent = int(self._passes[examples].sum())
        before = int(self._at_breaks[0][examples].sum()) if self._at_breaks else 0
        masked |= any(exploration.margins_mislead for exploration in self.explorations.values())
        return Effort(len(examples), spent, before, self._since_arrival, masked, self._breaks)


class Bandit:
    """The planner of one evaluation."""

    def __init__(self, search: SearchView, threat: Ball) -> None:
        self._search, self._threat, self._history = search, threat, History(search)
        self._masking = MaskingCheck(search)
        self._probes = Probes(search, self._history, self._masking)
        self._stats = {eps: _RadiusStats(len(search.data)) for eps in search.eps}

    def rounds(self, budget: float) -> Rounds:
        """Opens every example, tests the gradients, and then plays rounds until the budget is used."""
        history, masking = self._history, self._masking
        yield from open_examples(history, masking.best)
        yield from self._probes.test_gradients()
        while True:
            if masking.reasons and not masking.adapted and len(history.unbroken()):
                yield from self._probes.adapt()
            used, eps = min(self._budgets_used(), default=(math.inf, 0.0))
            if used >= budget:
                # Examples on which the model gave NaN now move down to the next smaller epsilon.
                if not history.step_down():
                    break
                yield from open_examples(history, masking.best)
                continue
            stats, examples = self._stats[eps], np.flatnonzero(history.radius == eps)
            families = self._untried(stats)[:1] or self._neglected(stats)[:1] or self._families
            proposals = [self._propose(stats, family, examples) for family in families]
            best = max(proposals, key=lambda proposal: proposal.breaks_per_pass)
            yield history.round(best.work)
            self._learn_from(stats, best, examples)
            yield from open_examples(history, masking.best)
        findings = masking.findings(len(history.unbroken()) / len(history.radius))
        return Summary(findings, np.array([self._expected_breaks(eps) for eps in self._search.eps]))

    def _budgets_used(self) -> Iterator[tuple[float, float]]:
        """Yields, for each epsilon that has survivors, the budget used there so far and the epsilon."""
        radii = self._history.radius
        for eps in np.unique(radii[radii > 0]).tolist():
            stats = self._stats[eps]
            effort = stats.effort(np.flatnonzero(radii == eps), self._masking.adapted)
            yield 0.0 if self._untried(stats) else budget_used(effort), eps

    def _untried(self, stats: _RadiusStats) -> list[Family]:
        """Returns the families that have not had a round. Each must get one before the search may stop."""
        return [family for family in self._families if not stats.calibration[family].rounds]

    def _neglected(self, stats: _RadiusStats) -> list[Family]:
        """Returns the families that have had less than their minimum share of the passes."""
        # The sources of gradients split one share. Square takes some of it, the more so the more it breaks.
        sources, total = len(self._probes.useful), stats.by_family.total()
        with_gradient = sum(arm.min_share for arm in self._arms if arm.source) / sources
        to_square = config.SHARE_FOR_SQUARE * float(np.mean(stats.by_square))

        def share(arm: Arm) -> float:
            if arm.source:
                return arm.min_share * (1 - to_square) / sources
            return arm.min_share + to_square * with_gradient

        guaranteed = [arm for arm in self._arms if arm.min_share]
        return [arm.family for arm in guaranteed if stats.by_family[arm.family] < share(arm) * total]

    @property
    def _families(self) -> list[Family]:
        return list(dict.fromkeys(arm.family for arm in self._arms))

    @property
    def _arms(self) -> list[Arm]:
        with_gradient = [arm for source in self._probes.useful for arm in gradient_arms(self._threat, source)]
        return [*with_gradient, *square_arms()]

    def _learn_from(self, stats: _RadiusStats, proposal: _Proposal, examples: np.ndarray) -> None:
        for key, gains in self._history.gains.items():
            stats.gain_models[key].observe(gains)
        broken, work = self._history.broken(), proposal.work
        explored = slice(len(work.examples) - proposal.explored, None)
        for which, arm in enumerate(work.arms):
            stats.explorations[arm.name].observe(
                broken[work.examples[explored][work.which[explored] == which]]
            )
        if not proposal.family[0].uses_gradient:
            self._probes.count_square_breaks()
        breaks, calibration = int(np.count_nonzero(broken)), stats.calibration[proposal.family]
        calibration.observe(proposal.breaks_per_pass * work.passes / calibration.factor, breaks)
        stats.record(work, breaks, len(examples))

    def _chances(self, stats: _RadiusStats, arms: Sequence[Arm], examples: np.ndarray) -> np.ndarray:
        """Returns the chance of a break, with shape (arms, examples, repeats within the round)."""
        history, clean = self._history, self._search.clean_margin[examples]
        gaps = history.gaps(examples)
        prior = config.PRIOR_GAIN * max(
            np.median(-gaps - clean), config.LEAST_OPENING_GAIN * np.median(-clean)
        )
        chances = []
        for arm in arms:
            first = stats.gain_models[arm.name, False].chance(gaps, prior)
            later = stats.gain_models[arm.name, True].chance(gaps, prior)
            repeats = np.repeat(later[:, None], config.MAX_REPEATS, axis=1)
            repeats[:, 0] = np.where(history.had_long_run[examples], later, np.maximum(first, later))
            repeats *= stats.calibration[arm.family].factor
            tries = history.tries[arm.name][examples, None] + np.arange(config.MAX_REPEATS)
            exploration = stats.explorations[arm.name]
            # Failed tries count twice: they suggest that a break is hard to find, and that there is none.
            by_margin = 0 if exploration.margins_mislead else repeats / (1 + tries)
            chances.append(np.maximum(by_margin, exploration.rate) / (1 + tries))
        return np.minimum(chances, 1)

    def _propose(self, stats: _RadiusStats, family: Family, examples: np.ndarray) -> _Proposal:
        """Fills a round with the likeliest runs of one family, and a few on other examples at random."""
        arms = [arm for arm in self._arms if arm.family == family]
        chances, number = self._chances(stats, arms, examples), stats.rounds
        size = config.ROUND_UNIT * max(round(len(examples) * config.ROUND_SHARE / config.ROUND_UNIT), 1)
        ranked = np.argsort(-chances, axis=None, kind="stable")[:size]
        which, rows, _ = np.unravel_index(ranked, chances.shape)

        share = config.EXPLORED_SHARE_IF_MASKED if self._masking.adapted else config.EXPLORED_SHARE
        explored = int(size * share)
        random = np.random.default_rng(derive_key(self._search.seed, "audit", number))
        passed_over = np.setdiff1d(np.arange(len(examples)), rows[: size - explored])
        random_rows = random.permutation(passed_over)[:explored]
        chosen = slice(size - len(random_rows))
        random_arms = (number + np.arange(len(random_rows))) % len(arms)
        work = Work(
            examples[np.append(rows[chosen], random_rows)], arms, np.append(which[chosen], random_arms)
        )
        return _Proposal(
            family, work, float(chances.ravel()[ranked[chosen]].sum() / work.passes), len(random_rows)
        )

    def _expected_breaks(self, eps: float) -> float:
        """Returns the breaks to expect at one epsilon from the best use of as many passes again."""
        examples, stats = np.flatnonzero(self._history.radius == eps), self._stats[eps]
        if not eps or not len(examples):
            return 0.0
        chances = self._chances(stats, self._arms, examples)
        passes = np.broadcast_to(np.array([arm.passes for arm in self._arms])[:, None, None], chances.shape)
        order = np.argsort(-chances / passes, axis=None, kind="stable")
        spent = stats.effort(examples, False).spent
        chances.flat[order[np.cumsum(passes.ravel()[order]) > spent]] = 0
        return float(np.sum(1 - np.prod(1 - chances, axis=(0, 2))))
