"""Evaluates, inspects and rewrites jaxprs, the programs that JAX traces from a model.

`run` is jostle's one evaluator. It takes a rule that says how to compute each equation, which is how BPDA,
bound propagation and the rewrites for speed each reinterpret a model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from jostle.engine.core import jax_compat

Rule = Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]]
"""Computes the results of an equation from the values of its arguments."""
MATMULS = (primitives.conv_general_dilated_p, primitives.dot_general_p)


def bind(equation: JaxprEqn, arguments: Sequence[Any], **changes: Any) -> list[Any]:
    """The default rule: computes an equation as JAX would, after any `changes` to its parameters."""
    results = jax_compat.bind(equation, arguments, {**equation.params, **changes})
    return list(results) if equation.primitive.multiple_results else [results]


def run(
    program: ClosedJaxpr, arguments: Sequence[Any], rule: Rule = bind, outputs: Sequence[Any] = ()
) -> list[Any]:
    """Evaluates a program, and returns its results or, if they are given, the variables `outputs`."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))
    return run_equations(jaxpr.eqns, values, outputs or jaxpr.outvars, rule)


def run_equations(
    equations: Iterable[JaxprEqn], values: dict[Any, Any], outputs: Sequence[Any], rule: Rule = bind
) -> list[Any]:
    """Evaluates equations in order, and returns the values of the variables `outputs`.

    Args:
        equations: A program or a part of one. `rule` sees the equations inside a nested `jit`, not the call.
        values: The value of each variable that the equations read but do not compute. Results are added.
        outputs: Variables or literals.
        rule: Computes one equation.
    """

    def read(names: Iterable[Any]) -> list[Any]:
        return [name.val if isinstance(name, Literal) else values[name] for name in names]

    for equation in equations:
        given = read(equation.invars)
        nested = equation.primitive is primitives.jit_p
        results = run(equation.params["jaxpr"], given, rule) if nested else rule(equation, given)
        values.update(zip(equation.outvars, results, strict=True))
    return read(outputs)


def replacing(target: JaxprEqn, change: Callable[[Any], Any], rule: Rule = bind) -> Rule:
    """Returns `rule`, except that the first result of the equation `target` is passed through `change`."""

    def changed(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
        results = rule(equation, arguments)
        return [change(results[0]), *results[1:]] if equation is target else results

    return changed


def retrace(program: ClosedJaxpr, function: Callable[..., Any]) -> ClosedJaxpr:
    """Traces `function` on the arguments that `program` takes."""
    traced: ClosedJaxpr = jax.make_jaxpr(function)(*program.in_avals)
    return traced


def flatten(program: ClosedJaxpr, rule: Rule = bind) -> ClosedJaxpr:
    """Traces the program as `rule` evaluates it. The result has no nested `jit`."""
    return retrace(program, lambda *arguments: run(program, arguments, rule))


def without_checkpoints(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """The rule that computes what `jax.checkpoint` wraps in its place."""
    if equation.primitive is not primitives.remat_p:
        return bind(equation, arguments)
    return run(ClosedJaxpr(equation.params["jaxpr"], ()), arguments, without_checkpoints)


def bind_bodies(
    equation: JaxprEqn, arguments: Sequence[Any], change: Callable[[ClosedJaxpr], ClosedJaxpr]
) -> list[Any]:
    """Computes a loop or a conditional, with `change` applied to each program inside it."""
    names = [name for name in ("jaxpr", "branches", "cond_jaxpr", "body_jaxpr") if name in equation.params]
    bodies = {name: jax.tree.map(change, equation.params[name]) for name in names}
    return bind(equation, arguments, **bodies)


def rematerialised(program: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a loop body that is recomputed in the backward pass, so that only the carry is stored."""
    return retrace(program, jax.checkpoint(lambda *arguments: run(program, arguments), prevent_cse=False))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def inner_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yields the arrays that nested programs close over, and those that are literals in equations."""
    for equation in equations(jaxpr):
        names: list[Any] = list(equation.invars)
        yield from (name.val for name in names if isinstance(name, Literal) and jax.numpy.ndim(name.val))
        for value in equation.params.values():
            for body in value if isinstance(value, tuple | list) else [value]:
                yield from body.consts if isinstance(body, ClosedJaxpr) else ()


def avals(names: Iterable[Any]) -> list[Any]:
    """Returns the shape and type of each variable or literal."""
    return [name.aval for name in names]


def result_sizes(jaxpr: Jaxpr) -> list[int]:
    """Returns the number of values in each result of every equation, at any depth."""
    return [aval.size for equation in equations(jaxpr) for aval in avals(equation.outvars)]


def variables(names: Iterable[Any]) -> list[Any]:
    """Returns those of `names` that are variables, not literals."""
    return [name for name in names if not isinstance(name, Literal)]


def dependents(jaxpr: Jaxpr, sources: Iterable[Any]) -> set[Any]:
    """Returns `sources` and the variables that are computed from them."""
    found = set(sources)
    for equation in jaxpr.eqns:
        if found.intersection(variables(equation.invars)):
            found.update(equation.outvars)
    return found


def needed(jaxpr: Jaxpr) -> list[int]:
    """Returns the positions of the equations that the first output depends on, in order."""
    wanted, positions = set(variables(jaxpr.outvars[:1])), []
    for position, equation in reversed(list(enumerate(jaxpr.eqns))):
        if wanted.intersection(equation.outvars):
            wanted.update(variables(equation.invars))
            positions.append(position)
    return positions[::-1]


def path(jaxpr: Jaxpr) -> list[int]:
    """Returns the positions of the equations that lead from the first input to the first output."""
    from_input = dependents(jaxpr, jaxpr.invars[:1])
    return [position for position in needed(jaxpr) if from_input.intersection(jaxpr.eqns[position].outvars)]


def layers(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Returns the convolutions and matrix products on the `path`."""
    return [jaxpr.eqns[position] for position in path(jaxpr) if jaxpr.eqns[position].primitive in MATMULS]


def cuts(jaxpr: Jaxpr) -> list[int]:
    """Returns the positions on the `path` where all the flow from input to output passes through one array.

    That array is the first result of the equation. A program can be cut there into a front and a back.
    """
    positions = path(jaxpr)
    last_use = {name: position for position in positions for name in variables(jaxpr.eqns[position].invars)}
    last_use.update(dict.fromkeys(variables(jaxpr.outvars[:1]), len(jaxpr.eqns)))
    pending, found = set(jaxpr.invars[:1]), []
    for position in positions:
        outputs = jaxpr.eqns[position].outvars
        pending = {name for name in (*pending, *outputs) if last_use.get(name, 0) > position}
        if pending == {outputs[0]}:
            found.append(position)
    return found
