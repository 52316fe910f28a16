"""What is known about each example so far.

Lanes finish in an order that depends on the schedule. The ledger takes each example's outcomes in the
order in which the work was issued, and drops those that a lone lane would never have started. So it ends
up the same for any number of lanes, threads or devices.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.adaptive.lenses import Lenses
from jostle.engine.data import Dataset
from jostle.engine.findings import Finding
from jostle.engine.logits import ROUNDING, scales, sizes
from jostle.engine.results.shelf import Shelf
from jostle.engine.verifier import Verdict


class Candidate(NamedTuple):
    x_adv: np.ndarray
    verdict: Verdict
    pose: np.ndarray | None = None


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        candidates: A verified break, or for a stochastic model the inputs to choose among.
        queries: How many it made.
        margin: The best lead of the goal inside the ball.
        informed: Whether the attack had anything to go on: a gradient other than zero, or moving scores.
        doubt: The radius within which the model gave NaN, or infinity.
        bad_gradients: How many gradient entries were NaN or infinite.
        best_x: The best iterate, if the ticket wants it.
        slope: The dual norm of the first gradient.
    """

    candidates: Sequence[Candidate]
    queries: int
    margin: float
    informed: bool
    doubt: float
    bad_gradients: int
    best_x: np.ndarray | None = None
    slope: float = 0.0


@dataclasses.dataclass(eq=False)
class Ticket:
    """Work that has been handed to a lane.

    Attributes:
        example: A position in the data.
        eps: The work is pointless once the example is broken within this radius.
        reach: The largest radius that the run looks at.
        attack: The name to credit.
        uses_gradient: Whether the run asks for gradients.
        restart: The run's number.
        listener: Is given the outcome when it is committed.
        keep_above: The margin beyond which the listener wants the best iterate too.
        item: What the lane needs to start the run.
        address: Where the journal is to record the run, if anywhere.
    """

    example: int
    eps: float
    reach: float
    attack: str
    uses_gradient: bool
    restart: int = 0
    listener: Callable[[Outcome], None] | None = None
    keep_above: float = np.inf
    item: Any = None
    address: Any = None
    cancelled: bool = False
    outcome: Outcome | None = None

    def is_broken_by(self, outcome: Outcome) -> bool:
        return any(found.verdict.distance <= self.eps for found in outcome.candidates)

    def wants_point(self, outcome: Outcome) -> bool:
        return outcome.margin > self.keep_above and not self.is_broken_by(outcome)


