"""Takes over the breaks that an earlier process saved. Each is verified again, whatever its record says."""

from collections.abc import Iterable, Iterator

import numpy as np

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import tables
from jostle.engine.search.journal import Journal
from jostle.engine.search.state import SearchState
from jostle.engine.verify.verifier import Verdict, Verifier


def distrust_what_fails(journal: Journal, verifier: Verifier) -> None:
    """Makes the journal forget all runs on an example if one of its saved candidates no longer holds."""
    for saved in journal.leftovers():
        now = _judge(saved, verifier)
        holds = now.finite & (now.distance <= saved.distance) & (now.wrong >= saved.verdicts.wrong)
        journal.forget(saved.example[~holds])


def improvements(chunks: Iterable[Outcomes], state: SearchState, verifier: Verifier) -> Iterator[Outcomes]:
    """Yields, a few at a time, the saved candidates that still hold and may improve on the search's own.

    Each becomes a run of its own, at the smallest epsilon that contains it, with none of the original run's
    other figures.
    """
    radii, stochastic = np.array(state.eps), state.stochastic
    for chunk in chunks:
        saved = tables.take(chunk, stochastic | (chunk.distance < state.distance[chunk.example]))
        if not saved.size:
            continue
        now = _judge(saved, verifier)
        reach = np.minimum(saved.reach, radii[-1] if stochastic else np.finfo(float).max)
        holds = now.finite & (now.distance <= reach) & (stochastic | (now.wrong > 0))
        about = {name: getattr(saved, name) for name in ("example", "name", "restart", "passes")}
        eps = radii.take(np.searchsorted(radii, now.distance), mode="clip")
        alone = Outcomes.of(saved.size, **about, eps=eps)
        alone.set_candidates(np.arange(saved.size), saved.x_adv, saved.poses, now)
        if holds.any():
            yield tables.take(alone, holds)


def _judge(saved: Outcomes, verifier: Verifier) -> Verdict:
    return verifier.judge_candidates(saved.example, np.stack(saved.x_adv.tolist()), saved.poses)
