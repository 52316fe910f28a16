"""3x3 convolutions of stride 1 by Winograd's minimal filtering, F(4x4, 3x3) (Lavin and Gray, 2016).

A tile of 4x4 outputs takes 36 products per pair of channels, where the direct form takes 144. That pays
for transforming the tiles, in all but the narrowest layers. The weights are transformed once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jostle.engine.optimise.layers.axes import Axis, padded

_TILE, _SPAN = 4, 6
# The transforms of the input, the output and the weights, for interpolation at 0, 1, -1, 2, -2 and infinity.
_SPREAD = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_GATHER = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_WEIGHTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_LEAST_CHANNELS = 16
# Tiles that overhang a small image waste work. Nothing is gained if they cover this many times its pixels.
_MOST_OVERHANG = 2.0
# A layer's two transformed kernels take eight times its memory. Narrow layers get this budget first.
_MOST_BYTES = 2**32
# From this width on, Eigen's batched matmul beats YNNPACK's, which packs the weights anew for every call.
_WIDE = 128
_NO_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}


def choose_layers(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Returns the convolutions that this method speeds up. The choice does not depend on the batch size."""
    layers = sorted(filter(_gains, equations), key=lambda layer: math.prod(_channels(layer)))
    sizes = itertools.accumulate(8 * _SPAN**2 * math.prod(_channels(layer)) for layer in layers)
    return [layer for layer, size in zip(layers, sizes, strict=True) if size <= _MOST_BYTES]


def compiler_options(layers: Sequence[JaxprEqn]) -> dict[str, Any]:
    """Returns the XLA options that suit a model with these layers."""
    return _NO_YNNPACK if any(min(_channels(layer)) >= _WIDE for layer in layers) and _has_ynnpack() else {}


@functools.cache
def _has_ynnpack() -> bool:
    try:
        jax.jit(jnp.negative, compiler_options=_NO_YNNPACK).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:  # XLA may drop an experimental option at any release.
        return False
    return True


def _channels(layer: JaxprEqn) -> list[int]:
    kernel: Any = layer.invars[1]
    return [kernel.aval.shape[axis] for axis in layer.params["dimension_numbers"].rhs_spec[:2]]


def _gains(equation: JaxprEqn) -> bool:
    if equation.primitive is not lax.conv_general_dilated_p:
        return False
    arrays: list[Any] = [*equation.invars, *equation.outvars]
    (_, kernel, y), params, numbers = arrays, equation.params, equation.params["dimension_numbers"]
    taps = [kernel.aval.shape[axis] for axis in numbers.rhs_spec[2:]]
    sides = [y.aval.shape[axis] for axis in numbers.out_spec[2:]]
    return (
        (taps, list(params["window_strides"]), params["feature_group_count"]) == ([3, 3], [1, 1], 1)
        and min(_channels(equation)) >= _LEAST_CHANNELS
        and math.prod(side + -side % _TILE for side in sides) <= _MOST_OVERHANG * math.prod(sides)
    )


class Winograd(NamedTuple):
    """A 3x3 convolution. `run` takes an NHWC batch and what `kernel` makes of the HWIO weights."""

    rows: Axis
    columns: Axis

    def kernel(self, weights: np.ndarray) -> np.ndarray:
        # Columns first, as `run` stacks them.
        flat = weights.swapaxes(0, 1).reshape(9, -1)
        transformed: np.ndarray = np.kron(_WEIGHTS, _WEIGHTS).astype(weights.dtype) @ flat
        return transformed.reshape(_SPAN**2, *weights.shape[2:])

    # Jitted so that a network's many equal layers are traced once.
    @functools.partial(jax.jit, static_argnums=0)
    def run(self, x: Array, kernel: Array) -> Array:
        rows, columns = (math.ceil(axis.outputs / _TILE) for axis in self)
        batch, _, _, channels = x.shape
        # With the batch beside the channels, the sums run over long rows even in a narrow layer.
        x = x.transpose(1, 2, 0, 3)
        x = padded(padded(x, 1, self.columns.pad, _TILE * columns + 2), 0, self.rows.pad, _TILE * rows + 2)
        spread = _combine(_SPREAD, _taps(x.reshape(*x.shape[:2], -1), 0, rows), 0)
        spread = _combine(_SPREAD, _taps(spread, 2, columns), 0)
        products = (spread.reshape(_SPAN**2, -1, channels) @ kernel).reshape(_SPAN, _SPAN, rows, columns, -1)
        y = _combine(_GATHER, list(_combine(_GATHER, list(products), 3)), 1)
        y = y.reshape(_TILE * rows, _TILE * columns, batch, -1)
        return y[: self.rows.outputs, : self.columns.outputs].transpose(2, 0, 1, 3)


def _taps(x: Array, axis: int, tiles: int) -> list[Array]:
    """The first value of every tile along `axis`, the second, and so on."""
    return [lax.slice_in_dim(x, tap, tap + _TILE * (tiles - 1) + 1, _TILE, axis) for tap in range(_SPAN)]


def _combine(matrix: Sequence[Sequence[int]], parts: Sequence[Array], axis: int) -> Array:
    """Multiplies by a small matrix as sums of whole arrays, which is faster than a matmul of that shape."""
    sums = [
        functools.reduce(jnp.add, [factor * part for factor, part in zip(row, parts, strict=True) if factor])
        for row in matrix
    ]
    return jnp.stack(sums, axis)
