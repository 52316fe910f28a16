"""From the ledger of a finished search to a verdict for every example and epsilon."""

from collections.abc import Sequence

import numpy as np

from jostle.engine import findings
from jostle.engine.results.result import Status, Verdicts
from jostle.engine.search.ledger import Ledger
from jostle.engine.verifier import Verdict, Verifier


def conclude(
    ledger: Ledger, clean: Sequence[Verdict], verifier: Verifier, draws: int
) -> tuple[Verdicts, list[findings.Finding]]:
    """Gives the verdicts. A stochastic model is first scored on `draws` draws that nothing has seen."""
    eps = np.array(ledger.eps)
    failed = ledger.doubt[:, None] <= eps
    distance = ledger.distance
    if ledger.stochastic:
        (correct, refused), credit, finite = _score_on_fresh_draws(ledger, verifier, draws)
        if ledger.targeted or ledger.lenses.abstains:
            # Here a draw can miss the attack's goal and still not be right, which earns nothing.
            credit = np.minimum(credit, correct[:, None])
        failed |= ~finite
        distance = np.where(correct > 0.5, np.where(credit <= 0.5, eps, np.inf).min(axis=1), 0)
        broken = (credit <= 0.5) & finite
    else:
        correct, refused = np.array([(verdict.correct, verdict.refused) for verdict in clean]).T
        broken = distance[:, None] <= eps
        credit = 1.0 - broken
    blind = ledger.searched_radius()[:, None] < eps
    status = np.select(
        [broken & (correct[:, None] <= 0.5), broken, failed | blind],
        [Status.MISCLASSIFIED.code, Status.BROKEN.code, Status.INCONCLUSIVE.code],
        Status.SURVIVED.code,
    ).astype(np.int8)
    doubt = np.minimum(ledger.doubt, ledger.searched_radius())
    nan, dead = [int(np.any(mask & ~broken, axis=1).sum()) for mask in (failed, blind & ~failed)]
    noticed = findings.about_search(nan, dead, int(np.any(~broken, axis=1).sum()), ledger.bad_gradients)
    verdicts = Verdicts(
        status=status,
        credit=np.where(failed | blind, 0.0, credit),
        unbroken=credit,
        clean=correct,
        refused=refused,
        margin=ledger.margin,
        prediction=ledger.prediction,
        distance=distance,
        doubt=doubt,
        broken_by=ledger.broken_by,
        broken_after=ledger.broken_after,
        pose=ledger.pose,
    )
    return verdicts, list(noticed)


def _score_on_fresh_draws(
    ledger: Ledger, verifier: Verifier, draws: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the clean chances of being right and refused, and per epsilon a chance and if it holds."""
    data = ledger.data
    chances, credit, finite = np.zeros((len(data), 2)), np.zeros(ledger.shape), np.ones(ledger.shape, bool)

    def score(index: np.ndarray) -> None:
        clean = verifier.judge(index, data.inputs.read(index), "score", draws)
        chances[index] = [(verdict.correct, verdict.refused) for verdict in clean]
        for level in range(len(ledger.eps)):
            verdicts = dict(zip(index.tolist(), clean, strict=True))
            if moved := [example for example in verdicts if (example, level) in ledger.shelf]:
                x_adv = np.stack(ledger.shelf.take([(example, level) for example in moved]))
                verdicts.update(
                    zip(moved, verifier.judge(np.array(moved), x_adv, "score", draws), strict=True)
                )
            credit[index, level] = [1 - verdict.wrong for verdict in verdicts.values()]
            finite[index, level] = [verdict.finite for verdict in verdicts.values()]

    verifier.map(score)
    return chances.T, credit, finite
