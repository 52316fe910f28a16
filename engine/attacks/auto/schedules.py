"""The default attack where the planner has no moves: threats that are no balls, and models with no scores."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jostle.engine.attacks.auto.testimony import NEGLIGIBLE_SURVIVORS, distrust, known_reasons
from jostle.engine.attacks.base import Attack, RestartAttack, Round
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.patch import PatchPGD, PatchSearch
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.poses import Grid, WorstOf
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse import SparsePGD, SparseSearch
from jostle.engine.findings import Finding, listed
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import L0, Ball, Posed, Spatial, Threat

_DEAD_SHARE = 0.01
# The random search runs again, twice as long, while it breaks this share of the examples, and this many.
_YIELD, _LEAST_BREAKS, _MOST_DOUBLINGS = 0.02, 2, 3
_DAMNING_YIELD = 0.1


def rounds(ledger: Ledger, threat: Threat, budget: float) -> Iterator[Round]:
    guided, blind = _attacks(ledger, threat, math.ceil(budget))
    if isinstance(threat, Posed | Ball):
        for attack in (*guided, *blind):
            attack.check(ledger, threat)
            yield from attack.rounds(ledger, threat)
        return
    yield from _through_lenses(ledger, threat, guided)
    for attack in blind:
        yield from _while_it_yields(ledger, threat, attack)


def expected_queries(ledger: Ledger, threat: Threat, budget: float) -> float:
    guided, blind = _attacks(ledger, threat, math.ceil(budget))
    return sum(attack.expected_queries(ledger, threat) for attack in (*guided, *blind))


def _attacks(ledger: Ledger, threat: Threat, times: int) -> tuple[list[Attack], list[RestartAttack]]:
    """Those that use gradients, and those that do not."""
    if isinstance(threat, Ball):
        transfer: list[Attack] = [PGD(restarts=10 * times)] if ledger.lenses.surrogate else []
        return transfer, [LabelOnly(restarts=times, minimal=False)]
    if isinstance(threat, Posed):
        between = isinstance(threat, Spatial) and times > 1
        size = min(threat.grid_size(ledger.data.inputs.shape), 10**6)
        return [], [Grid(), *([WorstOf(size, times - 1)] if between else [])]
    if isinstance(threat, L0):
        nearest = [] if ledger.stochastic else [SigmaZero(restarts=times, targets=1, minimal=False)]
        return [SparsePGD(restarts=4 * times), *nearest], [SparseSearch(1000, times)]
    return [PatchPGD(restarts=4 * times)], [PatchSearch(500, times)]


def _through_lenses(ledger: Ledger, threat: Threat, attacks: list[Attack]) -> Iterator[Round]:
    """Uses the most promising gradient, and every other one too if there is a reason to doubt it."""
    reasons, tried = known_reasons(ledger.lenses), 0
    for lens in ledger.lenses.adaptive():
        radii = ledger.frontier()
        if tried and radii.any() and not reasons:
            dead = np.mean((ledger.searched_radius() < radii)[radii > 0])
            reasons += [f"every gradient was zero for {dead:.0%} of the survivors"] * bool(dead > _DEAD_SHARE)
        if tried and not (reasons and radii.any()):
            break
        if not lens.blur:
            tried += 1
            for attack in attacks:
                yield from (work._replace(lens=lens) for work in attack.rounds(ledger, threat))
    if reasons:
        message = f"{listed(reasons)}, so the attack tried {tried} of the ways to a gradient"
        ledger.findings.append(Finding("adaptation", "note", message))


def _while_it_yields(ledger: Ledger, threat: Threat, search: RestartAttack) -> Iterator[Round]:
    """A search that keeps breaking what gradients left has not converged, and they may be masked."""
    examples, breaks, left = len(ledger.data), np.zeros(1), _unbroken(ledger)
    for doublings in range(_MOST_DOUBLINGS + 1):
        longer = dataclasses.replace(search, queries=search.queries * 2**doublings)  # type: ignore[attr-defined, call-arg]
        for work in longer.rounds(ledger, threat):
            # Under the same name it would make the same draws again.
            name = f"{longer.name}, {2**doublings}x" if doublings else longer.name
            items = (item._replace(run=item.run._replace(name=name)) for item in work.items)
            yield work._replace(items=items)
        breaks, left = left - _unbroken(ledger), _unbroken(ledger)
        if not np.any(breaks >= max(_LEAST_BREAKS, _YIELD * examples)):
            break
    ledger.outlook = None
    if np.any((breaks >= max(4, _DAMNING_YIELD * examples)) & (left > NEGLIGIBLE_SURVIVORS * examples)):
        ledger.findings.append(distrust(f"the longest random search still broke {breaks.max()} examples"))


def _unbroken(ledger: Ledger) -> np.ndarray:
    return np.array([len(ledger.unbroken(eps)) for eps in ledger.eps])
