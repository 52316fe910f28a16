"""The default attack under threats that are not norm balls, and on models that give only labels.

Each schedule is a series of stages, each about as long as all the stages before it. Stages go on while they
find breaks, and the budget decides only where the series ends.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, cast

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.auto.masking import MaskingCheck, no_reliable_gradient
from jostle.engine.attacks.base import Attack, Rounds, RoundsOnly, Summary
from jostle.engine.attacks.grid import POSES_PER_RUN, Grid, WorstOf
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.patch_pgd import PatchPGD, PatchSurvey
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.pose_search import PoseSearch
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.attacks.sparse_pgd import SparsePGD
from jostle.engine.attacks.sparse_rs import PatchSearch, SparseSearch
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, Restarts, Round
from jostle.engine.core.findings import Finding
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.threats import L0, Ball, Patch, Posed, Threat

Stage = Callable[[int], Iterator[Round]]
"""Gives the rounds of the stage with this number, counting from 0."""


def by_labels(search: SearchView, threat: Ball, budget: float) -> Rounds:
    """For a model with no scores. Random points find small regions that a walk along a boundary misses."""
    transfer = [PGD()] if search.gradients.surrogate else []

    def stage(number: int) -> RoundsOnly:
        for attack in (*transfer, RandomSearch(), LabelOnly(minimal=False)):
            yield from _doubled(attack, number, search, threat)

    return Summary((yield from _in_stages(search, budget, stage)))


def grid(search: SearchView, threat: Posed, budget: float) -> Rounds:
    """For a threat whose grid holds all of its poses."""
    return Grid().rounds(search, threat)


def between_poses(attack: Attack, search: SearchView, threat: Posed, budget: float) -> Rounds:
    """The grid, and then stages of an attack that tries poses off the grid."""
    yield Grid().round(search, threat)
    stage = functools.partial(_doubled, attack, search=search, threat=threat)
    return Summary((yield from _in_stages(search, budget, stage)))


poses = functools.partial(between_poses, PoseSearch(config.POSE_RESTARTS))
random_poses = functools.partial(between_poses, WorstOf(POSES_PER_RUN, config.POSE_RESTARTS))


def pixels(search: SearchView, threat: L0, budget: float) -> Rounds:
    """Sigma-zero once, and then stages of sparse PGD and Sparse-RS."""
    masking = _new_check(search)
    if not search.stochastic:
        opening = SigmaZero(targets=config.SIGMA_ZERO_TARGETS, minimal=False)
        yield from _with_each_source(search, masking, lambda _: opening.rounds(search, threat))

    def stage(eps: float, chosen: np.ndarray, number: int) -> Iterator[Round]:
        pgd = _with_each_source(search, masking, lambda _: _doubled(SparsePGD(), number, search, threat))
        sparse_rs = SparseSearch(config.PIXEL_SEARCH_QUERIES * 2**number, number + 1)
        return _only(itertools.chain(pgd, _from_restart(sparse_rs, number, search, threat)), eps, chosen)

    return (yield from _from_largest_eps(search, budget, masking, stage))


def patch(search: SearchView, threat: Patch, budget: float) -> Rounds:
    """Stages of PGD at the most promising positions, and Sparse-RS."""
    masking = _new_check(search)
    surveys: dict[tuple[float, str], PatchSurvey] = {}

    def stage(eps: float, chosen: np.ndarray, number: int) -> RoundsOnly:
        def pgd(source: GradientSource) -> RoundsOnly:
            if survey := surveys.get((eps, source.name)):
                return survey.more(2 ** (number - 1))
            survey = PatchSurvey(PatchPGD(), search, threat, eps, np.flatnonzero(chosen))
            return surveys.setdefault((eps, source.name), survey).rounds()

        yield from _with_each_source(search, masking, pgd)
        sparse_rs = PatchSearch(config.PATCH_SEARCH_QUERIES * 2**number, number + 1)
        yield from _only(_from_restart(sparse_rs, number, search, threat), eps, chosen)

    return (yield from _from_largest_eps(search, budget, masking, stage))


def _new_check(search: SearchView) -> MaskingCheck:
    masking = MaskingCheck(search, compares=False)
    masking.inspect_model()
    return masking


def _with_each_source(
    search: SearchView, masking: MaskingCheck, rounds: Callable[[GradientSource], Iterator[Round]]
) -> RoundsOnly:
    """Runs with the most promising gradient, and with every other one too if there is a sign of masking."""

    def trial(source: GradientSource) -> RoundsOnly:
        yield from (work._replace(source=source) for work in rounds(source))
        radii = search.frontier()
        masking.check_dead_gradients((search.searched_radius() >= radii)[radii > 0])

    return masking.try_sources(trial, lambda: bool(search.frontier().any()))


def _from_largest_eps(
    search: SearchView, budget: float, masking: MaskingCheck, stage: Callable[..., Iterator[Round]]
) -> Rounds:
    """Runs stages at each epsilon. An example of a deterministic model gets only its largest unbroken one."""
    findings = []
    for eps in filter(None, search.eps[::-1]):
        chosen = np.ones(len(search.data), bool) if search.stochastic else search.frontier(eps) == eps
        if chosen.any():
            findings += yield from _in_stages(search, budget, functools.partial(stage, eps, chosen))
    return Summary([*findings, *masking.findings(_surviving(search))])


def _in_stages(search: SearchView, budget: float, stage: Stage) -> Generator[Round, None, list[Finding]]:
    """Runs stages 0, 1, 2 and so on, until they stop finding breaks. Each doubling of the budget adds one."""
    needed, quiet = max(math.ceil(math.log2(budget)) + 1, 0), 0
    yield from stage(0)
    if not needed:
        return []
    for number in range(1, config.MOST_STAGES + needed - 1):
        if not (before := search.frontier()).any():
            return []
        yield from stage(number)
        # With several epsilons, the one that lost the most examples decides.
        breaks = max(np.sum((before >= eps) & (search.frontier() < eps)) for eps in search.eps)
        quiet = 0 if breaks > config.IGNORED_SHARE * np.count_nonzero(before) else quiet + 1
        if quiet >= needed:
            return []
    return _about_last_stage(search, int(breaks))


def _about_last_stage(search: SearchView, breaks: int) -> list[Finding]:
    """Warns, or marks the result as untrusted, if the last stage allowed was still finding breaks."""
    examples, evidence = len(search.data), f"the longest stage of the search still broke {breaks} examples"
    if _surviving(search) <= config.NEGLIGIBLE_SURVIVORS:
        return []
    if breaks >= max(config.FAILING_BREAKS, config.FAILING_YIELD * examples):
        return [no_reliable_gradient(evidence)]
    warns = breaks >= max(config.WARNING_BREAKS, config.WARNING_YIELD * examples)
    return [Finding("convergence", "warn", evidence, "raise the budget")] if warns else []


def _surviving(search: SearchView) -> float:
    return float(np.mean(search.frontier() > 0))


def _doubled(attack: Any, stage: int, search: SearchView, threat: Threat) -> RoundsOnly:
    """Stage 0 has the attack's own restarts, and each later stage doubles their total."""
    total = attack.restarts * 2**stage
    already_run = total // 2 if stage else 0
    return _from_restart(dataclasses.replace(attack, restarts=total), already_run, search, threat)


def _from_restart(attack: Attack, first: int, search: SearchView, threat: Threat) -> RoundsOnly:
    """Yields the attack's rounds without the restarts before `first`."""
    for work in attack.rounds(search, threat):
        if isinstance(work.items, Restarts):
            yield work._replace(items=work.items.from_restart(first))
        else:
            items = cast(Iterable[Item], work.items)
            yield work._replace(items=(item for item in items if item.run.restart >= first))


def _only(rounds: Iterator[Round], eps: float, chosen: np.ndarray) -> RoundsOnly:
    """Yields rounds of restarts with only their work at `eps` on the `chosen` examples."""
    for work in rounds:
        restarts = cast(Restarts, work.items)
        yield work._replace(items=restarts.only((restarts.eps == eps) & chosen[restarts.examples]))
