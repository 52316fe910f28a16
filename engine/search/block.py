"""A block: as much of a round as the devices hold at once.

A block has pairs of example and epsilon, and gives each of them `count` runs. The runs are never listed. Each
is known by its position: run number `k` of pair `p` has the position `k * pairs + p`. That is also the order
in which a sequential search would make them, so every pair's first run comes before any second one.
"""

import dataclasses
import threading
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.attacks.outcomes import NO_OUTCOMES, Outcomes
from jostle.engine.attacks.work import RunTable, Starts
from jostle.engine.core import tables

MAX_POSITIONS = 2**30
"""Positions, and each pair's total of queries, stay below this, so that the device can count in int32."""


@dataclasses.dataclass(frozen=True)
class Block:
    """Some pairs of example and epsilon, and their runs.

    Attributes:
        examples: Each pair's example.
        eps: Each pair's radius.
        keep_above: For each pair, the margin above which a run's best iterate is wanted.
        runs: The runs that the pairs go through, in a circle.
        first: For each pair, the row of `runs` that it begins with.
        count: How many runs each pair gets.
        period: What each time round the circle adds to the number of a restart.
        starts: Gives the starts of some pairs, if any has one.
        later_runs: At least how many more runs these pairs get in the round, if none is broken.
    """

    examples: np.ndarray
    eps: np.ndarray
    keep_above: np.ndarray
    runs: RunTable
    first: np.ndarray
    count: int = 1
    period: int = 0
    starts: Starts | None = None
    later_runs: int = 0

    @property
    def pairs(self) -> int:
        return len(self.examples)

    @property
    def size(self) -> int:
        return self.pairs * self.count

    def describe(self, positions: np.ndarray, **columns: Any) -> Outcomes:
        """Returns outcomes with these columns, and with those that identify the runs at `positions`."""
        number, pair = np.divmod(positions.astype(np.int64), self.pairs)
        laps, row = np.divmod(self.first[pair] + number, len(self.runs.name))
        run = {"name": self.runs.name[row], "restart": self.runs.restart[row] + laps * self.period}
        about = {"position": positions, "example": self.examples[pair], "eps": self.eps[pair]}
        return Outcomes.of(len(positions), **about, **run, **columns)


class Wanted(NamedTuple):
    """Numbers the runs that have not been cancelled, from 0, in order of position.

    Attributes:
        live: The pairs that have such runs, in rising order.
        pairs: How many pairs the block has in all.
    """

    live: np.ndarray
    pairs: int

    def before(self, position: int) -> int:
        """Returns how many of these runs come before a position."""
        number, pair = divmod(position, self.pairs)
        return number * len(self.live) + int(np.searchsorted(self.live, pair))

    def position(self, index: int) -> int:
        """Returns the position of the run with this number."""
        if not len(self.live):
            return MAX_POSITIONS
        number, row = divmod(index, len(self.live))
        return number * self.pairs + int(self.live[row])


class Ledger:
    """The progress of one block. Workers add outcomes from their threads, in any order.

    Attributes:
        limit: For each pair, the last position that is still wanted. The array is replaced, never changed.
    """

    def __init__(self, block: Block, unbroken: np.ndarray) -> None:
        """`unbroken` says whether each pair is still worth attacking."""
        self.block, self.limit = block, np.where(unbroken, MAX_POSITIONS, -1).astype(np.int32)
        self._pending, self._lock = [NO_OUTCOMES], threading.Lock()
        # For each pair, the position of the first break that was added and that cancels its later runs.
        self._cuts = np.full(block.pairs, MAX_POSITIONS)

    def wanted(self, position: int) -> Wanted:
        """Numbers the runs that are wanted from `position` on."""
        pairs = np.arange(self.block.pairs, dtype=np.int32)
        next_position = position + (pairs - position) % len(pairs)
        return Wanted(pairs[next_position <= self.limit], len(pairs))

    def add(self, outcomes: Outcomes, cancels: np.ndarray) -> None:
        """Takes outcomes. Those that `cancels` selects end their example's later runs, from their eps up."""
        with self._lock:
            self._pending.append(outcomes)
            if cancels.any():
                breaks = (outcomes.example[cancels], outcomes.eps[cancels], outcomes.position[cancels])
                cuts = first_break(self.block.examples, self.block.eps, *breaks)
                self._cuts = np.minimum(self._cuts, cuts)
                self.limit = np.minimum(self.limit, cuts).astype(np.int32)

    def cancel(self, pairs: np.ndarray) -> None:
        """Stops wanting the pairs that a boolean mask selects."""
        with self._lock:
            self.limit = np.where(pairs, np.int32(-1), self.limit)

    def fork(self) -> "Ledger":
        """Returns a ledger that wants the same runs and has no outcomes, for one host's share of a wave."""
        other = Ledger(self.block, np.zeros(self.block.pairs, bool))
        other.limit = self.limit
        return other

    def known(self) -> np.ndarray:
        """Returns the positions of the outcomes that have been added and not yet taken."""
        return np.concatenate([part.position for part in self._pending])

    def skip_known(self) -> None:
        """Stops wanting the pairs whose only run has an outcome here."""
        if self.block.count == 1:
            self.limit = self.limit.copy()
            self.limit[self.known()] = -1

    def take(self, end: int) -> Outcomes:
        """Removes and returns the outcomes before the position `end`, in order.

        Runs that come after a break which cancels them are left out, so they never travel to another host.
        """
        with self._lock:
            pending = tables.join([part for part in self._pending if part.size] or [NO_OUTCOMES])
            wanted = pending.position <= self._cuts[pending.position % self.block.pairs]
            if not wanted.all() or np.any(np.diff(pending.position) < 0):
                order = np.argsort(pending.position, kind="stable")
                pending = tables.take(pending, order[wanted[order]])
            due = np.searchsorted(pending.position, end)
            self._pending = [tables.take(pending, np.arange(due, pending.size))]
        return tables.take(pending, slice(due))


def first_break(
    examples: np.ndarray, eps: np.ndarray, broken: np.ndarray, radii: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """For each pair of example and eps, returns the first of `positions` that broke the example within eps.

    The other three arrays describe the breaks. A pair with none gets `MAX_POSITIONS`.
    """
    first = np.full(len(examples), MAX_POSITIONS)
    for radius in np.unique(radii):
        by_example = np.full(max(examples.max(), broken.max()) + 1, MAX_POSITIONS)
        np.minimum.at(by_example, broken[radii == radius], positions[radii == radius])
        first = np.where(eps >= radius, np.minimum(first, by_example[examples]), first)
    return first
