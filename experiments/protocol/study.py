"""One data set, read for training and for scoring."""

import dataclasses
import functools
import threading
from typing import Any

import jax.numpy as jnp
import numpy as np
from absl import flags

from jostle.engine import preflight
from jostle.engine.classifier import Classifier
from jostle.engine.data import Dataset, Inputs
from jostle.engine.epsilons import parse_epsilons
from jostle.engine.errors import InputError
from jostle.experiments import arguments, loading, options
from jostle.experiments.datasets import hemisphere, sources
from jostle.experiments.datasets.base import UnusedHint
from jostle.experiments.protocol.scoring import Exam
from jostle.experiments.protocol.settings import Settings
from jostle.models.store import StoredModel
from jostle.models.training import architectures
from jostle.models.training.recipe import Recipe
from jostle.models.training.tangents import Tangents
from jostle.models.training.trainer import Problem

_ATTACKED, _MOST_CLASSES, _STATISTICS_SAMPLE = 1000, 100_000, 4096


class Study:
    """Reads the test examples at once, so that a fault in them shows before any training.

    Attributes:
        title: Tells the studies of one run apart.
        settings: The flags, with their defaults for this data.
        exam: How checkpoints are scored.
    """

    def __init__(self, values: flags.FlagValues, **changes: Any) -> None:
        """`changes` stand in for flags that say how to read the data."""
        self._values, self._lock = values, threading.Lock()
        self._hints = dataclasses.replace(arguments.hints(values), **changes)
        if values.test_data == values.data:
            raise InputError(
                "--test_data names the training data; leave it out to use that data's test split"
            )
        made = hemisphere.from_hints(self._hints) if hemisphere.is_named(values.data) else None
        self.title = f"hemisphere, d={made.dimension}, c={made.classes}" if made else str(values.data)
        self._test = self._test_selection()
        self._shape = _model_shape(self._test.shapes()[0])
        self.settings = Settings(values, self._shape, made)
        self._threat = options.threat_from(values)
        self._threat.bind(self._shape, parse_epsilons([self.settings.eps, self.settings.train_eps]))

    @functools.cached_property
    def exam(self) -> Exam:
        values, (x, y, _) = self._values, self._test.examples()
        if values.examples is not None:
            attacked = self._test_selection(values.examples).index
        elif len(y) > _ATTACKED and y.ndim == 1 and len(np.unique(y[:_ATTACKED])) < len(np.unique(y)):
            attacked = np.sort(np.random.RandomState(0).permutation(len(y))[:_ATTACKED])
        else:
            attacked = np.arange(min(len(y), _ATTACKED))
        surrogate = loading.model_from(values.surrogate, lambda: self._shape) if values.surrogate else None
        presets = tuple(dict.fromkeys(name.strip().lower() for name in self.settings["evaluation"]))
        return Exam(x, y, attacked, self._threat, self.settings.eps, presets, surrogate, values.devices)

    @functools.cached_property
    def problem(self) -> Problem:
        x, y, _ = self._training_selection().examples()
        labels = np.asarray(y).reshape(len(y), -1)
        if labels.dtype.kind not in "biuf" or not np.abs(labels).max() < _MOST_CLASSES:
            raise InputError(f"the labels must be class numbers below {_MOST_CLASSES:,}")
        classes = labels.shape[1] if labels.shape[1] > 1 else max(int(labels.max()) + 1, 2)
        stand_in = Classifier(lambda _, x: jnp.zeros((len(x), classes)), input_shape=self._shape)
        data, _ = preflight.prepare_data(stand_in, x, y, self._threat, (), None, None)
        threat = self._threat.bind(self._shape)
        self.exam.check(stand_in, data)
        family, config = architectures.design(self.settings["network"], self._shape, classes)
        blank = StoredModel(family, config, {})
        if self.settings["standardise"]:
            blank = dataclasses.replace(blank, **_statistics(data.inputs))
        estimator = self.settings.autoencoder
        fitted = functools.cache(functools.partial(self._tangents, data))

        def tangents() -> Tangents:
            with self._lock:
                return fitted()

        return Problem(blank, data, threat, tangents, dataclasses.asdict(estimator) if estimator else {})

    def recipe(self, method: str, seed: int) -> Recipe:
        return self.settings.recipe(method, seed, len(self.problem.data))

    def model_from(self, spec: str) -> Classifier:
        """Loads a checkpoint from elsewhere, and refuses one that does not fit the test examples."""
        model = loading.model_from(spec, lambda: self._shape)
        self.exam.check(model)
        return model

    def describe_training(self, recipe: Recipe) -> str:
        """All but the attack."""
        examples = len(self.problem.data) - recipe.validation
        return (
            f"{self.settings['network']}, {recipe.epochs} epochs of {examples:,} examples in batches of "
            f"{recipe.batch_size}; {recipe.optimiser} at {recipe.learning_rate:g} ({recipe.schedule}), "
            f"weight decay {recipe.weight_decay:g}; augmentation {recipe.augment}"
        )

    def _tangents(self, data: Dataset) -> Tangents:
        if (estimator := self.settings.autoencoder) is None:
            assert self.settings.hemisphere is not None
            return self.settings.hemisphere.tangents()
        tangents, explained = estimator.fit(data.inputs)
        print(f"tangents: {estimator.latent} dimensions, from an autoencoder that explains {explained:.1%}")
        return tangents

    def _open(self, spec: str, span: str = ":", **changes: Any) -> sources.Selection:
        hints = dataclasses.replace(self._hints, **changes)
        return sources.Selection(spec, span, hints, arguments.framing(self._values))

    def _test_selection(self, span: str = ":") -> sources.Selection:
        values = self._values
        if values.test_data:
            return self._open(values.test_data, span, labels=values.test_labels)
        if self._has_splits or not self._trains:
            return self._open(values.data, span)
        raise InputError(f"{values.data} has no separate train and test splits; give --test_data")

    def _training_selection(self) -> sources.Selection:
        return self._open(self._values.data, split="train" if self._has_splits else None)

    @property
    def _trains(self) -> bool:
        return "methods" not in self._values or self._values.methods != ["none"]

    @functools.cached_property
    def _has_splits(self) -> bool:
        try:
            self._open(self._values.data, split="train" if self._trains else "test")
        except UnusedHint:
            return False
        return True


def _model_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Images as (H, W, C), however the data holds them."""
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
        return (*shape[1:], shape[0])
    return (*shape, 1) if len(shape) == 2 else shape


def _statistics(inputs: Inputs) -> dict[str, Any]:
    """The mean and deviation of each channel or feature, rounded so that every machine gets the same."""
    rows = np.unique(np.linspace(0, len(inputs) - 1, _STATISTICS_SAMPLE).astype(int))
    x = inputs.read(rows).reshape(-1, inputs.shape[-1]).astype(np.float64)
    mean, std = x.mean(axis=0), x.std(axis=0)
    # A feature that hardly varies would magnify an attack on it.
    std = np.maximum(std, np.ptp(x, axis=0) / 10)
    std[std == 0] = std.max() or 1
    return {
        name: tuple(float(f"{each:.4g}") for each in values)
        for name, values in (("mean", mean), ("std", std))
    }
