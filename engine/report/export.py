"""Exports a result's adversarial examples for other tools, as a NumPy archive or as PNG images."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import is_image
from jostle.engine.core.epsilons import Radius
from jostle.engine.core.errors import InputError
from jostle.engine.core.files import require_writable, write_new
from jostle.engine.evaluation.recheck import verifier_for
from jostle.engine.report.gallery import to_png
from jostle.engine.results.result import Result, Status


def export_npz(result: Result, eps: Radius | None, path: Path) -> None:
    """Writes `x`, which is the clean input where no break was found, with `y`, `ids` and `broken`."""
    file, broken = io.BytesIO(), result.status(eps) == Status.BROKEN
    np.savez(file, x=result.adversarial(eps), y=result.data.labels, ids=result.data.ids, broken=broken)
    write_new(path, file.getvalue())


def export_png(result: Result, eps: Radius | None, model: Classifier, folder: Path) -> tuple[int, int]:
    """Writes `LABEL/ID.png` for each adversarial example that still fools the model once rounded to 8 bits.

    The rounded image must also stay within the threat set.

    Returns:
        The numbers of images written, and of adversarial examples lost to rounding.
    """
    data, radius = result.data, result.eps[result.level(eps)]
    threat, bounds = result.threat, result.threat.bounds
    if not is_image(data.inputs.shape) or bounds is None or bounds[0].min() < 0 or bounds[1].max() > 1:
        raise InputError("PNG files need grey or RGB images within [0, 1]; export as npz")
    require_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty")
    verifier, written = verifier_for(result, model), 0
    is_broken = result.status(eps) == Status.BROKEN
    for chunk in data.inputs.chunks():
        index = chunk[is_broken[chunk]]
        if not len(index):
            continue
        clean, found = data.inputs.read(index), result.adversarial(eps, index)
        rounded = [threat.to_levels(x, x_adv, radius) for x, x_adv in zip(clean, found, strict=True)]
        files = [to_png(pixels) for pixels, _ in rounded]
        decoded = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files]).reshape(clean.shape)
        verdicts = verifier.judge(index, decoded / np.float32(255), "png", result.settings["draws"])
        for row, file, (_, inside), verdict in zip(index, files, rounded, verdicts.rows(), strict=True):
            if inside and verdict.wrong >= 0.5:
                write_new(folder / str(data.labels[row]) / f"{data.ids[row]}.png", file)
                written += 1
    return written, int(is_broken.sum()) - written
