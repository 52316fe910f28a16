"""`Certificate`: the certified radius of each example, its file, and its comparison with an attack."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jostle.engine.core.epsilons import Radius, format_epsilon, parse_number
from jostle.engine.core.errors import InputError
from jostle.engine.core.formats import Format
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.results.intervals import clopper_pearson
from jostle.engine.results.result import Result, Status
from jostle.engine.results.settings import as_json, same_model_and_examples

_FORMAT = Format("certificate", 1, {"settings": dict}, metadata_key="certificate")
SMOOTHING = "smoothing"
METHODS = {"crown": "CROWN", "ibp": "interval bounds", SMOOTHING: "randomised smoothing"}


class ContradictionError(RuntimeError):
    """An attack broke an example within its certified radius, so the certificate is wrong.

    Either the model rounds more coarsely than the bounds allow for, or jostle has a bug.
    """


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` proved about each example. Certified accuracy is a lower bound on robust accuracy.

    Methods take a radius, as a number or as text such as "8/255". It may be left out if there was only one.

    Attributes:
        settings: The model, data, threat, epsilons, method and versions, as JSON values.
        radius: The radius up to which each example is proved to keep its label, with shape (examples,). It
            is minus infinity where the clean prediction is wrong. CROWN and interval bounds try only the
            given epsilons, so it is one of those or 0. Under smoothing it is about the smoothed classifier,
            and each value is too large with a probability of at most `alpha`.
        prediction: The predicted class of each clean input, or -1 where the classifier abstains.
        labels: The true classes.
        ids: The examples' positions in their test set.
    """

    settings: dict[str, Any]
    radius: np.ndarray
    prediction: np.ndarray
    labels: np.ndarray
    ids: np.ndarray

    @property
    def eps(self) -> tuple[float, ...]:
        """The radii that were asked for, in rising order."""
        return tuple(self.settings["eps"])

    @property
    def smoothed(self) -> bool:
        """Whether this certifies the smoothed classifier, and not the model itself."""
        return bool(self.settings["method"] == SMOOTHING)

    @property
    def confidence(self) -> float:
        """A lower bound on the probability that any one example's certificate holds; 1 for bounds."""
        return float(1 - self.settings.get("alpha", 0))

    @property
    def abstained(self) -> np.ndarray:
        """Whether the classifier abstains on each clean input."""
        return self.prediction < 0

    @property
    def clean_accuracy(self) -> float:
        """The clean accuracy of the classifier that was certified. An abstention counts as an error."""
        return float(np.mean(self.prediction == self.labels))

    def certified(self, eps: Radius | None = None) -> np.ndarray:
        """Returns whether each example is proved robust at a radius, which need not be one of `eps`."""
        if eps is None and len(self.eps) > 1:
            raise InputError(f"give one of the radii, {', '.join(map(format_epsilon, self.eps))}")
        radius = self.eps[0] if eps is None else parse_number(eps, "eps")
        # As for a result, a number that differs from one of `eps` only by rounding stands for it.
        radius = next((each for each in self.eps if np.isclose(each, radius, 1e-6, 0)), radius)
        return self.radius >= radius

    def certified_accuracy(self, eps: Radius | None = None) -> float:
        """Returns the share of the examples that are proved robust."""
        return float(self.certified(eps).mean())

    def interval(self, eps: Radius | None = None) -> tuple[float, float]:
        """Returns the 95% confidence interval of the certified accuracy, over the choice of examples."""
        return clopper_pearson(self.certified_accuracy(eps), len(self.radius))

    def speaks_of(self, result: Result) -> bool:
        """Whether `result` is of the same classifier, examples and threat, so that the two bounds compare."""
        same_threat = self.settings["threat"] == as_json(result.settings["threat"])
        return not self.smoothed and same_threat and same_model_and_examples(self.settings, result.settings)

    def undecided(self, result: Result, eps: Radius | None = None) -> np.ndarray:
        """Returns whether each example is neither certified nor broken, at one of the result's radii."""
        self.check(result)
        level = result.level(eps)
        return np.asarray((result.verdicts.unbroken[:, level] > 0) & ~self.certified(result.eps[level]))

    def check(self, result: Result) -> None:
        """Checks the certificate against the result of an attack.

        Raises:
            ContradictionError: If the attack broke an example within its certified radius.
            InputError: If the two are not about the same classifier, examples and threat.
        """
        if self.smoothed:
            raise InputError("smoothing certifies the smoothed classifier, and the attack was on the model")
        if not self.speaks_of(result):
            raise InputError("the certificate and the result differ in their model, examples or threat")
        failed = result.status(result.eps[0]) == Status.MISCLASSIFIED
        both = self.ids[np.where(failed, 0, result.distances) <= self.radius]
        if len(both):
            raise ContradictionError(
                f"{len(both)} examples, such as {both[0]}, are both certified and broken; the model's "
                "rounding may exceed what the bounds allow for, or else this is a bug in jostle"
            )

    def save(self, path: Path) -> None:
        """Writes a safetensors file that `load_certificate` opens. It replaces only another certificate."""
        require_room(path)
        arrays = {name: value for name, value in vars(self).items() if name != "settings"}
        _FORMAT.write(path, {"settings": self.settings}, arrays)

    def __repr__(self) -> str:
        shares = ", ".join(f"{self.certified_accuracy(eps):.2%} at {format_epsilon(eps)}" for eps in self.eps)
        if self.smoothed:
            shares += f" for the smoothed classifier, at {100 * self.confidence:.10g}% confidence"
        return f"<Certificate of {len(self.radius)} examples by {METHODS[self.settings['method']]}: {shares}>"


def file_in(folder: Path, method: str) -> Path:
    """Returns the path of a method's certificate in a run folder."""
    return folder / f"certificate-{method}.safetensors"


def require_room(path: Path) -> None:
    """Refuses a path that holds anything other than a certificate."""
    OwnedFiles(path.parent, "certificate").require_room(path.name)


def load_certificate(path: str | Path) -> Certificate:
    """Opens a certificate that `certify` saved.

    Args:
        path: The file, such as "run/certificate-crown.safetensors".

    Raises:
        InputError: If the file is missing or damaged, or is not a certificate.
    """
    path = Path(path).expanduser()
    with _FORMAT.open(path) as content:
        return Certificate(content["settings"], **safetensors.numpy.load_file(path))


def certificates_of(result: Result, folder: Path, methods: Iterable[str] = METHODS) -> Iterator[Certificate]:
    """Yields the certificates in a run folder that belong with its result, including one by smoothing."""
    for path in filter(Path.exists, (file_in(folder, method) for method in methods)):
        certificate = load_certificate(path)
        smoothed = certificate.smoothed and same_model_and_examples(certificate.settings, result.settings)
        if smoothed or certificate.speaks_of(result):
            yield certificate


def contradictions(result: Result, folder: Path) -> list[str]:
    """Returns one line for each certificate in a run folder that its result disproves."""
    lines = []
    for method in METHODS:
        try:
            for certificate in certificates_of(result, folder, [method]):
                if not certificate.smoothed:
                    certificate.check(result)
        except ContradictionError as error:
            lines.append(str(error))
        except InputError:
            # A certificate that cannot be read is mentioned in the report instead.
            continue
    return lines