class Ledger:
    """Per-example state of an evaluation. The scheduler writes it, and attacks read it between rounds.

    Attributes:
        eps: The radii, rising.
        lenses: The ways to look at the model.
        findings: What attacks have to say of the model, and of what they did about it.
        clean_logits: Shape (examples, classes).
        clean_margin: The lead of the goal on each clean input.
        scale: What to divide each example's logits by to bring them to a typical size.
        size: The magnitude of each example's logits.
        unmasked_classes: How many classes are not at minus infinity on every example.
        distance: Of each example's nearest verified break: 0 if misclassified, infinite if there is none.
        shape: The numbers of examples and of epsilons.
        queries: How many were made, per example and epsilon.
        margin: The best lead of the goal that a run has seen, per example and epsilon.
        prediction: The class given to each input on the shelf, or else to the clean one, likewise.
        pose: Under a posed threat, that of each input on the shelf, likewise.
        doubt: The smallest radius within which the model gave NaN.
        broken_by: Per example and epsilon, an index into `attacks`, or -1.
        broken_after: Per example and epsilon, the passes spent when the break came, or -1.
        broken_restart: Likewise, the number of the run that made it.
        outlook: Per epsilon, an attack's estimate of how many more breaks as much work again would find.
        attacks: The names of the attacks that have run.
        shelf: The best inputs, keyed by (example, 0), or by (example, epsilon's index) if stochastic.
        recorder: Is told of each commit, without the candidates that nothing had a use for.
    """

    def __init__(
        self,
        data: Dataset,
        eps: Sequence[float],
        clean_logits: np.ndarray,
        clean: Sequence[Verdict],
        shelf: Shelf,
        lenses: Lenses,
        seed: int,
    ) -> None:
        self.data, self.eps, self.shelf, self.lenses, self.seed = data, tuple(eps), shelf, lenses, seed
        self.stochastic = stochastic = lenses.true.stochastic
        self.findings: list[Finding] = []
        self.clean_logits = clean_logits
        self.clean_margin = margins(clean_logits, data)
        self.scale, self.size = scales(clean_logits), sizes(clean_logits)
        self.classes: int = clean_logits.shape[1]
        self.unmasked_classes = max(int(np.any(clean_logits != -np.inf, axis=0).sum()), 2)
        self.targeted = data.targets is not None
        finite = np.array([verdict.finite for verdict in clean])
        # A stochastic model is attacked even where it is mostly wrong, since its chance can fall further.
        wrong = np.array([verdict.correct == 0 and not stochastic for verdict in clean])
        self.distance = np.where(finite & wrong, 0.0, np.inf)
        self.doubt = np.where(finite, np.inf, 0.0)
        self.shape = (len(data), len(eps))
        self.broken_by = np.full(self.shape, -1, np.int16)
        self.broken_after = np.full(self.shape, -1, np.int64)
        self.queries = np.zeros(self.shape, np.int64)
        self.margin = np.full(self.shape, -np.inf)
        self.prediction = np.repeat(
            np.array([[verdict.prediction] for verdict in clean], np.int32), len(eps), axis=1
        )
        self.broken_restart = np.full(self.shape, -1, np.int64)
        self.outlook: np.ndarray | None = None
        self.pose: np.ndarray | None = None
        self.attacks: list[str] = []
        self.bad_gradients = 0
        self.recorder: Callable[[Ticket, Outcome, int], None] | None = None
        # The (share of wrong draws, margin) of the input on the shelf, for a stochastic model.
        self._chosen = np.repeat([[(verdict.wrong, verdict.margin)] for verdict in clean], len(eps), axis=1)
        # Work at or above this radius is cancelled. Unlike `distance`, it does not wait for earlier runs.
        self._ceiling = np.where(finite, self.distance, 0.0)
        self._clear_distance = self.distance.copy()
        self._tried_gradients = np.zeros(len(data), bool)
        self._informed_reach = np.zeros((2, len(data)))
        self._pending: dict[int, collections.deque[Ticket]] = {}

    def unbroken(self, eps: float) -> np.ndarray:
        """Returns the examples that are still worth attacking at `eps`."""
        return np.flatnonzero(self._ceiling > eps)

    def is_unbroken(self, example: int, eps: float) -> bool:
        return bool(self._ceiling[example] > eps)

    def frontier(self, done_above: float = np.inf) -> np.ndarray:
        """Returns each example's largest unbroken epsilon, or 0 if it has none.

        Surviving there stands for surviving the smaller epsilons. That does not hold where the model gave
        NaN, or where there is a break too narrow to rely on. So once the epsilons above `done_above` have
        been attacked, such an example moves down.
        """
        radii = np.array([0.0, *self.eps])
        unbroken, sound = (
            radii[np.searchsorted(self.eps, limit)]
            for limit in (self._ceiling, np.minimum(self.doubt, self.distance))
        )
        frontier: np.ndarray = np.minimum(unbroken, np.maximum(sound, done_above))
        return frontier

    @property
    def wrong_share(self) -> np.ndarray:
        """For a stochastic model, the share of wrong draws at the chosen input, per example and epsilon."""
        return self._chosen[..., 0]

    def broken_with(self, attack: str) -> np.ndarray:
        """Whether the named attack made the break, per example and epsilon."""
        return np.isin(self.broken_by, [index for index, name in enumerate(self.attacks) if name == attack])

    def queries_on_broken(self) -> int:
        """The queries that went on an example at an epsilon at which it is now broken."""
        return int(self.queries[self._ceiling[:, None] <= np.array(self.eps)].sum())

    @property
    def had_gradient(self) -> bool:
        """Whether any run has seen a gradient other than zero."""
        return bool(self._informed_reach[1].any())

    def searched_radius(self) -> np.ndarray:
        """The largest radius at which an attack had something to go on, per example.

        Where gradients were tried and were all zero, a few score queries do not make up for them.
        """
        radius: np.ndarray = np.where(self._tried_gradients, self._informed_reach[1], self._informed_reach[0])
        return radius

    def rival(self, example: int, rank: int) -> int:
        """Returns the wrong class with the given rank by clean logit, counting from 1."""
        order = np.argsort(-self.clean_logits[example], kind="stable")
        return int(order[order != self.data.labels[example]][rank - 1])

    def issue(self, ticket: Ticket) -> None:
        """Notes that a lane has taken on `ticket`."""
        if ticket.attack not in self.attacks:
            self.attacks.append(ticket.attack)
        self._pending.setdefault(ticket.example, collections.deque()).append(ticket)

    def settle(self, ticket: Ticket, outcome: Outcome, passes: int) -> None:
        """Takes the outcome of a ticket, which comes after `passes` passes of the whole evaluation."""
        if ticket.cancelled:
            return
        ticket.outcome = outcome
        queue = self._pending[ticket.example]
        if not self.stochastic and ticket.is_broken_by(outcome) and self._is_clear(ticket, outcome):
            self._cancel(ticket.example, ticket.eps, list(queue)[queue.index(ticket) + 1 :])
        while queue and (queue[0].cancelled or queue[0].outcome is not None):
            first = queue.popleft()
            if not first.cancelled and first.outcome is not None:
                self._commit(first, first.outcome, passes)
        if not queue:
            del self._pending[ticket.example]

    def _is_clear(self, ticket: Ticket, outcome: Outcome) -> bool:
        """Whether a run's break leads by more than rounding. A narrower one counts, but cancels no work."""
        lead = max(outcome.margin, *(found.verdict.margin for found in outcome.candidates))
        return bool(self.stochastic or lead > ROUNDING * self.size[ticket.example])

    def _cancel(self, example: int, radius: float, tickets: Sequence[Ticket]) -> None:
        self._ceiling[example] = min(self._ceiling[example], radius)
        for ticket in tickets:
            ticket.cancelled |= ticket.eps >= radius

    def _commit(self, ticket: Ticket, outcome: Outcome, passes: int) -> None:
        example, gradient = ticket.example, int(ticket.uses_gradient)
        self._tried_gradients[example] |= ticket.uses_gradient
        if outcome.informed:
            self._informed_reach[gradient, example] = max(
                self._informed_reach[gradient, example], ticket.reach
            )
        self.doubt[example] = min(self.doubt[example], outcome.doubt)
        self.bad_gradients += outcome.bad_gradients
        if ticket.listener is not None:
            ticket.listener(outcome)
        level = int(np.searchsorted(self.eps, ticket.eps))
        self.queries[example, level] += outcome.queries
        self.margin[example, level:] = np.maximum(self.margin[example, level:], outcome.margin)
        clear = bool(outcome.candidates) and self._is_clear(ticket, outcome)
        kept = [found for found in outcome.candidates if self._keep(ticket, level, found, clear, passes)]
        if self.recorder is not None:
            self.recorder(ticket, outcome if ticket.listener else outcome._replace(candidates=kept), passes)

    def _keep(self, ticket: Ticket, lowest: int, found: Candidate, clear: bool, passes: int) -> bool:
        """Puts a candidate on the shelf wherever it is the best so far. Returns whether it mattered."""
        example, (x_adv, verdict, _) = ticket.example, found
        if not self.stochastic:
            new, old = np.searchsorted(self.eps, [verdict.distance, self.distance[example]])
            # A clear break replaces a narrow one that serves the same epsilons.
            firmer = clear and verdict.distance <= ticket.eps < self._clear_distance[example] and new <= old
            if better := firmer or verdict.distance < self.distance[example]:
                self.shelf.put((example, 0), x_adv)
                self._describe(example, np.array(self.eps) >= verdict.distance, found)
                self._record_break(ticket, verdict.distance, passes)
            if settles := clear and verdict.distance < self._clear_distance[example]:
                self._clear_distance[example] = verdict.distance
                self._cancel(example, verdict.distance, self._pending[example])
            return bool(better or settles)
        score = (verdict.wrong, verdict.margin)
        levels = [
            level for level in range(lowest, len(self.eps)) if score > tuple(self._chosen[example, level])
        ]
        for level in levels:
            self._chosen[example, level] = score
            self._describe(example, level, found)
            self.shelf.put((example, level), x_adv)
        if verdict.wrong == 1:
            self._record_break(ticket, min(ticket.eps, self.distance[example]), passes)
            self._cancel(example, ticket.eps, self._pending[example])
        return bool(levels) or verdict.wrong == 1

    def _describe(self, example: int, levels: Any, found: Candidate) -> None:
        self.prediction[example, levels] = found.verdict.prediction
        if found.pose is not None:
            if self.pose is None:
                self.pose = np.full((*self.shape, len(found.pose)), np.nan, np.float32)
            self.pose[example, levels] = found.pose

    def _record_break(self, ticket: Ticket, distance: float, passes: int) -> None:
        example = ticket.example
        fresh = (np.array(self.eps) >= distance) & (self.broken_by[example] < 0)
        self.broken_by[example, fresh] = self.attacks.index(ticket.attack)
        self.broken_after[example, fresh], self.broken_restart[example, fresh] = passes, ticket.restart
        self.distance[example] = distance


def margins(logits: np.ndarray, data: Dataset) -> np.ndarray:
    """The lead of the attack's goal in each row of `logits`."""
    named = np.arange(logits.shape[1]) == (data.labels if data.targets is None else data.targets)[:, None]
    with np.errstate(invalid="ignore"):
        lead: np.ndarray = logits[named].astype(np.float64) - np.where(named, -np.inf, logits).max(axis=1)
    return -lead if data.targets is None else lead
