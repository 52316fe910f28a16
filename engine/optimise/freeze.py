"""Turns a traced model into a faster one with the same values, for attacks to run.

Whatever depends on the weights alone is computed once, and per-channel scales are folded into convolutions.
On a CPU, convolutions and max pooling are replaced by equivalents with faster input gradients, and on a GPU
so are convolutions with few channels. The rewrites work on the traced program, so they apply to any JAX
model. Operations inside control flow or custom derivative rules are left as they are, except that large loops
are rematerialised.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from jostle.engine.core import jax_compat, jaxprs
from jostle.engine.core.classifier import Trace
from jostle.engine.core.jaxprs import Rule
from jostle.engine.core.outputs import Outputs
from jostle.engine.optimise import compiling, folding
from jostle.engine.optimise.layers import convolution, pooling, winograd

# A loop that would store more values than this for the backward pass recomputes them instead.
_LOOP_VALUES = 2**25


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """A model with fixed weights, prepared for one batch size.

    Attributes:
        apply: `apply(weights, x, key_data)` gives the outputs of a batch. A fourth argument, `wrap(rule,
            values)`, may change the rule that computes each equation, given the variables' values so far.
        weights: The arrays that `apply` reads, on the device.
        compiler_options: XLA options that suit this model.
        program: The program before it was rewritten, whose activations are all still there; or None if
            `apply` ignores `wrap`.
    """

    apply: Callable[..., Outputs]
    weights: list[Any]
    compiler_options: dict[str, Any]
    program: ClosedJaxpr | None = None

    def forward(self, x: np.ndarray, key_data: np.ndarray) -> np.ndarray:
        """Returns the logits of one batch. Each call compiles again, so this is only for checks."""
        options = self.compiler_options | compiling.options(jax.default_backend(), once=True)
        program = jax.jit(lambda *given: self.apply(*given).logits, compiler_options=options)
        return np.asarray(program(self.weights, x, key_data))


def as_given(trace: Trace) -> Frozen:
    """Returns a traced model with nothing rewritten, for when the rewritten one gives other logits.

    It runs on JAX's own evaluator, so that it shares no code with the rewrites.
    """

    def apply(weights: list[Any], x: Array, key_data: Array, wrap: None = None) -> Outputs:
        return trace.unflatten(jax_compat.eval_jaxpr(trace.program.jaxpr, weights, x, key_data))

    return Frozen(apply, jax.device_put(list(trace.program.consts)), {})


def freeze(trace: Trace, *, platform: str, bfloat16: bool = False) -> Frozen:
    """Rewrites a traced model for many input gradients on a "cpu", "gpu" or "tpu".

    With `bfloat16`, all convolutions and matrix products but the first and the last run in that type, and so
    do the sums of residual blocks.
    """
    flat = trace.flat
    known, equations = _fold_constants(flat)
    equations = folding.fold_scales(equations, flat.jaxpr.outvars, known)
    winograd_layers = winograd.choose_layers(equations) if platform == "cpu" else []
    outer = _outer_matmuls(equations)
    rounded = _fit_for_bfloat16(equations, outer, known) if bfloat16 else set()
    rules: dict[JaxprEqn, Rule] = {}
    for equation in equations:
        precise = _at_full_precision(equation, platform) if equation in outer else equation
        faster, rule = _rewrite(precise, known, platform, equation in rounded, equation in winograd_layers)
        rules[faster] = rule
    read = dict.fromkeys(_variables_read(rules, flat.jaxpr.outvars))
    weight_names = [name for name in read if name in known]
    inputs, outputs = [*weight_names, *flat.jaxpr.invars], flat.jaxpr.outvars

    def rewritten(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
        return rules[equation](equation, arguments)

    def apply(weights: list[Any], x: Array, key_data: Array, wrap: Any = None) -> Outputs:
        values = dict(zip(inputs, [*weights, x, key_data], strict=True))
        rule = wrap(rewritten, values) if wrap else rewritten
        return trace.unflatten(jaxprs.run_equations(rules, values, outputs, rule))

    weights = [jax.device_put(known.pop(name)) for name in weight_names]
    return Frozen(apply, weights, winograd.compiler_options(winograd_layers), flat)


def _at_full_precision(equation: JaxprEqn, platform: str) -> JaxprEqn:
    """Returns a first or last layer at the highest precision that is not many times slower than the rest."""
    is_reduced = lax.Precision.HIGHEST not in jax.tree.leaves(equation.params["precision"])
    # A GPU's matrix units round little in TF32, and are many times faster than its other arithmetic.
    in_tf32 = is_reduced and platform == "gpu" and equation.primitive is lax.conv_general_dilated_p
    precision = lax.Precision.HIGH if in_tf32 else lax.Precision.HIGHEST
    precise: JaxprEqn = equation.replace(params={**equation.params, "precision": (precision,) * 2})
    return precise


def _fit_for_bfloat16(
    equations: list[JaxprEqn], outer: set[JaxprEqn], known: dict[Any, Any]
) -> set[JaxprEqn]:
    """Returns the inner layers, and the residual sums that come after an inner convolution."""
    fit, past_first_layer = set(), False
    for equation in equations:
        if equation.primitive in jaxprs.MATMULS and equation not in outer:
            fit.add(equation)
            past_first_layer |= equation.primitive is lax.conv_general_dilated_p
        elif equation.primitive is lax.add_p and past_first_layer and _is_residual_sum(equation, known):
            fit.add(equation)
    return fit


def _is_residual_sum(equation: JaxprEqn, known: dict[Any, Any]) -> bool:
    """Whether an addition is of two whole feature maps. Storing those is a tenth of a wide network's time."""
    terms = [name for name in jaxprs.variables(equation.invars) if name not in known]
    return len(terms) == 2 and terms[0].aval.shape == terms[1].aval.shape and terms[0].aval.ndim == 4


