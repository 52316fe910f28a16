"""Turns the state of a finished search into a status for every example and epsilon."""

from collections.abc import Iterator

import numpy as np

from jostle.engine.core.findings import Finding, Level
from jostle.engine.results.result import ExampleResults, Status
from jostle.engine.search.state import SearchState
from jostle.engine.verify.verifier import Verdict, Verifier

# Inconclusive examples lower the robust accuracy. Beyond this share of the unbroken examples, the attack as a
# whole is failing, and the result is not trusted.
_TOLERATED_INCONCLUSIVE = 0.01


def conclude(
    state: SearchState, clean: Verdict, verifier: Verifier, draws: int
) -> tuple[ExampleResults, list[Finding]]:
    """Returns the per-example results and findings. A stochastic model is scored on `draws` fresh draws."""
    eps = np.array(state.eps)
    failed = state.inconclusive_from[:, None] <= eps
    distance = state.distance.copy()
    if state.stochastic:
        (correct, refused), robust_probability, finite = _score_on_fresh_draws(state, verifier, draws)
        if state.targeted or state.gradients.abstains:
            # Here a draw can miss the attacker's goal and still be wrong, which must not count as robust.
            robust_probability = np.minimum(robust_probability, correct[:, None])
        failed |= ~finite
        distance = np.where(correct > 0.5, np.where(robust_probability <= 0.5, eps, np.inf).min(axis=1), 0)
        broken = (robust_probability <= 0.5) & finite
    else:
        correct, refused = clean.correct, clean.refused
        broken = distance[:, None] <= eps
        robust_probability = 1.0 - broken
    no_signal = state.searched_radius()[:, None] < eps
    status = np.select(
        [broken & (correct[:, None] <= 0.5), broken, failed | no_signal],
        [Status.MISCLASSIFIED.code, Status.BROKEN.code, Status.INCONCLUSIVE.code],
        Status.SURVIVED.code,
    ).astype(np.int8)
    inconclusive_from = np.minimum(state.inconclusive_from, state.searched_radius())
    nan, dead = [int(np.any(mask & ~broken, axis=1).sum()) for mask in (failed, no_signal & ~failed)]
    noticed = about_search(nan, dead, int(np.any(~broken, axis=1).sum()), state.bad_gradients)
    verdicts = ExampleResults(
        status=status,
        robust_probability=np.where(failed | no_signal, 0.0, robust_probability),
        unbroken=robust_probability,
        clean=correct,
        refused=refused,
        margin=state.margin,
        prediction=state.prediction,
        distance=distance,
        inconclusive_from=inconclusive_from,
        broken_by=state.broken_by,
        broken_after=state.broken_after,
        pose=state.pose,
    )
    return verdicts, list(noticed)


def _score_on_fresh_draws(
    state: SearchState, verifier: Verifier, draws: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores a stochastic model's clean and chosen inputs on draws that the search has not used.

    Returns:
        The clean probabilities of a correct answer and of abstaining, with shape (2, examples); then, with
            shape (examples, epsilons), the probability that the attack fails, and whether the outputs were
            finite.
    """
    data = state.data
    chances = np.zeros((len(data), 2))
    robust_probability, finite = np.zeros(state.shape), np.ones(state.shape, bool)

    def score(index: np.ndarray) -> None:
        clean = verifier.judge(index, data.inputs.read(index), "score", draws)
        chances[index] = np.column_stack([clean.correct, clean.refused])
        robust_probability[index], finite[index] = 1 - clean.wrong[:, None], clean.finite[:, None]
        for level in range(len(state.eps)):
            if moved := [example for example in index.tolist() if (example, level) in state.store]:
                x_adv = np.stack(state.store.take([(example, level) for example in moved]))
                judged = verifier.judge(np.array(moved), x_adv, "score", draws)
                robust_probability[moved, level], finite[moved, level] = 1 - judged.wrong, judged.finite

    verifier.map(score)
    return chances.T, robust_probability, finite


def about_search(nan_outputs: int, no_signal: int, unbroken: int, bad_gradients: int) -> Iterator[Finding]:
    """Reports how many of the `unbroken` examples are inconclusive and why, and any non-finite gradients."""
    level: Level = "fail" if nan_outputs + no_signal > _TOLERATED_INCONCLUSIVE * unbroken else "warn"
    consequence = "the attack says nothing about them, so they are inconclusive and do not count as robust"
    if nan_outputs:
        message = f"the model gave NaN or infinite outputs for {nan_outputs} examples"
        yield Finding("nan_output", level, f"{message}; {consequence}")
    if no_signal:
        message = f"every gradient was zero, or the model's scores never changed, for {no_signal} examples"
        advice = (
            "use the attack auto, wrap the step that has no useful derivative in jostle.bpda, or use the "
            "attack label-only if the model gives no scores"
        )
        yield Finding("dead_gradient", level, f"{message}; {consequence}", advice)
    if bad_gradients:
        message = f"{bad_gradients:,} gradient entries were NaN or infinite, and were zeroed or capped"
        advice = "look for a square root, logarithm or division at zero in the model"
        yield Finding("nan_gradient", "warn", message, advice)
