"""The default attack where the planner has no moves: threats that are no balls, and models with no scores.

Each schedule is a series of stages, each about as long as all before it.
Stages go on while they find breaks. The budget decides only where the series ends.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jostle.engine.adaptive.lenses import Lens
from jostle.engine.attacks.auto.stopping import IGNORED_SHARE
from jostle.engine.attacks.auto.testimony import NEGLIGIBLE_SURVIVORS, distrust, known_reasons
from jostle.engine.attacks.base import Attack, Round
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.patch import PatchPGD, PatchSearch, PatchSurvey
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.poses import Grid, PoseSearch
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse import SparsePGD, SparseSearch
from jostle.engine.errors import InputError
from jostle.engine.findings import Finding, listed
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import L0, Ball, Patch, Posed, Spatial, Threat

_DEAD_SHARE = 0.01
# At a budget of 1 the series ends with the first stage, after the opening one, that finds nothing; or here.
_MOST_STAGES = 4
# If the last stage still breaks this share of the examples, and this many, that warns or ends the trust.
_YIELD, _LEAST_BREAKS = 0.02, 2
_DAMNING_YIELD, _DAMNING_BREAKS = 0.1, 4
_TYPICAL_QUERIES = 5000
Stage = Callable[[int], Iterator[Round]]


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
    if isinstance(threat, Ball):
        yield from _in_stages(ledger, budget, functools.partial(_by_labels, ledger, threat))
    elif isinstance(threat, Posed):
        yield from Grid().rounds(ledger, threat)
        if isinstance(threat, Spatial):
            yield from _in_stages(ledger, budget, functools.partial(_restarts, PoseSearch(3), ledger, threat))
    else:
        yield from _Editor(ledger, threat, budget).rounds()
    ledger.outlook = None


def expected_queries(ledger: Ledger, threat: Threat, budget: float) -> float:
    if isinstance(threat, Posed) and not isinstance(threat, Spatial):
        return Grid().expected_queries(ledger, threat)
    typical = np.count_nonzero(ledger.frontier()) * _TYPICAL_QUERIES * budget
    return float(max(typical, 1.15 * (ledger.queries.sum() - ledger.queries_on_broken())))


def _in_stages(ledger: Ledger, budget: float, stage: Stage) -> Iterator[Round]:
    """Runs stages 0, 1, 2 and so on, until they stop finding breaks. Each doubling of the budget adds one."""
    needed, quiet = max(math.ceil(math.log2(budget)) + 1, 0), 0
    yield from stage(0)
    for number in range(1, _MOST_STAGES + needed - 1 if needed else 0):
        if not (before := ledger.frontier()).any():
            return
        yield from stage(number)
        # On a curve, the radius that lost most is judged.
        breaks = max(np.sum((before >= eps) & (ledger.frontier() < eps)) for eps in ledger.eps)
        quiet = 0 if breaks > IGNORED_SHARE * np.count_nonzero(before) else quiet + 1
        if quiet >= needed:
            return
    if needed:
        ledger.findings.extend(_about_last_stage(ledger, int(breaks)))


def _about_last_stage(ledger: Ledger, breaks: int) -> Iterator[Finding]:
    examples, evidence = len(ledger.data), f"the longest stage of the search still broke {breaks} examples"
    if np.count_nonzero(ledger.frontier()) <= NEGLIGIBLE_SURVIVORS * examples:
        return
    if breaks >= max(_DAMNING_BREAKS, _DAMNING_YIELD * examples):
        yield distrust(evidence)
    elif breaks >= max(_LEAST_BREAKS, _YIELD * examples):
        yield Finding("convergence", "warn", evidence, "raise the budget")


def _restarts(attack: Any, ledger: Ledger, threat: Threat, stage: int) -> Iterator[Round]:
    """Stage 0 has the attack's own restarts, and each later stage doubles their total."""
    total = attack.restarts * 2**stage
    return _from_restart(
        dataclasses.replace(attack, restarts=total), total // 2 * (stage > 0), ledger, threat
    )


