"""Runs every check for masked gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jostle.engine.attacks.auto.attack import Auto
from jostle.engine.classifier import Classifier
from jostle.engine.diagnostics.checks import CHECKS
from jostle.engine.diagnostics.trials import Trials, single_radius
from jostle.engine.epsilons import Radius
from jostle.engine.evaluate import prepare
from jostle.engine.findings import Finding
from jostle.engine.host_code import own_errors
from jostle.engine.threats import Threat

DRAWS = 50
"""Fresh draws per input of a stochastic model. Paired tests need fewer than a headline figure does."""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The findings of some checks, the settings that they ran with, and the passes that they cost."""

    findings: tuple[Finding, ...]
    settings: dict[str, Any]
    passes: int

    @property
    def passed(self) -> bool:
        """Whether no check failed. Warnings are allowed."""
        return all(finding.level != "fail" for finding in self.findings)


@own_errors()
def diagnose(
    model: Classifier,
    x: Any,
    y: Any,
    threat: Threat,
    eps: Radius,
    *,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Diagnosis:
    """Checks whether ordinary gradient attacks would overstate a model's robustness.

    Args:
        model: The classifier.
        x: Inputs, as for `evaluate`. A few hundred are enough.
        y: Labels.
        threat: Such as `Linf()`.
        eps: One radius.
        progress: Is told of each attack as it starts.
        **options: `surrogate`, `seed`, `target`, `eot`, `draws`, `batch_size`, `precision` or `ids`, as
            for `evaluate`.
    """
    job = prepare(model, x, y, threat, single_radius(eps), Auto(), **{"draws": DRAWS, **options})
    trials = Trials(job, progress)
    about_data = [finding for finding in job.subject.first_findings() if finding.check == "clean_accuracy"]
    found = (*about_data, *(check(trials) for check in CHECKS))
    return Diagnosis(found, trials.settings, trials.passes)
