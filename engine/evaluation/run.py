"""Runs one attack on one problem, and builds the result."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from jostle.engine.attacks.base import Attack, Summary
from jostle.engine.core.array_store import ArrayStore
from jostle.engine.evaluation.problem import Problem
from jostle.engine.gradients.masking_ops import about_masking_ops
from jostle.engine.results.result import Cost, Result, describe_hardware
from jostle.engine.search.conclusion import conclude
from jostle.engine.search.scheduler import Scheduler
from jostle.engine.search.state import SearchState
from jostle.engine.storage.run_folder import RunFolder


class Progress(NamedTuple):
    """What `evaluate` passes to its `progress` callback, a few times a second.

    Attributes:
        done: A rough estimate of the fraction of the work that is done, from 0 to 1.
        unbroken: For each epsilon, the fraction of the examples that are still classified correctly and have
            no adversarial example.
        hardware: A description of the devices and the precision in use.
    """

    done: float
    unbroken: tuple[float, ...]
    hardware: str = ""


def run(
    problem: Problem,
    attack: Attack,
    settings: dict[str, Any] | None = None,
    progress: Callable[[Progress], None] | None = None,
    folder: RunFolder | None = None,
) -> Result:
    """Attacks a problem, verifies the breaks, and gives every example its status.

    Args:
        problem: From `prepare`.
        attack: What to run.
        settings: What the result records; by default `problem.describe(attack)`. The attack runs at its
            "eps".
        progress: Called a few times a second.
        folder: Where to keep the adversarial inputs and save progress. Earlier breaks there count too, once
            the verifier has accepted them again.
    """
    started, settings = time.perf_counter(), settings or problem.describe(attack)
    data, threat, clean, verifier = problem.data, problem.threat, problem.clean, problem.verifier
    eps, store = tuple(settings["eps"]), folder.new_store() if folder else ArrayStore()
    state = SearchState(
        data, threat.criterion, eps, clean.logits, clean.verdicts, store, problem.gradients, problem.seed
    )
    attack.check(state, threat)
    summary, scheduler = _search(problem, attack, state, progress, folder)
    verdicts, concluded = conclude(state, clean.verdicts, verifier, problem.options.draws)
    unaided = not attack.adapts and problem.surrogate is None
    if unaided and scheduler.spent.backwards and verdicts.unbroken.any():
        concluded += about_masking_ops(problem.gradients.masking_ops)
    cost = Cost(**vars(scheduler.spent), **_hardware(problem), seconds=time.perf_counter() - started)
    # The next attack on this problem pays only for its own passes.
    verifier.forwards = 0
    noticed = (*problem.first_findings(), *state.findings, *summary.findings, *concluded)
    estimate = summary.expected_further_breaks
    further = None if estimate is None or state.stochastic else tuple(estimate.tolist())
    return Result(eps, threat, settings, tuple(state.attacks), further, noticed, cost, verdicts, data, store)


def _search(
    problem: Problem,
    attack: Attack,
    state: SearchState,
    progress: Callable[[Progress], None] | None,
    folder: RunFolder | None,
) -> tuple[Summary, Scheduler]:
    """Runs the attack's rounds, and saves progress as they go and however they end."""
    threat, checkpointer = problem.threat, folder.checkpointer if folder else None
    earlier = (checkpointer.journal, checkpointer.spent) if checkpointer else (None, None)
    options = problem.options
    hardware = f"{describe_hardware(**_hardware(problem))}, in {options.precision}"

    def save() -> None:
        if checkpointer is not None:
            checkpointer.save(scheduler.spent)

    def tick() -> None:
        if checkpointer is not None and checkpointer.due:
            save()
        if progress is not None:
            made = int(state.queries.sum())
            total = attack.expected_queries(state, threat) + made - state.queries_on_unbroken()
            unbroken = tuple(len(state.unbroken(eps)) / len(state.data) for eps in state.eps)
            done = max(made, scheduler.runner.queries) / max(total, 1)
            progress(Progress(min(done, 0.99), unbroken, hardware))

    parts = (problem.verifier, problem.layout, options, problem.hosts, tick)
    scheduler = Scheduler(threat, state, *parts, *earlier)
    try:
        scheduler.begin()
        summary = scheduler.run(attack.rounds(state, threat))
        scheduler.finish(folder.breaks if folder else ())
    except BaseException:
        if checkpointer is not None and checkpointer.journal.has_news:
            with contextlib.suppress(OSError):
                save()
        raise
    save()
    # The pool may have been halved for lack of memory.
    problem.layout = scheduler.runner.layout
    return summary, scheduler


def _hardware(problem: Problem) -> dict[str, Any]:
    layout, hosts = problem.layout, problem.hosts
    devices, lanes = map(sum, zip(*hosts.gather([len(layout.devices), layout.lanes]), strict=True))
    kind = layout.devices[0].device_kind
    return {"devices": devices, "device_kind": kind, "lanes": lanes, "hosts": hosts.count}
