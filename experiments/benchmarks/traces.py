"""Reads from a profiler trace how long an accelerator was working."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")


def busy_seconds(call: Callable[[], T], folder: Path) -> tuple[T, float | None]:
    """Traces a call into a new folder. Returns its result, and the time in which the first device ran
    kernels.

    The time is None on a CPU, for which the trace has no device.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        result = call()
    data = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    planes = [plane for plane in data.planes if plane.name in ("/device:GPU:0", "/device:TPU:0")]
    lines = (
        line
        for plane in planes
        for line in plane.lines
        if line.name.startswith(("Stream", "XLA Ops")[plane.name.count("TPU")])
    )
    spans = sorted((event.start_ns, event.end_ns) for line in lines for event in line.events)
    if not spans:
        return result, None
    # Kernels may overlap, so each counts only from where the earlier ones ended.
    starts, ends = np.array(spans).T
    ends = np.maximum.accumulate(ends)
    return result, float(np.sum(ends - np.maximum(starts, np.append(0, ends[:-1])))) / 1e9
