"""The checks for masked gradients (Athalye et al., 2018; Carlini et al., 2019). Each gives one finding.

"Plain PGD" is `PlainPGD`, the textbook attack. "PGD" is the worst case of that and jostle's own PGD.
"""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.plain_pgd import PlainPGD
from jostle.engine.attacks.random_search import RandomSearch
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Round
from jostle.engine.core.findings import Finding, Level, listed
from jostle.engine.diagnostics.black_box import PrunedSquare
from jostle.engine.diagnostics.paired import LARGE_GAP, compare, level_of, unbroken
from jostle.engine.diagnostics.trials import Trials
from jostle.engine.evaluation.model_checks import ROUNDING_MARGIN, UNDECLARED_RANDOMNESS
from jostle.engine.threats import Ball

_PLAIN, _FROM_CLEAN = PlainPGD(), PlainPGD(random_start=False)
_RANDOM_POINTS = 200
# An uninformative gradient loses to its reverse on half of the survivors, and a good one on only a few.
_MISLED = 0.4
_USE_AUTO = "evaluate with the default attack, auto, which adapts to masked gradients"


@dataclasses.dataclass(frozen=True)
class _OwnGradient(PGD):
    """PGD on the model's own gradient even where there is a surrogate, with one draw a step."""

    def round(self, search: SearchView, threat: Ball) -> Round:
        gradients = search.gradients
        source = gradients.own if gradients.differentiable(gradients.model) else gradients.textbook
        return super().round(search, threat)._replace(source=source, draws=1)


def _finding(check: str, level: Level, message: str, remedy: str) -> Finding:
    return Finding(check, level, message, "" if level == "pass" else remedy)


def _white_box(trials: Trials) -> np.ndarray:
    return unbroken(trials.run(_PLAIN), trials.run(_OwnGradient(restarts=3)))


def one_step(trials: Trials) -> Finding:
    """Checks that one step does not beat many."""
    fgsm = trials.run(PlainPGD(1, step_fraction=1, random_start=False))
    gap = compare(unbroken(fgsm), unbroken(trials.run(_PLAIN)))
    remedy = f"more steps should not be weaker, so the gradient is misleading; {_USE_AUTO}"
    return _finding("one_step", gap.level, gap.describe("FGSM", "40 steps of plain PGD"), remedy)


def black_box(trials: Trials) -> Finding:
    """Checks that Square, which uses no gradients, does not beat PGD."""
    gap = compare(unbroken(trials.run(PrunedSquare())), _white_box(trials))
    remedy = f"an attack without gradients should not beat PGD, so they are masked; {_USE_AUTO}"
    return _finding("black_box", gap.level, gap.describe("Square", "PGD"), remedy)


def transfer(trials: Trials) -> Finding:
    """Checks that the surrogate's gradient does not beat the model's own."""
    if trials.problem.surrogate is None:
        return Finding("transfer", "not applicable", "no surrogate model was given")
    gap = compare(unbroken(trials.run(PGD(restarts=1))), _white_box(trials))
    remedy = "a transfer attack should not beat PGD, so the gradients are masked; evaluate with the surrogate"
    return _finding("transfer", gap.level, gap.describe("the surrogate's gradient", "the model's"), remedy)


def unbounded(trials: Trials) -> Finding:
    """Checks that plain PGD breaks every example at a radius that allows any input."""
    if trials.masked:
        return Finding("unbounded", "not applicable", "the threat's mask rules out some inputs at any eps")
    radius = trials.unbounded_radius
    left = unbroken(trials.run(_FROM_CLEAN, radius)) > 0.5
    message = f"at eps {radius:.3g}, which allows any input, accuracy under plain PGD is {left.mean():.1%}"
    return _finding("unbounded", level_of(left), message, f"it should be 0, so PGD is stuck; {_USE_AUTO}")


def larger_budget(trials: Trials) -> Finding:
    """Checks that accuracy under plain PGD falls as the radius grows.

    Runs start at the clean input, since at a large radius a random start alone may fool the model.
    """
    largest = trials.unbounded_radius
    if largest <= trials.eps:
        return Finding("larger_budget", "not applicable", "eps already allows any input")
    doubled = min(2 * trials.eps, largest)
    radii = sorted({trials.eps, doubled, min((doubled * largest) ** 0.5, largest), largest})
    left = [unbroken(trials.run(_FROM_CLEAN, radius)) for radius in radii]
    accuracies = [f"{each.mean():.1%} at eps {radius:.3g}" for each, radius in zip(left, radii, strict=True)]
    rises = [gap for gap in itertools.starmap(compare, itertools.combinations(left, 2)) if gap.real]
    stuck = not trials.masked and not any(compare(larger, left[0]).real for larger in left[1:])
    level: Level = "pass"
    if rises:
        level = max(rises, key=lambda gap: gap.size).level
    elif stuck:
        level = level_of(left[0] > 0.5)
    message = f"accuracy under plain PGD is {listed(accuracies)}"
    return _finding("larger_budget", level, message, f"accuracy should fall as eps grows; {_USE_AUTO}")


