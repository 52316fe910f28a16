"""jostle's own image corruptions. They are not those of CIFAR-10-C, and the figures are not comparable.

Each takes one image in [0, 1] with shape (H, W, C), a strength, and a random generator.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # It loads `ndimage` on first use.

Corruption = Callable[[np.ndarray, float, np.random.RandomState], Any]
SEVERITIES = range(1, 6)
# The blur is given in pixels of an image with this side, and grows with the image.
_REFERENCE_SIDE = 32


def _noise(x: np.ndarray, deviation: float, random: np.random.RandomState) -> Any:
    return x + random.normal(0, deviation, x.shape)


def _blur(x: np.ndarray, deviation: float, _: np.random.RandomState) -> Any:
    pixels = deviation * min(x.shape[:2]) / _REFERENCE_SIDE
    return scipy.ndimage.gaussian_filter(x, (pixels, pixels, 0), mode="nearest")


def _contrast(x: np.ndarray, kept: float, _: np.random.RandomState) -> Any:
    mean: np.ndarray = x.mean(axis=(0, 1))
    return mean + kept * (x - mean)


def _brightness(x: np.ndarray, added: float, _: np.random.RandomState) -> Any:
    return x + added


def _pixelation(x: np.ndarray, kept: float, _: np.random.RandomState) -> Any:
    from PIL import Image

    size = (x.shape[1], x.shape[0])
    small = (max(round(kept * size[0]), 1), max(round(kept * size[1]), 1))
    channels = (Image.fromarray(channel.astype(np.float32)) for channel in np.moveaxis(x, 2, 0))
    shrunk = (channel.resize(small, Image.Resampling.BOX) for channel in channels)
    return np.dstack([np.asarray(channel.resize(size, Image.Resampling.NEAREST)) for channel in shrunk])


def _jpeg(x: np.ndarray, quality: float, _: np.random.RandomState) -> Any:
    return through_jpeg(np.round(255 * x).astype(np.uint8), int(quality)) / 255


def through_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    """Encodes a uint8 image of shape (H, W, 1) or (H, W, 3) as JPEG, and decodes it again."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)).reshape(pixels.shape)


CORRUPTIONS: dict[str, tuple[Corruption, tuple[float, ...]]] = {
    "noise": (_noise, (0.04, 0.08, 0.12, 0.18, 0.26)),
    "blur": (_blur, (0.5, 0.75, 1.0, 1.5, 2.0)),
    "contrast": (_contrast, (0.75, 0.5, 0.35, 0.25, 0.15)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "pixelation": (_pixelation, (0.8, 0.5, 0.37, 0.25, 0.18)),
    "jpeg": (_jpeg, (60, 40, 25, 12, 5)),
}
"""Each corruption, with its strength at severities 1 to 5."""


def corrupt(x: np.ndarray, name: str, severity: int, key: np.ndarray) -> np.ndarray:
    """Corrupts one grey or RGB image in [0, 1], at a severity from 1 to 5. `key` seeds any noise."""
    function, strengths = CORRUPTIONS[name]
    corrupted = function(np.atleast_3d(x), strengths[severity - 1], np.random.RandomState(key))
    return np.array(np.clip(corrupted, 0, 1), np.float32).reshape(x.shape)
