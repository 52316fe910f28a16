"""Things that an evaluation notices about the model or the attack, each with what to do about it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from jostle.engine.logits import unmasked

# Float32 cross-entropy loses the label's term at a lead of 17, and the whole gradient at about 100.
ROUNDING_LEAD, _SATURATING_LEAD = 17.0, 80.0
_OFFSET_TO_SPREAD = 500.0
# Inconclusive examples lower the headline. Beyond this share, the attack as a whole is failing.
_TOLERATED_INCONCLUSIVE = 0.01


Level = Literal["pass", "note", "warn", "fail", "not applicable"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """The outcome of a check, or something noticed on the way.

    Attributes:
        check: Names the kind of finding.
        level: One at "fail" makes a result untrusted, and fails a diagnosis.
        message: The evidence.
        remedy: What to do about it.
    """

    check: str
    level: Level
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}" if self.remedy else self.message


UNDECLARED_RANDOMNESS = Finding(
    "randomness",
    "warn",
    "the model draws random numbers of its own, so it was attacked and scored as a stochastic one",
    "turn dropout off, or pass it a key with Classifier(apply, params, stochastic=True)",
)


def out_of_memory(lanes: int, fewer: int) -> Finding:
    return Finding(
        "memory", "note", f"memory ran out with {lanes:,} lanes, so the run went on with {fewer:,}"
    )


REWRITE_DIFFERS = Finding(
    "rewritten_model",
    "note",
    "jostle's faster form of the model gave other logits than the model, so the model was searched as given",
)
REJECTED_BREAKS = Finding(
    "rejected_breaks",
    "warn",
    "inputs that clearly fooled the model during the search did not fool it when they were verified, "
    "so the search may have been misled",
    "check that the model gives an input the same output in any batch, and use precision float32",
)


def listed(words: Sequence[str]) -> str:
    """Joins words as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def about_accuracy(correct: np.ndarray, classes: int, recorded: float | None) -> Iterator[Finding]:
    """Reports a clean accuracy near chance, or far from the model's recorded one."""
    accuracy, examples = float(correct.mean()), len(correct)
    advice = "check the normalisation, the layout and the labels"

    def noise(share: float) -> float:
        return math.sqrt(share * (1 - share) / examples)

    chance = 1 / classes
    if recorded is not None and abs(accuracy - recorded) > 0.01 + 4 * noise(recorded):
        message = f"clean accuracy is {accuracy:.1%}, but the model's recorded value is {recorded:.1%}"
        yield Finding("clean_accuracy", "warn", message, advice)
    elif accuracy <= min(chance + max(3 * noise(chance), min(chance, 0.05)), (1 + chance) / 2):
        message = f"clean accuracy is {accuracy:.1%}, no better than chance ({chance:.1%})"
        yield Finding("clean_accuracy", "warn", message, advice)


def about_logits(logits: np.ndarray) -> Iterator[Finding]:
    """Reports logits that are scaled or shifted far enough to fool other tools."""
    values = unmasked(logits)
    if not len(values := values[values.count(axis=1) > 1]):
        return
    ordered = np.sort(values.filled(-np.inf), axis=1)
    lead, spread = np.median(ordered[:, -1] - ordered[:, -2]), np.median(np.ma.ptp(values, axis=1).data)
    offset = np.median(np.abs(values.mean(axis=1).data))
    if lead > _SATURATING_LEAD:
        message = (
            f"the top logit typically leads by {lead:.3g}, which zeroes textbook cross-entropy gradients"
        )
        yield Finding("logit_scale", "warn", f"{message}; the built-in losses are not affected")
    if offset > _OFFSET_TO_SPREAD * spread > 0:
        message = f"the logits share an offset of about {offset:.3g}, which costs them precision"
        yield Finding("logit_scale", "warn", message, "subtract it in the model")


def about_search(nan_outputs: int, blind: int, unbroken: int, bad_gradients: int) -> Iterator[Finding]:
    """Reports why examples are inconclusive, out of the `unbroken` ones, and repaired gradients."""
    level: Level = "fail" if nan_outputs + blind > _TOLERATED_INCONCLUSIVE * unbroken else "warn"
    if nan_outputs:
        message = f"the model gave NaN or infinite outputs for {nan_outputs} examples"
        yield Finding("nan_output", level, f"{message}; they are inconclusive and do not count as robust")
    if blind:
        message = f"every gradient was zero, or no score moved, for {blind} examples"
        advice = (
            "use the attack auto, give the step that has no derivative one with jostle.bpda, or use "
            "label-only if the model gives no scores"
        )
        yield Finding(
            "dead_gradient", level, f"{message}; they are inconclusive and do not count as robust", advice
        )
    if bad_gradients:
        message = f"{bad_gradients:,} gradient entries were NaN, and zeroed, or infinite, and capped"
        yield Finding(
            "nan_gradient", "warn", message, "look for a square root, logarithm or division at zero"
        )


def about_suspects(suspects: Sequence[str]) -> Iterator[Finding]:
    """Reports operations that may have misled an attack that does not adapt. A loop alone seldom does."""
    if named := [suspect for suspect in suspects if suspect != "a loop"]:
        message = f"the model contains {listed(named)}, which may hide its gradient from this attack"
        yield Finding("suspect_operations", "warn", message, "compare with the attack auto, which adapts")
