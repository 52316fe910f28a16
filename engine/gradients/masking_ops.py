"""Finds the operations between a model's input and output that are known to mask gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jostle.engine.core import jax_compat, jaxprs
from jostle.engine.core.findings import Finding, listed
from jostle.engine.gradients.bpda import is_bpda

_NAMES = {
    **dict.fromkeys(("round", "floor", "ceil", "rem"), "rounding"),
    **dict.fromkeys(("sort", "top_k", "argmax", "argmin", "SearchSorted"), "sorting"),
    **dict.fromkeys(("pure_callback", "io_callback"), "a host callback"),
    "sign": "a sign",
    "bitcast_convert_type": "a bit cast",
    "while": "a while loop",
    "scan": "a loop",
}
# Marks the result of a `max`, until something other than rearranging is done to it.
_MAXIMUM = "maximum"
Marks = frozenset[str] | None
"""The masking operations between the input and a value. None, or a constant, if there is no path."""


def find_masking_ops(jaxpr: Jaxpr, outputs: int) -> list[str]:
    """Names the masking operations between the first input and the first `outputs` outputs."""
    marks = _follow(jaxpr, [frozenset(), *[None] * (len(jaxpr.invars) - 1)])[:outputs]
    return sorted((_union(marks) or frozenset()) - {_MAXIMUM})


def _follow(jaxpr: Jaxpr, given: Sequence[Marks]) -> list[Any]:
    """Evaluates a program on marks in place of arrays."""
    marks = dict.fromkeys(jaxpr.constvars) | dict(zip(jaxpr.invars, given, strict=True))
    return jaxprs.run_equations(jaxpr.eqns, marks, jaxpr.outvars, _after)


def _after(equation: JaxprEqn, given: Sequence[Marks]) -> Sequence[Marks]:
    """The rule that gives the marks of an equation's results."""
    before = _union(given)
    if before is None:
        return [None] * len(equation.outvars)
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if is_bpda(equation):
        return given[1:]
    if name == "remat2":
        return _follow(inner[0], given)
    marks = set(before)
    if jax_compat.has_custom_derivative(equation):
        marks.add("a custom derivative")
    elif "call_jaxpr" not in equation.params:
        for body in inner:
            marks.update(_union(_follow(body, [frozenset()] * len(body.invars))) or ())
    marks.update(_own(equation, given, marks))
    if name not in ("max", "select_n", "broadcast_in_dim", "reshape", "squeeze", "transpose"):
        marks.discard(_MAXIMUM)
    return [frozenset(marks | ({_MAXIMUM} if name == "reduce_max" else set()))] * len(equation.outvars)


def _own(equation: JaxprEqn, given: Sequence[Marks], marks: set[str]) -> list[str]:
    """Returns the mark that an equation adds, if it is itself an operation that masks gradients."""
    name = jax_compat.operation_name(equation)
    if name == "convert_element_type":
        source, target = (aval.dtype for aval in jaxprs.avals([equation.invars[0], *equation.outvars]))
        if jnp.issubdtype(source, jnp.floating):
            return [] if jnp.issubdtype(target, jnp.floating) else ["an integer cast"]
        return ["a comparison"] if source == jnp.bool_ else []
    if name == "stop_gradient":
        # Every softmax stops the gradient of its largest entry, which changes nothing.
        return [] if _MAXIMUM in marks else ["stop_gradient"]
    if name == "select_n":
        # A choice between functions of the input, as in a leaky ReLU, keeps its gradient.
        return ["a comparison"] if _union(given[1:]) is None else []
    return [_NAMES[name]] if name in _NAMES else []


def _union(marks: Sequence[Marks]) -> Marks:
    present = [mark for mark in marks if isinstance(mark, frozenset)]
    return frozenset().union(*present) if present else None


def about_masking_ops(masking_ops: Sequence[str]) -> Iterator[Finding]:
    """Warns of operations that may have misled a non-adaptive attack. A loop seldom does, and is left out."""
    if named := [name for name in masking_ops if name != "a loop"]:
        message = f"the model contains {listed(named)}, which may mask its gradient from this attack"
        yield Finding("suspect_operations", "warn", message, "compare with the adaptive attack, auto")
