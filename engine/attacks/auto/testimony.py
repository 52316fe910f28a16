"""What the default attack says of why it adapted, what it did, and whether that was enough."""

from collections.abc import Sequence

import numpy as np

from jostle.engine.adaptive.lenses import Lens, Lenses
from jostle.engine.findings import Finding, listed
from jostle.engine.search.ledger import Ledger

CONTROL_WINS = 0.75
"""A gradient should beat its own reverse on this share of examples. One that says nothing does on half."""
NEGLIGIBLE_SURVIVORS = 0.02
"""With no more than this share of survivors, a better attack could change little."""
_DESCRIPTIONS = {
    "": "the model's own gradient",
    "BPDA": "automatic BPDA",
    "the last steps": "the gradient through the last steps",
    "bypass": "BPDA over the whole preprocessing",
    "transfer": "transfer from the surrogate",
    "smoothing": "smoothed gradients",
}


def known_reasons(lenses: Lenses) -> list[str]:
    """The reasons to adapt that cost no pass to find."""
    reasons = []
    if lenses.suspects:
        reasons.append(f"the model contains {listed(lenses.suspects)}")
    elif not lenses.differentiable(lenses.model):
        reasons.append("the model cannot be differentiated")
    elif lenses.preprocesses:
        reasons.append("the model changes its input in a way that is not linear")
    if lenses.last_steps:
        reasons.append("the steps after the logits can change a decision")
    if lenses.abstains:
        reasons.append("the model may refuse inputs")
    if lenses.surrogate is not None:
        reasons.append("a surrogate was given")
    return reasons


def what_was_done(reasons: Sequence[str], tried: Sequence[Lens], best: Lens, ledger: Ledger) -> Finding:
    done = f"used {_DESCRIPTIONS[best.name]}"
    if len(tried) > 1:
        everything = listed([_DESCRIPTIONS[lens.name] for lens in tried])
        done = f"tried {everything}; {_verdict(best, ledger)}"
    return Finding("adaptation", "note", f"{listed(reasons)}, so the attack {done}")


def _verdict(best: Lens, ledger: Ledger) -> str:
    if not ledger.had_gradient:
        return "all of them were zero, so only random starts and Square could find breaks"
    credited = [ledger.attacks[index] for index in np.unique(ledger.broken_by) if index >= 0]
    if credited and all("Square" in name for name in credited):
        return "none of them broke an example, but Square did"
    return f"{_DESCRIPTIONS[best.name]} did best"


def failed_control(wins: float) -> str:
    return f"the gradient beat its own reverse on only {wins:.0%} of a sample"


def distrust(evidence: str) -> Finding:
    return Finding(
        "masked_gradient",
        "fail",
        f"the attack found no gradient that it can rely on: {evidence}",
        "give the defence a backward pass with jostle.bpda, pass a surrogate, or raise the budget",
    )
