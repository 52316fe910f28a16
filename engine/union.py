"""The worst case of each example over several threats."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jostle.engine import preflight
from jostle.engine.attacks.catalogue import resolve_attack
from jostle.engine.classifier import Classifier
from jostle.engine.epsilons import Radius, format_epsilon
from jostle.engine.errors import InputError
from jostle.engine.evaluate import evaluate, radii_under, require_classifier
from jostle.engine.results.result import Result, Status, clopper_pearson
from jostle.engine.results.subjects import same_subject
from jostle.engine.threats import Threat

# The status of an example under a union is the first of these that it has under any member.
_PRECEDENCE = np.array([Status.MISCLASSIFIED, Status.BROKEN, Status.INCONCLUSIVE, Status.SURVIVED])


@dataclasses.dataclass(frozen=True, repr=False)
class Union:
    """Evaluations of one model on the same examples. An example is robust if it survives every one.

    Attributes:
        members: Each a result, and the one of its epsilons that counts.
    """

    members: Sequence[tuple[Result, Radius | None]]

    def __post_init__(self) -> None:
        if not self.members:
            raise InputError("a union needs at least one threat")
        first = self.members[0][0].settings
        for result, eps in self.members:
            result.level(eps)
            goals = {each["threat"]["targets"] for each in (first, result.settings)}
            if not same_subject(first, result.settings) or len(goals) > 1:
                raise InputError(
                    "the results of a union must be of one model, with the same examples and targets"
                )

    @property
    def trusted(self) -> bool:
        return all(result.trusted for result, _ in self.members)

    @property
    def names(self) -> list[str]:
        return [
            f"{result.threat.name} {format_epsilon(result.eps[result.level(eps)])}"
            for result, eps in self.members
        ]

    def status(self) -> np.ndarray:
        status: np.ndarray = _PRECEDENCE[self._ranks().min(axis=0)]
        return status

    def robust(self) -> np.ndarray:
        survived: np.ndarray = self.status() == Status.SURVIVED
        return survived

    def robust_accuracy(self) -> float:
        return float(self._credits().min(axis=0).mean())

    def interval(self) -> tuple[float, float]:
        return clopper_pearson(self.robust_accuracy(), len(self.members[0][0].data))

    def broken_by(self) -> np.ndarray:
        """Returns the position of the member that did best on each broken example, and -1 for the rest."""
        return np.where(self.status() == Status.BROKEN, self._worst(), -1)

    def adversarial(self) -> np.ndarray:
        """Returns an input per example, from the member that did best against it."""
        worst, x = self._worst(), self.members[0][0].adversarial(self.members[0][1])
        for position, (result, eps) in enumerate(self.members):
            x[worst == position] = result.adversarial(eps, np.flatnonzero(worst == position))
        return x

    def _ranks(self) -> np.ndarray:
        ranks: np.ndarray = np.argmax(
            [result.status(eps)[:, None] == _PRECEDENCE for result, eps in self.members], axis=2
        )
        return ranks

    def _credits(self) -> np.ndarray:
        return np.array([result.verdicts.credit[:, result.level(eps)] for result, eps in self.members])

    def _worst(self) -> np.ndarray:
        worst: np.ndarray = np.lexsort((self._credits(), self._ranks()), axis=0)[0]
        return worst

    def __repr__(self) -> str:
        doubt = "" if self.trusted else "; NOT TRUSTED"
        return f"<Union of {', '.join(self.names)}: robust {self.robust_accuracy():.2%}{doubt}>"


def evaluate_union(
    model: Classifier,
    x: Any,
    y: Any,
    threats: Sequence[tuple[Threat, Radius] | Threat],
    *,
    out: str | Path | None = None,
    **options: Any,
) -> Union:
    """Evaluates under each threat in turn.

    Args:
        model: The classifier.
        x: Inputs, as for `evaluate`.
        y: Labels.
        threats: Each with one epsilon, or alone where that may be left out.
        out: Each evaluation is saved, and resumed, in a numbered folder inside this one.
        **options: As for `evaluate`.
    """
    require_classifier("model", model)
    if y is None:
        x, y = preflight.read_loader(x, options.get("target"), options.get("ids"))
    members = []
    for member in threats:
        threat, eps = member if isinstance(member, tuple | list) and len(member) == 2 else (member, None)
        if len(radii := radii_under(threat, eps)) > 1:
            raise InputError("each threat of a union has one epsilon")
        # A fault in a later threat should not show only after the earlier ones have run.
        resolve_attack(options.get("attack", "auto")).require_threat(threat)
        preflight.prepare_data(model, x, y, threat, radii, None, None)
        members.append((threat, radii[0]))
    results = [
        evaluate(model, x, y, threat, eps, out=out and f"{out}/{number}-{threat.name.lower()}", **options)
        for number, (threat, eps) in enumerate(members)
    ]
    return Union([(result, None) for result in results])
