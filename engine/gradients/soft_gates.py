"""Soft gates: the forward pass is exact, and the backward pass uses each activation's average slope.

For an activation f with input h, the derivative f'(h) is replaced by

    (f(h + width) - f(h - width)) / (2 * width)

For a ReLU that is a ramp from 0 to 1 in place of a step. So a unit that is off, but that a perturbation could
turn on, adds to the gradient, and the search does not zigzag at kinks. As the width goes to 0 the gradient
becomes the true one. Widths are multiples of each unit's *reach*: how far a perturbation of size epsilon
typically moves its input.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jostle.engine.core import jaxprs
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import Inputs
from jostle.engine.gradients.activations import Activation, find_activations
from jostle.engine.gradients.bpda import with_gradient_of

# The reach is measured on this many pairs of inputs.
_PAIRS = 16
# Features in which two inputs agree move at random. The noise is this share of the inputs' spread.
_NOISE = 0.01
# Few pairs would miss a unit that seldom moves, so each unit gets this share of its layer's mean square.
_LAYER_SHARE = 0.1
# The width is at least this share of the reach and of the input, or rounding would spoil the difference.
_LEAST_WIDTH, _TINY = 2.0**-10, 1e-30


class Softness(NamedTuple):
    """How soft the gates are for one query. Widths are multiples of the reach.

    Attributes:
        first: The width at the first activation.
        last: The width at the last one. Those in between follow a geometric series.
        jitter: Each unit's interval is shifted at random, by up to this many widths. The shifts stay the same
            throughout a run, so that runs from one start end with different units on.
    """

    first: Any
    last: Any
    jitter: Any


class Units(NamedTuple):
    """The units of one activation. The arrays have the shape of its input, with a batch of one.

    Attributes:
        reach: Per unit of epsilon.
        salt: Random integers, from which each run derives its shifts.
    """

    reach: Array
    salt: Array


def nearby_pairs(threat: Any, inputs: Inputs, eps: float) -> np.ndarray:
    """Returns some of the inputs, each beside a point of the norm ball `threat` around it.

    That point lies towards another input, with its features reversed in case there is only one. Random noise
    would move deep units several times less than an attack does, above all under L2.
    """
    x = inputs.read(np.arange(_PAIRS) * len(inputs) // _PAIRS)
    noise = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    directions = np.flip(x) - x + _NOISE * (np.std(x) or 1) * noise
    return np.stack([x, _moved(threat, x, directions, np.float32(eps))], axis=1)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, None))
def _moved(threat: Any, x: Array, direction: Array, eps: Array) -> Any:
    return threat.project(x, x + 2 * eps * threat.steepest(direction), eps)


def measure_units(model: Classifier, pairs: np.ndarray, eps: float, options: Any) -> list[Units | None]:
    """Measures every activation's reach, on `pairs` of inputs that are `eps` apart.

    `pairs` has the shape (pairs, 2, *input shape), and `options` are for the compiler. An activation gets
    None if its input has no axis for the batch alone.
    """
    shape = pairs.shape[2:]
    program = model.trace(2, shape).flat

    def build() -> Any:
        inputs = [each.input for each in find_activations(program.jaxpr)]
        at_three = (
            [each.input for each in find_activations(model.trace(3, shape).flat.jaxpr)] if inputs else []
        )
        axes = list(map(_batch_axis, inputs, at_three)) if len(inputs) == len(at_three) else []

        def squares(consts: list[Any], pair: Array) -> list[Array | None]:
            arguments = [pair, jnp.zeros((2, 2), jnp.uint32)]
            values = jaxprs.run(ClosedJaxpr(program.jaxpr, consts), arguments, outputs=inputs)
            return list(map(_squared_change, values, axes))

        return jax.jit(squares, compiler_options=options) if axes else None

    if (squares := model.cached(("reach", shape), build)) is None:
        return []
    consts, random = jax.device_put(list(program.consts)), np.random.default_rng(0)
    measured = (jax.device_get(squares(consts, pair)) for pair in pairs)
    totals = functools.reduce(functools.partial(jax.tree.map, np.add), measured)

    def units(total: np.ndarray) -> Units:
        reach = np.sqrt((total + _LAYER_SHARE * total.mean()) / len(pairs)) / np.float32(eps)
        return Units(reach, random.integers(-(2**31), 2**31, reach.shape, np.int32))

    return [None if total is None else units(total) for total in totals]


def _batch_axis(at_two: Any, at_three: Any) -> int | None:
    """Returns the one axis whose length is the batch size, given a variable at batch sizes 2 and 3."""
    lengths = list(itertools.zip_longest(at_two.aval.shape, at_three.aval.shape))
    changed = [each for each in lengths if each[0] != each[1]]
    return lengths.index((2, 3)) if changed == [(2, 3)] else None


def _squared_change(values: Array, axis: int | None) -> Array | None:
    if axis is None:
        return None
    change = jnp.diff(values, axis=axis) ** 2
    return jnp.where(jnp.isfinite(change), change, 0)


def soften(
    program: ClosedJaxpr, units: Sequence[Units | None], softness: Softness, eps: Array, seeds: Array
) -> Callable[[jaxprs.Rule, dict[Any, Any]], jaxprs.Rule]:
    """Returns a function that gives a rule for `program` soft gates, given the values that it computes.

    `softness`, `eps` and the integers `seeds` have one entry per example of the batch.
    """
    activations = find_activations(program.jaxpr)
    # A model that computes something else at this batch size keeps its true gradient.
    matched = zip(activations, units, strict=True) if len(activations) == len(units) else ()
    gates = {each.output: (depth, its) for depth, (each, its) in enumerate(matched) if its is not None}

    def widen(depth: int, units: Units, values: dict[Any, Any], exact: Array) -> Array:
        activation, (reach, salt) = activations[depth], units
        h = values[activation.input]
        shape = [1 if ours == theirs else ours for ours, theirs in zip(h.shape, reach.shape, strict=False)]
        if h.ndim != reach.ndim or not np.prod(shape) == max(shape) == len(eps):
            return exact
        share = depth / max(len(activations) - 1, 1)
        per_example = eps * (softness.first ** (1 - share) * softness.last**share + _LEAST_WIDTH)
        width = per_example.reshape(shape) * reach
        # The product wraps around, and so is uniform over the range of int32.
        draws = (salt * (seeds | 1).reshape(shape)).astype(jnp.float32) * 2.0**-31
        centre = lax.stop_gradient(h) + softness.jitter.reshape(shape) * width * draws
        slope = _average_slope(activation, values, centre, width)
        return with_gradient_of(lax.stop_gradient(exact), lax.stop_gradient(slope) * h)

    def wrap(rule: jaxprs.Rule, values: dict[Any, Any]) -> jaxprs.Rule:
        def softened(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
            results = zip(equation.outvars, rule(equation, arguments), strict=True)
            return [widen(*gates[name], values, value) if name in gates else value for name, value in results]

        return softened

    return wrap


def _average_slope(activation: Activation, values: dict[Any, Any], centre: Array, width: Array) -> Array:
    def function(h: Array) -> Any:
        return jaxprs.run_equations(
            activation.equations, values | {activation.input: h}, [activation.output]
        )[0]

    width = width + _LEAST_WIDTH * jnp.abs(centre) + _TINY
    low, high = centre - width, centre + width
    slope = (function(high) - function(low)) / (high - low)
    return jnp.where(jnp.isfinite(slope), slope, 0)
