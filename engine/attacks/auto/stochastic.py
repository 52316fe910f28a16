"""The default attack on a stochastic model.

Every example's probability of a correct answer counts towards the result, so all of them are attacked with
the same effort.
"""

import functools
import math
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from jostle.engine.attacks.auto import config
from jostle.engine.attacks.auto.arms import OPENING, REVERSED, TRIAL, Arm
from jostle.engine.attacks.auto.masking import MaskingCheck
from jostle.engine.attacks.base import Rounds, RoundsOnly, Summary
from jostle.engine.attacks.kernel import Kernel
from jostle.engine.attacks.outcomes import Outcome
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.square import Square
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Item, Round, Run
from jostle.engine.core.random import derive_key
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.threats import Ball

_SQUARE = Square(config.STOCHASTIC_SQUARE_QUERIES, rescale=True)
# The attacks must follow the same gradient as the runs that test it on a sample, which have soft gates.
_WIDTH = config.OPENING_WIDTHS[0]
Margins = dict[int, float]
"""By example, the margin that the verifier measured at the end of a run."""


class _Opening(PGD):
    @property
    def name(self) -> str:
        return OPENING.name


def main_attack(budget: float) -> PGD:
    """Returns the attack that every example gets once the source of gradients has been chosen."""
    return PGD(config.STOCHASTIC_STEPS, math.ceil(config.STOCHASTIC_RESTARTS * budget), soft_gates=_WIDTH)


def rounds(search: SearchView, threat: Ball, budget: float) -> Rounds:
    """Opens cheaply, chooses a source of gradients on a sample of the survivors, and attacks with that."""
    masking = MaskingCheck(search)
    masking.inspect_model()
    opening = _Opening(config.STOCHASTIC_OPENING_STEPS, 1, soft_gates=_WIDTH).round(search, threat)
    yield opening._replace(source=masking.best, draws=config.STOCHASTIC_OPENING_DRAWS)

    sample, first = _Sample(search), masking.best
    best = yield from sample.attack(TRIAL.through(first))
    masking.check_reversal((yield from sample.share_beating_reverse(first, best)))
    run = next(_SQUARE.runs(search, threat))._replace(name="audit by Square")
    square = yield from sample.run(_SQUARE.kernel(threat), run, draws=config.STOCHASTIC_SQUARE_DRAWS)

    def square_helps() -> bool:
        wins = sample.share(square[example] > best[example] for example in square)
        evidence, helps = f"Square beat the gradient on {wins:.0%} of a sample", wins > config.SQUARE_HELPS
        masking.check_square(evidence, suspicious=helps, decisive=wins > config.SQUARE_ENDS_TRUST)
        return helps

    def trial(source: GradientSource) -> RoundsOnly:
        if source is not first:
            reached = yield from sample.attack(TRIAL.through(source))
            if np.mean([reached[example] > best[example] for example in reached]) > 0.5:
                masking.best = source
                best.update(reached)

    helps = square_helps()
    if masking.reasons and sample.has_survivors():
        yield from masking.try_sources(trial, sample.has_survivors)
        if masking.best is not first:
            masking.check_reversal((yield from sample.share_beating_reverse(masking.best, best)))
        helps = square_helps()
    if helps:
        yield _SQUARE.round(search, threat)
    yield main_attack(budget).round(search, threat)._replace(source=masking.best)
    return Summary(masking.findings(float(np.mean(~search.mostly_wrong()))))


class _Sample:
    """A few of the survivors at the largest epsilon that has any, on which gradients are tested."""

    def __init__(self, search: SearchView) -> None:
        self._search, self._eps = search, float(search.frontier().max())
        random = np.random.default_rng(derive_key(search.seed, "audit"))
        size = config.STOCHASTIC_SAMPLE if self._eps else 0
        self._examples: list[int] = random.permutation(search.unbroken(self._eps))[:size].tolist()

    def has_survivors(self) -> bool:
        return any(self._search.is_unbroken(example, self._eps) for example in self._examples)

    def share(self, events: Iterable[bool]) -> float:
        """Counts events as a share of the whole sample, including examples that have since been broken."""
        return sum(events) / max(len(self._examples), 1)

    def share_beating_reverse(self, source: GradientSource, best: Margins) -> Generator[Round, None, float]:
        """Returns the share on which ascent beat descent. Examples that are already broken count as wins."""
        backwards = yield from self.attack(REVERSED.through(source))
        return 1 - self.share(backwards[example] >= best[example] for example in backwards)

    def attack(self, arm: Arm) -> Generator[Round, None, Margins]:
        run = Run(f"audit by {arm.name}", 0, config.STOCHASTIC_STEPS + 1, arm.knobs[0])
        return self.run(arm.kernel, run, source=arm.source)

    def run(self, kernel: Kernel[Any], run: Run, **options: Any) -> Generator[Round, None, Margins]:
        """Makes one run on each unbroken example of the sample. `options` are further fields of `Round`."""
        margins: Margins = {}

        def listen(example: int, outcome: Outcome) -> None:
            margins[example] = max((found.verdict.margin for found in outcome.candidates), default=-math.inf)

        items = (Item(i, self._eps, run, listener=functools.partial(listen, i)) for i in self._examples)
        yield Round(kernel, items, **options)
        return margins
