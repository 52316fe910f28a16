"""2-D convolutions with frozen weights, in the one form that XLA's CPU back end runs fast.

That form is NHWC with an HWIO kernel, no dilation, and enough output channels to fill the vector
registers. The input gradient of a convolution is not in that form, and neither is a layer with few
channels. Both get there by computing a block of neighbouring output pixels as the channels of one
convolution, with a larger kernel that is built once. On a GPU, cuDNN needs the same for layers with few
channels: without it, the input gradient of a vision transformer's first layer takes six times as long as all
the rest of the model.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jostle.engine.optimise.layers.axes import Axis
from jostle.engine.optimise.layers.depthwise import Depthwise
from jostle.engine.optimise.layers.winograd import Winograd

_LAYOUT = ("NHWC", "HWIO", "NHWC")
# Output channels are computed in groups of this many, whether or not they are all wanted.
_CHANNEL_TILE = 32
# Per-pixel overhead, and the cost of copying one element, in multiply-adds.
_PIXEL_OVERHEAD = 16
_COPY_COST = 8
# The most outputs along one axis that are computed as a block.
_MAX_BLOCK = 8
# A layer with fewer input channels than this reads neighbouring pixels as further channels.
_FEW_INPUTS = 8
# Each tap of a depthwise kernel becomes code of its own, so a larger kernel would compile slowly.
_MAX_DEPTHWISE_TAPS = 81


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """An axis whose outputs are computed in blocks of `size`, starting `shift` before the first output."""

    axis: Axis
    size: int
    shift: int

    @property
    def count(self) -> int:
        return math.ceil((self.axis.outputs + self.shift) / self.size)

    @property
    def stride(self) -> int:
        return self.size * self.axis.stride // self.axis.dilation

    @property
    def taps(self) -> list[tuple[int, int, int]]:
        """(input offset, output within the block, tap of the original kernel) for every product."""
        axis = self.axis
        pairs = itertools.product(range(self.size), range(axis.taps))
        spots = [((output - self.shift) * axis.stride + tap - axis.pad, output, tap) for output, tap in pairs]
        return [
            (spot // axis.dilation, output, tap) for spot, output, tap in spots if spot % axis.dilation == 0
        ]

    @property
    def width(self) -> int:
        return max(self.taps)[0] - min(self.taps)[0] + 1

    @property
    def padding(self) -> tuple[int, int]:
        before = -min(self.taps)[0]
        return before, (self.count - 1) * self.stride + self.width - before - self.axis.inputs


class _Plan(NamedTuple):
    """A convolution that computes a block of output pixels as the channels of one larger pixel."""

    rows: _Blocks
    columns: _Blocks
    precision: Any = None

    def cost(self, inputs: int, outputs: int) -> float:
        """Estimates the multiply-adds for one image, given the numbers of input and output channels."""
        rows, columns, _ = self
        channels = rows.size * columns.size * outputs
        depth = rows.width * columns.width * inputs + _PIXEL_OVERHEAD
        copies = _COPY_COST * channels * (rows.size > 1 or columns.shift > 0)
        computed_channels = math.ceil(channels / _CHANNEL_TILE) * _CHANNEL_TILE
        return rows.count * columns.count * (depth * computed_channels + copies)

    def kernel(self, weights: np.ndarray) -> np.ndarray:
        """Builds the larger kernel that `run` takes from the layer's HWIO weights."""
        rows, columns, _ = self
        inputs, outputs = weights.shape[2:]
        shape = (rows.width, columns.width, inputs, rows.size, columns.size, outputs)
        kernel = np.zeros(shape, weights.dtype)
        top, left = rows.padding[0], columns.padding[0]
        for (row, i, tap_i), (column, j, tap_j) in itertools.product(rows.taps, columns.taps):
            kernel[row + top, column + left, :, i, j] = weights[tap_i, tap_j]
        fold = self._fold(inputs)
        kernel = np.pad(kernel, [(0, 0), (0, -columns.width % fold), *[(0, 0)] * 4])
        return kernel.reshape(rows.width, -1, fold * inputs, rows.size * columns.size * outputs)

    def run(self, x: Array, kernel: Array) -> Array:
        rows, columns, _ = self
        strides, padding = (rows.stride, columns.stride), [rows.padding, columns.padding]
        fold = self._fold(x.shape[-1])
        padding[1] = (padding[1][0], padding[1][1] + -columns.width % fold)
        # XLA's fast convolutions take no negative padding.
        if fold > 1 or np.min(padding) < 0:
            x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)])
            x = x.reshape(*x.shape[:2], -1, fold * x.shape[-1])
            strides, padding = (rows.stride, columns.stride // fold), [(0, 0), (0, 0)]
        y = lax.conv_general_dilated(
            x, kernel, strides, padding, dimension_numbers=_LAYOUT, precision=self.precision
        )
        y = y.reshape(len(x), rows.count, columns.count, rows.size, -1).swapaxes(2, 3)
        y = y.reshape(len(x), rows.count * rows.size, columns.count * columns.size, -1)
        return y[:, rows.shift :, columns.shift :][:, : rows.axis.outputs, : columns.axis.outputs]

    def _fold(self, inputs: int) -> int:
        """How many neighbouring pixels to read as one, so that a layer with few inputs gets longer rows."""
        return self.columns.stride if inputs < _FEW_INPUTS else 1


def _cheapest(rows: Axis, columns: Axis, inputs: int, outputs: int) -> _Plan:
    """Returns the block sizes and shifts with the lowest estimated cost."""

    def options(axis: Axis) -> list[_Blocks]:
        sizes = range(axis.dilation, max(_MAX_BLOCK, axis.dilation) + 1, axis.dilation)
        return [_Blocks(axis, size, shift) for size in sizes for shift in range(axis.dilation)]

    plans = itertools.starmap(_Plan, itertools.product(options(rows), options(columns)))
    return min(plans, key=lambda plan: plan.cost(inputs, outputs))


def is_supported(params: dict[str, Any], kernel_shape: tuple[int, ...]) -> bool:
    """Whether a `conv_general_dilated` with these parameters can be rewritten."""
    outputs, inputs = (kernel_shape[axis] for axis in params["dimension_numbers"].rhs_spec[:2])
    groups = params["feature_group_count"]
    depthwise = (groups, inputs) == (outputs, 1) and math.prod(kernel_shape) <= _MAX_DEPTHWISE_TAPS * groups
    plain = params["batch_group_count"] == 1 and (groups == 1 or depthwise)
    return plain and tuple(params["lhs_dilation"]) == tuple(params["rhs_dilation"]) == (1, 1)


def has_few_channels(params: dict[str, Any], kernel_shape: tuple[int, ...]) -> bool:
    """Whether a layer is too narrow for a GPU's matrix units as it stands."""
    channels = (kernel_shape[axis] for axis in params["dimension_numbers"].rhs_spec[:2])
    return bool(params["feature_group_count"] == 1 and min(channels) < _CHANNEL_TILE)


def rewrite(
    params: dict[str, Any],
    x_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    weights: np.ndarray,
    tiled: bool,
    precision: Any = None,
) -> tuple[Callable[..., Array], list[np.ndarray]]:
    """Rewrites one convolution with the fixed kernel `weights`, by Winograd's method if `tiled` is set.

    `precision` matters only on a GPU, which takes neither Winograd's method nor depthwise layers.

    Returns:
        A function of `(x, *kernels)` with the same values and input gradient, and its kernels.
    """
    numbers = params["dimension_numbers"]
    to_nhwc, from_nhwc = ((spec[0], *spec[2:], spec[1]) for spec in (numbers.lhs_spec, numbers.out_spec))
    weights = weights.transpose(*numbers.rhs_spec[2:], numbers.rhs_spec[1], numbers.rhs_spec[0])
    rows, columns = (
        Axis(x_shape[to_nhwc[i + 1]], y_shape[from_nhwc[i + 1]], weights.shape[i], stride, 1, padding[0])
        for i, (stride, padding) in enumerate(zip(params["window_strides"], params["padding"], strict=True))
    )

    def plan(rows: Axis, columns: Axis, inputs: int, outputs: int) -> _Plan | Winograd | Depthwise:
        if params["feature_group_count"] > 1:
            return Depthwise(rows, columns)
        if tiled:
            return Winograd(rows, columns)
        return _cheapest(rows, columns, inputs, outputs)._replace(precision=precision)

    inputs, outputs = weights.shape[2:]
    forward = plan(rows, columns, inputs, outputs)
    backward = plan(rows.transposed(), columns.transposed(), outputs, inputs)

    @jax.custom_vjp
    def convolve(x: Array, kernel: Array, flipped: Array) -> Array:
        return forward.run(x, kernel)

    convolve.defvjp(
        lambda x, kernel, flipped: (forward.run(x, kernel), flipped),
        lambda flipped, cotangent: (backward.run(cotangent, flipped), None, None),
    )

    def in_given_layout(x: Array, kernel: Array, flipped: Array) -> Array:
        return convolve(x.transpose(to_nhwc), kernel, flipped).transpose(np.argsort(from_nhwc).tolist())

    return in_given_layout, [forward.kernel(weights), backward.kernel(weights[::-1, ::-1].swapaxes(2, 3))]
