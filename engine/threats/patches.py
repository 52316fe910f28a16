"""The patch threats: a square, at a position on a grid, replaces part of the image.

The grid has a top left corner at every multiple of the stride, and a last one that puts the patch against the
image's edge.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jostle.engine.core.data import Inputs
from jostle.engine.core.errors import InputError, require_count
from jostle.engine.threats.base import Posed, Threat
from jostle.engine.verify import distances

# The coarsest grid has about this many positions along the image's shorter side.
_COARSE_POSITIONS = 8
_GRID_ONLY = "Only the positions on the grid were tried, and not those between them."


@dataclasses.dataclass(frozen=True, eq=False)
class Patch(Threat):
    """A square with a side of epsilon pixels may take any values within the bounds, which must be finite.

    The attacker chooses the contents and the position separately for each example.

    Attributes:
        stride: The spacing, in pixels, of the allowed positions. The default of 1 allows every position.
    """

    stride: int | None = dataclasses.field(default=None, kw_only=True)

    schedule = "patch"
    on_pixels = True
    measure = distances.patch_side

    def describe(self) -> str:
        return f"a square patch of side eps for each example, {_positions(self.stride)}"

    def describe_eps(self, eps: float) -> str:
        return f"{eps:g}x{eps:g}" + ("" if self.stride == 1 else f", stride {self.stride}")

    def caveats(self) -> list[str]:
        return [] if self.stride == 1 else [_GRID_ONLY]

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        self._require_image(shape)
        threat = super().bind(shape)
        threat._require_range()
        self._require_whole(epsilons, "the side of the patch in pixels", min(shape[:2]))
        return dataclasses.replace(threat, stride=_stride(self.stride, shape))

    def grids(self, shape: tuple[int, ...], side: float) -> list[np.ndarray]:
        """Returns the top row and left column of every position, in groups from coarse to fine."""
        return _grids(shape, int(side), self.stride)

    def corner(self, shape: tuple[int, ...], side: Array, draws: Array) -> Array:
        """Returns the position that two uniform draws pick."""
        last, stride = np.array(shape[:2], np.float32) - side, self.stride or 1
        return jnp.minimum(jnp.floor(draws * ((last + stride - 1) // stride + 1)) * stride, last)

    def paste(self, x: Array, content: Array, corner: Sequence[Any] | Array, side: Array) -> Array:
        """Fills the square from `content`, which has the image's shape and maps 0 and 1 to the bounds."""
        lower, upper = self.box(x)
        values = jnp.clip(lower + content * (upper - lower), lower, upper)
        return jnp.where(square(x.shape, corner, side), values, x)


