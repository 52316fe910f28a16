"""Cuts the work of a round into blocks that fit on the devices. Broken pairs are left out."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jostle.engine.attacks.work import ItemTable, Restarts, Starts
from jostle.engine.core import tables
from jostle.engine.search.block import MAX_POSITIONS, Block
from jostle.engine.search.state import SearchState

# Where not all pairs fit at once, each has its first run before any has a second. After that a block may
# multiply its pairs' runs by this, so that inputs are seldom sent again.
_LEAD = 16


def from_table(table: ItemTable, state: SearchState, capacity: int) -> Iterator[tuple[np.ndarray, Block]]:
    """Yields blocks with one run per pair, each with the rows of the table that it holds."""
    # A start takes as much room as a clean input.
    most, left = capacity // 2 if table.starts else capacity, np.arange(len(table.examples))
    keep_above = np.broadcast_to(table.keep_above, len(left))
    while len(left := left[state.are_unbroken(table.examples[left], table.eps[left])]):
        rows, left = left[:most], left[most:]
        state.register(table.runs.name[rows])
        pairs = (table.examples[rows], table.eps[rows], keep_above[rows])
        starts = _of_rows(table.starts, rows)
        yield rows, Block(*pairs, tables.take(table.runs, rows), np.arange(len(rows)), starts=starts)


def _of_rows(starts: Starts | None, rows: np.ndarray) -> Starts | None:
    return starts and (lambda pairs: starts(rows[pairs]))


def from_restarts(
    restarts: Restarts, done: np.ndarray, state: SearchState, capacity: int
) -> Iterator[tuple[np.ndarray, int, Block]]:
    """Yields blocks, each with the pairs of `restarts` that it holds and the runs that those have had before.

    Args:
        restarts: The work.
        done: How many runs each pair has had. It is updated as the blocks are yielded.
        state: Says which pairs are still unbroken.
        capacity: The most pairs, and the most listed runs, that a block may have.
    """
    examples, eps, begin = restarts.examples, restarts.eps, 0
    by_example = np.argsort(examples, kind="stable")
    for runs, count, period in restarts.cycles(capacity):
        end, lap = begin + count, len(runs.name)
        if len(examples):
            state.register(runs.name)
        while len(live := by_example[state.are_unbroken(examples, eps)[by_example]]):
            if (before := int(done[live].min())) >= end:
                break
            # The pairs that are furthest behind catch up with the next ones.
            behind = live[done[live] == before]
            until = int(done[live].min(where=done[live] > before, initial=end))
            if len(behind) > capacity:
                until = min(until, max(_LEAD * before, 1))
            most = MAX_POSITIONS // max(min(len(behind), capacity) + 1, int(runs.queries.max()))
            until = min(until, before + max(most, 1))
            laps, first = divmod(before - begin, lap)
            shifted = runs._replace(restart=runs.restart + laps * period)
            for part in _in_parts(behind, examples, capacity):
                if not len(pairs := np.sort(part[state.are_unbroken(examples[part], eps[part])])):
                    continue
                keep_above, firsts = np.full(len(pairs), np.inf), np.full(len(pairs), first)
                later = len(pairs) * max(restarts.restarts.stop - restarts.restarts.start - until, 0)
                block = Block(
                    examples[pairs], eps[pairs], keep_above, shifted, firsts, until - before, period
                )
                yield pairs, before, dataclasses.replace(block, later_runs=later)
                done[pairs] = until
        else:
            return
        begin = end


def _in_parts(pairs: np.ndarray, examples: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Splits pairs that are in order of example. An example's radii stay together, if they fit in a part."""
    while len(pairs) > most:
        size = int(np.searchsorted(examples[pairs[:most]], examples[pairs[most]])) or most
        yield pairs[:size]
        pairs = pairs[size:]
    yield pairs
