"""How runs ended: many at a time as `Outcomes`, or one as an `Outcome`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.core import tables
from jostle.engine.verify.verifier import Verdict


class Candidate(NamedTuple):
    """An input that a run produced, the verifier's verdict on it, and its pose under a `Posed` threat."""

    x_adv: np.ndarray
    verdict: Verdict
    pose: np.ndarray | None = None


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        candidates: The run's verified break, if it found one. For a stochastic model, its most adversarial
            input.
        queries: How many queries it made.
        margin: The largest margin that it reached within epsilon.
        had_signal: Whether it ever saw a nonzero gradient or, if it uses no gradients, a change in the loss.
        inconclusive_from: The smallest radius at which the model gave NaN, or infinity if it never did.
        bad_gradients: How many gradient entries were NaN or infinite.
        best_x: The best iterate, if `Item.keep_above` asks for it.
        slope: The dual norm of the first gradient.
    """

    candidates: Sequence[Candidate]
    queries: int
    margin: float
    had_signal: bool
    inconclusive_from: float
    bad_gradients: int
    best_x: np.ndarray | None = None
    slope: float = 0.0


class Outcomes(NamedTuple):
    """How several runs ended, as arrays with one row per run.

    Under `Restarts`, one row may add up many runs that found nothing. The columns from `queries` to `slope`
    are those of `Outcome`.

    Attributes:
        position: The run's place in the order in which the work was issued.
        example: The example's position in the data.
        eps: The run's radius. The run is cancelled once the example is broken within it.
        reach: The largest radius that the run looked at.
        name: The run's name.
        uses_gradient: Whether the run asked for gradients.
        restart: The run's number.
        passes: The evaluation's passes at the time when the run ended.
        distance: The distance of the run's candidate, or infinity if it has none.
        x_adv: The candidate, where `distance` is finite.
        pose: Its pose, if it has one.
        verdict: The verifier's verdict on it, with a column for each field of `Verdict`.
        has_best_x: Whether `best_x` is given.
        best_x: The best iterate, where `keep_above` asked for it.
    """

    position: np.ndarray
    example: np.ndarray
    eps: np.ndarray
    reach: np.ndarray
    name: np.ndarray
    uses_gradient: np.ndarray
    restart: np.ndarray
    passes: np.ndarray
    queries: np.ndarray
    margin: np.ndarray
    had_signal: np.ndarray
    inconclusive_from: np.ndarray
    bad_gradients: np.ndarray
    slope: np.ndarray
    distance: np.ndarray
    x_adv: np.ndarray
    pose: np.ndarray
    verdict: np.ndarray
    has_best_x: np.ndarray
    best_x: np.ndarray

    @classmethod
    def of(cls, rows: int, **columns: Any) -> "Outcomes":
        """Makes a table from columns or scalars. The others are those of a run that made no query."""
        given = {"reach": columns.get("eps", 0.0), **columns}
        return cls(
            *(np.full((rows, *blank.shape), given.get(name, blank), blank.dtype) for name, blank in _BLANK)
        )

    @property
    def size(self) -> int:
        return len(self.position)

    @property
    def found(self) -> np.ndarray:
        """Whether each run has a candidate."""
        return self.distance < np.inf

    @property
    def broke(self) -> np.ndarray:
        """Whether each run has a candidate within its own radius."""
        within: np.ndarray = self.distance <= self.eps
        return within

    @property
    def verdicts(self) -> Verdict:
        """The columns of `verdict`, by name."""
        return Verdict.from_matrix(self.verdict)

    @property
    def poses(self) -> np.ndarray | None:
        """The poses of runs that all have a candidate, as one array; or None if they have no poses."""
        return None if not self.size or self.pose[0] is None else np.array(self.pose.tolist())

    def set_candidates(
        self, rows: np.ndarray, x_adv: Iterable[np.ndarray], poses: np.ndarray | None, verdicts: Verdict
    ) -> None:
        """Gives a candidate to each of these runs. The inputs are not copied."""
        self.x_adv[rows], self.distance[rows] = tables.objects(x_adv), verdicts.distance
        self.verdict[rows] = np.column_stack(verdicts)
        if poses is not None:
            self.pose[rows] = tables.objects(poses)

    def row(self, row: int) -> Outcome:
        candidates = []
        if self.distance[row] < np.inf:
            verdict = next(Verdict.from_matrix(self.verdict[[row]]).rows())
            candidates.append(Candidate(self.x_adv[row], verdict, self.pose[row]))
        figures = (self.queries, self.margin, self.had_signal, self.inconclusive_from, self.bad_gradients)
        queries, margin, had_signal, inconclusive_from, bad = (column[row].item() for column in figures)
        best_x, slope = self.best_x[row], self.slope[row].item()
        return Outcome(candidates, queries, margin, had_signal, inconclusive_from, bad, best_x, slope)


_BLANKS: dict[str, Any] = {
    **dict.fromkeys(("position", "example", "restart", "passes", "queries", "bad_gradients"), 0),
    **dict.fromkeys(("uses_gradient", "had_signal", "has_best_x"), False),
    **dict.fromkeys(("name", "x_adv", "pose", "best_x")),
    **dict.fromkeys(("eps", "reach", "slope"), 0.0),
    **dict.fromkeys(("inconclusive_from", "distance"), np.inf),
    "margin": -np.inf,
    "verdict": np.zeros(len(Verdict._fields)),
}
_BLANK = [(name, np.array(_BLANKS[name])) for name in Outcomes._fields]
NO_OUTCOMES = Outcomes.of(0)
