"""Broken examples as images: clean, perturbation and adversarial."""

import io
from typing import NamedTuple

import numpy as np

from jostle.engine.measures import measure
from jostle.engine.results.result import Result, Status
from jostle.engine.threats import Spatial, UniversalPatch

_EXAMPLES = 8
_LEAST_SIDE = 112


class Exhibit(NamedTuple):
    """`images` maps what each shows to a PNG file's bytes."""

    example: int
    caption: str
    images: dict[str, bytes]


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def to_png(pixels: np.ndarray) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG")
    return file.getvalue()


def exhibits(result: Result) -> list[Exhibit]:
    """The first few examples that are broken at the largest epsilon; none if the inputs are not images."""
    eps, data = result.eps[-1], result.data
    chosen = np.flatnonzero(result.status(eps) == Status.BROKEN)[:_EXAMPLES]
    if not is_image(data.inputs.shape) or not len(chosen):
        return []
    found = []
    for row, x, x_adv in zip(chosen, data.inputs.read(chosen), result.adversarial(eps, chosen), strict=True):
        change, low, high = x_adv - x, min(x.min(), x_adv.min(), 0), max(x.max(), x_adv.max(), 1)
        reach = max(np.abs(change).max(), 1e-30)
        images = {
            "clean": _shown(x, low, high),
            "perturbation": _shown(change, -reach, reach),
            "adversarial": _shown(x_adv, low, high),
        }
        mistake = f"class {data.labels[row]} taken for {result.verdicts.prediction[row, -1]}"
        caption = f"Example {data.ids[row]}: {mistake}, {_how(result, row, x, x_adv)}"
        found.append(Exhibit(int(row), caption, images))
    return found


def _how(result: Result, row: int, x: np.ndarray, x_adv: np.ndarray) -> str:
    if isinstance(result.threat, Spatial):
        return "turned {:.3g} degrees, moved {:.2g} down and {:.2g} right".format(
            *result.poses(result.eps[-1])[row]
        )
    if isinstance(result.threat, UniversalPatch):
        return "with the patch at row {:g}, column {:g}".format(*result.poses(result.eps[-1])[row])
    return f"at distance {measure(result.threat, x[None], x_adv[None])[0]:.3g}"


def _shown(values: np.ndarray, low: float, high: float) -> bytes:
    pixels = np.round(255 * (values - low) / (high - low)).astype(np.uint8)
    zoom = max(_LEAST_SIDE // max(pixels.shape[:2]), 1)
    return to_png(pixels.repeat(zoom, axis=0).repeat(zoom, axis=1))
