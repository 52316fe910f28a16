"""What an attack can read of the search: how each of its runs ended, and which examples are unbroken."""

from typing import Protocol

import numpy as np

from jostle.engine.core.data import Dataset
from jostle.engine.gradients.sources import GradientSources


class SearchView(Protocol):
    """The state of the search, as an attack reads it between rounds. Attacks must not change it.

    Examples are positions in `data`, and arrays have one row per example. They are read-only views or copies.
    """

    @property
    def data(self) -> Dataset:
        """The examples under attack, with their labels."""

    @property
    def eps(self) -> tuple[float, ...]:
        """The radii of the evaluation, in rising order."""

    @property
    def seed(self) -> int:
        """The seed of the evaluation."""

    @property
    def gradients(self) -> GradientSources:
        """The ways to get scores and gradients from the model."""

    @property
    def stochastic(self) -> bool:
        """Whether the model's output is random."""

    @property
    def targeted(self) -> bool:
        """Whether the user has set each example's target class."""

    @property
    def clean_logits(self) -> np.ndarray:
        """The logits of the clean inputs, with shape (examples, classes)."""

    @property
    def clean_margin(self) -> np.ndarray:
        """The criterion's margin on each clean input. It is negative where that is classified correctly."""

    @property
    def unmasked_classes(self) -> int:
        """How many classes the model can predict at all."""

    @property
    def distance(self) -> np.ndarray:
        """The distance to each example's nearest break: 0 if it is misclassified, infinite if it has none."""

    def unbroken(self, eps: float) -> np.ndarray:
        """Returns the examples that are still worth attacking at `eps`."""

    def is_unbroken(self, example: int, eps: float) -> bool:
        """Whether one example is still worth attacking at `eps`."""

    def frontier(self, done_above: float = np.inf) -> np.ndarray:
        """Returns each example's largest unbroken epsilon, or 0 if it has none.

        An example that survives there also survives the smaller epsilons. That does not follow where the
        model gave NaN, or where a break holds only by a rounding error. So once the epsilons above
        `done_above` have been attacked in full, the frontier of such an example moves down to the next.
        """

    def searched_radius(self) -> np.ndarray:
        """Returns, per example, the largest radius at which a run had a nonzero gradient or a changing loss.

        If gradient attacks have run on an example, only they count: a few gradient-free queries do not make
        up for gradients that were all zero.
        """

    def had_gradient(self) -> bool:
        """Whether any run has seen a gradient other than zero."""

    def nearest_break(self, example: int) -> np.ndarray:
        """Returns the adversarial input of a broken example of a deterministic model."""

    def breaks_by(self, first_restart: float = 0) -> dict[str, np.ndarray]:
        """Counts each run name's breaks per epsilon, leaving out restarts before `first_restart`."""

    def mostly_wrong(self) -> np.ndarray:
        """For a stochastic model, whether each example is wrong on half its draws at the smallest epsilon."""

    def queries_on_unbroken(self) -> int:
        """Returns the queries spent on pairs of example and epsilon that are still unbroken."""
