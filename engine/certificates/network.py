"""Reads any JAX function as a piecewise-linear network: linear steps, and maxima of two values."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jostle.engine import programs
from jostle.engine.classifier import Classifier
from jostle.engine.errors import InputError

SUMS = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type copy copy_p cumsum dynamic_slice "  # noqa: SIM905
    "dynamic_update_slice gather pad reduce_sum reduce_window_sum reshape rev select_n slice split squeeze "
    "stack tile transpose unstack".split()
)
"""Operations that only move and add up their operands."""
PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})
"""Those that are linear in one operand while the other is constant."""
_SIGNED = frozenset({"neg", "sub"})
_WRAPPERS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
_HINTS = {
    "exp": "; if that is a softmax, return the logits before it",
    **dict.fromkeys(("ge", "gt", "le", "lt"), "; write a leaky ReLU as jnp.maximum(x, slope * x)"),
}


@dataclasses.dataclass(frozen=True)
class Network:
    """The program of a model on a batch of one.

    Attributes:
        program: Its first input is the example, and its first output the logits.
        equations: Those that the logits need.
        live: The variables that depend on the example.
    """

    program: ClosedJaxpr
    equations: list[JaxprEqn]
    live: set[Any]

    def is_live(self, name: Any) -> bool:
        return not isinstance(name, Literal) and name in self.live

    def is_kink(self, equation: JaxprEqn) -> bool:
        return equation.primitive is lax.max_p and self.is_live(equation.outvars[0])

    @functools.cached_property
    def kinks(self) -> list[Any]:
        """The shape and type of each maximum, in order."""
        return [equation.outvars[0].aval for equation in self.equations if self.is_kink(equation)]


def read(model: Classifier, shape: tuple[int, ...]) -> Network:
    """Refuses a model with an operation that has no sound rule."""
    # The second pass opens the functions that the first one brought in.
    program = programs.flatten(programs.flatten(model.trace(1, shape).program, _simplified))
    jaxpr, needed = program.jaxpr, []
    wanted = set(programs.variables(jaxpr.outvars[:1]))
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            wanted.update(programs.variables(equation.invars))
            needed.append(equation)
    network = Network(program, needed[::-1], programs.dependents(jaxpr, jaxpr.invars[:1]))
    for equation in network.equations:
        if obstacle := _obstacle(equation, [network.is_live(name) for name in equation.invars]):
            raise InputError(
                f"bounds have no sound rule for {obstacle}{_HINTS.get(obstacle, '')}. "
                "The method smoothing takes any model"
            )
    return network


def _obstacle(equation: JaxprEqn, live: Sequence[bool]) -> str | None:
    name = equation.primitive.name
    if not any(live):
        return None
    if name in PRODUCTS and (all(live) or (name == "div" and live[1])):
        return f"{name} by a value that depends on the input"
    if name not in SUMS | PRODUCTS | _SIGNED | {"max"}:
        return name
    results: list[Any] = list(equation.outvars)
    if (dtype := results[0].aval.dtype) not in (np.float32, np.float64):
        return f"{name} to {dtype}"
    return None


def _simplified(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """Writes an operation with maxima where it can be, and drops all that changes only a derivative."""
    name, params = equation.primitive.name, equation.params
    if name in _WRAPPERS:
        body = params[_WRAPPERS[name]]
        return programs.run(
            body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ()), arguments, _simplified
        )
    if name in ("stop_gradient", "name", "optimization_barrier", "sharding_constraint"):
        return arguments
    if not arguments or not jnp.issubdtype(
        arguments[0].dtype if hasattr(arguments[0], "dtype") else int, jnp.floating
    ):
        return programs.bind(equation, arguments)
    x = arguments[0]
    if name == "min":
        return [-jnp.maximum(-x, -arguments[1])]
    if name == "abs":
        return [jnp.maximum(x, -x)]
    if name == "clamp":
        return [-jnp.maximum(-jnp.maximum(arguments[1], x), -arguments[2])]
    if name == "reduce_max" and x.size:
        last = tuple(range(-len(params["axes"]), 0))
        moved = jnp.moveaxis(x, params["axes"], last)
        return [_largest(moved.reshape(*moved.shape[: x.ndim - len(last)], -1))]
    if name == "reduce_window_max" and (pooled := _pooled(x, params)) is not None:
        return [pooled]
    return programs.bind(equation, arguments)


def _largest(x: Array) -> Array:
    """Over the last axis, by halves. The middle one of an odd number meets itself."""
    while (count := x.shape[-1]) > 1:
        x = jnp.maximum(x[..., : (count + 1) // 2], x[..., count // 2 :])
    return x[..., 0]


def _pooled(x: Array, params: dict[str, Any]) -> Array | None:
    windows, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    plain = set(params["base_dilation"]) | set(params["window_dilation"]) == {1}
    if not plain or any(
        not 0 <= pad < size for pads, size in zip(padding, windows, strict=True) for pad in pads
    ):
        return None
    # A window that overhangs holds the edge too, so repeating the edge changes no maximum.
    x = jnp.pad(x, padding, mode="edge")
    taps = [
        lax.slice(
            x,
            start,
            [length - size + 1 + first for length, size, first in zip(x.shape, windows, start, strict=True)],
            strides,
        )
        for start in itertools.product(*map(range, windows))
    ]
    return _largest(jnp.concatenate([tap[..., None] for tap in taps], axis=-1))