def _from_restart(attack: Attack, first: int, ledger: Ledger, threat: Threat) -> Iterator[Round]:
    for work in attack.rounds(ledger, threat):
        items = (item for item in work.items if item.run.restart >= first)
        yield work._replace(items=items, series=work.series and f"{work.series} from {first}")


def _by_labels(ledger: Ledger, threat: Ball, stage: int) -> Iterator[Round]:
    """Random points find small regions of another class, which a walk along one boundary misses."""
    transfer = [PGD()] if ledger.lenses.surrogate else []
    for attack in (*transfer, RandomSearch(), LabelOnly(minimal=False)):
        yield from _restarts(attack, ledger, threat, stage)


class _Editor:
    """Under L0 and patches: gradients and then random search, from the largest epsilon down.

    An example of a deterministic model is attacked at its largest unbroken epsilon only.
    """

    def __init__(self, ledger: Ledger, threat: Threat, budget: float) -> None:
        self._ledger, self._threat, self._budget = ledger, threat, budget
        self._reasons, self._lenses_tried = known_reasons(ledger.lenses), 0

    def rounds(self) -> Iterator[Round]:
        ledger, threat = self._ledger, self._threat
        if isinstance(threat, L0) and not ledger.stochastic:
            yield from self._through_lenses(
                lambda _: SigmaZero(targets=1, minimal=False).rounds(ledger, threat)
            )
        for eps in filter(None, ledger.eps[::-1]):
            chosen = np.ones(len(ledger.data), bool) if ledger.stochastic else ledger.frontier(eps) == eps
            if chosen.any():
                stage = (
                    self._patches(threat, eps, chosen)
                    if isinstance(threat, Patch)
                    else self._pixels(eps, chosen)
                )
                yield from _in_stages(ledger, self._budget, stage)
        if self._reasons:
            message = f"{listed(self._reasons)}, so the attack tried {self._lenses_tried} kinds of gradient"
            ledger.findings.append(Finding("adaptation", "note", message))

    def _pixels(self, eps: float, chosen: np.ndarray) -> Stage:
        ledger, threat = self._ledger, self._threat

        def stage(number: int) -> Iterator[Round]:
            guided = self._through_lenses(lambda _: _restarts(SparsePGD(), ledger, threat, number))
            search = _from_restart(SparseSearch(1000 * 2**number, number + 1), number, ledger, threat)
            return (_only(work, eps, chosen) for work in itertools.chain(guided, search))

        return stage

    def _patches(self, threat: Patch, eps: float, chosen: np.ndarray) -> Stage:
        ledger = self._ledger
        surveys: dict[str, PatchSurvey] = {}

        def stage(number: int) -> Iterator[Round]:
            def guided(lens: Lens) -> Iterator[Round]:
                if lens.name in surveys:
                    return surveys[lens.name].more(2 ** (number - 1))
                surveys[lens.name] = PatchSurvey(PatchPGD(), ledger, threat, eps, np.flatnonzero(chosen))
                return surveys[lens.name].rounds()

            yield from self._through_lenses(guided)
            search = _from_restart(PatchSearch(500 * 2**number, number + 1), number, ledger, threat)
            yield from (_only(work, eps, chosen) for work in search)

        return stage

    def _through_lenses(self, rounds: Callable[[Lens], Iterator[Round]]) -> Iterator[Round]:
        """Uses the most promising gradient, and every other one too if there is a reason to doubt it."""
        ledger = self._ledger
        for tried, lens in enumerate((lens for lens in ledger.lenses.adaptive() if not lens.blur), 1):
            yield from (work._replace(lens=lens) for work in rounds(lens))
            self._lenses_tried, radii = max(self._lenses_tried, tried), ledger.frontier()
            dead = np.sum((ledger.searched_radius() == 0) & (radii > 0)) / max(np.count_nonzero(radii), 1)
            if dead > _DEAD_SHARE and not self._reasons:
                self._reasons.append(f"every gradient was zero for {dead:.0%} of the survivors")
            if not (self._reasons and radii.any()):
                return


def _only(work: Round, eps: float, chosen: np.ndarray) -> Round:
    return work._replace(items=(item for item in work.items if item.eps == eps and chosen[item.example]))
