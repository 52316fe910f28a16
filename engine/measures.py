"""The verifier's own geometry, in NumPy and SciPy: the least epsilon whose threat set holds an input."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import scipy  # It loads `ndimage` on first use.

# A float32 coordinate is off by about this share of the image's side.
_COORDINATE_ERROR = 2.0**-20


class Limits(Protocol):
    """What the verifier reads of any threat model. Each kind adds its own plain fields."""

    @property
    def bounds(self) -> tuple[Any, Any] | None: ...
    @property
    def mask(self) -> Any: ...


def measure(limits: Limits, x: np.ndarray, x_adv: np.ndarray, poses: np.ndarray | None = None) -> np.ndarray:
    """Returns a float64 distance per row, which is infinite for an input that no epsilon allows."""
    allowed = np.isfinite(x_adv)
    if limits.bounds is not None:
        allowed &= (x_adv >= limits.bounds[0]) & (x_adv <= limits.bounds[1])
    if limits.mask is not None:
        allowed &= limits.mask | (x_adv == x)
    allowed = allowed.reshape(len(x), -1).all(axis=1)
    # A user's subclass is measured as the built-in threat that it derives from.
    kinds = (kind.__name__ for kind in type(limits).__mro__ if kind.__module__.startswith("jostle."))
    if (one_by_one := next((_ONE_BY_ONE[kind] for kind in kinds if kind in _ONE_BY_ONE), None)) is None:
        return np.where(allowed, _norms(limits, x, x_adv), np.inf)
    distances = np.where(allowed, 0, np.inf)
    poses = np.full((len(x), 3), np.nan) if poses is None else poses.astype(np.float64)
    for row in np.flatnonzero(allowed & (x_adv != x).reshape(len(x), -1).any(axis=1)):
        distances[row] = one_by_one(limits, x[row], x_adv[row], poses[row])
    return distances


def _norms(ball: Any, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
    change = np.abs(np.subtract(x_adv, x, dtype=np.float64)).reshape(len(x), -1)
    order = ball.order
    norms: np.ndarray = (
        change.max(axis=1) if order == np.inf else np.sum(change**order, axis=1) ** (1 / order)
    )
    return norms


def _changed_pixels(x: np.ndarray, x_adv: np.ndarray) -> Any:
    return np.any(x_adv != x, axis=2) if x.ndim == 3 else x_adv != x


def _pixel_count(_: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    return float(np.count_nonzero(_changed_pixels(x, x_adv)))


def _patch_side(patch: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    """The square starts at the last multiple of the stride before the change, or ends at the image's edge."""
    sides = [
        min(places.max() + 1 - places.min() // patch.stride * patch.stride, length - places.min())
        for places, length in zip(np.nonzero(_changed_pixels(x, x_adv)), x.shape, strict=False)
    ]
    return float(max(sides))


def _pasted_side(patch: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    side, expected = len(patch.content), x.copy()
    for start, length in zip(pose[:2], x.shape, strict=False):
        if not (start == length - side or (0 <= start < length - side and start % patch.stride == 0)):
            return np.inf
    top, left = pose[:2].astype(int)
    expected[top : top + side, left : left + side] = patch.content
    return side if np.array_equal(x_adv, np.clip(expected, *patch.bounds or (None, None))) else np.inf


def _warp_scale(spatial: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    if not np.isfinite(pose).all():
        return np.inf
    lower, upper = spatial.bounds or (-np.inf, np.inf)
    ground, shift = np.where(np.isfinite(lower), lower, 0), pose[1:] * spatial.pixels
    image = np.atleast_3d(x.astype(np.float64) - ground)
    border = int(min(np.abs(shift).max(), max(x.shape))) + 1
    options: dict[str, Any] = {"order": 1, "mode": "grid-constant", "prefilter": False}
    canvas = np.pad(image, [(border, border), (border, border), (0, 0)])
    canvas = scipy.ndimage.rotate(canvas, pose[0] * spatial.degrees, reshape=False, **options)
    canvas = scipy.ndimage.shift(canvas, [*shift, 0], **options)[border:-border, border:-border]
    expected = np.clip(canvas.reshape(x.shape) + ground, lower, upper)
    tolerance = _COORDINATE_ERROR * (max(x.shape[:2]) * np.abs(image).max() + np.abs(ground).max())
    return float(np.abs(pose).max()) if np.abs(x_adv - expected).max() <= tolerance else np.inf


_ONE_BY_ONE: dict[str, Callable[[Any, np.ndarray, np.ndarray, np.ndarray], float]] = {
    "L0": _pixel_count,
    "Patch": _patch_side,
    "UniversalPatch": _pasted_side,
    "Spatial": _warp_scale,
}
