"""Checks on a model that need no attack: hidden randomness, dependence on the batch, accuracy and logits."""

import math
from collections.abc import Iterator

import numpy as np

from jostle.engine.core.data import Dataset
from jostle.engine.core.errors import InputError
from jostle.engine.core.findings import Finding
from jostle.engine.core.logits import rows_differ, unmasked
from jostle.engine.core.random import derive_key
from jostle.engine.verify.verifier import Verifier

# Outputs may differ with the batch by this share of their spread, for rounding.
_BATCH_TOLERANCE = 1e-3
# In float32, cross-entropy loses the label's term at a margin of 17, and its whole gradient at about 100.
ROUNDING_MARGIN, _SATURATING_MARGIN = 17.0, 80.0
_OFFSET_TO_SPREAD = 500.0
# What is typical of the logits is judged from evenly spaced examples: about this many values, but no fewer
# than this many examples.
_TYPICAL_VALUES, _TYPICAL_EXAMPLES = 100_000, 16
UNDECLARED_RANDOMNESS = Finding(
    "randomness",
    "warn",
    "the model draws random numbers of its own without being declared stochastic, so it was attacked and "
    "scored as a stochastic model",
    "turn dropout off, or pass it a key with Classifier(apply, params, stochastic=True)",
)


def has_undeclared_randomness(verifier: Verifier, data: Dataset) -> bool:
    """Whether outputs change between calls or with the row. Refuses a model that sees the other rows."""
    x = data.inputs.read(np.arange(verifier.batch) % len(data))
    keys = np.tile(derive_key("probe"), (verifier.batch, 1))
    # Alter the other rows to detect batch dependence. Dimming changes them even if they are all one example.
    other_rows_changed = np.concatenate([x[:1], (x[1:] + x.min()) / 2])
    batches = (x, x, other_rows_changed, np.roll(x, 1, 0))
    first, again, beside_others, moved = (verifier.scores(batch, keys).logits[:, 0] for batch in batches)

    def differs(other: np.ndarray) -> bool:
        return bool(rows_differ(first, other, _BATCH_TOLERANCE).any())

    if differs(beside_others[:1]) and not differs(again):
        raise InputError(
            "the model's output for an example depends on the rest of its batch; "
            "put BatchNorm in inference mode, with its running statistics"
        )
    return differs(again) or differs(np.roll(moved, -1, 0))


def about_accuracy(correct: np.ndarray, classes: int, recorded: float | None) -> Iterator[Finding]:
    """Reports a clean accuracy near chance, or far from the model's recorded one."""
    accuracy, examples = float(correct.mean()), len(correct)
    advice = "check the input normalisation, the order of the axes and the labels"

    def noise(share: float) -> float:
        return math.sqrt(share * (1 - share) / examples)

    chance = 1 / classes
    if recorded is not None and abs(accuracy - recorded) > 0.01 + 4 * noise(recorded):
        message = f"clean accuracy is {accuracy:.1%}, but the value saved with the model is {recorded:.1%}"
        yield Finding("clean_accuracy", "warn", message, advice)
    elif accuracy <= min(chance + max(3 * noise(chance), min(chance, 0.05)), (1 + chance) / 2):
        message = f"clean accuracy is {accuracy:.1%}, no better than chance ({chance:.1%})"
        yield Finding("clean_accuracy", "warn", message, advice)


def about_logits(logits: np.ndarray) -> Iterator[Finding]:
    """Reports logits that are scaled or shifted far enough to fool other tools."""
    stride = max(min(logits.size // _TYPICAL_VALUES, len(logits) // _TYPICAL_EXAMPLES), 1)
    values = unmasked(logits[::stride])
    values = values[values.count(axis=1) > 1]
    if not len(values):
        return
    ordered = np.sort(values.filled(-np.inf), axis=1)
    margin, spread = np.median(ordered[:, -1] - ordered[:, -2]), np.median(np.ma.ptp(values, axis=1).data)
    offset = np.median(np.abs(values.mean(axis=1).data))
    if margin > _SATURATING_MARGIN:
        message = f"the top logit typically exceeds the next by {margin:.3g}, so the softmax saturates"
        effect = "ordinary cross-entropy attacks get zero gradients, but jostle's losses are not affected"
        yield Finding("logit_scale", "warn", f"{message}; {effect}")
    if offset > _OFFSET_TO_SPREAD * spread > 0:
        message = f"the logits share an offset of about {offset:.3g}, so float32 rounds their differences"
        yield Finding("logit_scale", "warn", message, "subtract it in the model")
