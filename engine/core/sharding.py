"""Runs one program on each of several devices, with no communication between them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "rows"


@functools.cache
def replicated(devices: tuple[Any, ...]) -> NamedSharding:
    """Returns the sharding that puts a copy of an array on every device."""
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec())


@functools.cache
def split(devices: tuple[Any, ...]) -> NamedSharding:
    """Returns the sharding that gives each device an equal part of an array's rows."""
    return replicated(devices).update(spec=PartitionSpec(_AXIS))


def program(
    function: Callable[..., Any], devices: tuple[Any, ...], whole: int, parts: int, **options: Any
) -> Any:
    """Compiles a function with `jax.jit` and these options.

    Each device gets all of the first `whole` arguments and its part of the next `parts`, and gives its part
    of the results.
    """
    inputs, rows = (*[replicated(devices)] * whole, *[split(devices)] * parts), split(devices)
    if len(devices) > 1:
        specs = tuple(each.spec for each in inputs)
        function = jax.shard_map(
            function, mesh=rows.mesh, in_specs=specs, out_specs=rows.spec, check_vma=False
        )
    return jax.jit(function, in_shardings=inputs, out_shardings=rows, **options)
