"""Scores the clean inputs, and finds the form of the model whose outputs are best to attack."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jostle.engine.core import jaxprs, tables
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import Dataset
from jostle.engine.core.errors import InputError
from jostle.engine.core.random import derive_key
from jostle.engine.gradients import duplicates, last_steps
from jostle.engine.optimise import compiling
from jostle.engine.optimise.layers import winograd
from jostle.engine.search.layout import Layout
from jostle.engine.threats import Threat
from jostle.engine.verify.verifier import Verdict, Verifier

SAMPLE = 8
"""How many clean inputs are enough to probe a model's structure."""


class CleanPass(NamedTuple):
    """The model's outputs on the clean inputs.

    Attributes:
        model: The form of the model that the search attacks, which gives logits.
        logits: The outputs of that form, with shape (examples, classes).
        verdicts: The verifier's verdicts, from the model as the user gave it.
        refusal: The model's mean score for abstaining on each input.
        with_last_steps: The model including its last operations, if `model` leaves out some that can change
            the prediction.
    """

    model: Classifier
    logits: np.ndarray
    verdicts: Verdict
    refusal: np.ndarray
    with_last_steps: Classifier | None = None


def build_verifier(model: Classifier, threat: Threat, data: Dataset, seed: int, layout: Layout) -> Verifier:
    """Returns a verifier that runs on the layout's devices and threads."""
    jaxpr = model.trace(2, data.inputs.shape).program.jaxpr
    # The program stays as it is, but XLA is told which of its libraries suits wide layers.
    layers = winograd.choose_layers(list(jaxprs.equations(jaxpr))) if layout.platform == "cpu" else []
    options = winograd.compiler_options(layers) | compiling.options(layout.platform)
    return Verifier(model, threat, data, seed, layout.verifier_batch, layout.workers, options, layout.devices)


class Scorer:
    """Runs verifiers of one or more models on the same examples, and adds up their passes.

    Attributes:
        verifier: The verifier of the model under attack. Its count of passes includes those of the others.
    """

    def __init__(self, model: Classifier, threat: Threat, data: Dataset, seed: int, layout: Layout) -> None:
        self._model, self._threat, self._data, self._seed, self._layout = model, threat, data, seed, layout
        self.verifier = self._verifier(model)

    def sample(self) -> np.ndarray:
        """Returns a few clean inputs, repeating some if the data has too few."""
        return self._data.inputs.read(np.arange(SAMPLE) % len(self._data))

    def clean_pass(self, model: Classifier) -> CleanPass:
        """Scores `model`, and removes any final softmax or duplicated class that would mislead an attack."""
        # A user's own criterion must see the outputs exactly as the model gives them.
        if model.labels_only or not self._threat.criterion.by_prediction:
            return self._score(model)
        clean = self._with_logits(model)
        if np.array_equal(duplicates.find_originals(clean.logits), np.arange(clean.logits.shape[1])):
            return clean
        # A few clean inputs can make classes look alike by chance.
        x = self.sample()
        reach = np.ptp(x) or 1.0
        noise = np.random.default_rng(0).uniform(-reach, reach, x.shape).astype(x.dtype)
        noisy = np.clip(x + noise, *self._threat.bounds or (None, None))
        with self._verifier_of(clean.model) as verifier:
            others = verifier.scores(noisy, np.tile(derive_key("probe"), (SAMPLE, 1))).logits[:, 0]
        if distinct := duplicates.without_copies(clean.model, np.concatenate([clean.logits, others])):
            return clean._replace(model=distinct, logits=self._score(distinct).logits)
        return clean

    def _with_logits(self, model: Classifier) -> CleanPass:
        """The clean pass, with logits in place of any probabilities."""
        clean, shape = self._score(model), self._data.inputs.shape
        finite = clean.logits[np.isfinite(clean.logits).all(axis=1)]
        one_probability = _within_0_and_1(finite) and not finite[:, :-1].any()
        if one_probability and "logistic" in str(model.trace(2, shape).program):
            raise InputError(
                "the model's single output is a probability; return the logit before the sigmoid"
            )
        if stripped := last_steps.before_softmax(model, shape):
            if not stripped.exact:
                whole = last_steps.in_logarithms(model) if _within_0_and_1(finite) else model
                clean = clean._replace(with_last_steps=whole)
            clean = clean._replace(model=stripped.model, logits=self._score(stripped.model).logits)
            finite = clean.logits[np.isfinite(clean.logits).all(axis=1)]
        if _within_0_and_1(finite) and np.allclose(finite.sum(axis=1), 1, atol=1e-2):
            logits = np.log(clean.logits + np.float32(last_steps.LEAST_PROBABILITY))
            return clean._replace(model=last_steps.in_logarithms(clean.model), logits=logits)
        return clean

    def _score(self, model: Classifier) -> CleanPass:
        """Scores every clean input, on the draws that candidates will be compared on."""

        def score(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, Verdict]:
            x = self._data.inputs.read(index)
            scores = verifier.scores(x, verifier.keys(index, "select"), verifier.selection_draws)
            verdicts = verifier.verdicts(index, x, scores)
            return scores.logits.mean(axis=1), scores.refusal.mean(axis=1), verdicts

        with self._verifier_of(model) as verifier:
            logits, refusal, verdicts = tables.join(verifier.map(score))
        return CleanPass(model, logits, verdicts, refusal)

    def _verifier(self, model: Classifier) -> Verifier:
        return build_verifier(model, self._threat, self._data, self._seed, self._layout)

    @contextlib.contextmanager
    def _verifier_of(self, model: Classifier) -> Iterator[Verifier]:
        """Gives a verifier of any model, and adds its passes to those of `verifier` afterwards."""
        verifier = self.verifier if model is self._model else self._verifier(model)
        yield verifier
        if verifier is not self.verifier:
            self.verifier.forwards += verifier.forwards


def _within_0_and_1(outputs: np.ndarray) -> bool:
    return bool(len(outputs) and outputs.min() >= 0 and outputs.max() <= 1)
