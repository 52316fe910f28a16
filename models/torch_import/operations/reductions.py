"""Sums, extremes and order statistics along dimensions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from jostle.models.torch_import.tensors import Operation, Tensor, along

Dims = int | Sequence[int] | None


def _reduction(function: Operation) -> Operation:
    def operation(x: Tensor, dims: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
        dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
        axes = tuple(sorted(map(x.axis, dims)))
        reduced = x.holding(function(x.array, axis=axes, keepdims=True, **options))
        return reduced if keepdim else reduced.without(axes)

    return operation


def _variance(x: Array, correction: float | None, **where: Any) -> Array:
    return jnp.var(x, correction=1 if correction is None else correction, **where)


def _norm(x: Array, order: float, **where: Any) -> Any:
    size = jnp.where(x == 0, 0, jnp.abs(x))
    if abs(order) == jnp.inf:
        return (jnp.max if order > 0 else jnp.min)(size, **where)
    if order in (0, 1):
        return jnp.sum(size if order else x != 0, **where)
    total = jnp.sum(x * x if order == 2 else size**order, **where)
    # PyTorch gives the zero vector a zero gradient, where the root alone would give NaN.
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


def first_maximum(x: Array, axis: int) -> Array:
    """The maximum along an axis, which is kept. Of equal entries, the first gets the whole gradient."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.max(axis, keepdims=True)
    window = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    largest: Array = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    return largest


def _position(function: Operation, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return Tensor.of(function(x.plain, keepdims=keepdim))
    return _reduction(lambda x, axis, keepdims: function(x, axis[0], keepdims=True))(x, dim, keepdim)


def _extreme(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _reduction(jnp.max if sign > 0 else jnp.min)(x)

    def value(x: Array, axis: tuple[int], keepdims: bool) -> Array:
        if sign < 0 and not jnp.issubdtype(x.dtype, jnp.floating):
            return x.min(axis, keepdims=True)
        return first_maximum(x, *axis) if sign > 0 else -first_maximum(-x, *axis)

    position = _position(jnp.argmax if sign > 0 else jnp.argmin, x, dim, keepdim)
    return _reduction(value)(x, dim, keepdim), position


def _ranked(x: Tensor, dim: int, ranks: slice, descending: bool = False, keepdim: bool = True) -> Any:
    """The values and the positions of some ranks."""
    axis = x.axis(dim)
    positions = jnp.argsort(x.array, axis, descending=descending)[(*[slice(None)] * axis, ranks)]
    results = map(x.holding, (jnp.take_along_axis(x.array, positions, axis), positions))
    return [result if keepdim else result.without([axis]) for result in results]


def _kth(x: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    return _ranked(x, dim, slice(k - 1, k), keepdim=keepdim)


OPERATIONS: dict[str, Operation] = {
    **{
        name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all")
    },
    "var": lambda x, dims, correction, keepdim: _reduction(_variance)(
        x, dims, keepdim, correction=correction
    ),
    "linalg_vector_norm": lambda x, order, dims, keepdim: _reduction(_norm)(x, dims, keepdim, order=order),
    "logsumexp": _reduction(nn.logsumexp),
    "max": functools.partial(_extreme, 1),
    "min": functools.partial(_extreme, -1),
    "argmax": functools.partial(_position, jnp.argmax),
    "argmin": functools.partial(_position, jnp.argmin),
    "sort": lambda x, dim, descending, stable=True: _ranked(x, dim, slice(None), descending),
    "topk": lambda x, k, dim, largest, ordered: _ranked(x, dim, slice(k), largest),
    "kthvalue": _kth,
    "median.dim": lambda x, dim, keepdim: _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim),
    "cumsum": along(lambda x, axis: jnp.cumsum(x + 0 if x.dtype == bool else x, axis)),
    "cumprod": along(jnp.cumprod),
    "_softmax": along(lambda x, axis, half_to_float: nn.softmax(x, axis)),
    "_log_softmax": along(lambda x, axis, half_to_float: nn.log_softmax(x, axis)),
}
