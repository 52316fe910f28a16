"""The cheap attacks that every example gets at each epsilon."""

from collections.abc import Iterator

import numpy as np

from jostle.engine.adaptive.lenses import Lens
from jostle.engine.attacks.auto.moves import FOLLOW_UP, FROM_BREAK, OPENING, PROBE
from jostle.engine.attacks.auto.standings import Standings, Work
from jostle.engine.attacks.base import Round

_DONE = 4


def open_examples(standings: Standings, lens: Lens, again: bool = False) -> Iterator[Round]:
    """Brings every example to an epsilon that the cheap attacks cannot break it at.

    Examples that have opened at their epsilon are left alone, unless they are to open `again`.
    """
    opening, from_break, probe, follow_up = (
        move.through(lens) for move in (OPENING, FROM_BREAK, PROBE, FOLLOW_UP)
    )
    stages = np.full(len(standings.radius), 0 if again else _DONE)
    while True:
        stages[standings.advance()] = 0
        stages[standings.radius == 0] = _DONE
        if (stage := stages.min()) == _DONE:
            return
        examples = np.flatnonzero(stages == stage)
        stages[examples] += 1
        work: Work
        if stage == 0:
            work = [(example, opening, None) for example in examples.tolist()]
        elif stage == 1:
            work = [
                (example, from_break, None) for example in examples[standings.has_break(examples)].tolist()
            ]
        elif stage == 2:
            work = [(example, probe, rank) for rank in standings.ranks for example in examples.tolist()]
        else:
            nearer = examples[standings.is_nearer_half(examples)]
            work = [(example, follow_up, None) for _ in follow_up.rivals for example in nearer.tolist()]
        if work:
            yield standings.round(work)
