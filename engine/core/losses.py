"""Losses for one example. Attacks maximise them, and none of `LOSSES` underflows on a confident model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class ClassPair(NamedTuple):
    """The class whose logit a loss raises, and the one whose logit it lowers.

    A value of -1 stands for whichever other class has the highest logit. An untargeted attack has
    `ClassPair(target=-1, source=label)`, and a targeted one `ClassPair(target=target, source=-1)`. An
    untargeted attack that tries one wrong class at a time names both.
    """

    target: Array
    source: Array


class _Picked(NamedTuple):
    """The logits to raise and to lower, a mask of the rest, and the highest that a pair does not name."""

    target: Array
    source: Array
    rest: Array
    highest: Array


class _Sides(NamedTuple):
    """All that most losses need of the logits. Each pass over many classes is costly, so they share this.

    Attributes:
        target: The logit to raise.
        source: The logit to lower.
        others: The log-sum-exp of the remaining logits.
    """

    target: Array
    source: Array
    others: Array

    @classmethod
    def of(cls, logits: Array, picked: _Picked, temperature: Array | float = 1.0) -> "_Sides":
        """Divides the logits by `temperature`, and shifts all three values by the same amount."""
        target, source, rest, leader = picked
        shift = jnp.where(leader > -jnp.inf, leader, 0)
        total = jnp.sum(jnp.exp(jnp.where(rest, (logits - shift) * (1 / temperature), -jnp.inf)))
        others = jnp.where(total > 0, jnp.log(jnp.where(total > 0, total, 1)), -jnp.inf)
        return cls((target - shift) / temperature, (source - shift) / temperature, others)

    def cross_entropy(self, pair: ClassPair) -> Array:
        against_label = jnp.logaddexp(self.target, self.others) - self.source
        return jnp.where(
            pair.target < 0, against_label, self.target - jnp.logaddexp(self.source, self.others)
        )

    def probability_margin(self) -> Array:
        # With the largest at 0, a loss near 0 keeps its precision.
        largest = lax.stop_gradient(functools.reduce(jnp.maximum, self))
        target, source, others = (each - largest for each in self)
        total = jnp.log(jnp.exp(target) + jnp.exp(source) + jnp.exp(others))
        return jnp.logaddexp(target + jnp.log(2.0), others) - total


def _pick_sides(logits: Array, pair: ClassPair) -> _Picked:
    classes, fixed = jnp.arange(len(logits)), lax.stop_gradient(logits)
    unnamed = jnp.where((classes == pair.target) | (classes == pair.source), -jnp.inf, fixed)
    highest = jnp.max(unnamed)
    # On a CPU this is ten times as fast as `argmax`.
    leader = jnp.min(jnp.where(unnamed == highest, classes.astype(logits.dtype), len(logits))).astype(int)
    chosen = [classes == jnp.where(side < 0, leader, side) for side in pair]
    values = [jnp.where(side < 0, highest, jnp.asarray(fixed)[side]) for side in pair]
    target, source = map(_entry, [logits] * 2, chosen, values)
    return _Picked(target, source, ~chosen[0] & ~chosen[1], highest)


@jax.custom_jvp
def _entry(logits: Array, one_hot: Array, value: Array) -> Array:
    """Gives the known `value` of one logit its derivative, which costs neither a sum nor a scatter."""
    return value


_entry.defjvps(lambda tangent, _, __, one_hot, ___: jnp.sum(jnp.where(one_hot, tangent, 0)), None, None)


def margin(logits: Array, pair: ClassPair) -> Array:
    """The target's logit minus the source's. It is positive once the target has overtaken the source."""
    return margin_and_largest(logits, pair)[0]


def margin_and_largest(logits: Array, pair: ClassPair) -> tuple[Array, Array]:
    """Returns the `margin` and the largest logit, from one pass over the classes."""
    target, source, _, highest = _pick_sides(logits, pair)
    return target - source, jnp.maximum(jnp.maximum(target, source), highest)


def cross_entropy(logits: Array, pair: ClassPair) -> Array:
    """Cross-entropy as log-odds: against the label or, if there is a target class, in favour of that.

    This rises and falls with the textbook form and its gradient points the same way, but it does not vanish
    when the softmax rounds to 1.
    """
    return _Sides.of(logits, _pick_sides(logits, pair)).cross_entropy(pair)


def probability_margin(logits: Array, pair: ClassPair) -> Array:
    """log(1 + p_target - p_source): the probability margin of Xie et al. (2024) on a log scale."""
    return _Sides.of(logits, _pick_sides(logits, pair)).probability_margin()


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
    number: Array,
    logits: Array,
    pair: ClassPair,
    scale: Array,
    among: Sequence[int] = ALL,
    tempered: Any = False,
) -> Array:
    """Evaluates `LOSSES[number]`. The choice is data, so changing it compiles nothing.

    Args:
        number: An index into `LOSSES`, or `TEXTBOOK`.
        logits: One example's logits.
        pair: The classes to raise and lower.
        scale: The size of this example's logits, which is the temperature of the probability margin.
        among: The values that `number` can have. Only those losses are traced.
        tempered: Whether it is the temperature of cross-entropy too.
    """
    picked = _pick_sides(logits, pair)
    temperature = jnp.where((number == LOSSES.index("probability_margin")) | tempered, scale, 1)
    sides = _Sides.of(logits, picked, temperature)

    def masked(values: Any, index: int) -> Any:
        """This keeps an overflow in an unused loss out of the gradient."""
        return jax.tree.map(lambda leaf: jnp.where(number == index, leaf, 0), values) if among[1:] else values

    functions: tuple[Callable[[int], Array], ...] = (
        lambda index: masked(sides, index).cross_entropy(pair),
        lambda index: picked.target - picked.source,
        lambda index: masked(sides, index).probability_margin(),
        lambda index: dlr(masked(logits, index), pair),
        lambda index: textbook_cross_entropy(masked(logits, index), pair),
    )
    total: Array = functools.reduce(jnp.add, (masked(functions[index](index), index) for index in among))
    return total
