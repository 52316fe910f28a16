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


class Tally(NamedTuple):
    """For each pair of a block, the totals of the runs that have ended on a device with nothing to show.

    Attributes:
        signal_from: The first position at which a run had a signal, or `MAX_POSITIONS`.
        best: The best margin of any run that has ended, including those that the host was shown.
    """

    queries: Any
    margin: Any
    signal_from: Any
    inconclusive_from: Any
    bad_gradients: Any
    slope: Any
    best: Any


_INFINITY = np.float32(np.inf)
_NO_RUNS = Tally(
    np.int32(0), -_INFINITY, np.int32(MAX_POSITIONS), _INFINITY, np.float32(0), np.float32(0), -_INFINITY
)


class PoolState(NamedTuple):
    """What stays on the device between trips.

    A lane that has a position and is not running is held: it waits for the host.
    """

    lanes: Lane
    position: Array
    tally: Tally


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
        reported: Whether the host has read the tally, which then starts again.
        new_block: Whether `Tally.best` starts again too.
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
        self.advance = layout.program(
            self._advance, whole=5, split=2, options=stepper.oracle.compiler_options, donate_argnums=5
        )
        self.empty = layout.program(self._empty, whole=3, split=0)

    def _tasks(self, threat: Threat, inputs: Array, table: TaskTable, position: Array) -> Task:
        return jax.vmap(functools.partial(table.task, threat, inputs))(jnp.maximum(position, 0))

    def _empty(self, threat: Threat, inputs: Array, table: TaskTable) -> PoolState:
        position = jnp.full(self._layout.per_device, FREE, jnp.int32)
        shapes = jax.eval_shape(
            lambda: self.stepper.start(threat, self._tasks(threat, inputs, table, position))
        )
        lanes = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return PoolState(lanes, position, Tally(*(jnp.full(len(table.row), x) for x in _NO_RUNS)))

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
        counts, zero = Counts(*queue.counts), jnp.int32(0)

        def worth_going_on(carry: tuple[PoolState, Trip, Array]) -> Array:
            _, trip, waited = carry
            has_work = (trip.running > 0) | (trip.next < counts.end)
            going: Array = has_work & (waited < controls.patience) & (trip.steps < counts.max_steps)
            return going

        def refill_and_step(carry: tuple[PoolState, Trip, Array]) -> tuple[PoolState, Trip, Array]:
            (lanes, position, tally), trip, waited = carry
            index = trip.next + jnp.cumsum(position == FREE, dtype=jnp.int32) - 1
            starting, live = (position == FREE) & (index < counts.end), jnp.maximum(counts.live, 1)
            fresh = lax.div(index, live) * table.pairs + queue.live[lax.rem(index, live)]
            position = jnp.where(starting, fresh, position)
            tasks = self._tasks(threat, inputs, table, position)
            lanes = select(starting, self.stepper.start(threat, tasks), lanes)
            step = functools.partial(self.stepper.step, weights, threat, controls, tasks)
            stepped, steps, queries = _step_until_idle(step, lanes, counts.max_steps - trip.steps)
            stopped = lanes.stats.running & ~stepped.stats.running
            state = _retire(table, controls, PoolState(stepped, position, tally), stopped)
            trip = _count(
                state, trip.steps + steps, trip.queries + queries, trip.next + starting.sum(dtype=jnp.int32)
            )
            starved = (trip.next >= counts.end) & (counts.more > 0)
            waiting = jnp.where(starved, len(position) - trip.running, trip.held)
            return state, trip, waited + waiting * jnp.maximum(steps, 1)

        state = _apply(queue, counts, table, state)
        carry = (state, _count(state, zero, zero, counts.next), zero)
        state, trip, _ = lax.while_loop(worth_going_on, refill_and_step, carry)
        return state, jnp.stack(trip)[None]


def _apply(queue: Queue, counts: Counts, table: TaskTable, state: PoolState) -> PoolState:
    """Frees the lanes that the host has dealt with or cancelled, and lets the others carry on.

    A lane whose candidate was rejected forgets it, so that its next one is offered too.
    """
    lanes, position, tally = state
    stats, wanted = lanes.stats, position <= queue.limit[lax.rem(position, table.pairs)]
    running = (stats.running | queue.resume) & wanted
    score, promising = jnp.where(queue.resume, -jnp.inf, stats.score), stats.promising & ~queue.resume
    lanes = lanes._replace(stats=stats._replace(running=running, score=score, promising=promising))
    again = Tally(*[counts.reported] * len(tally))._replace(best=counts.new_block)
    tally = jax.tree.map(jnp.where, again, _NO_RUNS, tally)
    return PoolState(lanes, jnp.where(running, position, FREE), tally)


def _step_until_idle(step: Any, lanes: Lane, most: Array) -> tuple[Lane, Array, Array]:
    """Steps until enough lanes have stopped to be worth a refill. Also returns the steps and the queries."""
    at_first = jnp.sum(lanes.stats.running, dtype=jnp.int32)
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

    return lax.while_loop(worth_going_on, step_once, (lanes, jnp.int32(0), jnp.int32(0), at_first))[:3]


def _retire(table: TaskTable, controls: Controls, state: PoolState, stopped: Array) -> PoolState:
    """Adds to the tally, and frees, the `stopped` lanes that have no candidate and no wanted best iterate."""
    lanes, position, tally = state
    stats, pair, nowhere = lanes.stats, lax.rem(position, table.pairs), len(tally.best)
    # Of a pair's runs, only one that beats all the others so far can have the best iterate that is wanted.
    best = tally.best.at[jnp.where(stopped & stats.finished, pair, nowhere)].max(stats.margin, mode="drop")
    is_record = (stats.margin > jnp.maximum(table.keep_above[pair], tally.best[pair])) & (
        stats.margin == best[pair]
    )
    ended = stopped & ~(controls.offer_all | stats.promising | is_record)
    row = jnp.where(ended, pair, nowhere)
    tally = Tally(
        tally.queries.at[row].add(stats.queries, mode="drop"),
        tally.margin.at[row].max(stats.margin, mode="drop"),
        tally.signal_from.at[row].min(jnp.where(stats.had_signal, position, MAX_POSITIONS), mode="drop"),
        tally.inconclusive_from.at[row].min(stats.inconclusive_from, mode="drop"),
        tally.bad_gradients.at[row].add(stats.bad_gradients.astype(tally.bad_gradients.dtype), mode="drop"),
        tally.slope.at[row].max(stats.slope, mode="drop"),
        best,
    )
    return PoolState(lanes, jnp.where(ended, FREE, position), tally)


def _count(state: PoolState, steps: Array, queries: Array, next_run: Array) -> Trip:
    running, position = state.lanes.stats.running, state.position
    held, busy = (jnp.sum(each, dtype=jnp.int32) for each in ((position != FREE) & ~running, running))
    return Trip(steps, queries, next_run, held, busy, jnp.min(jnp.where(running, position, MAX_POSITIONS)))
