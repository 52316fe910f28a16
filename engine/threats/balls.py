"""The Linf, L2 and L1 threats: their directions of steepest ascent, projections and random points."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jostle.engine.core.epsilons import format_epsilon
from jostle.engine.core.errors import InputError
from jostle.engine.threats.base import Threat
from jostle.engine.threats.levels import round_within_ball
from jostle.engine.threats.solvers import TINY, bisect, fill_level, scale_to_unit_max
from jostle.engine.verify import distances

# Two float32 roundings: one in `x + delta`, one when the user's data became float32.
_ROUNDING = 2.0**-23
# Covers the error of a float32 sum over all the features of an example.
_SUM_SLACK = 1 - 2.0**-18
# This replaces infinity in arithmetic where infinity would give NaN.
_UNLIMITED = 1e15


class Ball(Threat, abc.ABC):
    """A norm ball of radius epsilon around the clean input, intersected with the bounds.

    To define another Lp norm, set the class attribute `order` and supply `steepest`, `project` and `sample`.
    Each takes one example, runs under `jit` and `vmap`, and must respect the bounds and the mask, for which
    `box` and `free` help. The verifier measures distances itself, in float64, from `order`. So `project` must
    leave a little room for rounding, or the verifier will reject its points.

    The default attack, the diagnostics and the attacks for balls then run under it, except for `FAB` and
    `LabelOnly`. For a distance that is not an Lp norm, also override `norm` and `slope`, and `measure` for
    the verifier. `Threat` lists the rules for every subclass.

    Attributes:
        order: The p of the Lp norm, from 1 to `math.inf`.
    """

    order: ClassVar[float]
    schedule = "ball"
    measure = distances.lp_norm

    @property
    def separable(self) -> bool:
        """Whether each feature can use the whole radius, as under Linf, where corners are best."""
        return self.order == math.inf

    @property
    def sparse(self) -> bool:
        """Whether the best points change only a few features, as under L1."""
        return self.order == 1

    def describe(self) -> str:
        return f"{self.name} norm"

    def to_levels(self, x: np.ndarray, x_adv: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
        clean, found = (255 * each.astype(np.float64) for each in (x, x_adv))
        pixels, inside = round_within_ball(clean, found, 255 * eps, self.order)
        return pixels, inside and distances.measure(self, x[None], pixels[None] / np.float32(255))[0] < np.inf

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        threat, largest = super().bind(shape), max(epsilons, default=0)
        typed, levels = format_epsilon(largest), 255 * largest
        # The text alone would miss a fraction such as 51/255, which prints as 0.2.
        is_fraction = typed.endswith("/255") or math.isclose(levels, round(levels), rel_tol=1e-6)
        if threat.width == 255 and 0 < largest < 1 and is_fraction:
            raise InputError(
                f"{self.name} eps {typed} is less than one level of inputs that run over a "
                f"range of 255; eps is in input units, so did you mean {levels:g}?"
            )
        return threat

    @property
    def width(self) -> float:
        """The widest range of any feature, once the threat is bound."""
        return math.inf if self.bounds is None else float(np.max(self.bounds[1] - self.bounds[0]))

    def norm(self, vector: Array) -> Array:
        """Returns the norm of a perturbation with the shape of one example."""
        norm: Array = jnp.linalg.norm(vector.ravel(), self.order)
        return norm

    def unit(self, vector: Array) -> Array:
        """Scales a vector to norm 1, dividing by its largest entry first to avoid underflow."""
        vector = scale_to_unit_max(vector)
        return vector / jnp.maximum(self.norm(vector), 1.0)

    def distance(self, x: Array, x_adv: Array) -> Array:
        """Returns the norm of `x_adv - x`, as attacks compute it, in the precision of the inputs."""
        return self.norm(x_adv - x)

    def slope(self, gradient: Array) -> Array:
        """Returns the dual norm of a gradient: how fast a linear function can rise with distance."""
        sizes = jnp.abs(self.free(gradient))
        if self.separable or self.sparse:
            return jnp.max(sizes) if self.sparse else jnp.sum(sizes)
        dual: Array = jnp.linalg.norm(scale_to_unit_max(sizes).ravel(), self.order / (self.order - 1))
        return jnp.max(sizes) * dual

    def linear_distance(self, gradient: Array, gain: Array) -> Array:
        """Returns the distance at which a linear function has risen by `gain`, ignoring the bounds."""
        return jnp.clip(gain / jnp.maximum(self.slope(gradient), TINY), -_UNLIMITED, _UNLIMITED)

    def shortest_move(self, x: Array, start: Array, gradient: Array, gain: Array) -> Array:
        """Returns the shortest move from `start` that changes a linear function by `gain`, of either sign.

        The move stays in the box around `x`, and goes as far as it can if that is not enough.
        """
        gradient = self.free(gradient)
        direction = jnp.sign(gain) * scale_to_unit_max(gradient)
        lower, upper = self.box(x)
        room = jnp.clip(jnp.where(direction > 0, upper - start, start - lower), 0, _UNLIMITED)
        scaled_gain = jnp.minimum(jnp.abs(gain) / jnp.maximum(jnp.max(jnp.abs(gradient)), TINY), _UNLIMITED)
        return jnp.sign(direction) * self._cheapest_sizes(jnp.abs(direction), room, scaled_gain)

    @abc.abstractmethod
    def steepest(self, gradient: Array) -> Array:
        """Returns the direction of steepest ascent for a step of size 1, with zeros on masked features."""

    @abc.abstractmethod
    def project(self, x: Array, point: Array, eps: Array) -> Array:
        """Returns the point within `eps` of `x`, and within the bounds, that is nearest to `point`.

        Nearest is meant in Euclidean distance, and a subclass may approximate it. The answer must be rounded
        towards `x`, so that it is within `eps` in exact arithmetic too.
        """

    @abc.abstractmethod
    def sample(self, key: Array, x: Array, eps: Array) -> Array:
        """Returns a random point of the threat set around `x`, for a random start. `key` is a JAX key."""

    def _cheapest_sizes(self, weights: Array, room: Array, gain: Array) -> Array:
        """Returns the vector of least norm, from 0 up to `room`, whose product with `weights` is `gain`."""
        raise InputError(f"FAB does not run under {self.name}; use the attack auto")

    def _room(self, x: Array, direction: Array) -> Array:
        """How far each feature can move the way that `direction` points."""
        lower, upper = self.box(x)
        return jnp.where(direction > 0, upper - x, x - lower)

    def _displace(self, x: Array, delta: Array) -> Array:
        """Adds `delta`, less what rounding could add to it, and clips to the box."""
        size = jnp.abs(delta) * _SUM_SLACK
        size = jnp.maximum(size - _ROUNDING * (jnp.abs(x) + size), 0)
        return jnp.clip(x + jnp.sign(delta) * size, *self.box(x))

    def _sample_along(self, draw: Callable[..., Array], key: Array, x: Array, eps: Array) -> Array:
        """Goes in a direction from the distribution `draw`, to a radius that makes the point uniform."""
        direction_key, radius_key = jax.random.split(key)
        direction = self.unit(self.free(draw(direction_key, x.shape, x.dtype)))
        dimensions = jnp.sum(self.free(jnp.ones_like(x)))
        delta = direction * eps * jax.random.uniform(radius_key, dtype=x.dtype) ** (1 / dimensions)
        # Clipping would throw away half of the features at a corner of the box, so reflect them.
        ahead, behind = self._room(x, delta), self._room(x, -delta)
        delta = jnp.where((ahead < jnp.abs(delta)) & (ahead < behind), -delta, delta)
        return self.project(x, x + delta, eps)


class Linf(Ball):
    """Each feature may change by at most epsilon, in input units, such as 8/255 for images in [0, 1].

    It takes the `bounds` and `mask` of `Threat`.
    """

    order = math.inf

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        threat = super().bind(shape, epsilons)
        for eps in epsilons:
            if eps > threat.width * (1 + _ROUNDING):
                raise InputError(
                    f"Linf eps {eps:g} is more than the whole input range of {threat.width:g}; "
                    f"eps is in input units, so did you mean {eps:g}/255?"
                )
        return threat

    def steepest(self, gradient: Array) -> Array:
        return jnp.sign(self.free(gradient))

    def project(self, x: Array, point: Array, eps: Array) -> Array:
        point = jnp.clip(jnp.clip(point, x - eps, x + eps), *self.box(x))
        # The sum may have rounded away from `x`. Of these two differences, one is exact.
        outward = jnp.sign(point - x)
        outside = (jnp.abs(point - x) > eps) | (outward * (point - outward * eps) > outward * x)
        # Just over half a unit in the last place rounds to the next float, and costs less than `nextafter`.
        unit = float(jnp.finfo(point.dtype).eps)  # type: ignore[no-untyped-call]
        nudge = lax.stop_gradient(outward * jnp.abs(point) * (unit / 2 * (1 + unit)))
        return point - jnp.where(outside, nudge, 0)

    def search_radius(self, eps: float) -> np.float32:
        # Rounding down would put some inputs out of reach, so round up. `candidates` removes the excess.
        radius = np.float32(eps)
        return np.nextafter(radius, np.float32(np.inf)) if float(radius) < eps else radius

    def candidates(self, x: np.ndarray, x_adv: np.ndarray, eps: np.ndarray) -> Iterator[np.ndarray]:
        # The first version keeps a few roundings from the edge, so it is within `eps` of the data as it was
        # before it became float32.
        eps = eps.reshape(-1, *[1] * (x.ndim - 1))
        reach = np.abs(x)
        reach *= np.float32(-2 * _ROUNDING)
        reach += (eps * (1 - 4 * _ROUNDING)).astype(np.float32)
        reach.clip(0, np.inf, out=reach)
        form = np.subtract(x, reach)
        np.maximum(x_adv, form, out=form)
        yield np.minimum(form, np.add(x, reach, out=reach), out=form)
        # The second reaches the very edge, where a model that quantises its input may have one more level.
        form = np.clip(x_adv, x - eps, x + eps).astype(np.float32)
        yield np.where(np.abs(np.subtract(form, x, dtype=np.float64)) > eps, np.nextafter(form, x), form)

    def sample(self, key: Array, x: Array, eps: Array) -> Array:
        return self.project(x, x + eps * jax.random.uniform(key, x.shape, x.dtype, -1, 1), eps)

    def _cheapest_sizes(self, weights: Array, room: Array, gain: Array) -> Array:
        return jnp.minimum(fill_level(weights, weights * room, gain, _UNLIMITED), room)


class L2(Ball):
    """The perturbation may have a Euclidean length of at most epsilon, in input units.

    It takes the `bounds` and `mask` of `Threat`.
    """

    order = 2

    def steepest(self, gradient: Array) -> Array:
        return self.unit(self.free(gradient))

    def project(self, x: Array, point: Array, eps: Array) -> Array:
        # The answer is clip(sqrt(t) * delta), for the largest t <= 1 that fits in the ball.
        delta = self.free(point - x)
        t = fill_level(delta**2, self._room(x, delta) ** 2, eps**2, most=1)
        return self._displace(x, jnp.sqrt(t) * delta)

    def sample(self, key: Array, x: Array, eps: Array) -> Array:
        return self._sample_along(jax.random.normal, key, x, eps)

    def _cheapest_sizes(self, weights: Array, room: Array, gain: Array) -> Array:
        return jnp.minimum(fill_level(weights**2, weights * room, gain, _UNLIMITED) * weights, room)


class L1(Ball):
    """The absolute changes of all the features may add up to at most epsilon, in input units.

    It takes the `bounds` and `mask` of `Threat`.
    """

    order = 1

    def steepest(self, gradient: Array) -> Array:
        # The steepest direction moves a single feature, which the box soon stops. So this moves that
        # feature by 1 and the others in proportion, and leaves it to the projection to keep the best.
        return scale_to_unit_max(self.free(gradient))

    def project(self, x: Array, point: Array, eps: Array) -> Array:
        delta = self.free(point - x)
        # On a CPU, a sum over an image whose last axis is short is up to fifty times as slow as a flat one.
        sizes, room = jnp.abs(delta).ravel(), self._room(x, delta).ravel()

        def shrunk(amount: Array) -> Array:
            return jnp.clip(sizes - amount, 0, room)

        _, amount = bisect(lambda amount: jnp.sum(shrunk(amount)) <= eps, jnp.max(sizes))
        return self._displace(x, jnp.sign(delta) * shrunk(amount).reshape(x.shape))

    def sample(self, key: Array, x: Array, eps: Array) -> Array:
        return self._sample_along(jax.random.laplace, key, x, eps)

    def _cheapest_sizes(self, weights: Array, room: Array, gain: Array) -> Array:
        # Features are used up in falling order of weight. Those at the threshold share what is left.
        room = jnp.minimum(room, gain / jnp.maximum(weights, TINY))
        gains = weights * room
        low, high = bisect(lambda t: jnp.sum(jnp.where(weights > t, gains, 0)) <= gain, jnp.max(weights))
        whole = jnp.where(weights > high, room, 0)
        partial = jnp.where((weights > low) & (weights <= high), room, 0)
        share = (gain - jnp.sum(weights * whole)) / jnp.maximum(jnp.sum(weights * partial), TINY)
        return whole + jnp.clip(share, 0, 1) * partial
