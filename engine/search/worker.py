"""The host's side of one pool: it sends the pool on trips, and turns what the pool reports into outcomes."""

import math
import threading
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.core import tables
from jostle.engine.search.block import MAX_POSITIONS, Block
from jostle.engine.search.dealer import Dealer
from jostle.engine.search.held import HeldLanes, Judge
from jostle.engine.search.lanes import Controls
from jostle.engine.search.layout import Layout
from jostle.engine.search.pool import Counts, Pool, PoolState, Queue, Totals, Trip
from jostle.engine.search.tasks import TaskTable
from jostle.engine.threats import Threat

# A trip is planned to last as long as the block has so far, within these limits. An interrupt or a
# cancellation can wait that long. On a CPU each trip maps its scratch memory again, which for a large model
# costs a good part of a step.
_TRIP_SECONDS = (0.05, 5.0)
# It may overrun by this factor to finish the runs that it was dealt.
_OVERRUN = 1.5
# Until a step has been timed, a trip has this many.
_FIRST_STEPS = 4
# Work that takes less time than this is not split further among the workers.
_LEAST_SECONDS = 0.01


class Arguments(NamedTuple):
    """The arguments of `Pool.advance` that stay the same throughout a block. They are on the devices."""

    weights: list[Any]
    threat: Threat
    controls: Controls
    inputs: jax.Array
    table: TaskTable


class Effort(NamedTuple):
    """What one trip cost: the steps of all the lanes, those of the running ones, and rejected candidates."""

    lane_steps: int
    queries: int
    rejected: int