def random_search(trials: Trials) -> Finding:
    """Checks that random points do not break examples that PGD misses, however many others PGD breaks."""
    white_box = _white_box(trials)
    queries = _RANDOM_POINTS // (trials.problem.options.eot if trials.problem.model.stochastic else 1)
    missed = white_box - unbroken(trials.run(RandomSearch(max(queries, 1)))) > 0.5
    message = f"random points in the ball break {missed.sum()} examples ({missed.mean():.1%}) that PGD missed"
    return _finding("random_search", level_of(missed), message, _USE_AUTO)


def gradients(trials: Trials) -> Finding:
    """Checks that gradients exist, are finite and nonzero, and do better than their own reverse."""
    sources, plain = trials.problem.gradients, trials.run(_PLAIN)
    remedy = f"wrap the step that masks the gradient in jostle.bpda, or {_USE_AUTO}"
    masking_ops = f"; the model contains {listed(sources.masking_ops)}" if sources.masking_ops else ""
    if not sources.differentiable(sources.original):
        return Finding("gradients", "fail", f"the model cannot be differentiated{masking_ops}", remedy)
    if (dead := np.mean(plain.status() == "inconclusive")) >= LARGE_GAP:
        message = f"gradients are zero, or outputs NaN, on {dead:.1%} of the examples{masking_ops}"
        return Finding("gradients", "fail", message, remedy)
    control, survivors = trials.run(dataclasses.replace(_PLAIN, reverse=True)), unbroken(plain) > 0.5
    misled = survivors & (plain.verdicts.margin[:, 0] <= control.verdicts.margin[:, 0])
    if (level := level_of(misled)) != "pass" and misled.sum() >= _MISLED * survivors.sum():
        message = f"steps against the gradient do as well as steps along it on {misled.mean():.1%}"
        return Finding("gradients", level, f"{message} of the examples{masking_ops}", remedy)
    for finding in plain.findings:
        if finding.check in ("nan_gradient", "nan_output", "dead_gradient"):
            return Finding("gradients", "warn", finding.message + masking_ops, finding.remedy or remedy)
    return Finding("gradients", "pass", f"gradients are finite, nonzero and raise the loss{masking_ops}")


def saturation(trials: Trials) -> Finding:
    """Checks that a saturated softmax does not weaken textbook cross-entropy."""
    problem = trials.problem
    logits = problem.clean.logits
    ordered = np.sort(logits[np.isfinite(logits).all(axis=1)], axis=1)
    share = np.mean(ordered[:, -1] - ordered[:, -2] > ROUNDING_MARGIN) if len(ordered) else 0
    evidence = f"the softmax rounds to 1 on {share:.1%} of the clean inputs"
    if not share and problem.clean.model is problem.model:
        return Finding("saturation", "pass", evidence)
    stable = _OwnGradient(_PLAIN.steps, 1, step_fraction=_PLAIN.step_fraction, loss="cross_entropy")
    gap = compare(unbroken(trials.run(stable)), unbroken(trials.run(_PLAIN)))
    remedy = "attack the logits, with a loss that does not underflow, as jostle's attacks do"
    comparison = gap.describe("cross-entropy in a form that cannot underflow", "its usual form")
    return _finding("saturation", gap.level, f"{evidence}; {comparison}", remedy)


def randomness(trials: Trials) -> Finding:
    """Checks that the model is deterministic, or is declared stochastic."""
    problem = trials.problem
    if problem.undeclared:
        return dataclasses.replace(UNDECLARED_RANDOMNESS, level="fail")
    if problem.model.stochastic:
        return Finding("randomness", "pass", "the model is declared stochastic, and draws only from its key")
    return Finding("randomness", "pass", "the same input gives the same output")


def adaptive(trials: Trials) -> Finding:
    """Checks that the default attack does not far outdo plain PGD, and that no other attack outdoes it."""
    auto = trials.run(Auto())
    gap = compare(unbroken(auto), unbroken(trials.run(_PLAIN)))
    message = gap.describe("the default attack", "plain PGD")
    if failed := next((finding for finding in auto.findings if finding.level == "fail"), None):
        return Finding("adaptive", "fail", f"{message}; {failed.message}", failed.remedy)
    missed = compare(unbroken(*trials.results_at(trials.eps)), unbroken(auto))
    if missed.level == "fail":
        message = missed.describe("the worst case of all these attacks", "the default attack")
        return Finding("adaptive", "fail", message, "raise the budget, pass a surrogate or use jostle.bpda")
    causes = ("adaptation", "probabilities", "logit_scale")
    notes = [finding.message for finding in auto.findings if finding.check in causes]
    # With no known cause, a gap may be plain PGD's ordinary weakness, so it fails only if it is surely large.
    explained = bool(notes) or auto.stochastic
    level = "warn" if gap.level == "fail" and not (explained or gap.surely_large) else gap.level
    return _finding("adaptive", level, "; ".join([message, *notes]), _USE_AUTO)


CHECKS: tuple[Callable[[Trials], Finding], ...] = (
    gradients,
    saturation,
    randomness,
    one_step,
    unbounded,
    larger_budget,
    random_search,
    black_box,
    transfer,
    adaptive,
)
