"""`measure_shift`: accuracy on other test sets and on corrupted images, with no attacker."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jostle.engine.api.attachments import attach
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import Inputs, is_image
from jostle.engine.core.errors import InputError, require_choice
from jostle.engine.core.findings import announce
from jostle.engine.core.random import derive_key
from jostle.engine.core.temp_array import TempArray
from jostle.engine.evaluation.problem import Problem, prepare
from jostle.engine.optimise.precision import FULL
from jostle.engine.results.settings import OVERWRITE_ADVICE, as_json, same_model_and_examples
from jostle.engine.shift.corruptions import CORRUPTIONS, SEVERITIES, corrupt
from jostle.engine.shift.record import FILE, OURS, Measurement, Shift, load_shift, require_room
from jostle.engine.threats import Linf

Name = str | tuple[str, str, int]


def measure_shift(
    model: Classifier,
    x: Any,
    y: Any,
    sets: Mapping[Name, tuple[Any, Any]] | None = None,
    *,
    corruptions: bool | Sequence[str] = True,
    bounds: tuple[Any, Any] | None = (0.0, 1.0),
    seed: int = 0,
    ids: Any = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Shift:
    """Measures a model's accuracy under natural distribution shift: on other test sets and corrupted images.

    No attack is run. The built-in corruptions are "noise", "blur", "contrast", "brightness", "pixelation" and
    "jpeg", each at five severities. They are not those of CIFAR-10-C, and the figures are not comparable.

    Args:
        model: The classifier.
        x: The usual test inputs, as for `evaluate`. They give the clean accuracy, and the built-in
            corruptions are applied to them, for which they must be grey or RGB images.
        y: Their labels.
        sets: Other test sets, each as `(x, y)` under its name. For a set that you corrupted yourself, such as
            a part of CIFAR-10-C, the name is the tuple `(family, corruption, severity)`.
        corruptions: True for all the built-in corruptions, False for none, or a list of their names.
        bounds: The lowest and highest valid input value, as for a threat.
        seed: Fixes the noise.
        ids: The examples' positions in their test set, so that an example gets the same noise in any subset.
        out: A folder or a bucket's URL in which to save `shift.json`. Earlier measurements there of the same
            model and examples are kept. If it holds their evaluation too, its report then shows them all.
        overwrite: Replace measurements in `out` that are of another model or other examples.

    Returns:
        The measurements of this call. `load_shift(out)` gives the earlier ones as well.

    Raises:
        InputError: If there is nothing to measure, or a set does not fit the model.
    """
    if isinstance(corruptions, bool):
        corruptions = list(CORRUPTIONS) if corruptions else []
    chosen = list(dict.fromkeys(corruptions))
    for name in chosen:
        require_choice("each corruption", name, tuple(CORRUPTIONS))
    if not chosen and not sets:
        raise InputError("there is no shift to measure; give another test set, or the corruptions")

    def problem_for(x: Any, y: Any, ids: Any = None) -> Problem:
        return prepare(model, x, y, Linf(bounds), 0, seed=seed, ids=ids, precision=FULL)

    usual = problem_for(x, y, ids)
    data, described = usual.data, usual.describe()
    settings = as_json({name: described[name] for name in ("model", "data", "seed", "versions")})
    if chosen and not (is_image(data.inputs.shape) and _has_range(data.inputs)):
        raise InputError("the built-in corruptions need grey or RGB images as (H, W, C), with finite bounds")
    announce(usual.about_accuracy())

    def measurements() -> Iterator[Measurement]:
        for name, (other_x, other_y) in (sets or {}).items():
            label = (name, "", 0) if isinstance(name, str) else name
            try:
                yield _measured(label, problem_for(other_x, other_y))
            except InputError as error:
                raise InputError(f"in {' '.join(label[:2]).strip()}, {error}") from error
        for name in chosen:
            for severity in SEVERITIES:
                corrupted = _corrupted(data.inputs, data.ids, name, severity, int(seed))
                yield _measured((OURS, name, severity), problem_for(corrupted, data.labels, data.ids))

    if out is None:
        return Shift(settings, _accuracy(usual), tuple(measurements()))
    with attach(out, "shift") as (folder, _):
        require_room(folder)
        earlier = _earlier(folder, settings, overwrite)
        shift = Shift(settings, _accuracy(usual), tuple(measurements()))
        # A new measurement replaces an earlier one of the same source, corruption and severity.
        merged = {each[:3]: each for each in (*earlier, *shift.measurements)}
        dataclasses.replace(shift, measurements=tuple(merged.values())).save(folder)
    return shift


def _earlier(folder: Path, settings: dict[str, Any], overwrite: bool) -> tuple[Measurement, ...]:
    """Returns the measurements to keep. A damaged file, or another model's, is refused unless `overwrite`."""
    with contextlib.suppress(InputError) if overwrite else contextlib.nullcontext():
        if (folder / FILE).exists():
            earlier = load_shift(folder)
            if same_model_and_examples(earlier.settings, settings):
                return earlier.measurements
            raise InputError(
                f"{folder} holds the shift of another model or other examples; {OVERWRITE_ADVICE}"
            )
    return ()


def _has_range(inputs: Inputs) -> bool:
    return inputs.bounds is not None and bool(np.isfinite(inputs.bounds[1] - inputs.bounds[0]).all())


def _corrupted(inputs: Inputs, ids: np.ndarray, name: str, severity: int, seed: int) -> TempArray:
    """Returns a corrupted copy of every image. The bounds are mapped to [0, 1] for the corruption."""
    assert inputs.bounds is not None
    lower, width = inputs.bounds[0], np.maximum(inputs.bounds[1] - inputs.bounds[0], np.float32(1e-30))
    buffer = TempArray(inputs.shape, np.dtype(np.float32))
    buffer.require_room(len(inputs))
    for index in inputs.chunks():
        images = zip((inputs.read(index) - lower) / width, ids[index].tolist(), strict=True)
        corrupted = [corrupt(x, name, severity, derive_key(seed, number, name)) for x, number in images]
        buffer.extend(lower + width * np.stack(corrupted))
    return buffer


def _accuracy(problem: Problem) -> float:
    return float(problem.clean.verdicts.correct.mean())


def _measured(label: tuple[str, str, int], problem: Problem) -> Measurement:
    data = problem.data
    return Measurement(*label, len(data), _accuracy(problem), data.inputs.fingerprint(data.labels))
