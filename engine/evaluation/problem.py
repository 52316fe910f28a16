"""A model, examples and a threat, checked against each other and then ready for any number of attacks."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jaxlib.version
import numpy as np
import safetensors.numpy

from jostle.engine.attacks.base import Attack
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.data import Dataset, brief
from jostle.engine.core.epsilons import Radius, refuse_radius_per_feature
from jostle.engine.core.findings import Finding
from jostle.engine.evaluation import ingest
from jostle.engine.evaluation.clean_pass import CleanPass, Scorer
from jostle.engine.evaluation.devices import about_fallback
from jostle.engine.evaluation.model_checks import (
    UNDECLARED_RANDOMNESS,
    about_accuracy,
    about_logits,
    has_undeclared_randomness,
)
from jostle.engine.gradients.reinterpret import with_fresh_draws
from jostle.engine.gradients.sources import GradientSources
from jostle.engine.optimise.precision import AUTO, FULL, PRECISIONS, faster_on, first_faithful
from jostle.engine.search.hosts import Hosts
from jostle.engine.search.layout import choose_layout
from jostle.engine.search.options import SearchOptions
from jostle.engine.threats import Criterion, Threat, records
from jostle.engine.verify.verifier import Verdict, Verifier
from jostle.engine.version import ATTACK_CODE, VERSION


def prepare(
    model: Classifier,
    x: Any,
    y: Any,
    threat: Threat,
    eps: Radius | Iterable[Radius] | None,
    *,
    target: Any = None,
    criterion: Criterion | None = None,
    surrogate: Classifier | None = None,
    baseline: Classifier | None = None,
    ids: Any = None,
    **options: Any,
) -> "Problem":
    """Checks the arguments, which are those of `jostle.evaluate`. `options` make up a `SearchOptions`."""
    ingest.require_classifier("model", model)
    radii, checked = ingest.radii_under(threat, eps), SearchOptions(**options)
    threat = ingest.with_criterion(threat, criterion, target, model)
    data, threat = ingest.prepare_data(model, x, y, threat, radii, target, ids)
    refuse_radius_per_feature(eps, data.inputs.shape)
    return Problem(model, data, threat, radii, checked, surrogate, baseline)


class Problem:
    """Everything that decides the result of an evaluation, except for the attack.

    A model whose output depends on the rest of its batch is refused, and one that draws random numbers of its
    own is treated as stochastic.

    Attributes:
        options: The options, with the precision chosen, and with a single draw for a deterministic model.
        baseline: The undefended model. It also serves as the surrogate if the attack has to adapt.
        undeclared: Whether the model drew random numbers without being declared stochastic.
        layout: How the search is spread over lanes (slots of a batch) and devices.
        hosts: The processes that share the search.
    """

    def __init__(
        self,
        model: Classifier,
        data: Dataset,
        threat: Threat,
        eps: tuple[float, ...],
        options: SearchOptions,
        surrogate: Classifier | None = None,
        baseline: Classifier | None = None,
    ) -> None:
        self.data, self.threat, self.eps, self.hosts = data, threat, eps, Hosts()
        self.model, self.surrogate, self.baseline, self.seed = model, surrogate, baseline, int(options.seed)
        self.layout = choose_layout(model, data.inputs.shape, options.batch_size, options.devices)
        self._scorer, self._requested = Scorer(model, threat, data, self.seed, self.layout), options
        for role, other in (("surrogate", surrogate), ("baseline", baseline)):
            if other is not None:
                ingest.require_same_task(role, other, model, data.inputs)
        self.undeclared = has_undeclared_randomness(self.verifier, data)
        if self.undeclared:
            self.model, spent = with_fresh_draws(model), self.verifier.forwards
            self._scorer = Scorer(self.model, threat, data, self.seed, self.layout)
            self.verifier.forwards = spent
        eot, draws = (int(options.eot), int(options.draws)) if self.model.stochastic else (1, 1)
        faster = faster_on(self.layout.devices[0])
        precision = self._first_faithful(faster) if options.precision == AUTO else options.precision
        self.options = dataclasses.replace(options, eot=eot, draws=draws, precision=precision)

    @property
    def verifier(self) -> Verifier:
        """The verifier of the model. Its count of passes includes those that preparing has cost."""
        return self._scorer.verifier

    @functools.cached_property
    def clean(self) -> CleanPass:
        """The model's outputs on the clean inputs."""
        return self._scorer.clean_pass(self.model)

    @functools.cached_property
    def gradients(self) -> GradientSources:
        """The sources of scores and gradients that attacks may use."""
        clean, scorer = self.clean, self._scorer
        surrogate = self.surrogate and scorer.clean_pass(self.surrogate).model
        fallback = functools.cache(lambda: self.baseline and scorer.clean_pass(self.baseline).model)
        refusals = clean.refusal[np.isfinite(clean.refusal)]
        unit = float(max(refusals.std(), abs(np.median(refusals)))) if len(refusals) else 0.0
        sample, whole = scorer.sample(), clean.with_last_steps
        return GradientSources(self.model, clean.model, sample, surrogate, fallback, whole, unit or 1.0)

    def with_model(self, model: Classifier) -> "Problem":
        """Returns the same problem, at the same precision and on the same hosts, for another model."""
        options = dataclasses.replace(self._requested, precision=self.options.precision)
        other = Problem(model, self.data, self.threat, self.eps, options)
        other.share_among(self.hosts)
        return other

    def share_among(self, hosts: Hosts) -> None:
        """Adopts the first host's clean pass, since hosts that round differently would plan differently."""
        self.hosts = hosts
        if hosts.count > 1:
            clean = self.clean
            verdicts = np.column_stack(clean.verdicts)
            own = {"logits": clean.logits, "verdicts": verdicts, "refusal": clean.refusal}
            messages = hosts.exchange(b"" if hosts.index else safetensors.numpy.save(own))
            first: dict[str, Any] = safetensors.numpy.load(messages[0])
            first["verdicts"] = Verdict.from_matrix(first["verdicts"])
            self.clean = clean._replace(**first)
            # These may have been cached from this host's own clean pass.
            for name in ("gradients", "_first_findings"):
                vars(self).pop(name, None)

    def continue_at(self, precision: str) -> None:
        """Takes over the precision of a run that was begun on other hardware, if the choice was left open."""
        if self._requested.precision != AUTO or precision not in PRECISIONS.keys() - {self.options.precision}:
            return
        if precision == FULL or self._first_faithful([precision]) == precision:
            self.options = dataclasses.replace(self.options, precision=precision)

    def about_accuracy(self) -> list[Finding]:
        """Reports a clean accuracy that suggests a wrong normalisation, layout or set of labels."""
        correct = self.clean.verdicts.correct
        return list(about_accuracy(correct, self.clean.logits.shape[1], self.model.clean_accuracy))

    def first_findings(self) -> list[Finding]:
        """Returns the findings that need no attack."""
        return list(self._first_findings)

    @functools.cached_property
    def _first_findings(self) -> list[Finding]:
        noticed = list(about_fallback(self.layout.platform))
        if self.data.inputs.channels_first:
            message = (
                "the data is NCHW but the model takes NHWC, so the inputs were attacked and saved as NHWC"
            )
            noticed.append(Finding("layout", "note", message))
        if self.undeclared:
            noticed.append(UNDECLARED_RANDOMNESS)
        if self.clean.model is not self.model:
            cause = "the model ends in a softmax, a class mask, a duplicated class or a similar step"
            noticed.append(
                Finding("probabilities", "note", f"{cause}, so the attack used the logits before it")
            )
        return [*noticed, *self.about_accuracy(), *about_logits(self.clean.logits)]

    def describe(self, attack: Attack | None = None) -> dict[str, Any]:
        """Returns the settings that a result of this problem under `attack` records, as JSON values."""
        data, options, shape = self.data, self.options, self.data.inputs.shape
        model = describe_model(self.model, shape) | {"undeclared_randomness": self.undeclared}
        if model["host_code"] and not self.model.stochastic:
            # Host code cannot be fingerprinted, but its predictions tell most models apart.
            model["answers"] = brief(self.clean.verdicts.prediction)
        return {
            "model": model,
            "surrogate": self.surrogate and describe_model(self.surrogate, shape),
            "data": {
                "examples": len(data),
                "shape": shape,
                "ids": brief(data.ids),
                "fingerprint": data.inputs.fingerprint(data.labels),
            },
            "threat": records.to_settings(self.threat, data.targets),
            "eps": self.eps,
            "attack": attack and attack.describe(),
            "seed": self.seed,
            "eot": options.eot,
            "draws": options.draws,
            "precision": options.precision,
            "early_exit": bool(options.early_exit),
            "versions": {
                "jostle": VERSION,
                "attack_code": ATTACK_CODE,
                "jax": jax.__version__,
                "jaxlib": jaxlib.version.__version__,
            },
        }

    def _first_faithful(self, choices: list[str]) -> str:
        """Returns the first of these reduced precisions that keeps the gradients accurate, or else `FULL`."""
        if not choices:
            return FULL
        gradients = self.gradients
        # Where the model itself rounds, a little more rounding can change everything.
        if gradients.masking_ops or not gradients.differentiable(gradients.model):
            return FULL
        return gradients.model.cached(
            ("precision", gradients.sample.tobytes(), *choices),
            lambda: first_faithful(gradients.model, gradients.sample, self.layout.platform, choices),
        )


def describe_model(model: Classifier, shape: tuple[int, ...]) -> dict[str, Any]:
    """Returns what a result records of a model, including its fingerprints, as JSON values."""
    return {
        "name": str(model.name),
        "source": model.source,
        "defence": model.defence,
        "stochastic": bool(model.stochastic),
        "host_code": model.calls_back(shape),
        "abstains": model.trace(2, shape).outputs.refusal is not None,
        **({"labels_only": True} if model.labels_only else {}),
        **model.fingerprints(shape),
    }
