"""A model on a set of examples, examined once and then ready for any number of attacks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from jostle.engine import findings, programs
from jostle.engine.adaptive import duplicates, head
from jostle.engine.adaptive.lenses import Lenses
from jostle.engine.adaptive.views import with_fresh_draws
from jostle.engine.classifier import Classifier
from jostle.engine.data import Dataset
from jostle.engine.devices import about_fallback
from jostle.engine.errors import InputError
from jostle.engine.findings import Finding
from jostle.engine.hosts import Hosts
from jostle.engine.keys import derive_key
from jostle.engine.logits import rows_differ
from jostle.engine.search.entries import unpack_verdicts
from jostle.engine.search.harvest import SELECTION_DRAWS
from jostle.engine.search.layout import choose_layout
from jostle.engine.threats import Threat
from jostle.engine.tuning import winograd
from jostle.engine.tuning.precision import FULL, faster_on, first_faithful
from jostle.engine.verifier import Verdict, Verifier

# Outputs may differ with the batch by this share of their spread, for rounding.
_BATCH_TOLERANCE = 1e-3
_SAMPLE = 8


class CleanPass(NamedTuple):
    """A model on the clean inputs.

    Attributes:
        model: The same model as the search sees it, giving logits.
        logits: What that gives.
        verdicts: Of the true model.
        refusal: Its mean score for refusing each input.
        whole: The model with its last steps, where `model` lacks some that can change a decision.
    """

    model: Classifier
    logits: np.ndarray
    verdicts: list[Verdict]
    refusal: np.ndarray
    whole: Classifier | None = None


class Subject:
    """Refuses a model whose output depends on its batch, and makes one that is random stochastic.

    Attributes:
        undeclared: Whether the model drew random numbers of its own.
        spare: A model to serve as the surrogate only if the attack has to adapt.
    """

    def __init__(
        self,
        model: Classifier,
        data: Dataset,
        threat: Threat,
        seed: int,
        batch_size: int | None,
        devices: int | None,
        surrogate: Classifier | None = None,
    ) -> None:
        self.data, self.threat, self.seed, self.batch_size = data, threat, seed, batch_size
        self.layout = choose_layout(model, data.inputs.shape, batch_size, devices)
        self.model, self.surrogate, self.verifier = model, surrogate, self._verifier(model)
        self.spare: Classifier | None = None
        if surrogate is not None:
            self.require_same_task("surrogate", surrogate)
        self.undeclared = _draws_its_own(self.verifier, data)
        if self.undeclared:
            self.model, spent = with_fresh_draws(model), self.verifier.forwards
            self.verifier = self._verifier(self.model)
            self.verifier.forwards = spent

    def require_same_task(self, role: str, other: Classifier) -> None:
        """Refuses a second model that does not take the same inputs and give the same classes."""
        if not isinstance(other, Classifier):
            raise InputError(f"the {role} must be a jostle.Classifier, not {type(other).__name__}")
        shape = self.data.inputs.shape
        try:
            found = other.current().trace(2, shape).outputs.logits.shape[1]
        except InputError as error:
            raise InputError(f"as the {role}, {error}") from error
        if found != (classes := self.model.trace(2, shape).outputs.logits.shape[1]):
            raise InputError(f"the {role} has {found} classes, but the model has {classes}")

    @functools.cached_property
    def clean(self) -> CleanPass:
        return self._clean_pass(self.model)

    @functools.cached_property
    def lenses(self) -> Lenses:
        sample = self.data.inputs.read(np.arange(_SAMPLE) % len(self.data))
        surrogate = self.surrogate and self._clean_pass(self.surrogate).model
        spare = functools.cache(lambda: self.spare and self._clean_pass(self.spare).model)
        return Lenses(self.model, self.clean.model, sample, surrogate, spare, self.clean.whole)

    @property
    def refusal_unit(self) -> float:
        """The typical size of the model's score for refusing an input."""
        scores = self.clean.refusal[np.isfinite(self.clean.refusal)]
        return float(len(scores) and max(scores.std(), abs(np.median(scores)))) or 1.0

    def fastest_precision(self) -> str:
        """The lowest precision that the device gains from and that the model's gradients bear."""
        if not (choices := faster_on(self.layout.devices[0])):
            return FULL
        lenses = self.lenses
        # Rounding inside the model is where a little more of it can change everything.
        if lenses.suspects or not lenses.differentiable(lenses.model):
            return FULL
        return lenses.model.cached(
            ("precision", lenses.sample.tobytes(), *choices),
            lambda: first_faithful(lenses.model, lenses.sample, self.layout.platform, choices),
        )

    def agree_with(self, hosts: Hosts) -> None:
        """Takes the first host's clean pass, since hosts that round differently would plan differently."""
        if hosts.count > 1:
            clean = self.clean
            own = {"logits": clean.logits, "verdicts": np.array(clean.verdicts), "refusal": clean.refusal}
            first = safetensors.numpy.load(
                hosts.exchange(b"" if hosts.index else safetensors.numpy.save(own))[0]
            )
            self.clean = clean._replace(
                logits=first["logits"], verdicts=unpack_verdicts(first["verdicts"]), refusal=first["refusal"]
            )

    def first_findings(self) -> list[Finding]:
        """What can be said before any attack."""
        clean, noticed = self.clean, list(about_fallback(self.layout.platform))
        if self.data.inputs.channels_first:
            noticed.append(
                Finding("layout", "note", "the data is NCHW; it was attacked, and is stored, as NHWC")
            )
        if self.undeclared:
            noticed.append(findings.UNDECLARED_RANDOMNESS)
        if clean.model is not self.model:
            message = (
                "the model ends in a softmax, a mask, a copied class or a similar step; "
                "the logits before it were attacked"
            )
            noticed.append(Finding("probabilities", "note", message))
        correct = np.array([verdict.correct for verdict in clean.verdicts])
        noticed += findings.about_accuracy(correct, clean.logits.shape[1], self.model.clean_accuracy)
        return [*noticed, *findings.about_logits(clean.logits)]

    def _verifier(self, model: Classifier) -> Verifier:
        layout, jaxpr = self.layout, model.trace(2, self.data.inputs.shape).program.jaxpr
        # The program stays as it is, but XLA is told which of its libraries suits wide layers.
        layers = winograd.choose_layers(list(programs.equations(jaxpr))) if layout.platform == "cpu" else []
        sizes = (layout.verifier_batch, layout.streams)
        return Verifier(model, self.threat, self.data, self.seed, *sizes, winograd.compiler_options(layers))

    @contextlib.contextmanager
    def _verifier_of(self, model: Classifier) -> Iterator[Verifier]:
        """Gives a verifier of any model, whose passes count as this subject's."""
        verifier = self.verifier if model is self.model else self._verifier(model)
        yield verifier
        if verifier is not self.verifier:
            self.verifier.forwards += verifier.forwards

    def _clean_pass(self, model: Classifier) -> CleanPass:
        if model.labels_only:
            return self._score(model)
        clean = self._with_logits(model)
        if np.array_equal(duplicates.find_originals(clean.logits), np.arange(clean.logits.shape[1])):
            return clean
        # A few clean inputs can make classes look alike by chance.
        x = self.data.inputs.read(np.arange(_SAMPLE) % len(self.data))
        reach = np.ptp(x) or 1.0
        noise = np.random.default_rng(0).uniform(-reach, reach, x.shape).astype(x.dtype)
        noisy = np.clip(x + noise, *self.threat.bounds or (None, None))
        with self._verifier_of(clean.model) as verifier:
            others = verifier.scores(noisy, np.tile(derive_key("probe"), (_SAMPLE, 1))).logits[:, 0]
        if distinct := duplicates.without_copies(clean.model, np.concatenate([clean.logits, others])):
            return clean._replace(model=distinct, logits=self._score(distinct).logits)
        return clean

    def _with_logits(self, model: Classifier) -> CleanPass:
        """The clean pass, with logits in place of any probabilities."""
        clean, shape = self._score(model), self.data.inputs.shape
        finite = clean.logits[np.isfinite(clean.logits).all(axis=1)]
        if (
            _within_0_and_1(finite)
            and not finite[:, :-1].any()
            and "logistic" in str(model.trace(2, shape).program)
        ):
            raise InputError(
                "the model's single output is a probability; return the logit, before the sigmoid"
            )
        if opened := head.before_softmax(model, shape):
            if not opened.exact:
                clean = clean._replace(whole=head.in_logarithms(model) if _within_0_and_1(finite) else model)
            clean = clean._replace(model=opened.model, logits=self._score(opened.model).logits)
            finite = clean.logits[np.isfinite(clean.logits).all(axis=1)]
        if _within_0_and_1(finite) and np.allclose(finite.sum(axis=1), 1, atol=1e-2):
            logits = np.log(clean.logits + np.float32(head.LEAST_PROBABILITY))
            return clean._replace(model=head.in_logarithms(clean.model), logits=logits)
        return clean

    def _score(self, model: Classifier) -> CleanPass:
        """Scores every clean input, on the draws that candidates will be compared on."""

        def score(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Verdict]]:
            x = self.data.inputs.read(index)
            scores = verifier.scores(
                x, verifier.keys(index, "select"), SELECTION_DRAWS if model.stochastic else 1
            )
            return (
                scores.logits.mean(axis=1),
                scores.refusal.mean(axis=1),
                verifier.verdicts(index, x, scores),
            )

        with self._verifier_of(model) as verifier:
            logits, refusal, verdicts = zip(*verifier.map(score), strict=True)
        joined = [verdict for part in verdicts for verdict in part]
        return CleanPass(model, np.concatenate(logits), joined, np.concatenate(refusal))


def _within_0_and_1(outputs: np.ndarray) -> bool:
    return bool(len(outputs) and outputs.min() >= 0 and outputs.max() <= 1)


def _draws_its_own(verifier: Verifier, data: Dataset) -> bool:
    """Whether outputs change between calls or with the row. Refuses a model that sees the other rows."""
    x = data.inputs.read(np.arange(verifier.batch) % len(data))
    keys = np.tile(derive_key("probe"), (verifier.batch, 1))
    # Dimmed copies make other company even where there is a single example.
    company = np.concatenate([x[:1], (x[1:] + x.min()) / 2])
    first, again, beside_others, moved = (
        verifier.scores(batch, keys).logits[:, 0] for batch in (x, x, company, np.roll(x, 1, 0))
    )

    def differs(other: np.ndarray) -> bool:
        return bool(rows_differ(first, other, _BATCH_TOLERANCE).any())

    if differs(beside_others[:1]) and not differs(again):
        raise InputError(
            "the model's output for an example depends on the rest of its batch; "
            "put BatchNorm in inference mode, with its running statistics"
        )
    return differs(again) or differs(np.roll(moved, -1, 0))
