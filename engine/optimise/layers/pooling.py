"""Max pooling with a backward pass that is plain arithmetic.

XLA's own backward pass is a scatter, which on CPU can cost more than the convolutions around it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_WINDOW = 16


def is_supported(params: dict[str, Any]) -> bool:
    """Whether a `reduce_window_max` with these parameters can be rewritten."""
    dilated = set(params["base_dilation"]) | set(params["window_dilation"]) != {1}
    return not dilated and math.prod(params["window_dimensions"]) <= _MAX_WINDOW


def rewrite(
    params: dict[str, Any], x_shape: tuple[int, ...], counts: tuple[int, ...]
) -> Callable[[Array], Array]:
    """Returns the same pooling, with output shape `counts`. The first of equal maxima gets the gradient.

    Each axis is cut into tiles of one stride. A window covers parts of one or more neighbouring tiles.
    """
    window, strides = params["window_dimensions"], params["window_strides"]
    spans = [math.ceil(side / stride) for side, stride in zip(window, strides, strict=True)]
    tiled = [(count + span - 1, stride) for count, span, stride in zip(counts, spans, strides, strict=True)]
    covered = [tiles * stride for tiles, stride in tiled]
    edges = zip(params["padding"], x_shape, covered, strict=True)
    padding = [(before, size - side - before, 0) for (before, _), side, size in edges]
    offsets = list(itertools.product(*map(range, window)))

    def forward(x: Array) -> tuple[Array, Array]:
        tiles = x.reshape(sum(tiled, ()))

        def member(offset: tuple[int, ...]) -> Array:
            indices = zip(map(divmod, offset, strides), counts, strict=True)
            return tiles[sum(((slice(tile, tile + count), spot) for (tile, spot), count in indices), ())]

        members = list(map(member, offsets))
        largest = functools.reduce(jnp.maximum, members)
        winner = jnp.zeros(counts, jnp.int32)
        for number, values in reversed(list(enumerate(members))):
            winner = jnp.where(values == largest, number, winner)
        return largest, winner

    def backward(winner: Array, cotangent: Array) -> tuple[Array]:
        spread, parts = [size for count in counts for size in (count, 1)], []
        numbers = np.full(np.multiply(spans, strides), -1, np.int32)
        numbers[tuple(map(slice, window))] = np.arange(len(offsets)).reshape(window)
        numbers = numbers.reshape(sum(zip(spans, strides, strict=True), ()))
        for tile in itertools.product(*map(range, spans)):
            here = numbers[sum(((slice(shift, shift + 1), slice(None)) for shift in tile), ())]
            part = jnp.where(winner.reshape(spread) == here, cotangent.reshape(spread), 0)
            room = [((shift, span - 1 - shift), (0, 0)) for shift, span in zip(tile, spans, strict=True)]
            parts.append(jnp.pad(part, sum(room, ())))
        return (functools.reduce(jnp.add, parts).reshape(covered),)

    @jax.custom_vjp
    def pool(x: Array) -> Array:
        return forward(x)[0]

    pool.defvjp(forward, backward)
    return lambda x: pool(lax.pad(x, x.dtype.type(-np.inf), padding))
