"""Grid search and worst-of-k (Engstrom et al., 2019), for threats whose inputs follow from a pose.

Grid search queries every pose of the threat's grid, and worst-of-k queries k random poses. Neither needs
gradients or scores. The paper applies them to rotations and translations. Here they run under any `Posed`
threat, such as a universal patch, and they stop at an example's first break.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array

from jostle.engine.attacks.base import RestartAttack
from jostle.engine.attacks.kernel import Kernel, Query, Reply, Task
from jostle.engine.attacks.view import SearchView
from jostle.engine.attacks.work import Run
from jostle.engine.threats import Posed

# An example's poses are split into runs of this many, so that even a few examples fill the batch.
POSES_PER_RUN = 155


class PoseKernel(Kernel[Query]):
    """Queries one pose after another. Its one knob is the part of the grid to try, or -1 for random poses."""

    uses_gradient = False
    needs_signal = False

    def init(self, threat: Posed, task: Task, classes: int) -> Query:
        return _query(threat, task, jnp.int32(0), task.key)

    def step(self, threat: Posed, task: Task, state: Query, reply: Reply) -> Query:
        return _query(threat, task, jnp.minimum(reply.number + 1, task.queries - 1), reply.key)

    def pose(self, state: Query) -> Array | None:
        return state.pose


def _query(threat: Posed, task: Task, number: Array, key: Array) -> Query:
    """Returns the query with this number in the run."""
    part, shape = task.knobs[0].astype(jnp.int32), task.x.shape
    on_grid = threat.grid_pose(shape, jnp.maximum(part, 0) * POSES_PER_RUN + number, task.eps)
    pose = jnp.where(part < 0, threat.random_pose(shape, key, task.eps), on_grid).astype(jnp.float32)
    return Query(threat.apply(task.x, pose), pose)


@dataclasses.dataclass(frozen=True)
class Grid(RestartAttack):
    """Tries every pose on the grid of a `Posed` threat (Engstrom et al., 2019).

    The result is exact for that grid, and says nothing about the poses in between.
    """

    restarts = 1
    threats = (Posed,)

    def kernel(self, threat: Posed) -> PoseKernel:
        return PoseKernel()

    def runs(self, search: SearchView, threat: Posed) -> Iterator[Run]:
        size = threat.grid_size(search.data.inputs.shape)
        for part, start in enumerate(range(0, size, POSES_PER_RUN)):
            yield Run(self.name, 0, min(size - start, POSES_PER_RUN), [part])


@dataclasses.dataclass(frozen=True)
class WorstOf(RestartAttack):
    """Worst-of-k (Engstrom et al., 2019): tries poses of a `Posed` threat uniformly at random.

    Attributes:
        queries: Poses per run, the k of the paper. With 1, the result is the accuracy under a random pose.
        restarts: Runs per example and epsilon.
    """

    queries: int = 10
    restarts: int = 1
    threats = (Posed,)

    def kernel(self, threat: Posed) -> PoseKernel:
        return PoseKernel()

    def run_knobs(self, restart: int) -> Sequence[float]:
        return [-1]