@dataclasses.dataclass(frozen=True, eq=False)
class UniversalPatch(Posed):
    """One fixed patch, which the attacker may put at any position of the grid. `train_patch` makes one.

    Epsilon is the patch's side in pixels, and may be left out. A pose is its top row and left column.

    Attributes:
        content: An array of shape (side, side, channels) with values within the bounds, or uint8.
        stride: The spacing, in pixels, of the allowed positions. The default of 1 allows every position.
        seen: Digests of the images that the patch was trained on. Evaluating on one of them is refused.
    """

    _: dataclasses.KW_ONLY
    content: Any
    stride: int | None = None
    seen: frozenset[bytes] = dataclasses.field(default=frozenset(), repr=False, metadata={"parameter": False})

    arrays = ("content",)
    schedule = "grid"
    measure = distances.pasted_side

    def to_arrays(self) -> dict[str, Any]:
        seen = np.array([np.frombuffer(digest, np.uint8) for digest in sorted(self.seen)], np.uint8)
        return super().to_arrays() | {"seen": seen}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"content": arrays["content"], "seen": frozenset(map(bytes, arrays.get("seen", ())))}

    def describe(self) -> str:
        return f"one patch of side eps for all examples, {_positions(self.stride)}"

    def describe_break(self, x: np.ndarray, x_adv: np.ndarray, pose: Any) -> str:
        return "with the patch at row {:g}, column {:g}".format(*pose)

    def caveats(self) -> list[str]:
        return [] if self.stride == 1 else [_GRID_ONLY]

    def in_units(self, poses: np.ndarray) -> np.ndarray:
        return poses[..., :2]

    @property
    def default_eps(self) -> float:
        return float(np.shape(self.content)[0]) if np.ndim(self.content) else 0.0

    def bind(self, shape: tuple[int, ...], epsilons: Sequence[float] = ()) -> Self:
        threat, content, side = super().bind(shape), np.asarray(self.content), int(self.default_eps)
        content = (content / np.float32(255) if content.dtype == np.uint8 else content).astype(np.float32)
        if content.shape != (side, side, *shape[2:]) or not 0 < side <= min(shape[:2]):
            raise InputError(f"a patch of shape {content.shape} is no square of an image of shape {shape}")
        lower, upper = threat.bounds or (-np.inf, np.inf)
        if not np.all(np.isfinite(content) & (content >= np.min(lower)) & (content <= np.max(upper))):
            raise InputError("the patch has values outside the bounds")
        if set(epsilons) - {0, side}:
            raise InputError(f"UniversalPatch eps is the patch's side, {side}; leave it out")
        return dataclasses.replace(threat, content=content, stride=_stride(self.stride, shape))

    def check(self, inputs: Inputs) -> None:
        shared = sum(digest in self.seen for digest in inputs.digests()) if self.seen else 0
        if shared:
            raise InputError(f"the patch was trained on {shared:,} of these examples; score it on others")

    def grid_size(self, shape: tuple[int, ...]) -> int:
        return len(_corners(shape, len(self.content), self.stride))

    def grid_pose(self, shape: tuple[int, ...], number: Array, eps: Array) -> Array:
        corners = jnp.asarray(_corners(shape, len(self.content), self.stride), jnp.float32)
        return jnp.append(corners[number], 0)

    def random_pose(self, shape: tuple[int, ...], key: Array, eps: Array) -> Array:
        return self.grid_pose(shape, jax.random.randint(key, (), 0, self.grid_size(shape)), eps)

    def apply(self, x: Array, pose: Array) -> Array:
        pasted = lax.dynamic_update_slice(x, self.content, list(pose.astype(jnp.int32)[: x.ndim]))
        return jnp.clip(pasted, *self.box(x))


def square(shape: tuple[int, ...], corner: Sequence[Any] | Array, side: Array) -> Array:
    """Returns a mask of the square with this top left corner and side, which broadcasts to an image."""
    rows, columns = (jnp.arange(length) - start for length, start in zip(shape, corner, strict=False))
    inside = ((rows >= 0) & (rows < side))[:, None] & (columns >= 0) & (columns < side)
    return jnp.reshape(inside, (*shape[:2], *[1] * (len(shape) - 2)))


def _positions(stride: int | None) -> str:
    return "at any position" if stride == 1 else f"on a grid of stride {stride}"


def _stride(stride: int | None, shape: tuple[int, ...]) -> int:
    if stride is None:
        return 1
    require_count("stride", stride, most=max(shape[:2]))
    return int(stride)


def _corners(shape: tuple[int, ...], side: int, stride: int | None) -> np.ndarray:
    return np.concatenate(_grids(shape, side, stride))


def _grids(shape: tuple[int, ...], side: int, stride: int | None) -> list[np.ndarray]:
    """Each group halves the spacing of those before it, and lists the positions in the middle first."""
    stride, last = stride or 1, np.array(shape[:2]) - side
    starts = [np.append(np.arange(0, end, stride), end) for end in last]
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, 2)
    corners = corners[np.argsort(np.sum((2 * corners - last) ** 2, axis=1), kind="stable")]
    grids = []
    coarsest = max(math.ceil(math.log2(min(shape[:2]) / _COARSE_POSITIONS / stride)), 0)
    for power in range(coarsest, -1, -1):
        on_grid = np.all((corners % (stride * 2**power) == 0) | (corners == last), axis=1)
        grids.append(corners[on_grid])
        corners = corners[~on_grid]
    return [grid for grid in grids if len(grid)]
