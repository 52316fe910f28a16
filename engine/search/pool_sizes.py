"""Chooses the size of the pools for each block. Every size must be compiled, so there are few of them.

On an accelerator the choice rests on how long compiling and stepping have taken so far. It changes only the
speed, since the outcome of a run does not depend on its pool.
"""

import collections
import dataclasses
import math

from jostle.engine.search.block import Block
from jostle.engine.search.layout import LEAST_CAPACITY, Layout

# The smallest pool has this many lanes on all the devices together, as auto's smallest round does.
_LEAST_LANES = 32
# A CPU uses that pool for a block that would not fill the full ones this many times.
_CPU_FILLS = 4
# An accelerator has three sizes, each this many times smaller than the last.
_SMALLER = 8


@dataclasses.dataclass(eq=False)
class Timings:
    """What has been measured of one kernel on one model. It is kept on the model, for later evaluations.

    Attributes:
        compile_seconds: The longest time that any size took to compile.
        step_seconds: For each size that has run, the shortest time of a step with one draw.
    """

    compile_seconds: float = 0.0
    step_seconds: dict[Layout, float] = dataclasses.field(default_factory=dict)

    def note_compilation(self, seconds: float) -> None:
        self.compile_seconds = max(self.compile_seconds, seconds)

    def note_step(self, layout: Layout, seconds: float) -> None:
        """Keeps the shortest time, since a longer one includes waiting for the host or for another pool."""
        self.step_seconds[layout] = min(self.step_seconds.get(layout, math.inf), seconds)


class PoolSizes:
    """The sizes that one evaluation may use, and the time that each kernel has lost for lack of one."""

    def __init__(self, full: Layout) -> None:
        self._full, least = full, min(max(_LEAST_LANES // len(full.devices), 1), full.per_device)
        if full.platform == "cpu":
            smaller = [least]
        else:
            smaller = [max(full.per_device // _SMALLER**times, least) for times in (2, 1)]
        self._sizes = [*map(self._with_lanes, smaller), full]
        self._lost: dict[Timings, float] = collections.defaultdict(float)

    def choose(self, timings: Timings, block: Block, runs: int, draws: int) -> Layout:
        """Returns the layout for so many runs of a block, with so many draws to a query.

        An accelerator begins with the largest size that the runs fill. After that it takes the fastest of the
        sizes that have run, until another one might have saved as much time as compiling takes.
        """
        fitting = [each for each in self._sizes if each.capacity >= max(block.pairs, len(block.runs.name))]
        if self._full.platform == "cpu":
            return fitting[-1 if runs >= _CPU_FILLS * self._full.lanes else 0]
        runs += block.later_runs
        at_hand = [each for each in fitting if each in timings.step_seconds]
        if not at_hand:
            filled = [each for each in fitting if each.pool_size <= runs]
            return filled[-1] if filled else fitting[0]

        def seconds(layout: Layout) -> float:
            steps = math.ceil(runs / layout.pool_size) * float(block.runs.queries.mean())
            return steps * draws * self._step_seconds(timings, layout)

        chosen, best = min(at_hand, key=seconds), min(fitting, key=seconds)
        self._lost[timings] += seconds(chosen) - seconds(best)
        if best not in at_hand and self._lost[timings] >= timings.compile_seconds:
            chosen, self._lost[timings] = best, 0.0
        return chosen

    def _step_seconds(self, timings: Timings, layout: Layout) -> float:
        """Returns the time of a step: the measured one, or else the shortest that can be hoped for.

        A step takes at least as long as that of a smaller pool, and at least as long per lane as that of a
        larger one.
        """
        measured = timings.step_seconds
        if layout in measured:
            return measured[layout]
        others = [each for each in self._sizes if each in measured]
        return max(measured[each] * min(layout.per_device / each.per_device, 1) for each in others)

    def _with_lanes(self, per_device: int) -> Layout:
        full = self._full
        capacity = min(max(full.capacity * per_device // full.per_device, LEAST_CAPACITY), full.capacity)
        return dataclasses.replace(full, per_device=per_device, capacity=capacity)
