"""The work that an attack asks for: rounds of runs.

A `Round` is one kernel (see `kernel.py`) and its work, in one of three forms. `Restarts` gives many examples
the same sequence of runs, and costs nothing per run on the host. An `ItemTable` lists runs as arrays. A
sequence of `Item`s is the easiest to write, and costs a few microseconds per run.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jostle.engine.attacks.kernel import MAX_KNOBS, Kernel
from jostle.engine.attacks.outcomes import Outcome, Outcomes
from jostle.engine.core import tables
from jostle.engine.core.errors import InputError
from jostle.engine.gradients.sources import GradientSource

# This many restarts are listed before the rest are counted, so that a short sequence is not split in two.
_LISTED = 16


class Run(NamedTuple):
    """One restart of an attack, in a form that can be applied to any example.

    Attributes:
        name: The name that results give for its breaks. With `restart`, it also seeds the random draws.
        restart: The number of the restart, counting from 0.
        queries: How many times the run may query the model. The start is a query too.
        knobs: Up to `MAX_KNOBS` numbers for the kernel, which reads them with `Task.unpack`.
        rank: Makes the run target the wrong class with this rank by clean logit, counting from 1. With 0 it
            accepts any wrong class.
    """

    name: str
    restart: int
    queries: int
    knobs: Sequence[float] = ()
    rank: int = 0


class Item(NamedTuple):
    """One run on one example at one epsilon.

    Attributes:
        example: The example's position in the data.
        eps: The radius.
        run: The run to make.
        start: A point of the threat set to start from, with the shape of one example.
        listener: Called with the run's `Outcome`, unless the run is cancelled. For one example, listeners are
            called in the order of the items.
        keep_above: If the run finds no break but its margin exceeds this, the outcome includes its best
            iterate.
    """

    example: int
    eps: float
    run: Run
    start: np.ndarray | None = None
    listener: Callable[[Outcome], None] | None = None
    keep_above: float = np.inf


class RunTable(NamedTuple):
    """Several `Run`s as arrays, with one row each. `knobs` has `MAX_KNOBS` columns."""

    name: np.ndarray
    restart: np.ndarray
    queries: np.ndarray
    knobs: np.ndarray
    rank: np.ndarray

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "RunTable":
        names, restarts, queries, knobs, ranks = zip(*runs, strict=True)
        if max(map(len, knobs)) > MAX_KNOBS:
            raise InputError(f"a run may have at most {MAX_KNOBS} knobs")
        padded = np.array([(*each, *[0] * (MAX_KNOBS - len(each))) for each in knobs], np.float32)
        return cls(tables.objects(names), np.array(restarts), np.array(queries), padded, np.array(ranks))


Starts = Callable[[np.ndarray], Sequence[np.ndarray | None]]
"""Gives the `Item.start` of some rows of an `ItemTable`. It is asked only as those runs become due."""


@dataclasses.dataclass(frozen=True)
class ItemTable:
    """Several `Item`s as arrays, with one row each.

    Attributes:
        examples: Each item's example.
        eps: Each item's radius.
        runs: Each item's run.
        keep_above: Each item's `Item.keep_above`, or one value for all.
        starts: Gives the starts, if any item has one.
        listener: Called with the outcomes of some of the runs that were not cancelled, in order, until it has
            had all of them. Their `position` is their row in this table.
    """

    examples: np.ndarray
    eps: np.ndarray
    runs: RunTable
    keep_above: np.ndarray | float = np.inf
    starts: Starts | None = None
    listener: Callable[[Outcomes], None] | None = None

    @classmethod
    def of(cls, items: Sequence[Item]) -> "ItemTable":
        examples, eps, runs, starts, listeners, keep_above = zip(*items, strict=True)

        def listen(outcomes: Outcomes) -> None:
            for row, position in enumerate(outcomes.position.tolist()):
                if listeners[position] is not None:
                    listeners[position](outcomes.row(row))

        return cls(
            np.array(examples),
            np.array(eps, float),
            RunTable.of(runs),
            np.array(keep_above, float),
            lambda rows: [starts[row] for row in rows],
            listen if any(listeners) else None,
        )


class Cycle(NamedTuple):
    """A sequence of `count` runs, which goes through `runs` again and again.

    Each time through, the restarts' numbers are `period` higher.
    """

    runs: RunTable
    count: int  # type: ignore[assignment]
    period: int = 0


@dataclasses.dataclass(frozen=True)
class Restarts:
    """The same sequence of runs on each of many pairs of example and epsilon, until that pair is broken.

    Attributes:
        examples: Each pair's example.
        eps: Each pair's radius. An example's radii must be in rising order.
        runs: The runs, in order of restart. They are read lazily.
        series: A name for the sequence. More restarts must only add to its end, since a checkpoint stores how
            many runs are done instead of listing them.
        restarts: Only the runs of these restarts are made.
        period: If given, every restart from this number on has the same runs as the one this much later. The
            device then counts through the restarts itself.
    """

    examples: np.ndarray
    eps: np.ndarray
    runs: Iterable[Run]
    series: str
    restarts: range
    period: int | None = None

    def only(self, chosen: np.ndarray) -> "Restarts":
        """Keeps the pairs that a boolean mask selects."""
        return dataclasses.replace(self, examples=self.examples[chosen], eps=self.eps[chosen])

    def from_restart(self, first: int) -> "Restarts":
        """Leaves out the restarts before `first`."""
        restarts = range(first, self.restarts.stop)
        return dataclasses.replace(self, series=f"{self.series} from {first}", restarts=restarts)

    def cycles(self, most: int) -> Iterator[Cycle]:
        """Yields the whole sequence in parts, each of which lists at most `most` runs."""
        first, stop, period = self.restarts.start, self.restarts.stop, self.period
        runs: Iterator[Run] = (run for run in self.runs if not first or run.restart >= first)
        if period and (laps_from := max(first + _LISTED, period)) + period < stop:
            read, runs = itertools.tee(runs)
            known = list(itertools.takewhile(lambda run: run.restart < laps_from + period, read))
            lap = [run for run in known if run.restart >= laps_from]
            if len(lap) <= most:
                yield from _listed(iter(known[: -len(lap)]), most)
                laps, left = divmod(stop - laps_from, period)
                count = laps * len(lap) + sum(run.restart < laps_from + left for run in lap)
                yield Cycle(RunTable.of(lap), count, period)
                return
            del read
        yield from _listed(runs, most)


def _listed(runs: Iterator[Run], most: int) -> Iterator[Cycle]:
    while listed := list(itertools.islice(runs, most)):
        yield Cycle(RunTable.of(listed), len(listed))


class Round(NamedTuple):
    """Work that shares a kernel. A round finishes before the attack is asked for the next one.

    Attributes:
        kernel: The update rule of all its runs.
        items: The work. `Item`s are read lazily, some hundreds or thousands at a time.
        source: Where scores and gradients come from, if not from the default of `search.gradients`.
        draws: The draws per query on a stochastic model, if fewer than the evaluation's `eot`.
    """

    kernel: Kernel[Any]
    items: Iterable[Item] | ItemTable | Restarts
    source: GradientSource | None = None
    draws: int | None = None
