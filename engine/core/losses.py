"""Losses for one example. Attacks maximise them, and none of `LOSSES` underflows on a confident model."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class ClassPair(NamedTuple):
    """The class whose logit a loss raises, and the one whose logit it lowers.

    A value of -1 stands for whichever other class has the highest logit. An untargeted attack has
    `ClassPair(target=-1, source=label)`, and a targeted one `ClassPair(target=target, source=-1)`. An
    untargeted attack that tries one wrong class at a time names both.
    """

    target: Array
    source: Array


def _sides(logits: Array, pair: ClassPair) -> tuple[Array, Array]:
    """Returns one-hot masks of the class to raise and of the class to lower."""
    classes = jnp.arange(len(logits))
    leader = jnp.argmax(jnp.where((classes == pair.target) | (classes == pair.source), -jnp.inf, logits))
    target, source = (jnp.where(side < 0, leader, side) for side in pair)
    return classes == target, classes == source


def margin(logits: Array, pair: ClassPair) -> Array:
    """The target's logit minus the source's. It is positive once the target has overtaken the source."""
    target, source = _sides(logits, pair)
    return jnp.sum(jnp.where(target, logits, 0) - jnp.where(source, logits, 0))


def cross_entropy(logits: Array, pair: ClassPair) -> Array:
    """Cross-entropy as log-odds: against the label or, if there is a target class, in favour of that.

    This rises and falls with the textbook form and its gradient points the same way, but it does not vanish
    when the softmax rounds to 1.
    """
    named = jnp.arange(len(logits)) == jnp.where(pair.target < 0, pair.source, pair.target)
    odds = jnp.sum(jnp.where(named, logits, 0)) - jax.nn.logsumexp(jnp.where(named, -jnp.inf, logits))
    return jnp.where(pair.target < 0, -odds, odds)


def probability_margin(logits: Array, pair: ClassPair) -> Array:
    """log(1 + p_target - p_source): the probability margin of Xie et al. (2024) on a log scale."""
    target, source = _sides(logits, pair)
    logits = logits - jax.lax.stop_gradient(jnp.max(logits))
    weighted = jnp.where(source, -jnp.inf, logits + jnp.where(target, jnp.log(2.0), 0))
    return jax.nn.logsumexp(weighted) - jax.nn.logsumexp(logits)


def dlr(logits: Array, pair: ClassPair) -> Array:
    """The difference of logits ratio of Croce and Hein (2020), or the margin with too few classes."""
    gap = margin(logits, pair)
    if len(logits) < 3:
        return gap
    top = jax.lax.top_k(logits, min(len(logits), 4))[0]
    targeted_spread = top[0] - (top[2] + top[3]) / 2 if len(logits) > 3 else 1.0
    return gap / (jnp.where(pair.target < 0, top[0] - top[2], targeted_spread) + 1e-12)


def textbook_cross_entropy(logits: Array, pair: ClassPair) -> Array:
    """Cross-entropy as other libraries compute it. Its gradient does vanish on a confident model."""
    named = jnp.arange(len(logits)) == jnp.where(pair.target < 0, pair.source, pair.target)
    loss = -jnp.sum(jnp.where(named, jax.nn.log_softmax(logits), 0))
    return jnp.where(pair.target < 0, loss, -loss)


def with_acceptance(
    logits: Array, goal: ClassPair, acceptance: Array, softness: Array | None = None
) -> Array:
    """Shifts one logit so that the goal's margin becomes the lesser of itself and `acceptance`.

    Every loss and attack then works on a model that abstains. With `softness` the minimum is a soft one,
    whose gradient serves both terms where they are close.
    """
    lead = margin(logits, goal)
    if softness is None:
        shortfall = jnp.maximum(lead - acceptance, 0)
    else:
        shortfall = softness * jax.nn.softplus((lead - acceptance) / softness)
    classes = jnp.arange(len(logits))
    shift = jnp.where(classes == goal.source, shortfall, jnp.where(classes == goal.target, -shortfall, 0))
    return logits + shift


LOSSES = ("cross_entropy", "margin", "probability_margin", "dlr")
TEXTBOOK = len(LOSSES)
"""The number that selects `textbook_cross_entropy`. Only `PlainPGD` uses it."""
ALL = tuple(range(TEXTBOOK + 1))


def loss_by_number(
    number: Array, logits: Array, pair: ClassPair, scale: Array, among: Sequence[int] = ALL
) -> Array:
    """Evaluates `LOSSES[number]`. The choice is data, and costs as much as all the losses that it is among.

    Args:
        number: An index into `LOSSES`, or `TEXTBOOK`.
        logits: One example's logits.
        pair: The classes to raise and lower.
        scale: The size of this example's logits, which sets the temperature of the probability margin.
        among: The values that `number` can have.
    """

    def tempered(logits: Array, pair: ClassPair) -> Array:
        return probability_margin(logits / scale, pair)

    functions = (cross_entropy, margin, tempered, dlr, textbook_cross_entropy)
    if len(among) == 1:
        return functions[among[0]](logits, pair)
    total = jnp.zeros((), logits.dtype)
    for index in among:
        # Masking the input too keeps an overflow in an unused loss out of the gradient.
        chosen = number == index
        total += jnp.where(chosen, functions[index](jnp.where(chosen, logits, 0), pair), 0)
    return total
