"""Finishes in float32 the near misses of runs at a reduced precision.

A near miss is a run that came within rounding error of a break. An example's best one is refined once, by a
few small steps from its best iterate, and again only if a later run comes clearly closer.
"""

import numpy as np

from jostle.engine.attacks import pgd
from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.attacks.work import Item, Round, Run
from jostle.engine.core.array_store import ArrayStore
from jostle.engine.core.losses import LOSSES
from jostle.engine.optimise.precision import PRECISIONS
from jostle.engine.search.state import SearchState

_KNOBS = pgd.Knobs(LOSSES.index("margin"), step_fraction=0.1, random_start=False)
# A finish has this share of the queries of the run that it follows, up to a limit, so that it stays cheap and
# FGSM stays one step. With fewer than two it could take no step, and is left out.
_SHARE, _MOST_QUERIES = 1 / 8, 8
# A later near miss is finished too if it has closed this share of the gap that the last one left.
_PROGRESS = 0.25


class NearMisses:
    """Keeps each example's best near miss at each epsilon until it has been finished."""

    def __init__(self, state: SearchState, precision: str) -> None:
        self._state, self._store = state, ArrayStore()
        reach = PRECISIONS[precision].near_miss * state.size
        # The margin that a run must beat to be finished.
        self._bar = np.repeat(-reach[:, None], len(state.eps), axis=1)
        self._due: dict[tuple[int, int], tuple[float, int, int]] = {}

    def keep_above(self, examples: np.ndarray, eps: np.ndarray) -> np.ndarray:
        """Returns the margin above which the best iterates of runs on these pairs are wanted."""
        return np.asarray(self._bar[examples, np.searchsorted(self._state.eps, eps)])

    def note(self, outcomes: Outcomes) -> None:
        for row in np.flatnonzero(outcomes.has_best_x & (outcomes.queries * _SHARE >= 2)).tolist():
            key = (int(outcomes.example[row]), self._state.eps.index(outcomes.eps[row]))
            margin = float(outcomes.margin[row])
            if margin > max(self._bar[key], self._due.get(key, [-np.inf])[0]):
                queries = min(int(outcomes.queries[row] * _SHARE), _MOST_QUERIES)
                self._due[key] = (margin, queries, int(outcomes.restart[row]))
                self._store.put(key, outcomes.best_x[row].copy())

    def round(self) -> Round:
        """Returns the runs that finish the near misses noted since the last call."""
        due, self._due = sorted(self._due.items()), {}
        for key, (margin, *_) in due:
            self._bar[key] = margin + _PROGRESS * abs(margin)
        items = (
            Item(
                key[0],
                self._state.eps[key[1]],
                Run("float32 finish", restart, queries, _KNOBS),
                self._store.take([key])[0],
            )
            for key, (_, queries, restart) in due
        )
        return Round(pgd.PGDKernel(losses=(_KNOBS.loss,)), items)
