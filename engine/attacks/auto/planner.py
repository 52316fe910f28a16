"""Plans the default attack's rounds for a deterministic model.

The budget decides only where the sequence of rounds ends, never what is in it. So a larger budget runs
everything that a smaller one does, and cannot report a higher accuracy.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jostle.engine.attacks.auto.adaptation import Adaptation
from jostle.engine.attacks.auto.moves import Family, Move, gradient_moves, square_moves
from jostle.engine.attacks.auto.odds import Audit, Credit, Odds
from jostle.engine.attacks.auto.standings import Standings, Work
from jostle.engine.attacks.base import Round
from jostle.engine.keys import derive_key
from jostle.engine.search.ledger import Ledger
from jostle.engine.threats import Ball

# At a budget of 1, a round is run if it promises a break for this many passes...
_PASSES_PER_BREAK = 35_000
# ...or the rounds since the last break have cost less than those that led up to it...
# ...and the passes so far, per unbroken example, are under this; AutoAttack spends about 9,700.
_PASSES_PER_SURVIVOR = 850
# Once a probe has fired, or the opening has proved a poor guide, the count starts again with this many times
# that limit, for the survivors of that moment. They count as at least this many, since the last few of a fake
# defence are the hardest.
_WIDENING, _LEAST_SURVIVORS = 4, 16
# The opening is a poor guide if an audit says so, or if this share of its survivors, and this many, fall.
_FALLEN_SHARE, _LEAST_FALLEN = 0.25, 4
# A round that found a break for this many passes is followed by another, whatever has been spent.
_BARGAIN = 3_000
# Rounds come in multiples of a CPU's pool, and grow with the number of unbroken examples.
_ROUND_UNIT, _ROUND_SHARE = 32, 1 / 8
_AUDIT_SHARE, _WIDE_AUDIT_SHARE = 1 / 6, 1 / 2
_MAX_REPEATS = 4
# Before anything is known of a move, it is taken to gain this share of what the opening did.
_PRIOR_GAIN = 0.05


class _Proposal(NamedTuple):
    """A possible round. `promise` is its expected breaks per pass. The last `audited` runs are an audit."""

    family: Family
    work: Work
    promise: float
    audited: int

    @property
    def passes(self) -> int:
        return sum(move.passes for _, move, _ in self.work)


class Planner:
    def __init__(self, ledger: Ledger, threat: Ball) -> None:
        self._ledger, self._threat, self._standings = ledger, threat, Standings(ledger)
        self._adaptation = Adaptation(ledger, threat, self._standings)
        # An example's first longer run gains far more than later ones do, so the two are judged apart.
        self._odds: dict[tuple[str, bool], Odds] = collections.defaultdict(Odds)
        self._credit: dict[Family, Credit] = collections.defaultdict(Credit)
        self._audits: dict[str, Audit] = collections.defaultdict(Audit)
        # The widened limit, by whether the attack had adapted when it was set.
        self._widened: dict[bool, float] = {}

    def rounds(self, budget: float) -> Iterator[Round]:
        standings, adaptation = self._standings, self._adaptation
        # A curve has many more breaks within reach than one epsilon has, and each matters less.
        spread = math.sqrt(len(self._ledger.eps))
        yield from adaptation.open()
        yield from adaptation.probe()
        bargain, opened, last_break = False, standings.spent, standings.spent
        for number in itertools.count():
            if adaptation.due:
                yield from adaptation.adapt()
            if not len(unbroken := standings.unbroken()):
                break
            families = list(dict.fromkeys(move.family for move in self._moves))
            untried = [family for family in families if not self._credit[family].rounds]
            proposals = [self._propose(family, unbroken, number) for family in untried[:1] or families]
            best = max(proposals, key=lambda proposal: proposal.promise)
            worthwhile = best.promise * _PASSES_PER_BREAK * budget >= spread
            worthwhile |= (standings.spent - last_break) * spread < last_break - opened
            allowance = self._allowance(len(unbroken), budget)
            if not (untried or bargain or (worthwhile and standings.spent + best.passes <= allowance)):
                break
            yield standings.round(best.work)
            breaks = self._learn_from(best)
            last_break = standings.spent if breaks else last_break
            bargain = breaks * _BARGAIN * min(budget, 1) >= best.passes * spread
            yield from adaptation.open()
        adaptation.conclude()
        self._ledger.outlook = self._outlook()

    def _allowance(self, survivors: int, budget: float) -> float:
        """The limit on all passes. Once widened, neither a trial of gradients nor a break eats into it."""
        adapted = self._adaptation.adapted
        misled = self._adaptation.opened - survivors >= max(
            _FALLEN_SHARE * self._adaptation.opened, _LEAST_FALLEN
        )
        if not (adapted or misled or any(audit.damning for audit in self._audits.values())):
            return _PASSES_PER_SURVIVOR * survivors * budget
        shares = _WIDENING * max(survivors, _LEAST_SURVIVORS)
        return self._widened.setdefault(
            adapted, self._standings.spent + _PASSES_PER_SURVIVOR * shares * budget
        )

    @property
    def _moves(self) -> list[Move]:
        guided = [move for lens in self._adaptation.useful for move in gradient_moves(self._threat, lens)]
        return [*guided, *square_moves(self._threat)]

    def _learn_from(self, played: _Proposal) -> int:
        """Returns how many breaks the round that has just ended found."""
        for key, gains in self._standings.gains.items():
            self._odds[key].observe(gains)
        broken = self._ledger.frontier() != self._standings.radius
        for example, move, _ in played.work[len(played.work) - played.audited :]:
            self._audits[move.name].observe(bool(broken[example]))
        if not played.family[0].uses_gradient:
            self._adaptation.note_square()
        breaks, credit = int(np.count_nonzero(broken)), self._credit[played.family]
        credit.observe(played.promise * played.passes / credit.factor, breaks)
        return breaks

    def _chances(self, moves: Sequence[Move], examples: np.ndarray) -> np.ndarray:
        """The chance of a break by move, example and repeat, which falls with each failure."""
        standings, clean = self._standings, self._ledger.clean_margin[examples]
        gaps = standings.gaps(examples)
        prior = _PRIOR_GAIN * max(np.median(-gaps - clean), np.median(-clean) / 10)
        chances = []
        for move in moves:
            first, later = (self._odds[move.name, worked].chance(gaps, prior) for worked in (False, True))
            repeats = np.repeat(later[:, None], _MAX_REPEATS, axis=1)
            repeats[:, 0] = np.where(standings.worked[examples], later, np.maximum(first, later))
            repeats *= self._credit[move.family].factor
            tries = standings.tries[move.name][examples, None] + np.arange(_MAX_REPEATS)
            audit = self._audits[move.name]
            chances.append(np.maximum(0 if audit.damning else repeats, audit.rate) / (1 + tries))
        return np.minimum(chances, 1)

    def _propose(self, family: Family, examples: np.ndarray, number: int) -> _Proposal:
        """Fills a round with the likeliest runs of one family, and an audit of the examples passed over."""
        moves = [move for move in self._moves if move.family == family]
        chances = self._chances(moves, examples)
        size = _ROUND_UNIT * max(round(len(examples) * _ROUND_SHARE / _ROUND_UNIT), 1)
        ranked = np.argsort(-chances, axis=None, kind="stable")[:size]
        which, rows, _ = np.unravel_index(ranked, chances.shape)

        audited = int(size * (_WIDE_AUDIT_SHARE if self._adaptation.adapted else _AUDIT_SHARE))
        random = np.random.default_rng(derive_key(self._ledger.seed, "audit", number))
        aside = random.permutation(np.setdiff1d(np.arange(len(examples)), rows[: size - audited]))[:audited]
        picks = list(zip(rows.tolist(), which.tolist(), strict=True))[: size - len(aside)]
        picks += [(row, (number + i) % len(moves)) for i, row in enumerate(aside.tolist())]
        promise = chances.ravel()[ranked[: size - len(aside)]].sum() / (len(picks) * moves[0].passes)
        work: Work = [(int(examples[row]), moves[move], None) for row, move in picks]
        return _Proposal(family, work, float(promise), len(aside))

    def _outlook(self) -> np.ndarray:
        """Per epsilon, the breaks to expect from the best use of as many passes again."""
        examples = self._standings.unbroken()
        if not len(examples):
            return np.zeros(len(self._ledger.eps))
        chances = self._chances(self._moves, examples)
        passes = np.broadcast_to(
            np.array([move.passes for move in self._moves])[:, None, None], chances.shape
        )
        order = np.argsort(-chances / passes, axis=None, kind="stable")
        chances.flat[order[np.cumsum(passes.ravel()[order]) > self._standings.spent]] = 0
        breaks = 1 - np.prod(1 - chances, axis=(0, 2))
        return np.array([breaks[self._standings.radius[examples] == eps].sum() for eps in self._ledger.eps])
