"""Comparisons of two attacks on the same examples, by an exact sign test, so that noise raises no alarm."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads `special` on first use.

from jostle.engine.core.findings import Level
from jostle.engine.results.intervals import clopper_pearson
from jostle.engine.results.result import Result

SIGNIFICANCE = 0.025
"""The level of the one-sided test. Six examples that differ one way, and none the other, are enough."""
LARGE_GAP = 0.1
"""A significant difference in accuracy fails a check from this size on. A smaller one only warns."""


class Gap(NamedTuple):
    """How one attack, the challenger, did against a reference attack on the same examples.

    Attributes:
        reference: The accuracy under the reference attack.
        challenger: The accuracy under the challenger.
        wins: On how many examples the challenger was the stronger attack.
        losses: On how many it was the weaker.
        examples: How many examples there are in all.
    """

    reference: float
    challenger: float
    wins: int
    losses: int
    examples: int

    @property
    def size(self) -> float:
        """How much lower the accuracy is under the challenger, as a fraction of the examples."""
        return self.reference - self.challenger

    @property
    def p_value(self) -> float:
        """The chance of so many wins if the two were equally strong."""
        return float(scipy.special.bdtrc(self.wins - 1, self.wins + self.losses, 0.5))

    @property
    def real(self) -> bool:
        """Whether the challenger is significantly stronger."""
        return self.p_value < SIGNIFICANCE and self.size > 0

    @property
    def surely_large(self) -> bool:
        """Whether the whole 95% interval of the gap is large."""
        return self.real and clopper_pearson(self.size, self.examples)[0] >= LARGE_GAP

    @property
    def level(self) -> Level:
        """The outcome of a check: a significant gap warns or fails, according to its size."""
        if not self.real:
            return "pass"
        return "fail" if self.size >= LARGE_GAP - 1e-9 else "warn"

    def describe(self, challenger: str, reference: str) -> str:
        """Words the comparison for a finding, given the names of the two attacks."""
        text = (
            f"accuracy is {self.challenger:.1%} with {challenger} and {self.reference:.1%} with {reference}"
        )
        if not self.real:
            return text
        counts = f"lower on {self.wins} examples, higher on {self.losses}; sign test p = {self.p_value:.1g}"
        return f"{text}: a gap of {100 * self.size:.1f} points ({counts})"


def unbroken(*results: Result) -> np.ndarray:
    """Returns each example's probability of being unbroken in all of `results`, at their largest epsilon.

    An inconclusive example counts as unbroken here, as it would in an ordinary evaluation.
    """
    least: np.ndarray = np.min([result.verdicts.unbroken[:, -1] for result in results], axis=0)
    return least


def level_of(faults: np.ndarray) -> Level:
    """Grades a boolean array of the examples on which something went wrong, as a gap to having none."""
    return compare(np.zeros(len(faults)), faults.astype(float)).level


def compare(challenger: np.ndarray, reference: np.ndarray) -> Gap:
    """Compares two attacks, given what `unbroken` returns for each."""
    wins, losses = int(np.sum(challenger < reference)), int(np.sum(reference < challenger))
    return Gap(float(reference.mean()), float(challenger.mean()), wins, losses, len(reference))
