"""The numerical routines behind the exact projections. None of them sorts, which is slow under XLA."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TINY = float(np.finfo(np.float32).tiny)
BISECTIONS = 26
# An accelerator would wait for the host at every test for convergence, so it takes this many steps instead.
_NEWTON_STEPS = 10


def scale_to_unit_max(vector: Array) -> Array:
    """Divides a vector by its largest absolute entry. A vector of zeros stays zero."""
    return vector / jnp.maximum(jnp.max(jnp.abs(vector)), TINY)


def fill_level(slopes: Array, caps: Array, total: Array, most: float) -> Array:
    """Returns the largest `t <= most` with `sum(min(t * slopes, caps)) <= total`.

    The sum is concave and piecewise linear in `t`, so Newton's method from below never overshoots, and it
    ends exactly after a few steps.
    """

    slopes, caps = slopes.ravel(), caps.ravel()

    def newton(t: Array) -> Array:
        full = t * slopes >= caps
        left = total - jnp.sum(jnp.where(full, caps, 0))
        return jnp.clip(left / jnp.maximum(jnp.sum(jnp.where(full, 0, slopes)), TINY), t, most)

    t = jnp.minimum(total / jnp.maximum(jnp.sum(slopes), TINY), most)

    def until_exact(t: Array) -> Any:
        start = (jnp.full_like(t, -1), t)
        _, t = lax.while_loop(lambda pair: pair[1] > pair[0], lambda pair: (pair[1], newton(pair[1])), start)
        return t

    def fixed_steps(t: Array) -> Any:
        return lax.fori_loop(0, _NEWTON_STEPS, lambda _, t: newton(t), t)

    level: Array = lax.platform_dependent(t, cpu=until_exact, default=fixed_steps)
    return level


def bisect(fits: Callable[[Array], Array], high: Array) -> tuple[Array, Array]:
    """Brackets the point between 0 and `high` at which `fits` turns true. It holds at the upper end."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        holds = fits(middle)
        return jnp.where(holds, ends[0], middle), jnp.where(holds, middle, ends[1])

    ends: tuple[Array, Array] = lax.fori_loop(0, BISECTIONS, halve, (jnp.zeros_like(high), high))
    return ends
