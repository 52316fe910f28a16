"""Adversarial examples as files for other tools."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import Radius
from jostle.engine.errors import InputError
from jostle.engine.files import require_writable, write_new
from jostle.engine.report.gallery import is_image, to_png
from jostle.engine.results.recheck import verifier_for
from jostle.engine.results.result import Result, Status
from jostle.engine.threats import Ball, Posed

# Covers the rounding of k/255 in float32, and of an epsilon such as 8/255 in float64.
_LEVEL_SLACK = 1e-4


class Exported(NamedTuple):
    """The ids of the broken examples that were written, and of those whose break did not survive rounding."""

    written: list[int]
    lost: list[int]


def export_npz(result: Result, eps: Radius | None, path: Path) -> None:
    """Writes `x`, which is the clean input where no break was found, with `y`, `ids` and `broken`."""
    file, broken = io.BytesIO(), result.status(eps) == Status.BROKEN
    np.savez(file, x=result.adversarial(eps), y=result.data.labels, ids=result.data.ids, broken=broken)
    write_new(path, file.getvalue())


def export_png(result: Result, eps: Radius | None, model: Classifier, folder: Path) -> Exported:
    """Writes `LABEL/ID.png` for each break that, rounded to 8 bits inside the ball, still fools the model."""
    data, radius = result.data, result.eps[result.level(eps)]
    threat, bounds = result.threat, result.threat.bounds
    # A ball is measured in whole levels, and a camera would round a turned or pasted image too.
    reach = np.finfo(float).max if isinstance(threat, Ball) else radius
    if not is_image(data.inputs.shape) or bounds is None or bounds[0].min() < 0 or bounds[1].max() > 1:
        raise InputError("PNG files need grey or RGB images within [0, 1]; export as npz")
    require_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty")
    verifier, exported = verifier_for(result, model), Exported([], [])
    is_broken = result.status(eps) == Status.BROKEN
    for index in data.inputs.chunks():
        if not len(index := index[is_broken[index]]):
            continue
        clean, found = (
            255 * x.astype(np.float64) for x in (data.inputs.read(index), result.adversarial(eps, index))
        )
        rounded = [
            _rounded(*pair, 255 * radius, threat.order)
            if isinstance(threat, Ball)
            else (pair[1].round().astype(np.uint8), True)
            for pair in zip(clean, found, strict=True)
        ]
        files = [to_png(pixels) for pixels, _ in rounded]
        decoded = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files]).reshape(clean.shape)
        verdicts = verifier.judge(index, decoded / np.float32(255), "png", result.settings["draws"])
        for row, file, (_, inside), verdict in zip(index, files, rounded, verdicts, strict=True):
            holds = (
                inside and (isinstance(threat, Posed) or verdict.distance <= reach) and verdict.wrong >= 0.5
            )
            (exported.written if holds else exported.lost).append(int(data.ids[row]))
            if holds:
                write_new(folder / str(data.labels[row]) / f"{data.ids[row]}.png", file)
    return exported


def _rounded(clean: np.ndarray, found: np.ndarray, radius: float, order: float) -> tuple[np.ndarray, bool]:
    """Rounds to whole levels, as near to `found` as the ball allows. Also says if the result is inside it."""
    clean = np.where(np.abs(clean - clean.round()) < _LEVEL_SLACK, clean.round(), clean)
    radius, nearest = radius + _LEVEL_SLACK, found.round()
    inward = np.where(
        np.abs(nearest - clean) > np.abs(found - clean), nearest - np.sign(nearest - found), nearest
    )
    inward = np.where(np.abs(inward - clean) < np.abs(nearest - clean), inward, nearest)
    if order == np.inf:
        pixels = np.where(np.abs(nearest - clean) <= radius, nearest, inward)
    else:
        # Features round outwards, the nearest to doing so first, for as long as the budget lasts.
        extra = (np.abs(nearest - clean) ** order - np.abs(inward - clean) ** order).ravel()
        ranked = np.argsort(np.abs(nearest - found), axis=None, kind="stable")
        room = radius**order - np.sum(np.abs(inward - clean) ** order)
        outward = np.zeros(found.size, bool)
        outward[ranked] = np.cumsum(extra[ranked]) <= room
        pixels = np.where(outward.reshape(found.shape), nearest, inward)
    return pixels.astype(np.uint8), bool(np.linalg.norm((pixels - clean).ravel(), order) <= radius)
