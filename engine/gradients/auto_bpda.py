"""Automatic BPDA: evaluates a program exactly, but differentiates smooth proxies of the steps that mask.

Rounding gets the derivative of the identity, a comparison that of a smooth step, and so on. JAX cannot
differentiate integers and booleans, so each one that is computed from a float is paired with a "shadow": a
float of the same value, which carries the derivative.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from jostle.engine.core import jax_compat, jaxprs
from jostle.engine.core.classifier import Classifier
from jostle.engine.gradients.bpda import is_bpda, with_gradient_of
from jostle.engine.gradients.reinterpret import reinterpreted

# A step function is smoothed over this fraction of its inputs' typical distance from the threshold.
_STEP_WIDTH = 0.25
# The gradient of a while loop is taken through at most this many iterations.
_WHILE_STEPS = 32
# These operations get the derivative of the identity.
_IDENTITIES = {"round", "floor", "ceil", "stop_gradient", "convert_element_type", "bitcast_convert_type"}
# These operations mean the same on floats as on integers, so they can be applied to shadows. The number says
# how many of the arguments are data, where the rest are indices.
_GENERIC = dict.fromkeys(
    "abs add broadcast_in_dim clamp concatenate copy cumsum div max min mul neg pad reduce_max "  # noqa: SIM905
    "reduce_min reduce_sum reduce_window_max reduce_window_min reduce_window_sum reshape rev slice sort "
    "split squeeze stack sub tile transpose unstack".split()
) | {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}


class Shadowed(NamedTuple):
    """An integer or boolean array, with a float array of the same values that carries its derivative."""

    value: Array
    shadow: Array


def with_automatic_bpda(model: Classifier) -> Classifier:
    """Returns a classifier with the outputs of `model` and the gradient of automatic BPDA."""
    return model.cached("BPDA", lambda: reinterpreted(model, lambda program, *given: run(program, given)))


def run(program: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Evaluates a program to its true values, with the derivatives of automatic BPDA."""
    return [true_value(result) for result in jaxprs.run(program, arguments, rule)]


def true_value(argument: Any) -> Any:
    """Returns an array without its shadow."""
    return argument.value if isinstance(argument, Shadowed) else argument


