"""What every threat model has: a box, a mask, and a meaning for epsilon.

Methods on JAX arrays take one example, and run under `jit` and `vmap`.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.data import Inputs
from jostle.engine.errors import InputError

_ARRAYS = ("bounds", "mask", "content")


@dataclasses.dataclass(frozen=True, eq=False)
class Threat:
    """The inputs that an attacker may choose from. The set for a smaller epsilon lies inside a larger one's.

    Attributes:
        bounds: `(lower, upper)`, each a number or an array that broadcasts to one example, or None for
            inputs with no limits.
        mask: True where the attacker may change a feature. Broadcasts to one example.
    """

    bounds: tuple[Any, Any] | None = (0.0, 1.0)
    mask: Any = None

    settings: ClassVar[tuple[str, ...]] = ()
    """The fields that are compiled in."""

    def __init_subclass__(cls) -> None:
        def flatten(threat: Threat) -> tuple[list[Any], Any]:
            arrays = {name: value for name, value in vars(threat).items() if name in _ARRAYS}
            return list(arrays.values()), (cls, tuple(arrays), tuple(threat.parameters.items()))

        def unflatten(fixed: Any, leaves: Any) -> Any:
            return cls(**dict(zip(fixed[1], leaves, strict=True)), **dict(fixed[2]))

        # Not register_dataclass: JAX takes two such classes with the same fields for equal, and may then
        # run the program that it compiled for another norm.
        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.settings}

    @property
    def default_eps(self) -> float | None:
        """The epsilon that goes without saying, if there is one."""
        return None

    def check(self, inputs: Inputs) -> None:
        """Refuses examples on which a result would mislead."""

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        """Checks the threat against the shape of an example, and returns it with NumPy arrays inside."""
        bounds = mask = None
        if self.bounds is not None:
            if not np.iterable(self.bounds) or len(self.bounds) != 2:
                raise InputError("bounds must be a pair (lower, upper), or None")
            sides = zip(self.bounds, (-np.inf, np.inf), strict=True)
            lower, upper = (_per_feature("bounds", no if side is None else side, shape) for side, no in sides)
            if not np.all(lower <= upper):
                raise InputError("every lower bound must be a number no greater than its upper bound")
            bounds = (lower, upper)
        if self.mask is not None:
            mask = _per_feature("mask", self.mask, shape)
            if not np.isin(mask, (0, 1)).all() or not mask.any():
                raise InputError("mask must hold only 0 and 1, with 1 on at least one feature to attack")
            mask = mask.astype(bool)
        return dataclasses.replace(self, bounds=bounds, mask=mask)

    def search_radius(self, eps: float) -> np.float32:
        """Returns epsilon as the search gets it."""
        radius = np.float32(eps)
        return np.nextafter(radius, np.float32(0)) if float(radius) > eps else radius

    def candidates(self, x: np.ndarray, x_adv: np.ndarray, eps: np.ndarray) -> list[np.ndarray]:
        """Returns the forms in which to offer a batch of inputs to the verifier, the preferred one first."""
        return [x_adv]

    def box(self, x: Array) -> tuple[Array, Array]:
        """Returns the lowest and highest value of each feature. A masked feature has only its own."""
        lower, upper = self.bounds or (-jnp.inf, jnp.inf)
        lower, upper = jnp.full_like(x, lower), jnp.full_like(x, upper)
        if self.mask is None:
            return lower, upper
        return jnp.where(self.mask, lower, x), jnp.where(self.mask, upper, x)

    def free(self, vector: Array) -> Array:
        """Zeroes the features that the attacker may not change."""
        return vector if self.mask is None else jnp.where(self.mask, vector, 0)

    def slope(self, gradient: Array) -> Array:
        """How steep a linear function with this gradient is. Only balls give it a unit."""
        return jnp.sum(jnp.abs(self.free(gradient)))

    def _require_range(self) -> None:
        if self.bounds is None or not np.isfinite(np.broadcast_arrays(*self.bounds)).all():
            raise InputError(f"{self.name} lets a pixel take any value, so it needs finite bounds")

    def _require_whole(self, epsilons: Sequence[float], meaning: str, most: int) -> None:
        for eps in epsilons:
            if eps != round(eps) or eps > most:
                raise InputError(f"{self.name} eps is {meaning}, a whole number up to {most}; not {eps:g}")

    def _require_image(self, shape: tuple[int, ...]) -> None:
        if len(shape) not in (2, 3) or is_channels_first(shape):
            raise InputError(f"{self.name} needs a model that takes images as (H, W, C), not shape {shape}")


class Posed(Threat, abc.ABC):
    """A threat whose inputs follow from three numbers, the pose, which the verifier is given with each."""

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        self._require_image(shape)
        if self.mask is not None:
            raise InputError(f"{self.name} takes no mask")
        return super().bind(shape)

    @abc.abstractmethod
    def grid_size(self, shape: tuple[int, ...]) -> int:
        """How many poses the grid has."""

    @abc.abstractmethod
    def grid_pose(self, shape: tuple[int, ...], number: Array, eps: Array) -> Array:
        """Returns one of them. Those that are likeliest to break an example come first."""

    @abc.abstractmethod
    def random_pose(self, shape: tuple[int, ...], key: Array, eps: Array) -> Array: ...

    @abc.abstractmethod
    def apply(self, x: Array, pose: Array) -> Array: ...


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4


def _per_feature(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(value, np.float32)
        np.broadcast_to(array, shape)
    except (ValueError, TypeError):
        raise InputError(f"{name} must be numbers that broadcast to one example, of shape {shape}") from None
    return array
