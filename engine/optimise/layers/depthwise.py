"""Depthwise convolutions, which have one filter per channel, as sums of shifted images.

XLA's CPU back end runs them one channel at a time, which takes twenty times as long.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jostle.engine.optimise.layers.axes import Axis, padded


class Depthwise(NamedTuple):
    """A depthwise convolution. `run` takes an NHWC batch and what `kernel` makes of the HWIO weights."""

    rows: Axis
    columns: Axis

    def kernel(self, weights: np.ndarray) -> np.ndarray:
        return weights.reshape(*weights.shape[:2], -1)

    @functools.partial(jax.jit, static_argnums=0)
    def run(self, x: Array, kernel: Array) -> Array:
        rows, columns = self
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *((0, 0, axis.dilation - 1) for axis in self), (0, 0, 0)])
        for number, axis in ((2, columns), (1, rows)):
            x = padded(x, number, axis.pad, (axis.outputs - 1) * axis.stride + axis.taps)

        def shifted(row: int, column: int) -> Array:
            bottom = row + (rows.outputs - 1) * rows.stride + 1
            right = column + (columns.outputs - 1) * columns.stride + 1
            part = lax.slice_in_dim(x, row, bottom, rows.stride, 1)
            return lax.slice_in_dim(part, column, right, columns.stride, 2)

        taps = itertools.product(range(rows.taps), range(columns.taps))
        return functools.reduce(jnp.add, [shifted(*tap) * kernel[tap] for tap in taps])