class Stopwatch:
    """Adds up the time that threads spend inside it. It runs at full speed while `parallel` of them do."""

    def __init__(self, parallel: int) -> None:
        self.seconds, self._parallel, self._inside, self._since = 0.0, parallel, 0, 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._change(1)

    def __exit__(self, *_: object) -> None:
        self._change(-1)

    def _change(self, threads: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self.seconds += (now - self._since) * min(self._inside / self._parallel, 1)
            self._inside, self._since = self._inside + threads, now


class Worker:
    """Drives one pool of lanes. Only one thread uses it.

    Attributes:
        step_seconds: How long a step took on the last trip, from which the next trip is planned.
    """

    def __init__(self, pool: Pool, layout: Layout, stepping: Stopwatch) -> None:
        self.layout, self._pool, self._stepping = layout, pool, stepping
        self._state: PoolState | None = None
        self.step_seconds = _OVERRUN * _TRIP_SECONDS[0] / _FIRST_STEPS
        # For each field of the queue, what was last sent and its copy on the devices.
        self._sent: dict[str, tuple[np.ndarray, jax.Array]] = {}

    def begin(self, arguments: Arguments, dealer: Dealer, judge: Judge, reports_often: bool) -> None:
        """Takes on a block.

        The `Totals` of the runs that found nothing are fetched after every trip if it `reports_often`, and
        otherwise only with a candidate or at the end.
        """
        self._arguments = arguments
        self._dealer = dealer
        self._judge = judge
        self._reports_often = reports_often
        self._started, devices = time.perf_counter(), len(self.layout.devices)
        self._ranges, self._busy = [range(0)] * devices, np.zeros(devices, int)
        self._resume, self._reported, self._is_new = np.zeros(self.layout.pool_size, bool), True, True

    def compile(self) -> None:
        """Makes a trip with no work."""
        self._advance(0)

    def trip(self) -> Effort | None:
        """Asks for work if need be, makes a trip and reports it. Returns None once nothing is left to do."""
        layout, dealer = self.layout, self._dealer
        planned = float(np.clip(time.perf_counter() - self._started, *_TRIP_SECONDS))
        steps = planned / self.step_seconds
        hungry = [
            i for i, dealt in enumerate(self._ranges) if not dealt and self._busy[i] < layout.per_device
        ]
        if hungry and dealer.has_more:
            # A lane gets through this many runs in a second.
            rate, lanes = 1 / (self.step_seconds * dealer.ledger.block.runs.queries.mean()), layout.per_device
            shares = (int(rate * each) * lanes for each in (_LEAST_SECONDS, planned))
            dealt = dealer.deal(self, (lanes - self._busy[hungry]).tolist(), *shares)
            for device, positions in zip(hungry, dealt, strict=True):
                self._ranges[device] = positions
        if not any(self._ranges) and not self._busy.any():
            self._report(MAX_POSITIONS)
            return None
        started = time.perf_counter()
        with self._stepping:
            trips = self._advance(min(math.ceil(_OVERRUN * steps), MAX_POSITIONS // layout.per_device))
        seconds, self._reported = time.perf_counter() - started, False
        if trips.steps.any():
            self.step_seconds = seconds / int(trips.steps.max())
        rejected = 0
        unfinished = min(trips.first.min(), *(dealt.start for dealt in self._ranges if dealt), MAX_POSITIONS)
        self._resume = np.zeros_like(self._resume)
        if trips.held.any():
            assert self._state is not None
            held = HeldLanes(self._state, self._pool.stepper.kernel, layout)
            resumed, rejected = self._judge.settle(held, dealer.ledger)
            self._resume[held.slots[resumed]] = True
            unfinished = held.positions[resumed].min(initial=unfinished)
        self._busy = trips.running + self._resume.reshape(len(layout.devices), -1).sum(axis=1)
        if self._reports_often or trips.held.any():
            self._report(int(unfinished))
        return Effort(int(trips.steps.sum()) * layout.per_device, int(trips.queries.sum()), rejected)

    def _advance(self, max_steps: int) -> Trip:
        """Runs the pool on what is left of each device's range. Returns arrays with a row per device."""
        ledger, layout, arguments = self._dealer.ledger, self.layout, self._arguments
        live, limit = np.zeros((2, len(layout.devices), layout.capacity), np.int32)
        limit[:, : ledger.block.pairs] = ledger.limit
        numberings, counts = [ledger.wanted(dealt.start) for dealt in self._ranges], []
        for row, wanted, dealt in zip(live, numberings, self._ranges, strict=True):
            row[: len(wanted.live)] = wanted.live
            ends = (wanted.before(dealt.start), wanted.before(dealt.stop))
            flags = (self._dealer.has_more, self._reported, self._is_new)
            counts.append(Counts(len(wanted.live), *ends, *flags, max_steps))
        queue = Queue(live.ravel(), limit.ravel(), self._resume, np.array(counts, np.int32).ravel())
        state = self._state or self._pool.empty(arguments.threat, arguments.inputs, arguments.table)
        self._state, trips = self._pool.advance(
            *arguments, state, Queue(*map(self._send, Queue._fields, queue))
        )
        self._is_new = False
        trip = Trip(*jax.device_get(trips).T.astype(np.int64))
        self._ranges = [
            range(wanted.position(index), dealt.stop)
            for wanted, index, dealt in zip(numberings, trip.next.tolist(), self._ranges, strict=True)
        ]
        return trip

    def _send(self, name: str, array: np.ndarray) -> jax.Array:
        """Splits an array over the devices, unless they have it already."""
        if name not in self._sent or not np.array_equal(self._sent[name][0], array):
            self._sent[name] = (array, jax.device_put(array, self.layout.split))
        return self._sent[name][1]

    def _report(self, unfinished: int) -> None:
        """Moves the totals to the ledger, which then has every run of this worker before `unfinished`."""
        if not self._reported:
            assert self._state is not None
            ledger, self._reported = self._dealer.ledger, True
            totals = jax.device_get(self._state.totals._replace(best=None))
            outcomes = self._judge.completed(_from_totals(totals, ledger.block, self.layout.capacity))
            ledger.add(outcomes, np.zeros(outcomes.size, bool))
        self._dealer.report(self, unfinished)


def _from_totals(totals: Totals, block: Block, capacity: int) -> Outcomes:
    """Returns a row for each pair that has had runs on a device, at the position of the pair's first run.

    A signal that came only in a later run gets a row at that run's position, since it must not count if that
    run is cancelled.
    """
    rows = np.flatnonzero(totals.queries)
    (queries, bad_gradients, highest, signal_from, _), pairs = tables.take(totals, rows), rows % capacity
    figures = {"margin": highest[:, 0], "slope": highest[:, 1], "inconclusive_from": -highest[:, 2]}
    figures |= {"queries": queries, "bad_gradients": bad_gradients, "had_signal": signal_from == pairs}
    later = signal_from[(pairs < signal_from) & (signal_from < MAX_POSITIONS)]
    outcomes = block.describe(pairs, **figures)
    return tables.join([outcomes, block.describe(later, had_signal=True)]) if len(later) else outcomes
