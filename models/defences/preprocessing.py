"""Input-transformation defences on NHWC images in [0, 1], written as their authors would: without BPDA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.core.errors import InputError
from jostle.engine.shift.corruptions import through_jpeg

_KEPT_BITS = 3
_JPEG_QUALITY = 75
_MOST_PADDING = 0.1


def bit_depth(x: Array) -> Array:
    """Keeps the top bits of each 8-bit value (Guo et al., 2018)."""
    dropped = 8 - _KEPT_BITS
    return (_to_bytes(x) >> dropped << dropped) / 255


def jpeg(x: Array) -> Array:
    """A round trip through Pillow's JPEG codec, on the host."""
    if _image_shape(x)[2] not in (1, 3):
        raise InputError(f"JPEG needs images with 1 or 3 channels, not {x.shape[-1]}")
    pixels = _to_bytes(x)
    decoded: Array = jax.pure_callback(_recompress, pixels, pixels, vmap_method="expand_dims")
    return decoded / 255


def median(x: Array) -> Array:
    """A 3x3 median filter (Xu et al., 2018), with the edge repeated."""
    height, width, _ = _image_shape(x)
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    # Each column of the window is sorted. The median of all nine is then the median of three values: the
    # largest of the minima, the median of the medians, and the smallest of the maxima.
    lows, middles, highs = (
        [rank[:, :, left : left + width] for left in range(3)]
        for rank in _sorted(*(padded[:, top : top + height] for top in range(3)))
    )
    return _sorted(_sorted(*lows)[2], _sorted(*middles)[1], _sorted(*highs)[0])[1]


def resize_and_pad(x: Array, key: Array) -> Array:
    """Shrinks by up to a tenth, and pads with black at a random offset (after Xie et al., 2018)."""
    sides = np.array(_image_shape(x)[:2])
    size_key, offset_key = jax.random.split(key)
    padding = jnp.round(jax.random.uniform(size_key, maxval=_MOST_PADDING) * sides).astype(int)
    offset = jax.random.randint(offset_key, (2,), 0, padding + 1)
    moved: Array = jax.image.scale_and_translate(
        x, x.shape, (1, 2), 1 - padding / sides, offset.astype(x.dtype), "linear", antialias=False
    )
    return moved


def gaussian_noise(sigma: float, x: Array, key: Array) -> Array:
    """Adds Gaussian noise of standard deviation `sigma`, without clipping."""
    return x + sigma * jax.random.normal(key, x.shape, x.dtype)


def _image_shape(x: Array) -> tuple[int, ...]:
    if x.ndim != 4:
        raise InputError(f"this defence needs images of shape (H, W, C), not {x.shape[1:]}")
    return x.shape[1:]


def _to_bytes(x: Array) -> Array:
    return jnp.round(255 * jnp.clip(x, 0, 1)).astype(jnp.uint8)


def _sorted(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    return jnp.minimum(low, c), jnp.maximum(low, jnp.minimum(high, c)), jnp.maximum(high, c)


def _recompress(batch: np.ndarray) -> np.ndarray:
    images = np.asarray(batch).reshape(-1, *batch.shape[-3:])
    return np.reshape([through_jpeg(pixels, _JPEG_QUALITY) for pixels in images], batch.shape)
