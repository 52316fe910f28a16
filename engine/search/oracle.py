"""Answers the queries of a pool of lanes with one batched pass of the model per draw."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from jostle.engine.core.errors import InputError, first_line
from jostle.engine.core.outputs import Outputs
from jostle.engine.gradients.sources import GradientSource
from jostle.engine.optimise.freeze import Frozen


class Answer(NamedTuple):
    """The model's answers, with one row per lane. `gradient` is None if none was asked for."""

    logits: Array
    loss: Array
    gradient: Array | None


Score = Callable[[Outputs], tuple[Array, Array]]
"""Gives the logits that kernels are told, and the loss of each lane."""


@dataclasses.dataclass(frozen=True)
class Oracle:
    """A `GradientSource` as the search runs it, with its models frozen at the batch size of one device."""

    source: GradientSource
    model: Frozen
    gradient_model: Frozen | None = None

    @property
    def weights(self) -> list[Any]:
        return [self.model.weights, self.gradient_model and self.gradient_model.weights]

    @property
    def compiler_options(self) -> dict[str, Any]:
        return (self.gradient_model or self.model).compiler_options

    def ask(
        self,
        weights: list[Any],
        x: Array,
        keys: Array,
        draws: Array,
        score: Score,
        with_gradient: bool,
        near: Callable[[Array], Array],
        soften: Callable[[ClosedJaxpr], Any] | None = None,
    ) -> Answer:
        """Scores the batch `x`. For smoothed gradients, `near(keys)` draws a batch of points around it.

        For soft gates, `soften(program)` gives the `wrap` of the model that the gradient comes from.
        """
        program = (self.gradient_model or self.model).program
        wrap = soften(program) if soften and program else None
        source, gradient_model = self.source, self.gradient_model if with_gradient else None
        own_gradient = with_gradient and gradient_model is None
        own = functools.partial(
            _once, self.model, weights[0], score, own_gradient, wrap if own_gradient else None, x
        )
        answer = _mean(own, keys, draws if source.model.stochastic else None)
        if gradient_model is None or source.gradient_model is None:
            return answer

        def other_gradient(keys: Array) -> Answer:
            point = near(_fold_in(keys, 0)) if source.smoothing_radius else x
            return _once(gradient_model, weights[1], score, True, wrap, point, keys)

        random = source.smoothing_radius or source.gradient_model.stochastic
        return answer._replace(gradient=_mean(other_gradient, keys, draws if random else None).gradient)


def _fold_in(keys: Array, number: Any) -> Array:
    return jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, number)


def _mean(ask: Callable[[Array], Answer], keys: Array, draws: Array | None) -> Answer:
    """Averages over draws, which run one after another in constant memory."""
    if draws is None:
        return ask(keys)

    def add_draw(number: Array, total: Answer) -> Any:
        return jax.tree.map(jnp.add, total, ask(_fold_in(keys, number)))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(ask, keys))
    total = lax.fori_loop(jnp.zeros_like(draws), draws, add_draw, zeros)
    return Answer(*jax.tree.map(lambda leaf: leaf / draws, total))


def _once(
    model: Frozen, weights: list[Any], score: Score, with_gradient: bool, wrap: Any, x: Array, keys: Array
) -> Answer:
    def total(x: Array) -> tuple[Array, Answer]:
        outputs = model.apply(weights, x, jax.random.key_data(keys), wrap)
        logits, losses = score(outputs)
        return jnp.sum(losses), Answer(logits, losses, None)

    if not with_gradient:
        return total(x)[1]
    try:
        gradient, answer = jax.grad(total, has_aux=True)(x)
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        advice = "use the attack auto, or wrap that step in jostle.bpda"
        raise InputError(f"the model cannot be differentiated ({first_line(error)}); {advice}") from error
    return Answer(answer.logits, answer.loss, gradient)


def repair(gradient: Array, branches: bool) -> tuple[Array, Array]:
    """Zeroes NaN entries, brings infinite ones down to the largest finite one, and counts both per lane.

    With `branches`, the work is skipped unless some entry needs it.
    """
    rows = gradient.reshape(len(gradient), -1)

    def mend() -> tuple[Array, Array]:
        bad = ~jnp.isfinite(rows)
        largest = jnp.max(jnp.where(bad, 0, jnp.abs(rows)), axis=1, keepdims=True)
        largest = jnp.where(largest > 0, largest, 1)
        mended = jnp.where(jnp.isnan(rows), 0, jnp.clip(rows, -largest, largest))
        return mended, jnp.sum(bad, axis=1, dtype=jnp.int32)

    def as_it_is() -> tuple[Array, Array]:
        return rows, jnp.zeros(len(rows), jnp.int32)

    mended, bad = lax.cond(jnp.isfinite(jnp.sum(rows)), as_it_is, mend) if branches else mend()
    return mended.reshape(gradient.shape), bad