def rule(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """The `jaxprs.Rule` of automatic BPDA. Its arguments and results may be `Shadowed`."""
    name, params, values = equation.primitive.name, equation.params, list(map(true_value, arguments))
    if "call_jaxpr" in params and not is_bpda(equation):
        # A custom derivative may itself be what masks the gradient, so it is ignored.
        return jaxprs.run(params["call_jaxpr"], arguments, rule)
    if equation.primitive is primitives.remat_p:
        body = ClosedJaxpr(params["jaxpr"], ())
        results: list[Any] = jax.checkpoint(lambda *given: run(body, given))(*values)
        return results
    if name == "scan":
        return jaxprs.bind_bodies(equation, values, lambda body: jaxprs.rematerialised(_with_proxies(body)))
    if name == "cond":
        return jaxprs.bind_bodies(equation, values, _with_proxies)
    needs_proxies = any(map(_has_gradient, arguments)) and not is_bpda(equation)
    proxies = _proxies(equation, arguments) if needs_proxies else None
    if proxies is None:
        return jaxprs.bind(equation, values)
    exact = jaxprs.bind(equation, [lax.stop_gradient(v) if _has_gradient(v) else v for v in values])
    return [_with_proxy(value, proxy) for value, proxy in zip(exact, proxies, strict=True)]


def _with_proxies(body: ClosedJaxpr) -> ClosedJaxpr:
    return jaxprs.retrace(body, lambda *arguments: run(body, arguments))


def _has_gradient(argument: Any) -> bool:
    return isinstance(argument, Shadowed) or jnp.issubdtype(jax.typeof(argument).dtype, jnp.floating)


def _as_float(argument: Any) -> Any:
    return argument.shadow if isinstance(argument, Shadowed) else jnp.asarray(argument, jnp.float32)


def _with_proxy(value: Any, proxy: Any) -> Any:
    if proxy is None:
        return value
    if _has_gradient(value):
        return with_gradient_of(value, proxy)
    return Shadowed(value, with_gradient_of(_as_float(value), proxy))


def _proxies(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any] | None:
    """Returns, for each result, the value whose derivative it takes; or None to keep the true derivative."""
    name, outputs = equation.primitive.name, jaxprs.avals(equation.outvars)
    if name == "while":
        return _bounded_while(equation, list(map(true_value, arguments)))
    if name in _IDENTITIES:
        return [_as_float(arguments[0]) if jnp.shape(true_value(arguments[0])) == outputs[0].shape else None]
    shadowed = [isinstance(argument, Shadowed) for argument in arguments]
    if name in ("eq", "ne") and not any(shadowed):
        return None
    if name in _SOFT_FORMS:
        return [_SOFT_FORMS[name](equation, *arguments)]
    if "callback" in name or not jax_compat.has_derivative(equation):
        soft = [_as_float(argument) for argument in arguments if _has_gradient(argument)]
        return [next((s.reshape(o.shape) for s in soft if s.size == o.size), None) for o in outputs]
    if name == "gather" and shadowed[1]:
        return [_lookup(equation, *arguments)]
    if equation.primitive in jaxprs.MATMULS and any(shadowed):
        return jaxprs.bind(equation, list(map(_as_float, arguments)), preferred_element_type=None)
    if name in _GENERIC and any(shadowed[: _GENERIC[name]]):
        data = arguments[: _GENERIC[name]]
        return jaxprs.bind(equation, [*map(_as_float, data), *map(true_value, arguments[len(data) :])])
    return None


def _typical_size(values: Array) -> Array:
    return lax.stop_gradient(jnp.mean(jnp.where(jnp.isfinite(values), jnp.abs(values), 0))) + 1e-12


def _soft_step(difference: Array, least_width: float = 0.0) -> Array:
    """A smooth step from 0 to 1. Its tails are heavy, so inputs far from the threshold keep a gradient."""
    width = jnp.maximum(_STEP_WIDTH * _typical_size(difference), least_width)
    difference = jnp.clip(difference / width, -1e6, 1e6)
    return (1 + difference / (1 + jnp.abs(difference))) / 2


def _bump(a: Array, b: Array) -> Array:
    """A smooth test of equality."""
    return 1 / (1 + (a - b) ** 2)


def _tempered_exp(u: Array) -> Array:
    return jnp.exp(u / jnp.maximum(_typical_size(u), 1))


def _and(equation: JaxprEqn, a: Any, b: Any) -> Any:
    if jaxprs.avals(equation.outvars)[0].dtype == jnp.bool_:
        return _as_float(a) * _as_float(b)
    number, mask = (a, true_value(b)) if isinstance(a, Shadowed) else (b, true_value(a))
    # Clearing the low bits quantises the number, which keeps its slope. Keeping only the low bits gives a
    # sawtooth, whose average slope is 0.
    return jnp.where((mask % 2 == 0) | (_as_float(mask) >= 255), _as_float(number), 0)


def _or(equation: JaxprEqn, a: Any, b: Any) -> Any:
    a, b = _as_float(a), _as_float(b)
    return a + b - a * b if jaxprs.avals(equation.outvars)[0].dtype == jnp.bool_ else a + b


def _select(equation: JaxprEqn, which: Any, *cases: Any) -> Any:
    soft = list(map(_as_float, cases))
    chosen = lax.select_n(true_value(which), *soft)
    # Integer division and indexing use selects to correct their results. Those conditions get no gradient.
    if not isinstance(which, Shadowed) or len(cases) != 2 or any(isinstance(c, Shadowed) for c in cases):
        return chosen
    jump = lax.stop_gradient(soft[1] - soft[0])
    return chosen + which.shadow * jnp.where(jnp.abs(jump) < 1e8, jump, 0)


def _soft_argmax(equation: JaxprEqn, values: Any, sign: int) -> Any:
    """The mean index under a softmax of the values, or of their negatives if `sign` is -1."""
    (axis,), values = equation.params["axes"], sign * _as_float(values)
    lag = values - lax.stop_gradient(values.max(axis, keepdims=True))
    weights = jax.nn.softmax(lag / (_STEP_WIDTH * _typical_size(lag)), axis)
    return jnp.sum(weights * lax.broadcasted_iota(weights.dtype, weights.shape, axis), axis)


def _lookup(equation: JaxprEqn, table: Any, index: Shadowed) -> Any:
    """A proxy for a table lookup. Its slope is a finite difference, wide enough to cross flat stretches."""
    numbers, table = equation.params["dimension_numbers"], _as_float(table)
    read = functools.partial(jaxprs.bind, equation, mode=lax.GatherScatterMode.CLIP, fill_value=None)
    (proxy,) = read([table, index.value])
    for column, axis in enumerate(numbers.start_index_map):
        span = math.ceil(table.shape[axis] / 8)
        offset = span * (jnp.arange(index.value.shape[-1]) == column)
        above, below = (read([table, index.value.astype(jnp.int32) + way * offset])[0] for way in (1, -1))
        position = jnp.expand_dims(index.shadow[..., column], numbers.offset_dims)
        proxy += position * lax.stop_gradient(above - below) / (2 * span)
    return proxy


def _bounded_while(equation: JaxprEqn, values: list[Any]) -> list[Any]:
    """Computes the first iterations of a while loop as a scan, which JAX can differentiate in reverse."""
    params = equation.params
    start, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def step(carry: list[Any], _: None) -> tuple[list[Any], None]:
        (going,) = jaxprs.run(params["cond_jaxpr"], lax.stop_gradient([*values[:start], *carry]))
        stepped = run(params["body_jaxpr"], [*values[start:stop], *carry])
        return [jnp.where(jnp.all(going), new, old) for new, old in zip(stepped, carry, strict=True)], None

    first = list(map(jnp.asarray, values[stop:]))
    last, _ = lax.scan(jax.checkpoint(step, prevent_cse=False), first, length=_WHILE_STEPS)
    return [value if _has_gradient(value) else None for value in last]


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda equation, *arguments: function(*map(_as_float, arguments))


_SOFT_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("gt", "ge"), _on_floats(lambda a, b: _soft_step(a - b))),
    **dict.fromkeys(("lt", "le"), _on_floats(lambda a, b: _soft_step(b - a))),
    **dict.fromkeys(("shift_right_logical", "shift_right_arithmetic"), _on_floats(lambda a, b: a / 2**b)),
    "shift_left": _on_floats(lambda a, b: a * 2**b),
    "eq": _on_floats(_bump),
    "ne": _on_floats(lambda a, b: 1 - _bump(a, b)),
    "not": _on_floats(lambda a: 1 - a),
    "and": _and,
    "or": _or,
    # A remainder has an average slope of 0, so that `x - x % step` gets the slope of `x`.
    "rem": _on_floats(lambda a, b: 0 * a),
    "sign": _on_floats(lambda a: 2 * _soft_step(a)),
    "logistic": _on_floats(lambda a: _soft_step(a, least_width=2)),
    "tanh": _on_floats(lambda a: 2 * _soft_step(a, least_width=1)),
    "exp": _on_floats(_tempered_exp),
    "log": _on_floats(lambda a: jnp.log(jnp.abs(a) + 0.01 * _typical_size(a))),
    "select_n": _select,
    "argmax": functools.partial(_soft_argmax, sign=1),
    "argmin": functools.partial(_soft_argmax, sign=-1),
}
