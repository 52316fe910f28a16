"""Rewrites a traced model in terms of linear steps and maxima, without changing which class it predicts.

Minima, absolute values, clipping, max pooling and continuous `where` expressions such as a leaky ReLU all
become maxima of two values. While a rule runs, the values that depend on the input are tracers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jostle.engine.core import jax_compat, jaxprs
from jostle.engine.core.jax_compat import is_tracer

_WRAPPERS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
_IDENTITIES = ("stop_gradient", "name", "optimization_barrier", "sharding_constraint")
_ELEMENTWISE = ("add", "sub", "mul", "div", "neg", "max", "min")
_SIDES = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
# Replaces an infinite limit, whose differences would be NaN.
FAR = 1e30
# Joining two branches subtracts their value at the threshold. A larger one would cause too much rounding.
_LARGEST_JOINT = 1e3


def piecewise_linear(program: ClosedJaxpr) -> tuple[ClosedJaxpr, bool]:
    """Returns the program with the logits as its only output, and whether a (log-)softmax was removed."""
    plain = jaxprs.flatten(program, _without_wrappers)
    logits = _before_softmax(plain)
    cut = jax_compat.with_outputs(plain, [logits])
    joined = jaxprs.flatten(jaxprs.flatten(cut, _Branches()), _as_maxima)
    return jaxprs.flatten(joined), logits is not plain.jaxpr.outvars[0]


def _without_wrappers(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """The rule that removes whatever affects only derivatives, such as custom rules and `stop_gradient`."""
    if (name := equation.primitive.name) in _WRAPPERS:
        body = equation.params[_WRAPPERS[name]]
        body = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
        return jaxprs.run(body, arguments, _without_wrappers)
    return arguments if name in _IDENTITIES else jaxprs.bind(equation, arguments)


def _before_softmax(program: ClosedJaxpr) -> Any:
    """Returns the variable that a final softmax or log-softmax is applied to, or else the output itself.

    It matches `z - log(sum(exp(z)))` and `exp(z) / sum(exp(z))`, whether or not `max(z)` is subtracted first.
    """
    makers = {name: equation for equation in program.jaxpr.eqns for name in equation.outvars}

    def operands(name: Any, operation: str) -> Sequence[Any]:
        """Returns the operands if `operation` computed `name`, ignoring reshapes and `max(-inf, .)`."""
        while not isinstance(name, Literal) and (maker := makers.get(name)):
            kind, given = maker.primitive.name, list[Any](maker.invars)
            if kind == operation:
                return given
            if kind == "max" and isinstance(given[0], Literal) and given[0].val == -np.inf:
                name = given[1]
            elif kind in ("reshape", "broadcast_in_dim") and given[0].aval.size == name.aval.size:
                name = given[0]
            else:
                break
        return [None, None]

    def operand(name: Any, *operations: str) -> Any:
        for operation in operations:
            name = name and operands(name, operation)[0]
        return name

    output: Any = program.jaxpr.outvars[0]
    (shifted, total), (powers, divisor) = operands(output, "sub"), operands(output, "div")
    if powers is not None and powers is operand(divisor, "reduce_sum"):
        shifted, total = operand(powers, "exp"), divisor
    elif shifted is not operand(total, "log", "reduce_sum", "exp"):
        return output
    if shifted is None or total.aval.size != 1 or shifted.aval.shape != output.aval.shape:
        return output
    logits, largest = operands(shifted, "sub")
    whole = logits is not None and largest.aval.size == 1 and logits is operand(largest, "reduce_max")
    return logits if whole else shifted


class _Elementwise(NamedTuple):
    """A value that is an elementwise function of `base`."""

    base: Any
    function: Callable[[Any], Any]


class _Comparison(NamedTuple):
    """A comparison that is true on one `side` of `threshold`: above for 1, below for -1."""

    base: Any
    threshold: Any
    side: int


class _Branches:
    """A rule that evaluates constants, and rewrites a `where` whose branches meet at its threshold.

    If `above` and `below` are equal at c, then `where(x > c, above(x), below(x))` is `above(max(x, c)) +
    below(min(x, c)) - below(c)`.
    """

    def __init__(self) -> None:
        # How each traced value was computed, by its `id`. Keeping the value stops its `id` being reused.
        self._origins: dict[int, tuple[Any, _Elementwise | _Comparison]] = {}

    def __call__(self, equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
        name, varying = equation.primitive.name, [each for each in arguments if is_tracer(each)]
        if not varying and not equation.effects:
            with jax.ensure_compile_time_eval():
                return jaxprs.bind(equation, arguments)
        if name == "select_n" and len(arguments) == 3 and (joined := self._joined(*arguments)):
            return [self._record(joined.function(joined.base), joined)]
        results = jaxprs.bind(equation, arguments)
        base = varying[0] if len(varying) == 1 else None
        if base is not None and results and getattr(results[0], "shape", None) == getattr(base, "shape", ()):
            if name in _SIDES:
                first = arguments[0] is base
                side = _SIDES[name] if first else -_SIDES[name]
                self._record(results[0], _Comparison(base, arguments[first], side))
            elif name in _ELEMENTWISE:

                def function(x: Any) -> Any:
                    return jaxprs.bind(equation, [x if each is base else each for each in arguments])[0]

                self._record(results[0], _Elementwise(base, function))
        return results

    def _record(self, value: Any, origin: _Elementwise | _Comparison) -> Any:
        self._origins[id(value)] = (value, origin)
        return value

    def _as_function(self, value: Any, base: Any) -> Callable[[Any], Any] | None:
        if value is base or not is_tracer(value):
            return lambda x: x if value is base else value
        _, curve = self._origins.get(id(value), (None, None))
        if not isinstance(curve, _Elementwise) or (inner := self._as_function(curve.base, base)) is None:
            return None
        return lambda x: curve.function(inner(x))

    def _joined(self, predicate: Any, if_false: Any, if_true: Any) -> _Elementwise | None:
        _, test = self._origins.get(id(predicate), (None, None))
        if not isinstance(test, _Comparison) or test.base.dtype != np.float32:
            return None
        upper, lower = (if_true, if_false)[:: test.side]
        above, below = self._as_function(upper, test.base), self._as_function(lower, test.base)
        if above is None or below is None or not (is_tracer(upper) or is_tracer(lower)):
            return None
        with jax.ensure_compile_time_eval():
            threshold = jnp.broadcast_to(jnp.asarray(test.threshold, jnp.float32), test.base.shape)
            joint, other = np.asarray(above(threshold)), np.asarray(below(threshold))
        both = is_tracer(upper) and is_tracer(lower)
        if not np.array_equal(joint, other) or (both and not np.abs(joint).max() <= _LARGEST_JOINT):
            return None

        def function(x: Any) -> Any:
            high, low = above(lax.max(x, threshold)), below(lax.min(x, threshold))
            return (high - joint) + low if both else high if is_tracer(upper) else low

        return _Elementwise(test.base, function)


def _as_maxima(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """The rule that writes minima, absolute values, clipping and pooling as maxima of two values."""
    name, params, results = equation.primitive.name, equation.params, list[Any](equation.outvars)
    if not results or results[0].aval.dtype != np.float32:
        return jaxprs.bind(equation, arguments)
    if name in ("max", "min", "clamp"):
        arguments = [a if is_tracer(a) else np.clip(a, -FAR, FAR).astype(np.float32) for a in arguments]
    if name == "min":
        return [-jnp.maximum(-arguments[0], -arguments[1])]
    if name == "abs":
        return [jnp.maximum(arguments[0], -arguments[0])]
    if name == "clamp":
        return [-jnp.maximum(-jnp.maximum(arguments[1], arguments[0]), -arguments[2])]
    if name == "reduce_max" and (x := arguments[0]).size:
        last = tuple(range(-len(params["axes"]), 0))
        moved = jnp.moveaxis(x, params["axes"], last)
        return [_largest(moved.reshape(*moved.shape[: x.ndim - len(last)], -1))]
    if name == "reduce_window_max" and (pooled := _pooled(arguments[0], params)) is not None:
        return [pooled]
    return jaxprs.bind(equation, arguments)


def _largest(x: Array) -> Array:
    """The maximum over the last axis, by repeated halving. An odd middle entry is in both halves."""
    while (count := x.shape[-1]) > 1:
        x = jnp.maximum(x[..., : (count + 1) // 2], x[..., count // 2 :])
    return x[..., 0]


def _pooled(x: Array, params: dict[str, Any]) -> Array | None:
    """Max pooling as maxima of shifted slices, or None for a form of pooling that this does not cover."""
    windows, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    plain = set(params["base_dilation"]) | set(params["window_dilation"]) == {1}
    pads_fit = all(0 <= pad < size for pads, size in zip(padding, windows, strict=True) for pad in pads)
    if not plain or not pads_fit:
        return None
    # A window that overhangs the image contains its edge, so padding with the edge changes no maximum.
    x = jnp.pad(x, padding, mode="edge")
    span = np.subtract(x.shape, windows) + 1
    starts = itertools.product(*map(range, windows))
    taps = [lax.slice(x, start, (span + start).tolist(), strides) for start in starts]
    return _largest(jnp.concatenate([tap[..., None] for tap in taps], axis=-1))
