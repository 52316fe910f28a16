"""The base classes of threat models: the bounds, the mask, and what epsilon means."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.core.data import Inputs
from jostle.engine.core.epsilons import format_epsilon
from jostle.engine.core.errors import InputError
from jostle.engine.threats.criteria import Criterion, Misclassification
from jostle.engine.verify import distances

T = TypeVar("T", bound="Threat")


@dataclasses.dataclass(frozen=True, eq=False)
class Threat:
    """The set of inputs that an attacker may choose from, around each clean input.

    The set for a smaller epsilon must lie inside the set for a larger one, because an adversarial example
    found at one epsilon counts at every larger one.

    To define a threat of your own, subclass `Ball` for a norm, or `Posed` for a transformation with up to
    three parameters. The default attack then runs under it. A direct subclass of `Threat` must supply
    `measure`, and needs an attack that lists the class in its `threats`. For any subclass:

    - If it has fields, make it a `dataclasses.dataclass(frozen=True, eq=False)`. Fields must be numbers or
      text, which are compiled into the attack and saved as JSON, unless `arrays` lists them.
    - Methods that take JAX arrays get one example, and run under `jit` and `vmap`. Methods that take NumPy
      arrays run on the host.
    - Override `bind` to check the settings, and `describe` and `describe_eps` to word the report.
    - A saved result holds the name of the class. Import the file that defines it before `load_result`.

    Attributes:
        bounds: `(lower, upper)`, the range of valid inputs, each a number or an array that broadcasts to one
            example. None means that inputs are unbounded.
        mask: True where the attacker may change a feature. It broadcasts to one example. None allows all.
        criterion: What counts as adversarial. `evaluate` sets it from its `criterion` and `target`.
        arrays: A class attribute that names the subclass's fields which hold arrays. They are passed to the
            attack as data, so changing one compiles nothing.
        schedule: A class attribute that names the plan of the default attack: "ball", "pixels", "patch",
            "grid", "poses" or "random poses". With None, the default attack refuses the threat.
        on_pixels: A class attribute that says whether an input with three axes is read as (height, width,
            channels). If so, models that may take another layout are refused.
    """

    bounds: tuple[Any, Any] | None = (0.0, 1.0)
    mask: Any = None
    criterion: Criterion = dataclasses.field(default_factory=Misclassification, kw_only=True, repr=False)

    arrays: ClassVar[tuple[str, ...]] = ()
    schedule: ClassVar[str | None] = None
    on_pixels: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        names = ("bounds", "mask", *cls.arrays)

        def flatten(threat: Threat) -> tuple[list[Any], Any]:
            criterion = (type(threat.criterion), tuple(threat.criterion.parameters.items()))
            fixed = (cls, tuple(threat.parameters.items()), *criterion)
            return [getattr(threat, name) for name in names], fixed

        def unflatten(fixed: Any, leaves: Any) -> Any:
            _, parameters, criterion, settings = fixed
            arrays = dict(zip(names, leaves, strict=True))
            return cls(**arrays, **dict(parameters), criterion=criterion(**dict(settings)))

        # With register_dataclass, JAX would treat two classes with the same fields as equal, and might
        # run the program that it compiled for another norm.
        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    @property
    def name(self) -> str:
        """What messages and reports call the threat."""
        return type(self).__name__

    @classmethod
    def parameter_names(cls) -> list[str]:
        """Names the fields that are compiled into the attack's program, and saved as JSON."""
        fields = (field.name for field in dataclasses.fields(cls) if field.metadata.get("parameter", True))
        return [name for name in fields if name not in ("bounds", "mask", "criterion", *cls.arrays)]

    @property
    def parameters(self) -> dict[str, Any]:
        """The values of the fields in `parameter_names`."""
        return {name: getattr(self, name) for name in self.parameter_names()}

    def to_arrays(self) -> dict[str, Any]:
        """Returns the arrays to save with a result, with None for those that the threat lacks."""
        lower, upper = self.bounds or (None, None)
        own = {name: getattr(self, name) for name in self.arrays}
        return {"lower": lower, "upper": upper, "mask": self.mask, **own}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns the subclass's own constructor arguments from what `to_arrays` gave."""
        return {name: arrays.get(name) for name in cls.arrays}

    def measure(self, x: np.ndarray, x_adv: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """Returns, for each row, the smallest epsilon that allows `x_adv`, or infinity if none does.

        The verifier relies on this alone to decide whether an input is allowed. So write it in NumPy, in
        float64, and independently of the methods that attacks use. It is given only rows that differ from `x`
        and that respect the bounds and the mask.

        Args:
            x: Clean inputs, with shape (rows, *example).
            x_adv: Candidates, with the same shape.
            poses: Under a `Posed` threat, the pose that the attack reports for each row, with shape (rows,
                3). They are NaN where there is none.
        """
        raise InputError(f"{self.name} needs a method `measure`, by which breaks are verified")

    def describe(self) -> str:
        """Says in a report what the attacker may change."""
        return self.name

    def describe_eps(self, eps: float) -> str:
        """Says what one epsilon allows, in the threat's own units."""
        return format_epsilon(eps)

    def describe_break(self, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray | None) -> str:
        """Says in a caption how one adversarial input differs from the clean one."""
        distance = distances.measure(self, x[None], x_adv[None], None if pose is None else pose[None])
        return f"at distance {distance[0]:.3g}"

    def describe_grid(self, shape: tuple[int, ...]) -> str | None:
        """Describes its grid of poses for a report, or returns None if no poses lie off the grid."""
        return None

    def caveats(self) -> list[str]:
        """Returns sentences for a report on what a figure under this threat does not cover."""
        return []

    def in_units(self, poses: np.ndarray) -> np.ndarray:
        """Converts poses as the search holds them to the units that `Result.poses` gives."""
        raise InputError(f"the inputs of {self.name} have no poses")

    def to_levels(self, x: np.ndarray, x_adv: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
        """Rounds an adversarial image in [0, 1] to uint8, and says whether `eps` still allows the result."""
        pixels = np.round(255 * x_adv.astype(np.float64)).astype(np.uint8)
        return pixels, bool(distances.measure(self, x[None], pixels[None] / np.float32(255))[0] <= eps)

    @property
    def default_eps(self) -> float | None:
        """The epsilon to use if the user gives none, or None if one must be given."""
        return None

    def check(self, inputs: Inputs) -> None:
        """Raises `InputError` if a result on these examples would be misleading."""

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        """Checks the threat against the data, and returns a copy whose bounds and mask are NumPy arrays.

        `evaluate` calls this before it attacks. An override must build on what `super().bind` returns.

        Args:
            shape: The shape of one example.
            epsilons: The radii that will be used.

        Raises:
            InputError: If a setting or a radius is invalid for such examples.
        """
        bounds = mask = None
        if self.bounds is not None:
            if not np.iterable(self.bounds) or len(self.bounds) != 2:
                raise InputError("bounds must be a pair (lower, upper), or None")
            lower = _per_feature("bounds", -np.inf if self.bounds[0] is None else self.bounds[0], shape)
            upper = _per_feature("bounds", np.inf if self.bounds[1] is None else self.bounds[1], shape)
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
        """Returns epsilon as the float32 that attacks are given, rounded down to stay inside the set."""
        radius = np.float32(eps)
        return np.nextafter(radius, np.float32(0)) if float(radius) > eps else radius

    def candidates(self, x: np.ndarray, x_adv: np.ndarray, eps: np.ndarray) -> Iterable[np.ndarray]:
        """Returns versions of a batch, rounded into the threat set, for the verifier to try in order."""
        return [x_adv]

    def box(self, x: Array) -> tuple[Array, Array]:
        """Returns the lowest and highest value of each feature. For a masked feature both are `x`."""
        lower, upper = self.bounds or (-jnp.inf, jnp.inf)
        lower, upper = jnp.full_like(x, lower), jnp.full_like(x, upper)
        if self.mask is None:
            return lower, upper
        return jnp.where(self.mask, lower, x), jnp.where(self.mask, upper, x)

    def free(self, vector: Array) -> Array:
        """Zeroes the features that the attacker may not change."""
        return vector if self.mask is None else jnp.where(self.mask, vector, 0)

    def slope(self, gradient: Array) -> Array:
        """Returns the size of a gradient over the unmasked features. `Ball` makes this the dual norm."""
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
    """A threat on images whose adversarial inputs are determined by three numbers, called the pose.

    `Spatial` (an angle and two shifts) and `UniversalPatch` (a row and a column) are examples. The default
    attack tries every pose of a grid and then random poses, so it needs no gradients. If the grid holds all
    the poses, set the class attribute `schedule` to "grid". A posed threat takes no mask.

    A subclass supplies `grid_size`, `grid_pose`, `random_pose` and `apply` in JAX, for the attacks. It also
    supplies `measure` in NumPy, for the verifier. That should rebuild each input from its pose, without
    calling `apply`, and return infinity if the two differ. A pose is a float32 array of shape (3,); pad it
    with zeros if you need fewer numbers. `Threat` lists the rules for every subclass.
    """

    schedule = "random poses"
    on_pixels = True

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        self._require_image(shape)
        if self.mask is not None:
            raise InputError(f"{self.name} takes no mask")
        return super().bind(shape)

    @abc.abstractmethod
    def grid_size(self, shape: tuple[int, ...]) -> int:
        """Returns how many poses the grid has for examples of this shape."""

    @abc.abstractmethod
    def grid_pose(self, shape: tuple[int, ...], number: Array, eps: Array) -> Array:
        """Returns the grid's pose with this number, from 0, at radius `eps`. List the strongest first."""

    @abc.abstractmethod
    def random_pose(self, shape: tuple[int, ...], key: Array, eps: Array) -> Array:
        """Returns a pose drawn uniformly from those that `eps` allows."""

    @abc.abstractmethod
    def apply(self, x: Array, pose: Array) -> Array:
        """Returns the example `x` transformed by `pose`. The result must lie within the bounds."""

    def in_units(self, poses: np.ndarray) -> np.ndarray:
        return poses

    def to_levels(self, x: np.ndarray, x_adv: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
        # Rounding does not count as leaving the set, since a camera would round a transformed image too.
        return super().to_levels(x, x_adv, eps)[0], True


def belongs_to(threat: object, *families: Callable[..., T]) -> TypeGuard[T]:
    """Whether an argument is a threat of one of the classes that an attack or a function is written for."""
    return isinstance(threat, families)  # type: ignore[arg-type]


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4


def _per_feature(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(value, np.float32)
        np.broadcast_to(array, shape)
    except (ValueError, TypeError):
        raise InputError(f"{name} must be numbers that broadcast to one example, of shape {shape}") from None
    return array
