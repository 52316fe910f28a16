"""Notices that a deterministic model hides its gradients, and finds the lenses that see through it."""

import collections
from collections.abc import Iterator

import numpy as np

from jostle.engine.adaptive.lenses import Lens
from jostle.engine.attacks.auto.moves import CONTROL, OPENING, TRIAL, square_moves
from jostle.engine.attacks.auto.opening import open_examples
from jostle.engine.attacks.auto.standings import Standings
from jostle.engine.attacks.auto.testimony import (
    CONTROL_WINS,
    NEGLIGIBLE_SURVIVORS,
    distrust,
    failed_control,
    known_reasons,
    what_was_done,
)
from jostle.engine.attacks.base import Round
from jostle.engine.keys import derive_key
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import Ball

_CONTROL_EXAMPLES, _LEAST_JUDGED = 32, 16
# A step of epsilon should gain at least this share of what the gradient promises.
_KEPT_PROMISE = 0.03
_DEAD_SHARE = 0.01
# A lens is of use, and Square is winning, if they come first on this share of the examples.
_TELLING_SHARE = 0.1
_TELLING_BREAKS = 4


class Adaptation:
    """The probes, the trial of lenses that follows when one fires, and the verdict on the attack.

    Attributes:
        lens: The best so far.
        useful: Those that are worth further passes.
        adapted: Whether the trial has been held.
    """

    def __init__(self, ledger: Ledger, threat: Ball, standings: Standings) -> None:
        self._ledger, self._threat, self._standings = ledger, threat, standings
        self._untried = ledger.lenses.adaptive()
        self.lens = next(self._untried)
        self.useful, self.adapted = [self.lens], False
        self._tried = [self.lens]
        self._reasons: list[str] = []
        self._square_breaks: collections.Counter[float] = collections.Counter()
        self._control_wins = 1.0

    @property
    def due(self) -> bool:
        """Whether a probe has fired that nothing has been done about."""
        return bool(self._reasons) and not self.adapted and len(self._standings.unbroken()) > 0

    def open(self) -> Iterator[Round]:
        return open_examples(self._standings, self.lens)

    def probe(self) -> Iterator[Round]:
        """Tests the gradients of the examples that the opening left."""
        standings = self._standings
        survivors = standings.unbroken()
        if len(survivors) or self.lens.name:
            self._reasons = known_reasons(self._ledger.lenses)
        if self._reasons or not len(survivors):
            return
        # Gradients may fail at only one radius of a curve, so each with enough survivors is judged alone too.
        radii, counts = np.unique(standings.radius[survivors], return_counts=True)
        alone = radii[(counts >= _LEAST_JUDGED) & (len(radii) > 1)]
        for examples in (survivors, *(np.flatnonzero(standings.radius == eps) for eps in alone[::-1])):
            if not self._reasons:
                yield from self._probe(examples)

    def _probe(self, examples: np.ndarray) -> Iterator[Round]:
        standings = self._standings
        dead = np.mean(self._ledger.searched_radius()[examples] < standings.radius[examples])
        if dead > _DEAD_SHARE:
            self._reasons.append(f"every gradient was zero for {dead:.0%} of the survivors")
        elif np.mean(standings.kept_promise[examples] < _KEPT_PROMISE) > 0.5:
            self._reasons.append(f"steps gained under {_KEPT_PROMISE:.0%} of what the gradients promised")
        else:
            yield from self._control(examples)
            if self._control_wins < CONTROL_WINS:
                self._reasons.append(failed_control(self._control_wins))

    def note_square(self) -> None:
        """Counts the breaks of the round of Square that has just ended."""
        standings = self._standings
        self._square_breaks.update(standings.radius[standings.broken()].tolist())
        wins = (
            breaks >= max(_TELLING_BREAKS, _TELLING_SHARE * np.sum(standings.radius == eps))
            for eps, breaks in self._square_breaks.items()
        )
        if not self._reasons and any(wins):
            self._reasons.append(
                f"Square broke {self._square_breaks.total()} examples that gradients had left"
            )

    def adapt(self) -> Iterator[Round]:
        """Tries every lens on every survivor, then Square."""
        standings, first = self._standings, self.lens
        self.adapted = True
        yield from self._trial(first)
        while len(standings.unbroken()) and (lens := next(self._untried, None)):
            self._tried.append(lens)
            yield from self._trial(lens)
        yield from open_examples(standings, self.lens, again=self.lens != first)
        yield from self._control(standings.unbroken())
        self._square_breaks.clear()
        if len(survivors := standings.unbroken()):
            square = square_moves(self._threat)[-1]
            yield standings.round([(example, square, None) for example in survivors.tolist()])
            self.note_square()
            yield from self.open()

    def conclude(self) -> None:
        """Says what was done and why, and whether the survivors can be believed."""
        ledger = self._ledger
        if not self.adapted and not self.lens.name:
            return
        ledger.findings.append(what_was_done(self._reasons, self._tried, self.lens, ledger))
        if len(self._standings.unbroken()) <= NEGLIGIBLE_SURVIVORS * len(ledger.data):
            return
        if self._control_wins < CONTROL_WINS:
            ledger.findings.append(distrust(failed_control(self._control_wins)))
        elif max(self._square_breaks.values(), default=0) >= max(
            _TELLING_BREAKS, _TELLING_SHARE * len(ledger.data)
        ):
            breaks = self._square_breaks.total()
            ledger.findings.append(distrust(f"Square broke {breaks} examples that every gradient had left"))

    def _trial(self, lens: Lens) -> Iterator[Round]:
        standings, move = self._standings, TRIAL.through(lens)
        examples = standings.unbroken()
        best_so_far = standings.margin[examples]
        yield standings.round([(example, move, None) for example in examples.tolist()])
        reached, to_beat = (
            standings.reached[each.name][examples] for each in (move, TRIAL.through(self.lens))
        )
        broke = np.mean(reached == np.inf)
        if lens != self.lens and (broke or np.mean(reached > best_so_far) >= _TELLING_SHARE):
            self.useful.append(lens)
            if broke >= _TELLING_SHARE or np.sum(reached > to_beat) > np.sum(reached < to_beat):
                self.lens = lens
        yield from self.open()

    def _control(self, survivors: np.ndarray) -> Iterator[Round]:
        """Runs the opening backwards. A gradient that says nothing does as well that way."""
        standings, control = self._standings, CONTROL.through(self.lens)
        opened = standings.reached[OPENING.through(self.lens).name]
        random = np.random.default_rng(derive_key(self._ledger.seed, "control"))
        examples = random.permutation(survivors)[:_CONTROL_EXAMPLES]
        self._control_wins = 1.0
        if len(examples):
            yield standings.round([(example, control, None) for example in examples.tolist()])
            self._control_wins = float(np.mean(opened[examples] > standings.reached[control.name][examples]))
            yield from self.open()
