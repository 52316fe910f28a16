"""Hides classes whose logit only copies another class's, and which therefore are never predicted.

A copy of the true class is always the runner-up, and the margin between the two has no gradient, so it would
stall every attack on the margin.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.logits import unmasked
from jostle.engine.core.outputs import Outputs
from jostle.engine.gradients.bpda import with_gradient_of

# A copy may differ from its original by the first fraction of their size, to allow for rounding. Across
# inputs, both must vary by the second number times as much.
_ROUNDING, _VARIATION = 2.0**-19, 64


def find_originals(logits: np.ndarray) -> np.ndarray:
    """Returns, for each class, the class whose logit it equals or trails by a constant; or else itself.

    >>> find_originals(np.array([[1, 5, 1, 4], [2, 0, 2, -1], [7, 1, 7, 0]])).tolist()
    [0, 1, 0, 1]
    """
    originals = np.arange(logits.shape[1])
    rows = logits[~np.isnan(logits).any(axis=1)]
    if not len(rows):
        return originals
    usable = np.flatnonzero(np.isfinite(rows).all(axis=0) & ~unmasked(rows).mask.all(axis=0))
    values = rows.take(usable, axis=1)
    changes = np.subtract(values, values[0], dtype=np.float64)
    error = _ROUNDING * np.abs(values).max(axis=0).astype(np.float64)
    # Two constant logits match by accident, so they count only if one of them is ever the prediction.
    informative = (np.ptp(changes, axis=0) > _VARIATION * error) | np.isin(usable, rows.argmax(axis=1))
    informative |= len(values) == 1
    # Sorting by an arbitrary projection of the changes puts classes that move together side by side.
    order = np.argsort(np.cos(np.arange(len(values))) @ changes, kind="stable")
    alike = np.abs(np.diff(changes.take(order, axis=1))).max(axis=0) <= error[order][1:] + error[order][:-1]
    ends = np.flatnonzero(np.diff(alike, prepend=False, append=False))
    for first, last in ends.reshape(-1, 2):
        group = np.sort(order[first : last + 1])
        if informative[leader := group[values[0, group].argmax()]]:
            originals[usable[group]] = usable[leader]
    return originals


def without_copies(model: Classifier, logits: np.ndarray) -> Classifier | None:
    """Returns the model with its copied classes at minus infinity, or None if `logits` show none.

    A class is hidden only at inputs where it still is a copy, so no prediction changes.
    """
    originals = find_originals(logits)
    rows = logits[~np.isnan(logits).any(axis=1)]
    copies = originals != np.arange(len(originals))
    # If the logits are the same for every input, every class looks like a copy.
    if not copies.any() or np.all(rows == rows[0]):
        return None
    first = rows[0]
    offset = np.subtract(first[originals], first, out=np.zeros_like(first), where=copies)

    def hide(outputs: Outputs, x: Array) -> Outputs:
        own, followed = outputs.logits, outputs.logits[:, originals]
        tolerance = _VARIATION * _ROUNDING * (jnp.abs(followed) + offset + 1e-30)
        same = jnp.abs(followed - own - offset) <= tolerance
        loses = jnp.arange(len(offset)) != jnp.argmax(own, axis=1, keepdims=True)
        hidden = jnp.where(copies & same & loses, -jnp.inf, own)
        return outputs._replace(logits=with_gradient_of(hidden, own))

    return model.cached(("copies", originals.tobytes(), offset.tobytes()), lambda: model.with_outputs(hide))
