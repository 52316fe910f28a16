"""Tracks how close each example has come to being broken, at its largest unbroken epsilon."""

import collections
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.auto.arms import PROBE, Arm
from jostle.engine.attacks.base import MAX_TARGETS, target_count, target_ranks
from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import ItemTable, Round, Run, RunTable
from jostle.engine.core import tables
from jostle.engine.core.array_store import ArrayStore


class Work(NamedTuple):
    """The runs of a round. Their arms are of one family.

    Attributes:
        examples: Each run's example.
        arms: The arms that the runs use.
        which: Each run's arm, as an index into `arms`.
        ranks: Each run's `Run.rank`, or None to let the arm's `ranks` choose the target class.
    """

    examples: np.ndarray
    arms: Sequence[Arm]
    which: np.ndarray
    ranks: np.ndarray | None = None

    @classmethod
    def of(cls, arm: Arm, examples: np.ndarray, ranks: np.ndarray | None = None) -> "Work":
        return cls(examples, [arm], np.zeros(len(examples), int), ranks)

    @property
    def passes(self) -> int:
        """The passes of all the runs, if none stops early."""
        return len(self.examples) * self.arms[0].passes


class History:
    """Turns pairs of example and arm into runs, and records their outcomes.

    Outcomes are recorded in the order of their runs, so nothing here depends on which run finished first.

    Attributes:
        radius: The epsilon at which each example is being attacked, or 0 if it is broken at all of them.
        done_above: The epsilons above this have been attacked in full.
        margin: The best margin that each example has reached at its radius.
        tries: For each arm, its runs on each example. For a warm arm, the count starts again when the warm
            start improves.
        had_long_run: Whether each example has had a run other than the brief ones of the opening.
        gains: How far each run of the last round raised a best margin, keyed by arm and `had_long_run`.
        reached: For each arm, the margin of its latest run on each example: infinite for a break, and NaN if
            there has been no run.
        had_gradient: Whether each example's latest run had a gradient that was not zero.
        gain_ratio: What two steps from each clean input gained, divided by what its gradient predicted.
        ranks: The `Run.rank` of each wrong class that may be targeted.
    """

    def __init__(self, search: SearchView) -> None:
        examples = len(search.data)
        self._search, self.done_above = search, np.inf
        self.radius, self.margin = np.zeros(examples), search.clean_margin.copy()
        self.tries: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(examples, int))
        self.had_long_run = np.zeros(examples, bool)
        self.gains: dict[tuple[str, bool], list[float]] = collections.defaultdict(list)
        self.reached: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(examples, np.nan))
        self.had_gradient, self.gain_ratio = np.ones(examples, bool), np.ones(examples)
        self.ranks = target_ranks(search, MAX_TARGETS)
        self._attempts: dict[Hashable, np.ndarray] = collections.defaultdict(lambda: np.zeros(examples, int))
        self._class_margin = np.zeros((examples, target_count(search)))
        self._warm_arms: set[str] = set()
        # A round keeps reading the warm starts that it began with, so a new one gets a new key in the store.
        # The key is the example and this number, which is -1 where there is no warm start.
        self._warm_version = np.full(examples, -1)
        self._warm_margin = self.margin.copy()
        # The passes since each warm start last improved, and how often one has been abandoned.
        self._stale, self._resets = np.zeros((2, examples), int)
        self._store, self._versions = ArrayStore(), itertools.count()

    def unbroken(self) -> np.ndarray:
        """Returns the examples that are unbroken at some epsilon."""
        return np.flatnonzero(self.radius > 0)

    def broken(self) -> np.ndarray:
        """Whether each example has been broken at its radius since the last `advance`."""
        fell: np.ndarray = self._search.frontier(self.done_above) < self.radius
        return fell

    def has_break(self, examples: np.ndarray) -> np.ndarray:
        """Whether each example has been broken at some larger radius."""
        found: np.ndarray = np.isfinite(self._search.distance[examples])
        return found

    def gaps(self, examples: np.ndarray) -> np.ndarray:
        """Returns how far the best margin of each of these examples is below zero."""
        gaps: np.ndarray = np.clip(-self.margin[examples], 0, np.finfo(np.float32).max)
        return gaps

    def is_nearer_half(self, examples: np.ndarray) -> np.ndarray:
        """Whether each example's gap is at most the median of those at its radius."""
        radii, which_radius = np.unique(self.radius[examples], return_inverse=True)
        medians = np.array([np.median(self.gaps(np.flatnonzero(self.radius == eps))) for eps in radii])
        nearer: np.ndarray = self.gaps(examples) <= medians[which_radius]
        return nearer

    def advance(self) -> np.ndarray:
        """Moves broken examples down to their next epsilon, and returns those that start again there."""
        frontier = self._search.frontier(self.done_above)
        moved, self.radius = np.flatnonzero(frontier != self.radius), frontier
        self.margin[moved], self._class_margin[moved] = self._search.clean_margin[moved], -np.inf
        self._warm_margin[moved] = self.margin[moved]
        self.had_long_run[moved] = False
        for counts in (self._stale, self._resets, *self.tries.values(), *self._attempts.values()):
            counts[moved] = 0
        for margins in self.reached.values():
            margins[moved] = np.nan
        self._warm_version[moved] = -1
        return moved[frontier[moved] > 0]

    def step_down(self) -> bool:
        """Moves on from the largest epsilon at which an unbroken example cannot count as a survivor.

        That is where the model gave NaN, or where a break holds only by rounding. Returns whether there was
        such an epsilon.
        """
        stuck = self.radius[self._search.frontier(0) < self.radius]
        if len(stuck):
            self.done_above = max((eps for eps in self._search.eps if eps < stuck.max()), default=0)
        return bool(len(stuck))

    def round(self, work: Work) -> Round:
        """Makes a round from arms of one family. Its outcomes are recorded here as it runs."""
        self.gains.clear()
        self._reset_warm_starts(np.flatnonzero(self._stale >= config.STALE_PASSES))
        self._warm_arms.update(arm.name for arm in work.arms if arm.warm)
        examples, runs = work.examples, self._runs(work)
        before = (self.margin[examples], self.had_long_run[examples])
        listener = functools.partial(self._record_in_order, work, runs.rank, *before)
        starts = functools.partial(self._starts, work, self._warm_version[examples])
        table = ItemTable(
            examples, self.radius[examples], runs, self._warm_margin[examples], starts, listener
        )
        kernel, source, _ = work.arms[0].family
        return Round(kernel, table, source)

    def _reset_warm_starts(self, examples: np.ndarray) -> None:
        """Abandons these examples' warm starts, so that the next run on each supplies a new one."""
        self._warm_margin[examples], self._stale[examples] = self._search.clean_margin[examples], 0
        self._resets[examples] += 1
        self._warm_version[examples] = -1

    def _runs(self, work: Work) -> RunTable:
        """Chooses each run's settings and target class, by how often its arm has tried its example."""
        nearest = 1 + np.argsort(-self._class_margin[work.examples], axis=1, kind="stable")
        ranks_by_position = np.pad(nearest, [(0, 0), (1, 0)])
        parts, order = [], np.argsort(work.which, kind="stable")
        for which, arm in enumerate(work.arms):
            rows = np.flatnonzero(work.which == which)
            attempts = self._count(arm.name, work.examples[rows])
            # Arms with the same cycle of target classes take turns in it, so together they try all sooner.
            turns = self._count(tuple(arm.ranks), work.examples[rows])
            positions = np.minimum(np.take(arm.ranks, turns, mode="wrap"), nearest.shape[1])
            ranks = ranks_by_position[rows, positions] if work.ranks is None else work.ranks[rows]
            settings = RunTable.of([Run(arm.name, 0, arm.queries, knobs) for knobs in arm.knobs])
            parts.append(
                tables.take(settings, attempts % len(arm.knobs))._replace(restart=attempts, rank=ranks)
            )
        return tables.take(tables.join(parts), np.argsort(order))

    def _count(self, what: Hashable, examples: np.ndarray) -> np.ndarray:
        """Counts one more use of `what` for each entry, and returns how many came before it."""
        before: np.ndarray = self._attempts[what][examples] + tables.occurrence(examples)
        np.add.at(self._attempts[what], examples, 1)
        return before

    def _starts(self, work: Work, versions: np.ndarray, rows: np.ndarray) -> list[np.ndarray | None]:
        """Returns the starts of some of a round's runs. `versions` are those of when the round began."""
        starts: list[np.ndarray | None] = [None] * len(rows)
        examples, versions = work.examples[rows], versions[rows]
        for which, arm in enumerate(work.arms):
            has_start = ((versions >= 0) & arm.warm) | arm.from_break
            for row in np.flatnonzero((work.which[rows] == which) & has_start).tolist():
                key = (int(examples[row]), int(versions[row]))
                starts[row] = self._store.take([key])[0] if arm.warm else self._search.nearest_break(key[0])
        return starts

    def _record_in_order(
        self, work: Work, ranks: np.ndarray, before: np.ndarray, had_long: np.ndarray, outcomes: Outcomes
    ) -> None:
        """Records runs in groups that have one arm and no example twice, keeping each example's order."""
        groups = tables.occurrence(outcomes.example) * len(work.arms) + work.which[outcomes.position]
        for group in np.unique(groups).tolist():
            part = tables.take(outcomes, groups == group)
            arm, rows = work.arms[group % len(work.arms)], part.position
            self._record(arm, ranks[rows], before[rows], had_long[rows], part)

    def _record(
        self, arm: Arm, ranks: np.ndarray, before: np.ndarray, had_long: np.ndarray, outcomes: Outcomes
    ) -> None:
        """Records runs on distinct examples. `before` and `had_long` describe those when the round began."""
        examples, broke, margin = outcomes.example, outcomes.broke, np.minimum(outcomes.margin, 0.0)
        self.tries[arm.name][examples] += 1
        self.had_long_run[examples] |= not arm.brief
        self.had_gradient[examples] = outcomes.had_signal
        self.reached[arm.name][examples] = np.where(broke, np.inf, margin)
        with np.errstate(invalid="ignore", divide="ignore"):
            gains = np.where(broke, -config.BREAK_GAIN * before, margin - before)
            if arm.name == PROBE.name:
                ratio = (margin - self._search.clean_margin[examples]) / (outcomes.slope * outcomes.eps)
                predicts = (ranks <= 1) & (outcomes.slope > 0)
                self.gain_ratio[examples[predicts]] = ratio[predicts]
        for long in (False, True):
            self.gains[arm.name, long] += np.where(np.isfinite(gains), gains, 0)[had_long == long].tolist()
        np.maximum.at(self._class_margin, (examples[ranks > 0], ranks[ranks > 0] - 1), margin[ranks > 0])
        self.margin[examples] = np.maximum(self.margin[examples], margin)
        self._stale[examples] += arm.passes * arm.warm
        better = margin > self._warm_margin[examples]
        # Warm arms have a new start to work on only after a significant gain.
        renewed = examples[better & (margin > (1 - config.SIGNIFICANT_GAIN) * self._warm_margin[examples])]
        self._stale[renewed] = 0
        for name in self._warm_arms:
            self.tries[name][renewed] = self._resets[renewed] + (name == arm.name)
        self._warm_margin[examples[better]], self._warm_version[examples[better]] = margin[better], -1
        kept, version = better & outcomes.has_best_x & (not arm.kernel.leaves_ball), next(self._versions)
        self._warm_version[examples[kept]] = version
        for example, x in zip(examples[kept].tolist(), outcomes.best_x[kept], strict=True):
            self._store.put((example, version), x)
