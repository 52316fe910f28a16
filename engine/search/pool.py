"""The compiled loop: it starts runs in free lanes, steps all the lanes, and adds up the runs that end.

One call of it is a trip. A trip returns to the host when lanes hold something that the host must see, when
the runs that it was dealt are used up, or after a few seconds. Devices do not communicate with each other, so
pools may be driven from several threads.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jostle.engine.attacks.kernel import Task
from jostle.engine.search.block import MAX_POSITIONS
from jostle.engine.search.lanes import Controls, Lane, Stepper, select
from jostle.engine.search.layout import Layout
from jostle.engine.search.tasks import TaskTable
from jostle.engine.threats import Threat

FREE = -1
"""The position of a lane that has no run."""
# Lanes are refilled once those that have stopped have idled for this share of a step of the whole pool.
_REFILL_SHARE = 4


class Totals(NamedTuple):
    """For each pair of a block, the totals of the runs that have ended on a device with nothing to show.

    Attributes:
        highest: The highest margin, slope and negated `inconclusive_from`, as three columns.
        signal_from: The first position at which a run had a signal, or `MAX_POSITIONS`.
        best: The best margin of any run that has ended, including those that the host was shown.
    """

    queries: Any
    bad_gradients: Any
    highest: Any
    signal_from: Any
    best: Any


_LOWEST = np.float32(-np.inf)
_NO_RUNS = Totals(np.int32(0), np.float32(0), np.full(3, _LOWEST), np.int32(MAX_POSITIONS), _LOWEST)


class PoolState(NamedTuple):
    """What stays on the device between trips.

    A lane that has a position and is not running is held: it waits for the host.
    """

    lanes: Lane
    position: Array
    totals: Totals


class Queue(NamedTuple):
    """What the host tells one device before a trip.

    Attributes:
        live: `Wanted.live`, padded.
        limit: `Ledger.limit`, padded.
        resume: Which held lanes are to carry on. The others are freed.
        counts: The fields of `Counts`.
    """

    live: Any
    limit: Any
    resume: Any
    counts: Any


class Counts(NamedTuple):
    """The numbers of a `Queue`.

    Attributes:
        live: The length of `Wanted.live`.
        next: The number, as `Wanted` counts, of the first run to start.
        end: The number after that of the last.
        more: Whether the host has further runs to deal.
        reported: Whether the host has read the totals, which then start again.
        new_block: Whether `Totals.best` starts again too, and every lane is freed.
        max_steps: Return after this many steps at the latest.
    """

    live: Any
    next: Any
    end: Any
    more: Any
    reported: Any
    new_block: Any
    max_steps: Any


class Trip(NamedTuple):
    """What one device reports of a trip.

    Attributes:
        steps: The steps of the pool.
        queries: The steps of lanes that were running.
        next: The new `Counts.next`.
        held: How many lanes wait for the host.
        running: How many lanes are in the middle of a run.
        first: The lowest position of those, or `MAX_POSITIONS`.
    """

    steps: Any
    queries: Any
    next: Any
    held: Any
    running: Any
    first: Any


class Pool:
    """The compiled programs for one kernel and model, with the lanes split evenly over the devices.

    Attributes:
        advance: Makes a trip, and returns the new `PoolState` and each device's `Trip` as a row.
        empty: Returns a state with every lane free, given the threat, the inputs and a `TaskTable`.
    """

    def __init__(self, stepper: Stepper, layout: Layout) -> None:
        self.stepper, self._layout = stepper, layout
        # Both programs start lanes, and with this they share one trace of it.
        self._start = jax.jit(stepper.start, inline=True)
        self.advance = layout.program(
            self._advance, whole=5, split=2, options=stepper.oracle.compiler_options, donate_argnums=5
        )
        self.empty = layout.program(self._empty, whole=3, split=0)

    def _empty(self, threat: Threat, inputs: Array, table: TaskTable) -> PoolState:
        position = jnp.full(self._layout.per_device, FREE, jnp.int32)
        shapes = jax.eval_shape(self._start, threat, _tasks(threat, inputs, table, position))
        lanes = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        totals = Totals(*(jnp.full((len(table.row), *blank.shape), blank) for blank in _NO_RUNS))
        return PoolState(lanes, position, totals)

    def _advance(
        self,
        weights: list[Any],
        threat: Threat,
        controls: Controls,
        inputs: Array,
        table: TaskTable,
        state: PoolState,
        queue: Queue,
    ) -> tuple[PoolState, Array]:
        """Makes a trip on one device."""
        counts, size, zero = Counts(*queue.counts), len(state.position), jnp.int32(0)

        def worth_going_on(carry: tuple[PoolState, Trip, Array]) -> Array:
            _, trip, waited = carry
            has_work = (trip.running > 0) | (trip.next < counts.end)
            going: Array = has_work & (waited < controls.patience) & (trip.steps < counts.max_steps)
            return going

        def refill_and_step(carry: tuple[PoolState, Trip, Array]) -> tuple[PoolState, Trip, Array]:
            (lanes, position, totals), trip, waited = carry
            position, starting, free = _refill(queue, counts._replace(next=trip.next), table, position)
            started = jnp.clip(counts.end - trip.next, 0, free)
            tasks = _tasks(threat, inputs, table, position)
            lanes = select(starting, self._start(threat, tasks), lanes)
            step = functools.partial(self.stepper.step, weights, threat, controls, tasks)
            at_first, most = size - free - trip.held + started, counts.max_steps - trip.steps
            stepped, steps, queries, running = _step_until_idle(step, lanes, at_first, most)
            stopped = lanes.stats.running & ~stepped.stats.running
            state = _retire(table, controls, PoolState(stepped, position, totals), stopped)
            held = jnp.sum(state.position != FREE, dtype=jnp.int32) - running
            trip = Trip(trip.steps + steps, trip.queries + queries, trip.next + started, held, running, zero)
            starved = (trip.next >= counts.end) & (counts.more > 0)
            waiting = jnp.where(starved, size - running, held)
            return state, trip, waited + waiting * jnp.maximum(steps, 1)

        # Until the first refill has counted them, all the lanes are taken to be running.
        trip = Trip(zero, zero, counts.next, held=zero, running=jnp.int32(size), first=zero)
        state, trip, _ = lax.while_loop(
            worth_going_on, refill_and_step, (_apply(queue, counts, table, state), trip, zero)
        )
        first = jnp.min(jnp.where(state.lanes.stats.running, state.position, MAX_POSITIONS))
        return state, jnp.stack(trip._replace(first=first))[None]


@functools.partial(jax.jit, inline=True)
def _tasks(threat: Threat, inputs: Array, table: TaskTable, position: Array) -> Task:
    """Returns each lane's task. The pools of all kernels share one trace of this."""
    return jax.vmap(functools.partial(table.task, threat, inputs))(jnp.maximum(position, 0))


