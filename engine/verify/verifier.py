"""Decides whether a candidate is a break: an input that the threat allows and that fools the model.

The verifier shares no code with the search, and runs the model exactly as the user gave it. So a bug in an
attack, or in a rewrite of the model for speed, cannot produce a false break.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.core import jax_compat, sharding
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import Dataset, cached_parts
from jostle.engine.core.logits import rows_differ
from jostle.engine.core.random import derive_key
from jostle.engine.verify.distances import measure

T = TypeVar("T")
# How many draws of a stochastic model are used to choose among an example's candidates.
_SELECTION_DRAWS = 50


class Verdict(NamedTuple):
    """What the verifier found: numbers for one input, or arrays with one row for each of several.

    Attributes:
        distance: The distance from the clean input, in float64. It is infinite if the input is not finite,
            leaves the bounds, changes a masked feature or does not follow from its pose.
        finite: Whether the model's output was usable, with no NaN, on every draw.
        wrong: The share of draws on which the criterion was met, which is 0 or 1 for a deterministic model.
            Ties go to the lowest class, as in `argmax`. An input on which the model abstains does not count.
        correct: The share of draws on which the model gave the label and did not abstain.
        margin: The mean margin of the criterion, in logits.
        refused: The share of draws on which the model abstained.
        prediction: The class with the highest mean logit.
    """

    distance: Any
    finite: Any
    wrong: Any
    correct: Any
    margin: Any
    refused: Any = 0.0
    prediction: Any = -1

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "Verdict":
        """Undoes `np.column_stack(verdicts)`."""
        verdicts = cls(*matrix.T)
        return verdicts._replace(finite=verdicts.finite > 0, prediction=verdicts.prediction.astype(int))

    def rows(self) -> Iterator["Verdict"]:
        """Yields the verdict on each input."""
        return map(Verdict, *(column.tolist() for column in self))


class Scores(NamedTuple):
    """Logits of shape (inputs, draws, classes), and per input and draw a score that is above 0 to abstain."""

    logits: np.ndarray
    refusal: np.ndarray


class Verifier:
    """Measures inputs in float64, and runs the model on them at the highest matmul precision.

    It reads only `bounds`, `mask`, `measure` and `criterion.judge` of the threat, all of which use NumPy.

    Attributes:
        forwards: How many forward passes it has made, including those on padding.
        batch: The batch size that the model is compiled for.
        selection_draws: How many draws `judge_candidates` uses, which is 1 for a deterministic model.
    """

    def __init__(
        self,
        model: Classifier,
        threat: Any,
        data: Dataset,
        seed: int,
        batch: int,
        threads: int = 1,
        compiler_options: dict[str, Any] | None = None,
        devices: tuple[Any, ...] = (),
    ) -> None:
        """Each of `devices` takes `batch` rows at a time. By default only the first device is used."""
        devices = devices or tuple(jax.local_devices()[:1])
        self.forwards = 0
        self.batch, self._threads, self._rows = batch * len(devices), threads, sharding.split(devices)
        self._placement = (batch, threads, compiler_options, devices)
        self._model, self._threat, self._data, self._seed = model, threat, data, seed
        self.selection_draws = _SELECTION_DRAWS if model.stochastic else 1
        self._lock, shape = threading.Lock(), data.inputs.shape
        build = functools.partial(_compile, model, batch, shape, compiler_options, devices)
        self._run = model.cached(("verifier", batch, shape, devices), build)

    def scores(self, x: np.ndarray, keys: np.ndarray, draws: int = 1) -> Scores:
        """Runs the model on each row of `x`, `draws` times. Draw `i` folds `i` into the row's key data."""
        parts = []
        for start in range(0, len(x), self.batch):
            rows: Any = slice(start, start + self.batch)
            if start + self.batch > len(x):
                rows = np.minimum(np.arange(start, start + self.batch), len(x) - 1)
            arguments = (x[rows], keys[rows])
            if draws > 1 or self._rows.num_devices > 1:
                arguments = jax.device_put(arguments, self._rows)
            parts.append([self._run(np.uint32(i), *arguments) for i in range(draws)])
        with self._lock:
            self.forwards += len(parts) * self.batch * draws
        joined = np.concatenate([np.stack(part, axis=1) for part in parts])[: len(x)]
        return Scores(joined[..., :-1], joined[..., -1])

    def agrees(
        self,
        model: Classifier,
        forward: Callable[[np.ndarray, np.ndarray], np.ndarray],
        batch: int,
        share: float,
    ) -> bool:
        """Whether `forward(x, key data)` gives the logits of `model`, to within this share of their range.

        It is tried on one batch of examples. Every other row has noise, so that no feature is always zero.
        """
        index = np.arange(batch) % len(self._data)
        x, keys = np.array(self._data.inputs.read(index)), self.keys(index, "probe")
        noise = np.random.default_rng(0).uniform(x.min(), x.max(), x[1::2].shape)
        x[1::2] = np.clip(0.9 * x[1::2] + 0.1 * noise, *self._threat.bounds or (None, None))
        own = self
        if model is not self._model:
            own = Verifier(model, self._threat, self._data, self._seed, *self._placement)
        rows = min(batch, max(self.batch, 4))
        expected = own.scores(x[:rows], keys[:rows]).logits[:, 0]
        found = forward(x, np.asarray(_draw_keys(keys, np.uint32(0))) if model.stochastic else keys)
        self.forwards += batch if own is self else batch + own.forwards
        return not rows_differ(expected, found[:rows], share).any()

    def map(self, function: Callable[[np.ndarray], T]) -> list[T]:
        """Calls `function` on the positions of all the examples, a few batches at a time on each thread."""
        executor = concurrent.futures.ThreadPoolExecutor(self._threads)
        try:
            return list(executor.map(function, self._data.inputs.chunks(8 * self.batch)))
        finally:
            executor.shutdown(cancel_futures=True)

    def keys(self, examples: Sequence[int] | np.ndarray, purpose: str) -> np.ndarray:
        """Returns each example's key data for a named purpose. Different purposes get independent draws."""
        if not self._model.stochastic:
            return np.zeros((len(examples), 2), np.uint32)
        return np.stack([derive_key(self._seed, int(self._data.ids[i]), purpose) for i in examples])

    def judge(
        self,
        examples: np.ndarray,
        x_adv: np.ndarray,
        purpose: str = "",
        draws: int = 1,
        poses: np.ndarray | None = None,
    ) -> Verdict:
        """Judges one input for each of `examples`, which are positions in the data."""
        return self.verdicts(examples, x_adv, self.scores(x_adv, self.keys(examples, purpose), draws), poses)

    def judge_candidates(self, examples: np.ndarray, x_adv: np.ndarray, poses: Any = None) -> Verdict:
        """Judges inputs that a search has found, on the draws that all of an example's candidates share."""
        return self.judge(examples, x_adv, "select", self.selection_draws, poses)

    def verdicts(
        self, examples: np.ndarray, x_adv: np.ndarray, scores: Scores, poses: np.ndarray | None = None
    ) -> Verdict:
        """Judges inputs whose `scores` are already known."""
        logits, refusal = scores
        # Minus infinity is how a model rules a class out, so only the leading logit has to be finite.
        finite = (np.isfinite(logits.max(axis=2)) & ~np.isnan(refusal)).all(axis=1)
        logits = np.where(finite[:, None, None], logits, 0)
        criterion, (rows, draws, classes) = self._threat.criterion, logits.shape
        judged = criterion.judge(logits.reshape(-1, classes), self._data.goal_classes[examples].repeat(draws))
        met, lead = (np.reshape(each, (rows, draws)) for each in judged)
        right = ~met
        if criterion.targeted:
            # An input that misses the target may still be misclassified.
            right &= logits.argmax(axis=2) == self._data.labels[examples, None]
        accepted = refusal <= 0
        return Verdict(
            self._distances(examples, x_adv, poses),
            finite,
            finite * np.mean(accepted & met, axis=1),
            finite * np.mean(accepted & right, axis=1),
            np.where(finite, lead.mean(axis=1), -np.inf),
            1 - accepted.mean(axis=1),
            logits.mean(axis=1).argmax(axis=1),
        )

    def _distances(self, examples: np.ndarray, x_adv: np.ndarray, poses: np.ndarray | None) -> np.ndarray:
        """Measures each input against the clean one, which the verifier reads for itself."""
        distances = np.empty(len(examples))
        for part in cached_parts(x_adv):
            x = self._data.inputs.read(examples[part])
            distances[part] = measure(self._threat, x, x_adv[part], None if poses is None else poses[part])
        return distances


def _draw_keys(key_data: Any, draw: Any) -> Array:
    keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, draw))


def _compile(
    model: Classifier,
    batch: int,
    shape: tuple[int, ...],
    options: dict[str, Any] | None,
    devices: tuple[Any, ...],
) -> Callable[..., Array]:
    """Returns a program whose outputs are the logits, with the score for refusal as a last column."""
    trace = model.trace(batch, shape)
    program = trace.program

    def forward(weights: list[Array], draw: Array, x: Array, key_data: Array) -> Array:
        logits, *rest = jax_compat.eval_jaxpr(program.jaxpr, weights, x, _draw_keys(key_data, draw))
        return jnp.column_stack([logits, jnp.zeros(batch) if trace.outputs.refusal is None else rest[0]])

    weights = jax.device_put(list(program.consts), sharding.replicated(devices))
    rows = (
        jax.ShapeDtypeStruct((batch * len(devices), *each.shape[1:]), each.dtype) for each in program.in_avals
    )
    lowered = sharding.program(forward, devices, 2, 2).lower(
        weights, jax.ShapeDtypeStruct((), jnp.uint32), *rows
    )
    return functools.partial(lowered.compile(options or None), weights)
