"""The numeric precisions that attacks can run in, and the choice of one for a model and a device.

Adversarial examples are always verified in float32, whatever the precision of the attack.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.core.classifier import Classifier
from jostle.engine.optimise import compiling
from jostle.engine.optimise.freeze import Frozen, freeze


class Tolerances(NamedTuple):
    """The margins that allow for a precision's rounding, as fractions of the largest logit.

    Attributes:
        clearance: An attack run stops early once the wrong class leads by this much.
        near_miss: A run that came this close to succeeding is finished in float32.
    """

    clearance: float
    near_miss: float


AUTO, FULL = "auto", "float32"
PRECISIONS = {
    FULL: Tolerances(2.0**-15, 0.0),
    "tensorfloat32": Tolerances(2.0**-9, 2.0**-7),
    "bfloat16": Tolerances(2.0**-7, 2.0**-5),
}
# A lower precision is used only if the cosine between its gradient and float32's is above this.
_LEAST_ALIGNMENT = 0.9


def frozen_at(model: Classifier, batch: int, shape: tuple[int, ...], platform: str, precision: str) -> Frozen:
    """Returns the model as attacks run it on one device, at this batch size and precision."""
    settings = (batch, shape, platform, precision)
    return model.cached(("frozen", *settings), lambda: _freeze(model, *settings))


def faster_on(device: Any) -> list[str]:
    """Returns the lower precisions that a device has matrix units for, fastest first."""
    if device.platform == "tpu":
        return ["bfloat16"]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return ["bfloat16", "tensorfloat32"] if major.isdecimal() and int(major) >= 8 else []


def first_faithful(model: Classifier, sample: np.ndarray, platform: str, choices: list[str]) -> str:
    """Returns the first of `choices` that hardly changes the logits and gradients on `sample`, or `FULL`."""

    options = compiling.options(jax.default_backend(), once=True)

    def measure(precision: str) -> tuple[np.ndarray, np.ndarray]:
        frozen = _freeze(model, len(sample), sample.shape[1:], platform, precision)

        def total(x: Array, weights: list[Any]) -> tuple[Array, Array]:
            logits = frozen.apply(weights, x, jnp.zeros((len(x), 2), jnp.uint32)).logits
            return jnp.sum(logits * jnp.cos(jnp.arange(logits.shape[1]))), logits

        gradient, logits = jax.jit(jax.grad(total, has_aux=True), compiler_options=options)(
            sample, frozen.weights
        )
        return np.asarray(logits), np.asarray(gradient, np.float64).reshape(len(sample), -1)

    if not choices:
        return FULL
    logits, gradient = measure(FULL)
    for precision in choices:
        low_logits, low_gradient = measure(precision)
        tolerance = PRECISIONS[precision].near_miss / 2 * np.abs(logits).max(axis=1, keepdims=True)
        lengths = np.linalg.norm(gradient, axis=1) * np.linalg.norm(low_gradient, axis=1)
        aligned = np.sum(gradient * low_gradient, axis=1) > _LEAST_ALIGNMENT * lengths
        if np.all(np.abs(low_logits - logits) <= tolerance) and aligned.all():
            return precision
    return FULL


def _freeze(model: Classifier, batch: int, shape: tuple[int, ...], platform: str, precision: str) -> Frozen:
    trace = model.trace(batch, shape, "highest" if precision == FULL else precision)
    return freeze(trace, platform=platform, bfloat16=precision == "bfloat16")
