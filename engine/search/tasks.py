"""A block as the devices hold it, and the task of the run at any of its positions.

The arrays have a fixed number of rows, whatever the size of the block, so that nothing is compiled again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jostle.engine.attacks.kernel import Task
from jostle.engine.core import tables
from jostle.engine.core.data import Inputs
from jostle.engine.core.random import digest_rows, kernel_key
from jostle.engine.search.block import Block
from jostle.engine.search.layout import Layout
from jostle.engine.search.state import SearchState
from jostle.engine.threats import Threat

# The table has room for this many ranked classes per pair, or for a multiple if the runs need more.
_RANKS = 10
# A restart's number is held as two digits in this base.
_BASE = 2**30
# Inputs are sent in parts of one size, so a short one is padded. The capacity makes this many parts, unless
# they would be under this many bytes, which take no longer to send than fewer would.
_PARTS, _LEAST_PART_BYTES = 32, 2**18


class TaskTable(NamedTuple):
    """The columns of a `Block`, as the device needs them.

    Attributes:
        pairs: How many rows of the columns from `row` to `first` are in use.
        runs: How many rows of the columns from `name` on are in use.
        row: The row of `ResidentInputs.array` that holds the pair's clean input.
        start_row: The same for its start.
        y: Its label or target.
        key: A digest of the seed, the example and epsilon.
        rivals: Its wrong classes, by falling clean logit.
        name: A digest of the run's name.
        restart: The run's number, as two digits in base `_BASE`.
    """

    pairs: Any
    runs: Any
    period: Any
    row: Any
    start_row: Any
    y: Any
    eps: Any
    scale: Any
    key: Any
    rivals: Any
    keep_above: Any
    first: Any
    name: Any
    restart: Any
    queries: Any
    knobs: Any
    rank: Any

    def task(self, threat: Threat, inputs: Array, position: Array) -> Task:
        """Returns the task of the run at one position. Its key is still plain key data."""
        number, pair = lax.div(position, self.pairs), lax.rem(position, self.pairs)
        laps, run = (part(self.first[pair] + number, self.runs) for part in (lax.div, lax.rem))
        goal, rank = threat.criterion.classes(self.y[pair]), self.rank[run]
        target = jnp.where(rank > 0, self.rivals[pair, jnp.maximum(rank - 1, 0)], goal.target)
        low = self.restart[run, 1] + laps * self.period
        key = kernel_key(self.key[pair] ^ self.name[run])
        # The key depends on the rank and not on the class, so renumbering the classes changes no start.
        for part in (rank, self.restart[run, 0] + low // _BASE, low % _BASE):
            key = jax.random.fold_in(key, part)
        return Task(
            x=inputs[self.row[pair]],
            start=inputs[self.start_row[pair]],
            goal=goal,
            loss_classes=goal._replace(target=target),
            eps=self.eps[pair],
            key=jax.random.key_data(key),
            scale=self.scale[pair],
            queries=self.queries[run],
            knobs=self.knobs[run],
        )


def task_table(
    block: Block, rows: tuple[np.ndarray, np.ndarray], threat: Threat, state: SearchState, capacity: int
) -> TaskTable:
    """Returns host arrays of `capacity` rows for a block. `rows` is what `ResidentInputs.place` gave."""
    examples, runs = block.examples, block.runs
    radii, which_radius = np.unique(block.eps, return_inverse=True)
    ranks = int(runs.rank.max())
    rivals = np.pad(state.rivals(examples, ranks), [(0, 0), (0, -ranks % _RANKS if ranks else _RANKS)])

    def column(values: Any, dtype: type = np.int32) -> np.ndarray:
        padded = np.zeros((capacity, *values.shape[1:]), dtype)
        padded[: len(values)] = values
        return padded

    def key_data(*columns: Any) -> np.ndarray:
        return column(digest_rows(*columns).astype("<u8").view("<u4").reshape(-1, 2), np.uint32)

    return TaskTable(
        pairs=np.int32(block.pairs),
        runs=np.int32(len(runs.name)),
        period=np.int32(block.period),
        row=column(rows[0]),
        start_row=column(rows[1]),
        y=column(state.data.goal_classes[examples]),
        eps=column(np.array(list(map(threat.search_radius, radii.tolist())))[which_radius], np.float32),
        scale=column(state.scale[examples], np.float32),
        key=key_data(state.data.ids[examples], block.eps, np.uint64(state.seed)),
        rivals=column(rivals),
        keep_above=column(block.keep_above, np.float32),
        first=column(block.first),
        name=key_data(runs.name),
        restart=column(np.column_stack(np.divmod(runs.restart, _BASE))),
        queries=column(runs.queries),
        knobs=column(runs.knobs, np.float32),
        rank=column(runs.rank),
    )


class ResidentInputs:
    """Keeps clean inputs on every device for as long as they fit, so that each is sent only once.

    Attributes:
        array: The clean inputs, and after them the starts of the latest block.
    """

    def __init__(self, inputs: Inputs, layout: Layout, capacity: int) -> None:
        self._inputs = inputs
        self._layout = layout
        self._capacity = capacity
        rows = max(-(-capacity // _PARTS), _LEAST_PART_BYTES // (4 * math.prod(inputs.shape)))
        self._part = min(rows, capacity, inputs.chunk_rows)
        self.array: Array = _zeros((capacity + self._part, *inputs.shape), layout.replicated)
        self._rows, self._used = np.full(len(inputs), -1), 0

    def place(self, block: Block, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sends what these pairs of a block need. Returns the rows of all its clean inputs and its starts."""
        given = block.starts(pairs) if block.starts else []
        starts = {pair: x for pair, x in zip(pairs.tolist(), given, strict=False) if x is not None}
        needed = tables.distinct(block.examples[pairs])
        if self._used + np.count_nonzero(self._rows[needed] < 0) + len(starts) > self._capacity:
            self._rows[:], self._used = -1, 0
        missing = needed[self._rows[needed] < 0]
        for offset in range(0, len(missing), self._part):
            self._write(self._inputs.read(missing[offset : offset + self._part]), self._used + offset)
        self._rows[missing] = self._used + np.arange(len(missing))
        self._used += len(missing)
        rows = np.maximum(self._rows[block.examples], 0)
        start_rows, arrays = rows.copy(), list(starts.values())
        start_rows[list(starts)] = self._used + np.arange(len(starts))
        for offset in range(0, len(arrays), self._part):
            self._write(arrays[offset : offset + self._part], self._used + offset)
        return rows, start_rows

    def _write(self, inputs: np.ndarray | Sequence[np.ndarray], row: int) -> None:
        part = np.zeros((self._part, *self._inputs.shape), np.float32)
        part[: len(inputs)] = inputs
        self.array = _update(self.array, *jax.device_put((part, np.int32(row)), self._layout.replicated))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(shape: tuple[int, ...], sharding: Any) -> Any:
    return lax.with_sharding_constraint(jnp.zeros(shape, jnp.float32), sharding)


@functools.partial(jax.jit, donate_argnums=0)
def _update(array: Array, part: Array, row: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, part, row, 0)
