"""The verifier's own geometry: the smallest epsilon whose threat set holds an input.

This is NumPy and SciPy in float64, written apart from the JAX geometry that the attacks use, so that a
mistake there cannot also pass here. Each built-in threat names one of these functions as its `measure`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # It loads `ndimage` on first use.

# A float32 coordinate is off by about this share of the image's side.
_COORDINATE_ERROR = 2.0**-20


def measure(threat: Any, x: np.ndarray, x_adv: np.ndarray, poses: np.ndarray | None = None) -> np.ndarray:
    """Returns the distance of each row of `x_adv` from that of `x`, in the units of the threat's epsilon.

    The distance is infinite for an input that is not finite, leaves the bounds or changes a masked feature.
    """
    poses = np.full((len(x), 3), np.nan) if poses is None else poses.astype(np.float64)
    allowed = np.isfinite(x_adv)
    if threat.bounds is not None:
        allowed &= x_adv >= threat.bounds[0]
        allowed &= x_adv <= threat.bounds[1]
    moved = x_adv != x
    if threat.mask is not None:
        allowed &= threat.mask | ~moved
    allowed = allowed.reshape(len(x), -1).all(axis=1)
    distances = np.where(allowed, 0, np.inf)
    changed = allowed & moved.reshape(len(x), -1).any(axis=1)
    if changed.any():
        # A user's own measure gets copies, so that it cannot alter the input that will be stored.
        built_in = type(threat).measure is lp_norm
        rows = slice(None) if built_in and changed.all() else changed
        distances[rows] = threat.measure(x[rows], x_adv[rows], poses[rows])
    return np.where(distances >= 0, distances, np.inf)


def lp_norm(ball: Any, x: np.ndarray, x_adv: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Returns the Lp norm of each row's change, where p is `ball.order`."""
    change, p = x_adv.astype(np.float64).reshape(len(x), -1), ball.order
    change -= x.reshape(len(x), -1)
    np.abs(change, out=change)
    return np.asarray(change.max(axis=1) if p == np.inf else np.sum(change**p, axis=1) ** (1 / p))


def _for_each_row(distance: Callable[..., float]) -> Callable[..., np.ndarray]:
    """Makes a function of one example take a batch."""
    return lambda threat, *batch: np.array([distance(threat, *row) for row in zip(*batch, strict=True)])


def _changed_pixels(x: np.ndarray, x_adv: np.ndarray) -> Any:
    return np.any(x_adv != x, axis=2) if x.ndim == 3 else x_adv != x


@_for_each_row
def pixel_count(_: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    """Returns how many pixels differ from the clean input in any channel."""
    return float(np.count_nonzero(_changed_pixels(x, x_adv)))


@_for_each_row
def patch_side(patch: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    """Returns the side of the smallest square on the patch's grid that covers every changed pixel.

    Such a square starts at the last multiple of the stride before the change, or ends at the image's edge.
    """
    sides = [
        min(indices.max() + 1 - indices.min() // patch.stride * patch.stride, length - indices.min())
        for indices, length in zip(np.nonzero(_changed_pixels(x, x_adv)), x.shape, strict=False)
    ]
    return float(max(sides))


@_for_each_row
def pasted_side(patch: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    """Returns the patch's side if `x_adv` is `x` with the patch at `pose`, on the grid; or else infinity."""
    side, expected = len(patch.content), x.copy()
    for start, length in zip(pose[:2], x.shape, strict=False):
        if not (start == length - side or (0 <= start < length - side and start % patch.stride == 0)):
            return np.inf
    top, left = pose[:2].astype(int)
    expected[top : top + side, left : left + side] = patch.content
    return side if np.array_equal(x_adv, np.clip(expected, *patch.bounds or (None, None))) else np.inf


@_for_each_row
def warp_scale(spatial: Any, x: np.ndarray, x_adv: np.ndarray, pose: np.ndarray) -> float:
    """Returns the largest entry of `pose` if SciPy's warp by that pose gives `x_adv`; or else infinity."""
    if not np.isfinite(pose).all():
        return np.inf
    lower, upper = spatial.bounds or (-np.inf, np.inf)
    background, shift = np.where(np.isfinite(lower), lower, 0), pose[1:] * spatial.pixels
    image = np.atleast_3d(x.astype(np.float64) - background)
    border = int(min(np.abs(shift).max(), max(x.shape))) + 1
    options: dict[str, Any] = {"order": 1, "mode": "grid-constant", "prefilter": False}
    canvas = np.pad(image, [(border, border), (border, border), (0, 0)])
    canvas = scipy.ndimage.rotate(canvas, pose[0] * spatial.degrees, reshape=False, **options)
    canvas = scipy.ndimage.shift(canvas, [*shift, 0], **options)[border:-border, border:-border]
    expected = np.clip(canvas.reshape(x.shape) + background, lower, upper)
    tolerance = _COORDINATE_ERROR * (max(x.shape[:2]) * np.abs(image).max() + np.abs(background).max())
    return float(np.abs(pose).max()) if np.abs(x_adv - expected).max() <= tolerance else np.inf
