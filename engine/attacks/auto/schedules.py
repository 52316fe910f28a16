"""The default attack where the planner has no moves: threats that are no balls, and models with no scores."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jostle.engine.attacks.auto.testimony import NEGLIGIBLE_SURVIVORS, distrust, known_reasons
from jostle.engine.attacks.base import Attack, Round
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.patch import PatchPGD, PatchSearch
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.poses import Grid, WorstOf
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse import SparsePGD, SparseSearch
from jostle.engine.errors import InputError
from jostle.engine.findings import Finding, listed
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import L0, Ball, Posed, Spatial, Threat

_DEAD_SHARE = 0.01
# The random search runs again, twice as long, while it breaks this share of the examples, and this many.
_YIELD, _LEAST_BREAKS, _MOST_DOUBLINGS = 0.02, 2, 3
_DAMNING_YIELD, _DAMNING_BREAKS = 0.1, 4
_TYPICAL_QUERIES = 3000


def check(ledger: Ledger, threat: Threat) -> None:
    if not ledger.lenses.true.labels_only or isinstance(threat, Posed):
        return
    if ledger.stochastic:
        raise InputError(
            "the model gives only labels, and not the same ones each time; auto has no attack for that"
        )
    if not isinstance(threat, LabelOnly.threats):
        raise InputError(f"the model gives only labels, for which there is no attack under {threat.name}")


def rounds(ledger: Ledger, threat: Threat, budget: float) -> Iterator[Round]:
    if not isinstance(threat, Posed | Ball):
        yield from _Editor(ledger, threat, math.ceil(budget)).rounds()
        return
    for attack in _in_turn(ledger, threat, math.ceil(budget)):
        yield from attack.rounds(ledger, threat)


def expected_queries(ledger: Ledger, threat: Threat, budget: float) -> float:
    if isinstance(threat, Posed | Ball):
        attacks = _in_turn(ledger, threat, math.ceil(budget))
        return sum(attack.expected_queries(ledger, threat) for attack in attacks)
    typical = np.count_nonzero(ledger.frontier()) * _TYPICAL_QUERIES * budget
    return float(max(typical, 1.15 * (ledger.queries.sum() - ledger.queries_on_broken())))


def _in_turn(ledger: Ledger, threat: Posed | Ball, times: int) -> list[Attack]:
    if isinstance(threat, Ball):
        transfer = [PGD(restarts=10 * times)] if ledger.lenses.surrogate else []
        return [*transfer, LabelOnly(restarts=times, minimal=False)]
    between = isinstance(threat, Spatial) and times > 1
    size = min(threat.grid_size(ledger.data.inputs.shape), 10**6)
    return [Grid(), *([WorstOf(size, times - 1)] if between else [])]


class _Editor:
    """Under L0 and patches: gradients and then random search, from the largest epsilon down.

    An example of a deterministic model is attacked at its largest unbroken epsilon only.
    """

    def __init__(self, ledger: Ledger, threat: Threat, times: int) -> None:
        self._ledger, self._threat, self._times = ledger, threat, times
        self._reasons, self._lenses_tried = known_reasons(ledger.lenses), 0

    def rounds(self) -> Iterator[Round]:
        ledger, threat, times = self._ledger, self._threat, self._times
        guided: Attack = PatchPGD(restarts=4 * times)
        search: Callable[[int], Attack] = functools.partial(PatchSearch, restarts=times)
        queries = 500
        if isinstance(threat, L0):
            guided, queries = SparsePGD(restarts=4 * times), 1000
            search = functools.partial(SparseSearch, restarts=times)
            if not ledger.stochastic:
                yield from self._through_lenses(SigmaZero(restarts=times, targets=1, minimal=False))
        for eps in filter(None, ledger.eps[::-1]):
            chosen = np.ones(len(ledger.data), bool) if ledger.stochastic else ledger.frontier() == eps
            if chosen.any():
                yield from (_only(work, eps, chosen) for work in self._through_lenses(guided))
                yield from (_only(work, eps, chosen) for work in self._while_it_yields(search, queries, eps))
        ledger.outlook = None
        if self._reasons:
            message = f"{listed(self._reasons)}, so the attack tried {self._lenses_tried} kinds of gradient"
            ledger.findings.append(Finding("adaptation", "note", message))

    def _through_lenses(self, attack: Attack) -> Iterator[Round]:
        """Uses the most promising gradient, and every other one too if there is a reason to doubt it."""
        ledger = self._ledger
        for tried, lens in enumerate((lens for lens in ledger.lenses.adaptive() if not lens.blur), 1):
            yield from (work._replace(lens=lens) for work in attack.rounds(ledger, self._threat))
            self._lenses_tried, radii = max(self._lenses_tried, tried), ledger.frontier()
            dead = np.sum((ledger.searched_radius() == 0) & (radii > 0)) / max(np.count_nonzero(radii), 1)
            if dead > _DEAD_SHARE and not self._reasons:
                self._reasons.append(f"every gradient was zero for {dead:.0%} of the survivors")
            if not (self._reasons and radii.any()):
                return

    def _while_it_yields(self, search: Callable[[int], Attack], queries: int, eps: float) -> Iterator[Round]:
        """A search that keeps breaking what gradients left has not converged, and they may be masked."""
        ledger, examples = self._ledger, len(self._ledger.data)
        for doublings in range(_MOST_DOUBLINGS + 1):
            longer, before = search(queries * 2**doublings), len(ledger.unbroken(eps))
            # Under the same name it would make the same draws again.
            name = f"{longer.name}, {2**doublings}x" if doublings else longer.name
            yield from (_renamed(work, name) for work in longer.rounds(ledger, self._threat))
            breaks = before - (left := len(ledger.unbroken(eps)))
            if breaks < max(_LEAST_BREAKS, _YIELD * examples):
                return
        if left <= NEGLIGIBLE_SURVIVORS * examples:
            return
        evidence = f"at eps {eps:g} the longest random search still broke {breaks} examples"
        if breaks >= max(_DAMNING_BREAKS, _DAMNING_YIELD * examples):
            ledger.findings.append(distrust(evidence))
        else:
            ledger.findings.append(Finding("convergence", "warn", evidence, "raise the budget"))


def _only(work: Round, eps: float, chosen: np.ndarray) -> Round:
    return work._replace(items=(item for item in work.items if item.eps == eps and chosen[item.example]))


def _renamed(work: Round, name: str) -> Round:
    return work._replace(items=(item._replace(run=item.run._replace(name=name)) for item in work.items))
