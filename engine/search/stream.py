"""The host's view of one pool: which ticket each lane holds, and the arrays that go to and from it."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jostle.engine.attacks.base import MAX_KNOBS, Item, Task
from jostle.engine.keys import derive_key
from jostle.engine.losses import Aim
from jostle.engine.search.ledger import Ledger, Ticket
from jostle.engine.search.pool import Controls, Pool, Record
from jostle.engine.threats import Threat

# Between trips to the host, which is how long an interrupt or a cancellation can wait. On a CPU each trip
# maps its scratch memory anew, which for a large model costs a good part of a step.
_FIRST_STEPS, _MAX_STEPS, _TRIP_SECONDS = 4, 128, 5.0


class Stream:
    """One pool of lanes. Only one thread uses it.

    Attributes:
        tickets: The work in each lane; None where a lane is free.
        rejected: The lanes whose last candidate the verifier turned down.
        misled: Whether the verifier has turned down a candidate that the search took for a clear break.
    """

    def __init__(self, pool: Pool, size: int, weights: list[Any], threat: Threat, ledger: Ledger) -> None:
        self.pool, self.threat, self.ledger, self._weights = pool, threat, ledger, weights
        self.tickets: list[Ticket | None] = [None] * size
        self.rejected, self.misled = np.zeros(size, bool), False
        self._max_steps = _FIRST_STEPS
        self._threat = pool.replicate(threat)
        self._new = blank_tasks(size, ledger.data.inputs.shape)
        self._tasks, self._lanes = pool.empty(threat, self._new)

    def held(self, slot: int) -> Ticket:
        ticket = self.tickets[slot]
        assert ticket is not None
        return ticket

    def take(self, tickets: Iterator[Ticket]) -> list[int]:
        """Gives the next tickets to the lanes that are free or cancelled, and returns those lanes."""
        slots = []
        for slot, ticket in enumerate(self.tickets):
            if ticket is None or ticket.cancelled:
                self.tickets[slot] = taken = next((each for each in tickets if not each.cancelled), None)
                slots += [slot] * (taken is not None)
        return slots

    def start(self, slots: Sequence[int]) -> None:
        """Starts the run of each of these lanes' tickets."""
        items: list[Item] = [self.held(slot).item for slot in slots]
        ledger, data = self.ledger, self.ledger.data
        new: Any = self._new
        for slot, (example, eps, run, *_) in zip(slots, items, strict=True):
            up, down = (-1, data.labels[example]) if data.targets is None else (data.targets[example], -1)
            rival = ledger.rival(example, run.rank) if run.rank else up
            new.goal.up[slot], new.goal.down[slot], new.aim.up[slot], new.aim.down[slot] = (
                up,
                down,
                rival,
                down,
            )
            new.key[slot] = derive_key(
                ledger.seed, int(data.ids[example]), run.name, eps, int(rival), run.restart
            )
            new.eps[slot] = self.threat.search_radius(eps)
            new.queries[slot] = run.queries
            new.knobs[slot, : len(run.knobs)] = run.knobs
        chosen = np.zeros(len(self.tickets), bool)
        if items:
            examples = np.array([item.example for item in items])
            chosen[slots], self.rejected[slots] = True, False
            new.x[slots] = new.start[slots] = data.inputs.read(examples)
            new.scale[slots] = ledger.scale[examples]
        for slot, item in zip(slots, items, strict=True):
            if item.start is not None:
                new.start[slot] = item.start
        self._tasks, self._lanes = self.pool.refill(
            self._threat, self._tasks, self._lanes, *self.pool.split((new, chosen))
        )

    def advance(self, controls: Controls) -> tuple[Record, int, float]:
        """Runs the lanes that hold a ticket. Returns their records, the steps of all lanes, and seconds."""
        running, started = np.array([ticket is not None for ticket in self.tickets]), time.perf_counter()
        controls = controls._replace(max_steps=np.int32(self._max_steps))
        self._lanes, steps = self.pool.advance(
            self._weights,
            self._threat,
            controls,
            self._tasks,
            self._lanes,
            *self.pool.split((running, self.rejected)),
        )
        self.rejected = np.zeros_like(running)
        # Copies, since the next call reuses these buffers.
        record, steps = jax.tree.map(np.array, jax.device_get((self._lanes.record, steps)))
        seconds = time.perf_counter() - started
        if steps.any():
            self._max_steps = min(math.ceil(steps.max() * _TRIP_SECONDS / seconds), _MAX_STEPS)
        return record, int(steps.sum()) * len(running) // len(steps), seconds

    def best(self, slots: Sequence[int]) -> np.ndarray:
        """Returns the best iterate of each lane."""
        return np.array(self._lanes.best_x)[list(slots)]

    def last(self, slots: Sequence[int]) -> np.ndarray:
        """Returns the point at which each lane stands."""
        return np.array(self._lanes.state.x)[list(slots)]

    def poses(self, slots: Sequence[int], with_last: bool) -> np.ndarray | None:
        """Returns the poses of the best iterates, and then of the `last` ones, if the kernel has any."""
        if self._lanes.best_pose is None:
            return None
        both = [self._lanes.best_pose, self.pool.kernel.pose(self._lanes.state)]
        return np.concatenate([np.array(poses)[list(slots)] for poses in both[: 1 + with_last]])


def blank_tasks(size: int, shape: tuple[int, ...]) -> Task:
    """Returns host arrays for `size` tasks on examples of `shape`."""

    def zeros(dtype: type, *dimensions: int) -> Any:
        return np.zeros((size, *dimensions), dtype)

    return Task(
        x=zeros(np.float32, *shape),
        start=zeros(np.float32, *shape),
        goal=Aim(zeros(np.int32), zeros(np.int32)),
        aim=Aim(zeros(np.int32), zeros(np.int32)),
        eps=zeros(np.float32),
        key=zeros(np.uint32, 2),
        scale=zeros(np.float32),
        queries=zeros(np.int32),
        knobs=zeros(np.float32, MAX_KNOBS),
    )
