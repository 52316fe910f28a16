"""Finds the activation functions in a traced program, by what they compute and not by their names.

An activation is a run of elementwise operations on one array that has a kink or saturates. That covers ReLU
and its kin, `clip`, `abs`, SiLU and GELU, whatever library they come from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jostle.engine.core import jax_compat, jaxprs

_AFFINE = {"add", "sub", "mul", "div", "neg", "convert_element_type", "broadcast_in_dim"}
_BENDS = {"max", "min", "clamp", "abs", "gt", "ge", "lt", "le", "logistic", "tanh", "erf", "erfc"}
_OTHERS = {"select_n", "eq", "ne", "and", "or", "not", "exp", "expm1", "log1p", "square", "integer_pow"}
_CALLS = {"jit", "custom_jvp_call"}


class Activation(NamedTuple):
    """The `equations` that compute the variable `output` from `input` and from constants."""

    input: Any
    output: Any
    equations: Sequence[JaxprEqn]


def find_activations(jaxpr: Jaxpr) -> list[Activation]:
    """Returns the activations that depend on the first input of a program with no nested `jit`, in order.

    Those inside a loop, a conditional or a user's custom derivative are not found.
    """
    varying = jaxprs.dependents(jaxpr, jaxpr.invars[:1])
    chains: dict[Any, Activation] = {}
    read_elsewhere = set(jaxprs.variables(jaxpr.outvars))

    def operands(equation: JaxprEqn) -> list[Any]:
        return [name for name in jaxprs.variables(equation.invars) if name in varying]

    for equation in jaxpr.eqns:
        parts = [chains.get(name, Activation(name, name, ())) for name in operands(equation)]
        sources, output = {part.input for part in parts}, next(iter(equation.outvars), None)
        if len(sources) == 1 and _is_elementwise(equation) and _same_shape(output, parts[0].input):
            # Each part lists its equations in an order that can be run, so their first occurrences do too.
            earlier = dict.fromkeys(each for part in parts for each in part.equations)
            chains[output] = Activation(parts[0].input, output, [*earlier, equation])
        else:
            read_elsewhere.update(part.output for part in parts)

    def is_affine(equation: JaxprEqn) -> bool:
        return equation.primitive.name in _AFFINE and len(operands(equation)) == 1 and _is_float(equation)

    def trimmed(chain: Activation) -> Activation:
        """Leaves out the scaling before and after, which the search may fold into a convolution."""
        source, (first, *rest) = chain.input, chain.equations
        while is_affine(first) and not any(source in operands(each) for each in rest):
            source, (first, *rest) = first.outvars[0], rest
        while rest and is_affine(rest[-1]) and _is_float([first, *rest][-2]):
            rest.pop()
        return Activation(source, [first, *rest][-1].outvars[0], [first, *rest])

    ends = (chain for name, chain in chains.items() if name in read_elsewhere)
    bent = (trimmed(chain) for chain in ends if any(_names(each) & _BENDS for each in chain.equations))
    return list({each.output: each for each in bent if _has_slope(each)}.values())


def _has_slope(activation: Activation) -> bool:
    """Whether float32 values lead from the input to the output. A bare step has none, and is left to BPDA."""
    sloped = {activation.input} if activation.input.aval.dtype == jnp.float32 else set()
    for equation in activation.equations:
        if _is_float(equation) and sloped.intersection(jaxprs.variables(equation.invars)):
            sloped.update(equation.outvars)
    return activation.output in sloped


def _names(equation: JaxprEqn) -> set[str]:
    """Returns the names of an equation's operation, and of all those inside it."""
    inner = (each for body in jaxprs_in_params(equation.params) for each in jaxprs.equations(body))
    return {each.primitive.name for each in (equation, *inner)}


def _is_elementwise(equation: JaxprEqn) -> bool:
    known = _names(equation) <= _AFFINE | _BENDS | _OTHERS | _CALLS
    return known and len(equation.outvars) == 1 and not jax_compat.has_custom_derivative(equation)


def _same_shape(one: Any, other: Any) -> bool:
    return bool(one.aval.shape == other.aval.shape)


def _is_float(equation: JaxprEqn) -> bool:
    return bool(jaxprs.avals(equation.outvars)[0].dtype == jnp.float32)
