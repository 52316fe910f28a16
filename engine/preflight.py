"""Checks that the model and the data fit together, made before any attack."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jostle.engine import layouts
from jostle.engine.batches import read_batches, shuffles
from jostle.engine.classifier import Classifier
from jostle.engine.data import Dataset, Inputs, as_array, as_labels, to_numpy
from jostle.engine.errors import InputError
from jostle.engine.threats import Threat


def prepare_data(
    model: Classifier, x: Any, y: Any, threat: Threat, eps: Sequence[float], target: Any, ids: Any
) -> tuple[Dataset, Threat]:
    """Checks the data against the model and the threat, and returns both ready for use."""
    target = None if target is None else to_numpy(target, "target")
    if y is None:
        x, y = read_loader(x, target, ids)
    inputs = fit(model.current(), as_array(x))
    layouts.require_pixels(model, inputs.shape, threat)
    threat = layouts.in_model_layout(threat, inputs).bind(inputs.shape, eps)
    inputs = dataclasses.replace(inputs, bounds=threat.bounds)
    if inputs.array.dtype != np.uint8 and inputs.holds_wide_pixels():
        inputs = dataclasses.replace(inputs, as_uint8=True)
    inputs.check()
    threat.check(inputs)
    classes = count_classes(model, inputs)
    labels = as_labels("labels", y, len(inputs), classes)
    layouts.refuse_wrong_order(model, inputs, labels)
    targets = None
    if target is not None:
        targets = as_labels(
            "targets", target if np.ndim(target) else [target] * len(labels), len(labels), classes
        )
        if same := np.count_nonzero(targets == labels):
            raise InputError(f"the target is the true label for {same} examples; leave those out")
    ids = np.arange(len(labels)) if ids is None else to_numpy(ids, "ids")
    if ids.shape != labels.shape or ids.dtype.kind not in "iu":
        raise InputError(f"ids must hold one whole number for each of the {len(labels)} examples")
    return Dataset(inputs, labels, ids.astype(np.int64), targets), threat


def read_loader(loader: Any, target: Any, ids: Any) -> tuple[Any, Any]:
    """Reads an iterable of batches, unless its order would not be that of the targets or ids."""
    if shuffles(loader) and (ids is not None or np.ndim(target)):
        raise InputError("the loader shuffles, so ids and targets would go with the wrong examples")
    return read_batches(loader)


def count_classes(model: Classifier, inputs: Inputs) -> int:
    return int(model.trace(2, inputs.shape).outputs.logits.shape[1])


def fit(model: Classifier, array: Any) -> Inputs:
    """Finds the layout in which the model takes the examples: as given, NCHW, or with other axes of one."""
    given = tuple(array.shape[1:])
    options = [Inputs(array, given)]
    if len(given) == 3:
        options.append(Inputs(array, (*given[1:], given[0]), channels_first=True))
    if len(given) == 2:
        options.append(Inputs(array, (*given, 1)))
    if model.input_shape is not None:
        wanted = tuple(model.input_shape)
        if _same_order(given, wanted):
            options.append(Inputs(array, wanted))
        options = [inputs for inputs in options if inputs.shape == wanted][:1]
        if not options:
            raise InputError(f"the model takes examples of shape {wanted}, but the data's are {given}")
    errors = []
    for inputs in options:
        try:
            model.trace(2, inputs.shape)
        except InputError as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0]


def _same_order(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether a reshape is all it takes. A flat colour image could list its channels first or last."""
    fewer, more = sorted(([size for size in shape if size > 1] for shape in (given, wanted)), key=len)
    return fewer == more or (len(more) == 2 and fewer == [math.prod(more)] and min(more) > 4)
