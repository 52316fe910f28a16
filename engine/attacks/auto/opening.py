"""The opening: the cheap attacks that every example gets at each epsilon, before the bandit takes over.

1. Untargeted PGD.
2. PGD from the example's break at a larger epsilon, if it has one.
3. Two steps towards each likely wrong class, to rank the classes.
4. Targeted PGD towards each of those classes, on the half of the survivors with the smaller gaps.
"""

import numpy as np

from jostle.engine.attacks.auto.arms import FOLLOW_UP, FROM_BREAK, OPENING, PROBE, Arm
from jostle.engine.attacks.auto.history import History, Work
from jostle.engine.attacks.base import RoundsOnly
from jostle.engine.gradients.sources import GradientSource

_UNTARGETED, _FROM_BREAK, _RANKING, _TARGETED, _DONE = range(5)


def open_examples(history: History, source: GradientSource, again: bool = False) -> RoundsOnly:
    """Runs the opening until every example is at an epsilon where the opening cannot break it.

    A break moves an example down to its next epsilon, where it starts again. Examples that have already had
    the opening at their epsilon are skipped, unless `again` is set.
    """
    opening, from_break = OPENING.through(source), FROM_BREAK.through(source)
    probe, follow_up = PROBE.through(source), FOLLOW_UP.through(source)
    stages = np.full(len(history.radius), _UNTARGETED if again else _DONE)
    while True:
        stages[history.advance()] = _UNTARGETED
        stages[history.radius == 0] = _DONE
        if (stage := stages.min()) == _DONE:
            return
        examples = np.flatnonzero(stages == stage)
        stages[examples] += 1
        if stage == _UNTARGETED:
            work = Work.of(opening, examples)
        elif stage == _FROM_BREAK:
            work = Work.of(from_break, examples[history.has_break(examples)])
        elif stage == _RANKING:
            work = _towards_each_class(history, probe, examples)
        else:
            work = _towards_each_class(history, follow_up, examples[history.is_nearer_half(examples)])
        if len(work.examples):
            yield history.round(work)


def _towards_each_class(history: History, arm: Arm, examples: np.ndarray) -> Work:
    return Work.of(arm, np.tile(examples, len(history.ranks)), np.repeat(history.ranks, len(examples)))
