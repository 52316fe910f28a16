"""Plans the default attack for a stochastic model. Every example's chance counts, so none is set aside."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jostle.engine.adaptive.lenses import Lens
from jostle.engine.attacks.auto.moves import CONTROL, OPENING, TRIAL, Move
from jostle.engine.attacks.auto.testimony import (
    CONTROL_WINS,
    NEGLIGIBLE_SURVIVORS,
    distrust,
    failed_control,
    known_reasons,
    what_was_done,
)
from jostle.engine.attacks.base import Item, Kernel, Round, Run
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.square import Square
from jostle.engine.keys import derive_key
from jostle.engine.search.ledger import Ledger, Outcome
from jostle.engine.threats import Ball

_STEPS, _RESTARTS = 25, 4
# Many steps on few draws settle the easy examples for a fraction of the cost (Gao et al., 2022).
_OPENING_STEPS, _OPENING_DRAWS = 50, 2
_SQUARE, _SQUARE_DRAWS = Square(200, rescale=True), 5
_AUDIT_EXAMPLES = 16
# Square runs on every example if it beat the gradients on the first share of the audit. Beyond the second,
# the gradients are not trusted.
_SQUARE_HELPS, _SQUARE_DAMNS = 0.25, 0.5
Margins = dict[int, float]


def main_attack(budget: float) -> PGD:
    return PGD(_STEPS, math.ceil(_RESTARTS * budget))


class StochasticPlanner:
    """Opens cheaply, chooses a lens on a sample of what is left, and gives the rest full restarts with it."""

    def __init__(self, ledger: Ledger, threat: Ball) -> None:
        self._ledger, self._threat = ledger, threat
        self._untried = ledger.lenses.adaptive()
        self._lens = next(self._untried)
        self._tried, self._reasons = [self._lens], known_reasons(ledger.lenses)
        self._control_wins, self._eps = 1.0, 0.0
        self._audit: list[int] = []

    def rounds(self, budget: float) -> Iterator[Round]:
        ledger, threat = self._ledger, self._threat
        for work in PGD(_OPENING_STEPS, 1).rounds(ledger, threat):
            items = (item._replace(run=item.run._replace(name=OPENING.name)) for item in work.items)
            yield Round(work.kernel, items, self._lens, _OPENING_DRAWS)
        self._choose_audit()
        best: Margins = {}
        yield from self._sample(TRIAL.through(self._lens), best)
        yield from self._control(best)
        square: Margins = {}
        run = next(_SQUARE.runs(ledger, threat))._replace(name="audit by Square")
        yield self._round(_SQUARE.kernel(threat), run, square)._replace(draws=_SQUARE_DRAWS)

        def square_wins() -> float:
            return sum(square[i] > best[i] for i in square) / max(len(self._audit), 1)

        if self._control_wins < CONTROL_WINS:
            self._reasons.append(failed_control(self._control_wins))
        if square_wins() > _SQUARE_HELPS:
            self._reasons.append(_beaten(square_wins()))
        if self._reasons:
            yield from self._try_lenses(best)
        if square_wins() > _SQUARE_HELPS:
            yield from _SQUARE.rounds(ledger, threat)
        yield from (work._replace(lens=self._lens) for work in main_attack(budget).rounds(ledger, threat))
        self._conclude(square_wins())

    def _choose_audit(self) -> None:
        """Samples the survivors at the largest epsilon that has any."""
        ledger = self._ledger
        self._eps = float(ledger.frontier().max())
        random = np.random.default_rng(derive_key(ledger.seed, "audit"))
        self._audit = random.permutation(ledger.unbroken(self._eps))[
            : _AUDIT_EXAMPLES * (self._eps > 0)
        ].tolist()

    def _try_lenses(self, best: Margins) -> Iterator[Round]:
        first = self._lens
        while self._audit_is_open() and (lens := next(self._untried, None)):
            self._tried.append(lens)
            reached: Margins = {}
            yield from self._sample(TRIAL.through(lens), reached)
            if np.mean([reached[i] > best[i] for i in reached]) > 0.5:
                self._lens = lens
                best.update(reached)
        if self._lens != first:
            yield from self._control(best)

    def _audit_is_open(self) -> bool:
        return any(self._ledger.is_unbroken(example, self._eps) for example in self._audit)

    def _control(self, best: Margins) -> Iterator[Round]:
        """Examples that the gradient broke outright do not run again, and count as its wins."""
        reversed_: Margins = {}
        yield from self._sample(CONTROL.through(self._lens), reversed_)
        losses = sum(reversed_[i] >= best[i] for i in reversed_)
        self._control_wins = 1 - losses / max(len(self._audit), 1)

    def _sample(self, move: Move, margins: Margins) -> Iterator[Round]:
        run = Run(f"audit by {move.name}", 0, _STEPS + 1, move.knobs[0])
        yield self._round(move.kernel, run, margins, move.lens)

    def _round(self, kernel: Kernel[Any], run: Run, margins: Margins, lens: Lens | None = None) -> Round:
        """Runs on the audit's unbroken examples, and fills `margins` with what the verifier measured."""

        def watched(example: int) -> Item:
            def listen(outcome: Outcome) -> None:
                margins[example] = max(
                    (found.verdict.margin for found in outcome.candidates), default=-math.inf
                )

            return Item(example, self._eps, run, listener=listen)

        return Round(kernel, map(watched, self._audit), lens)

    def _conclude(self, square_wins: float) -> None:
        ledger = self._ledger
        if len(self._tried) > 1 or self._lens.name:
            ledger.findings.append(what_was_done(self._reasons, self._tried, self._lens, ledger))
        if np.mean(ledger.wrong_share[:, 0] < 0.5) <= NEGLIGIBLE_SURVIVORS:
            return
        if self._control_wins < CONTROL_WINS:
            ledger.findings.append(distrust(failed_control(self._control_wins)))
        elif square_wins > _SQUARE_DAMNS:
            ledger.findings.append(distrust(_beaten(square_wins)))


def _beaten(share: float) -> str:
    return f"Square beat the gradient on {share:.0%} of a sample"
