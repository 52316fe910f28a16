"""Chooses the size of the pools for each block. Every size is compiled, so there are few."""

import collections
import dataclasses
import math
from collections.abc import Hashable

from jostle.engine.search.block import Block
from jostle.engine.search.layout import LEAST_CAPACITY, Layout

# The smallest pool has this many lanes on all the devices together, as auto's smallest round does.
_LEAST_LANES = 32
# A CPU uses that pool for a block that would not fill the full ones this many times.
_CPU_FILLS = 4
# An accelerator has three sizes, each this many times smaller than the last.
_SMALLER = 8
# These are typical of an H100: the seconds of a full pool's step, and the share of them that any size takes.
_STEP_SECONDS, _FIXED_SHARE = 0.005, 1 / 8
# Another size is compiled once the ones at hand have lost this many seconds. The first size that is compiled
# is the smallest, unless that would lose a fifth as much.
_COMPILE_SECONDS = 5.0


class PoolSizes:
    """Remembers, for each compiled program of an evaluation, the sizes it has had and the time they lost."""

    def __init__(self, full: Layout) -> None:
        self._full, least = full, min(max(_LEAST_LANES // len(full.devices), 1), full.per_device)
        smaller = (
            [least]
            if full.platform == "cpu"
            else [max(full.per_device // _SMALLER**n, least) for n in (2, 1)]
        )
        self._sizes = [*map(self._with_lanes, smaller), full]
        self._compiled: dict[Hashable, list[Layout]] = collections.defaultdict(list)
        self._lost: dict[Hashable, float] = collections.defaultdict(float)

    def choose(self, program: Hashable, block: Block, runs: int) -> Layout:
        """Returns the layout for so many runs of a block."""
        fitting = [each for each in self._sizes if each.capacity >= max(block.pairs, len(block.runs.name))]
        if self._full.platform == "cpu":
            return fitting[-1 if runs >= _CPU_FILLS * self._full.lanes else 0]

        def seconds(layout: Layout) -> float:
            steps = math.ceil((runs + block.later_runs) / layout.pool_size) * float(block.runs.queries.mean())
            return steps * _STEP_SECONDS * (_FIXED_SHARE + layout.per_device / self._full.per_device)

        at_hand = [each for each in fitting if each in self._compiled[program]]
        chosen, best = min(at_hand or fitting[:1], key=seconds), min(fitting, key=seconds)
        self._lost[program] += seconds(chosen) - seconds(best)
        if self._lost[program] >= _COMPILE_SECONDS / (1 if at_hand else 5):
            chosen, self._lost[program] = best, 0.0
        if chosen not in at_hand:
            self._compiled[program].append(chosen)
        return chosen

    def _with_lanes(self, per_device: int) -> Layout:
        full = self._full
        capacity = min(max(full.capacity * per_device // full.per_device, LEAST_CAPACITY), full.capacity)
        return dataclasses.replace(full, per_device=per_device, capacity=capacity)
