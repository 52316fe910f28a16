"""Finishes in float32 the near misses of runs at a reduced precision.

A near miss is a run that came within rounding error of a break. An example's best one is refined once, by a
few small steps from its best iterate, and again only if a later run comes clearly closer.
"""

import bisect

import numpy as np

from jostle.engine.attacks import pgd
from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.attacks.work import Item, Round, Run
from jostle.engine.core.array_store import ArrayStore, Key
from jostle.engine.core.losses import LOSSES
from jostle.engine.optimise.precision import PRECISIONS
from jostle.engine.search.state import SearchState

_KNOBS = pgd.Knobs(LOSSES.index("margin"), step_fraction=0.1, random_start=False)
# A finish has this share of the queries of the run that it follows, within these limits, so that it stays
# cheap. A run of fewer queries than the upper limit gets none, so FGSM stays one step.
_SHARE, _QUERIES = 1 / 8, (3, 8)
# A later near miss is finished too if it has closed this share of the gap that the last one left.
_PROGRESS = 0.25


class NearMisses:
    """Keeps each example's best near miss at each epsilon until it has been finished."""

    def __init__(self, state: SearchState, precision: str) -> None:
        self._state, self._store = state, ArrayStore()
        reach = PRECISIONS[precision].near_miss * state.size
        # The margin that a run must beat to be finished.
        self._bar = np.repeat(-reach[:, None], len(state.eps), axis=1)
        self._due: dict[Key, tuple[float, Item]] = {}

    def keep_above(self, examples: np.ndarray, eps: np.ndarray) -> np.ndarray:
        """Returns the margin above which the best iterates of runs on these pairs are wanted."""
        return np.asarray(self._bar[examples, np.searchsorted(self._state.eps, eps)])

    def note(self, outcomes: Outcomes) -> None:
        # A run with no signal is no evidence of robustness, and a finish must not turn it into some.
        for row in np.flatnonzero(
            outcomes.has_best_x & outcomes.had_signal & (outcomes.queries >= _QUERIES[1])
        ):
            example = int(outcomes.example[row])
            eps = float(outcomes.eps[row])
            margin = float(outcomes.margin[row])
            key = (example, bisect.bisect_left(self._state.eps, eps))
            if margin > (self._due[key][0] if key in self._due else self._bar[key]):
                queries = int(np.clip(outcomes.queries[row] * _SHARE, *_QUERIES))
                run = Run("float32 finish", int(outcomes.restart[row]), queries, _KNOBS)
                self._due[key] = (margin, Item(example, eps, run))
                self._store.put(key, outcomes.best_x[row])

    def round(self) -> Round:
        """Returns the runs that finish the near misses noted since the last call."""
        due, self._due = sorted(self._due.items()), {}
        for key, (margin, _) in due:
            self._bar[key] = margin + _PROGRESS * abs(margin)
        items = (item._replace(start=self._store.take([key])[0]) for key, (_, item) in due)
        return Round(pgd.PGDKernel(losses=(_KNOBS.loss,)), items)