def _refill(queue: Queue, counts: Counts, table: TaskTable, position: Array) -> tuple[Array, Array, Array]:
    """Gives the next runs to free lanes. Returns the positions, which lanes start, and how many were free."""
    free_so_far = jnp.cumsum(position == FREE, dtype=jnp.int32)
    index, live = counts.next + free_so_far - 1, jnp.maximum(counts.live, 1)
    fresh = lax.div(index, live) * table.pairs + queue.live[lax.rem(index, live)]
    filled = jnp.where((position == FREE) & (index < counts.end), fresh, position)
    # Reusing the condition instead would make XLA repeat the cumulative sum for every array of the lanes.
    return filled, filled != position, free_so_far[-1]


def _apply(queue: Queue, counts: Counts, table: TaskTable, state: PoolState) -> PoolState:
    """Frees the lanes that the host has dealt with or cancelled, and lets the others carry on.

    A lane whose candidate was rejected forgets it, so that its next one is offered too.
    """
    lanes, position, totals = state
    stats, wanted = lanes.stats, position <= queue.limit[lax.rem(position, table.pairs)]
    # Lanes that an abandoned block left running have no run in the next one.
    running = (stats.running | queue.resume) & wanted & (counts.new_block == 0)
    score, promising = jnp.where(queue.resume, -jnp.inf, stats.score), stats.promising & ~queue.resume
    lanes = lanes._replace(stats=stats._replace(running=running, score=score, promising=promising))
    again = Totals(*[counts.reported] * len(totals))._replace(best=counts.new_block)
    totals = jax.tree.map(jnp.where, again, _NO_RUNS, totals)
    return PoolState(lanes, jnp.where(running, position, FREE), totals)


def _step_until_idle(
    step: Any, lanes: Lane, at_first: Array, most: Array
) -> tuple[Lane, Array, Array, Array]:
    """Steps until enough of the `at_first` running lanes have stopped to be worth a refill.

    Also returns the steps, the queries, and how many lanes are still running.
    """
    patience = max(len(lanes.stats.running) // _REFILL_SHARE, 1)

    def worth_going_on(carry: tuple[Lane, Array, Array, Array]) -> Array:
        _, steps, queries, running = carry
        idle_after_next = (steps + 1) * at_first - queries - running
        going: Array = (running > 0) & (idle_after_next < patience) & (steps < most)
        return going

    def step_once(carry: tuple[Lane, Array, Array, Array]) -> tuple[Lane, Array, Array, Array]:
        lanes, steps, queries, running = carry
        lanes = select(lanes.stats.running, step(lanes), lanes)
        return lanes, steps + 1, queries + running, jnp.sum(lanes.stats.running, dtype=jnp.int32)

    return lax.while_loop(worth_going_on, step_once, (lanes, jnp.int32(0), jnp.int32(0), at_first))


def _retire(table: TaskTable, controls: Controls, state: PoolState, stopped: Array) -> PoolState:
    """Adds to the totals, and frees, the `stopped` lanes with no candidate and no wanted best iterate."""
    lanes, position, totals = state
    stats, pair, nowhere = lanes.stats, lax.rem(position, table.pairs), len(totals.best)
    # Of a pair's runs, only one that beats all the others so far can have the best iterate that is wanted.
    best = totals.best.at[jnp.where(stopped & stats.finished, pair, nowhere)].max(stats.margin, mode="drop")
    bar = jnp.maximum(table.keep_above[pair], totals.best[pair])
    is_record = (stats.margin > bar) & (stats.margin == best[pair])
    ended = stopped & ~(controls.offer_all | stats.promising | is_record)
    row = jnp.where(ended, pair, nowhere)
    highest = jnp.column_stack([stats.margin, stats.slope, -stats.inconclusive_from])
    totals = Totals(
        totals.queries.at[row].add(stats.queries, mode="drop"),
        totals.bad_gradients.at[row].add(stats.bad_gradients.astype(jnp.float32), mode="drop"),
        totals.highest.at[row].max(highest, mode="drop"),
        totals.signal_from.at[row].min(jnp.where(stats.had_signal, position, MAX_POSITIONS), mode="drop"),
        best,
    )
    return PoolState(lanes, jnp.where(ended, FREE, position), totals)
