"""How many lanes to run, and how to spread them over cores and devices."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jostle.engine.core import jaxprs, sharding
from jostle.engine.core.classifier import Classifier
from jostle.engine.core.files import cache_folder, write_atomically
from jostle.engine.optimise import compiling

# The activations of one CPU worker should stay near the cache. An accelerator wants enough to be saturated,
# and no more, since the lanes that a round cannot fill cost as much as the others.
_CPU_BYTES = (2 * 2**20, 48 * 2**20)
_CPU_LANES = (4, 32)
# The steps of a tiny model are mostly fixed cost, so it gets more lanes, for as long as they fit the cache.
_TINY_BYTES, _TINY_LANES = 2**19, 1024
_ACCELERATOR_LANES = (1, 16384)
_ACCELERATOR_BYTES, _ACCELERATOR_MEMORY_SHARE = 2**32, 1 / 16
_ASSUMED_ACCELERATOR_BYTES = 2**33
# Workers share the interpreter lock, so beyond this many XLA's own threads make better use of the cores.
_MAX_WORKERS = 8
_ACCELERATOR_WORKERS = 2
_MAX_VERIFIER_BATCH = 512
# The devices hold this many pairs per lane, so that few lanes idle at the end of a block, unless their inputs
# would take more than this many bytes on a CPU, or this share of an accelerator's memory.
_PAIRS_PER_LANE, _CPU_INPUT_BYTES, _INPUT_SHARE = 8, 2**26, 1 / 64
LEAST_CAPACITY = 2048
"""However few the lanes, the devices hold this many pairs if their inputs fit."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """`workers` independent pools, each with `per_device` lanes on each of `devices`.

    XLA splits a small operation over CPU cores poorly, so a CPU gets one worker per core instead. An
    accelerator gets two, so that it steps one pool while the host serves the other.

    Attributes:
        capacity: How many pairs of example and epsilon, and how many inputs, the devices hold at once.
    """

    devices: tuple[Any, ...]
    workers: int
    per_device: int
    capacity: int

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @property
    def pool_size(self) -> int:
        return self.per_device * len(self.devices)

    @property
    def lanes(self) -> int:
        return self.workers * self.pool_size

    @property
    def replicated(self) -> NamedSharding:
        """The sharding that puts a copy of an array on every device."""
        return sharding.replicated(self.devices)

    @property
    def split(self) -> NamedSharding:
        """The sharding that gives each device an equal part of an array's rows."""
        return sharding.split(self.devices)

    def program(
        self, function: Callable[..., Any], whole: int, split: int, options: Any = None, **settings: Any
    ) -> Any:
        """Calls `sharding.program` with these devices and their compiler options."""
        options = self.compiler_options | (options or {})
        return sharding.program(function, self.devices, whole, split, compiler_options=options, **settings)

    def halved(self) -> "Layout | None":
        """Returns a layout that needs half the memory, if there is one."""
        if self.per_device > 1:
            return dataclasses.replace(self, per_device=self.per_device // 2)
        return dataclasses.replace(self, workers=self.workers // 2) if self.workers > 1 else None

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.platform != "cpu":
            return compiling.options(self.platform)
        # With a worker on every core, XLA's own threads only get in the way.
        return {"xla_cpu_prefer_vector_width": 512, "xla_cpu_multi_thread_eigen": self.workers < _cores()}

    @property
    def verifier_batch(self) -> int:
        """This is small, as candidates are padded to it, but large enough to reveal batch dependence."""
        return min(max(self.per_device // 8, min(self.per_device // 4, 8), 2), _MAX_VERIFIER_BATCH)


def choose_layout(
    model: Classifier, shape: tuple[int, ...], batch_size: int | None, count: int | None = None
) -> Layout:
    """Spreads lanes over `count` devices: `batch_size`, or as many as were measured or are estimated to suit.

    The choice never depends on the amount of work, so that more restarts compile nothing new.
    """
    devices = jax.local_devices()[:count]
    batch_size = batch_size or _remembered_size(model, shape, devices)
    devices = devices[:batch_size]
    program = model.trace(2, shape).program
    equations = list(jaxprs.equations(program.jaxpr))
    if model.calls_back(shape):
        # Python code that a model calls back into may not be safe to run from two threads.
        workers = 1
    elif devices[0].platform == "cpu":
        workers = cpu_workers() if len(devices) == 1 else 1
    else:
        workers = _ACCELERATOR_WORKERS
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_ACCELERATOR_BYTES)
    on_cpu = devices[0].platform == "cpu"
    lane_bytes = 4 * (8 * (math.prod(shape) + program.out_avals[0].shape[1]) + _activations(equations))
    if batch_size is not None:
        workers = max(count for count in range(1, workers + 1) if batch_size // len(devices) % count == 0)
        per_device = batch_size // (workers * len(devices))
    elif on_cpu:
        # Every step reads all the weights, so a heavy model needs more lanes to share them.
        weights = sum(np.size(constant) for constant in program.consts)
        per_device = _lanes_within(np.clip(6 * weights, *_CPU_BYTES) / lane_bytes, *_CPU_LANES)
        if not model.calls_back(shape):
            per_device = max(per_device, _lanes_within(_TINY_BYTES / lane_bytes, 1, _TINY_LANES))
    else:
        room = min(memory * _ACCELERATOR_MEMORY_SHARE, _ACCELERATOR_BYTES)
        per_device = _lanes_within(room / lane_bytes, *_ACCELERATOR_LANES)
    lanes, room = workers * len(devices) * per_device, _CPU_INPUT_BYTES if on_cpu else memory * _INPUT_SHARE
    capacity = min(max(_PAIRS_PER_LANE * lanes, LEAST_CAPACITY), int(room) // (4 * math.prod(shape)))
    return Layout(tuple(devices), workers, per_device, max(capacity, 2 * lanes))


def _lanes_within(room: float, least: int, most: int) -> int:
    """Returns the largest power of two up to `room`, within limits."""
    return min(1 << int(math.log2(max(room, least))), most)


def size_key(model: Classifier, shape: tuple[int, ...], devices: Sequence[Any]) -> str:
    """Returns the key under which the best number of lanes for this architecture and hardware is cached."""
    problem = (model.fingerprints(shape)["program"], devices[0].device_kind, len(devices), _cores())
    return hashlib.sha256(repr(problem).encode()).hexdigest()[:16]


def remember_size(key: str, lanes: int) -> Path:
    """Makes a measured number of lanes the default, and returns the file that holds it."""
    _sizes().mkdir(parents=True, exist_ok=True)
    write_atomically(_sizes() / key, str(lanes).encode())
    return _sizes() / key


def _remembered_size(model: Classifier, shape: tuple[int, ...], devices: Sequence[Any]) -> int | None:
    try:
        return max(int((_sizes() / size_key(model, shape, devices)).read_bytes()), 1)
    except (OSError, ValueError):
        return None


def _sizes() -> Path:
    return cache_folder() / "lanes"


def cpu_workers() -> int:
    """How many threads should each run programs of their own."""
    return min(_cores(), _MAX_WORKERS)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _activations(equations: list[Any]) -> int:
    """The outputs of the convolutions and matmuls for one example, of the two that were traced."""
    heavy = [equation for equation in equations if equation.primitive in jaxprs.MATMULS]
    return int(sum(equation.outvars[0].aval.size for equation in heavy) // 2)
