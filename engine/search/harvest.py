"""From lanes that have stopped to the outcomes of their runs, by way of the verifier."""

import numpy as np

from jostle.engine.search.ledger import Candidate, Outcome
from jostle.engine.search.pool import Record
from jostle.engine.search.stream import Stream
from jostle.engine.verifier import Verifier

SELECTION_DRAWS = 50
"""The draws, the same for every candidate, that choose an example's input for a stochastic model."""
# A lead, in logits of a typical size, that no rounding explains.
_CLEAR_LEAD = 0.5


def harvest(stream: Stream, record: Record, verifier: Verifier, stochastic: bool) -> dict[int, Outcome]:
    """Returns the outcomes of the lanes that are done. One whose candidate is rejected carries on."""
    stopped = [
        slot
        for slot, ticket in enumerate(stream.tickets)
        if ticket and not ticket.cancelled and not record.running[slot]
    ]
    offers, outcomes = _offers(stream, record, stopped, verifier, stochastic), {}
    for slot in stopped:
        ticket, offered = stream.held(slot), offers.get(slot, [])
        allowed = [found for found in offered if found.verdict.finite and found.verdict.distance < np.inf]
        allowed = [found for found in allowed if found.verdict.distance <= ticket.reach]
        accepted = [found for found in allowed if stochastic or found.verdict.wrong]
        stream.rejected[slot] = bool(offered) and not accepted
        if allowed and not accepted:
            stream.misled |= bool(record.score[slot] > _CLEAR_LEAD * stream.ledger.scale[ticket.example])
        # A NaN in the true model, or a candidate outside the threat set, leaves the example in doubt.
        doubt = float(record.doubt[slot]) if len(allowed) == len(offered) else ticket.eps
        if doubt == stream.threat.search_radius(ticket.eps):
            doubt = ticket.eps  # The search's radius is rounded to float32, perhaps upwards.
        if allowed and not accepted and stream.pool.kernel.leaves_ball:
            # So does a nearest break that was only a tie, since the run's other breaks were not kept.
            doubt = min(doubt, allowed[0].verdict.distance)
        outcome = Outcome(
            accepted,
            queries=int(record.queries[slot]),
            margin=float(record.margin[slot]),
            informed=bool(record.informed[slot]),
            doubt=doubt,
            bad_gradients=int(record.bad_gradients[slot]),
            slope=float(record.slope[slot]),
        )
        if record.finished[slot] or ticket.is_broken_by(outcome):
            outcomes[slot] = outcome
    if watched := [slot for slot, outcome in outcomes.items() if stream.held(slot).wants_point(outcome)]:
        for slot, x in zip(watched, stream.best(watched), strict=True):
            outcomes[slot] = outcomes[slot]._replace(best_x=x.copy())
    return outcomes


def _offers(
    stream: Stream, record: Record, stopped: list[int], verifier: Verifier, stochastic: bool
) -> dict[int, list[Candidate]]:
    slots = [slot for slot in stopped if stochastic or record.promising[slot]]
    if not slots:
        return {}
    x_adv, poses = stream.best(slots), stream.poses(slots, with_last=stochastic)
    if stochastic:
        # The best iterate may only have been lucky in its draws, so the last one competes with it.
        slots, x_adv = slots * 2, np.concatenate([x_adv, stream.last(slots)])
    examples = np.array([stream.held(slot).example for slot in slots])
    radii = np.array([stream.held(slot).eps for slot in slots])
    # A kernel that leaves the ball offers its nearest break, however far that is.
    forms = [x_adv]
    if not stream.pool.kernel.leaves_ball:
        forms = stream.threat.candidates(stream.ledger.data.inputs.read(examples), x_adv, radii)
    if stochastic:
        # Each form would cost many draws, and the last can help only where the model rounds.
        forms = forms[-1:] if stream.ledger.lenses.suspects else forms[:1]
    x_adv = forms[0]
    verdicts = verifier.judge(examples, x_adv, "select", SELECTION_DRAWS if stochastic else 1, poses)
    for form in forms[1:]:
        rows = [
            row for row, each in enumerate(verdicts) if not each.wrong and np.any(form[row] != x_adv[row])
        ]
        if rows:
            x_adv[rows] = form[rows]
            for row, verdict in zip(rows, verifier.judge(examples[rows], form[rows], "select"), strict=True):
                verdicts[row] = verdict
    offers: dict[int, list[Candidate]] = {}
    for row, (slot, x, verdict) in enumerate(zip(slots, x_adv, verdicts, strict=True)):
        offers.setdefault(slot, []).append(
            Candidate(x.copy(), verdict, None if poses is None else poses[row])
        )
    return offers