def _fold_constants(program: ClosedJaxpr) -> tuple[dict[Any, Any], list[JaxprEqn]]:
    """Computes what depends on the weights alone. Returns those values, and the equations that are left."""
    jaxpr = program.jaxpr
    constant, folded, left = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        inputs, outputs = jaxprs.variables(equation.invars), equation.outvars
        is_constant = inputs and constant.issuperset(inputs) and not equation.effects
        # A broadcast is free inside a fused loop, but would cost memory traffic as a stored array.
        if is_constant and _size(outputs) <= _size(inputs):
            constant.update(outputs)
            folded.append(equation)
        else:
            left.append(equation)
    known = dict(zip(jaxpr.constvars, program.consts, strict=True))
    read = set(_variables_read(left, jaxpr.outvars))
    wanted = [name for equation in folded for name in equation.outvars if name in read]

    def compute(consts: list[Any]) -> list[Any]:
        return jaxprs.run_equations(folded, dict(zip(jaxpr.constvars, consts, strict=True)), wanted)

    if wanted:
        known.update(zip(wanted, jax.jit(compute)(program.consts), strict=True))
    return known, left


def _variables_read(equations: Iterable[JaxprEqn], outputs: Sequence[Any]) -> list[Any]:
    return jaxprs.variables([*(name for equation in equations for name in equation.invars), *outputs])


def _size(names: Sequence[Any]) -> int:
    return sum(aval.size for aval in jaxprs.avals(names))


def _outer_matmuls(equations: list[JaxprEqn]) -> set[JaxprEqn]:
    """Returns the convolutions and matrix products that have no other before them, or none after them.

    They keep full precision. In bfloat16, a pixel's resolution is about a typical epsilon, and a logit's is
    too coarse to show a small margin.
    """
    outer: set[JaxprEqn] = set()
    for ordered, reads, writes in ((equations, "invars", "outvars"), (equations[::-1], "outvars", "invars")):
        beyond: set[Any] = set()
        for equation in ordered:
            inner = not beyond.isdisjoint(jaxprs.variables(getattr(equation, reads)))
            bodies = (each for body in jaxprs_in_params(equation.params) for each in jaxprs.equations(body))
            if inner or any(each.primitive in jaxprs.MATMULS for each in (equation, *bodies)):
                beyond.update(jaxprs.variables(getattr(equation, writes)))
            if equation.primitive in jaxprs.MATMULS and not inner:
                outer.add(equation)
    return outer


def _rewrite(
    equation: JaxprEqn, known: dict[Any, Any], platform: str, bfloat16: bool, by_winograd: bool
) -> tuple[JaxprEqn, Rule]:
    """Returns an equation with the arguments that its faster form reads, and the rule that computes it.

    Any new weights are added to `known`.
    """
    primitive, params = equation.primitive, equation.params
    if primitive is lax.scan_p:
        stored = params["length"] * sum(jaxprs.result_sizes(params["jaxpr"].jaxpr))
        rematerialise = functools.partial(jaxprs.bind_bodies, change=jaxprs.rematerialised)
        return equation, rematerialise if stored > _LOOP_VALUES else jaxprs.bind
    avals = jaxprs.avals([*equation.invars, *equation.outvars])
    if any(getattr(aval, "dtype", None) != jnp.float32 for aval in avals):
        return equation, jaxprs.bind
    if platform == "cpu" and primitive is lax.reduce_window_max_p and pooling.is_supported(params):
        return equation, _calling(pooling.rewrite(params, avals[0].shape, avals[1].shape))
    weights = [None if isinstance(name, Literal) else known.get(name) for name in equation.invars]
    is_layer = primitive is lax.conv_general_dilated_p and weights[1] is not None
    if is_layer and platform != "cpu":
        is_layer = platform == "gpu" and convolution.has_few_channels(params, avals[1].shape)
    if is_layer and convolution.is_supported(params, avals[1].shape):
        kernel, tiled = np.asarray(weights[1]), by_winograd and not bfloat16
        precision = None if platform == "cpu" or bfloat16 else params["precision"]
        function, kernels = convolution.rewrite(
            params, avals[0].shape, avals[2].shape, kernel, tiled, precision
        )
        kernels = [each.astype(jnp.bfloat16) for each in kernels] if bfloat16 else kernels
        inputs = [equation.invars[0], *(folding.add_weight(known, each) for each in kernels)]
        rule = _calling(function)
    elif bfloat16 and primitive in jaxprs.MATMULS:
        # Weights are rounded once here, and not at every step of an attack.
        inputs = [
            name if weight is None else folding.add_weight(known, np.asarray(weight).astype(jnp.bfloat16))
            for name, weight in zip(equation.invars, weights, strict=True)
        ]
        rule = functools.partial(jaxprs.bind, precision=None, preferred_element_type=None)
    elif bfloat16 and primitive is lax.add_p:
        return equation, _in_bfloat16(jaxprs.bind)
    else:
        return equation, jaxprs.bind
    return equation.replace(invars=inputs), _in_bfloat16(rule) if bfloat16 else rule


def _calling(function: Callable[..., Array]) -> Rule:
    return lambda equation, arguments: [function(*arguments)]


def _in_bfloat16(rule: Rule) -> Rule:
    def rounded(equation: JaxprEqn, arguments: Sequence[Any]) -> list[Array]:
        (result,) = rule(equation, [jnp.asarray(each, jnp.bfloat16) for each in arguments])
        return [result.astype(jnp.float32)]

    return rounded
