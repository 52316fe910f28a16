"""Tests and times jostle on the accelerator of this machine, in under eight minutes and offline.

It runs the engine's quick tests on the device. It times PGD on a small CNN, WideResNet-28-10 and a
vision transformer, beside a plain PyTorch loop and a compiled one. It runs the default attack on
examples/cifar10_pgd, for which $JOSTLE_ASSETS must hold the CIFAR-10 test set. A part that fails is
recorded, and the others go on. Every contender has its own process. They compile at the same time,
which lengthens their compile times, and are then timed one after another.

Example, from a clone:
    PYTHONPATH=src python -m jostle.experiments.benchmarks.accelerator --out=gpu
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from jostle.engine.core.errors import InputError
from jostle.engine.core.files import require_new, write_new
from jostle.engine.core.formats import Format
from jostle.experiments import cli, display
from jostle.experiments.benchmarks import published
from jostle.experiments.benchmarks.contest import COMPILED, OURS, PLAIN, Contender, Report
from jostle.experiments.flags.base import Flag, require_flags

_FORMAT = Format("accelerator", 1)
_NETWORKS = Path(__file__).with_name("networks.py")
# Compiling, timing and testing may each take this long, which keeps the whole within eight minutes.
_COMPILE_SECONDS, _TURN_SECONDS, _TEST_SECONDS = 200, 30, 190
_EXAMPLES = 64
_PARTS = ["rates", "auto", "tests"]


class _Network(NamedTuple):
    """A function of `networks.py`, its input, PyTorch's batch size, and the restarts of one timing."""

    name: str
    shape: tuple[int, ...]
    batch: int
    restarts: int


_FULL_SIZE = (
    _Network("net_a", (28, 28, 1), 16384, 10_240),
    _Network("wide_resnet_28_10", (32, 32, 3), 256, 16),
    _Network("vit_small", (224, 224, 3), 128, 8),
)
_TINY = (_Network("net_a", (28, 28, 1), 8, 1),)

FLAGS = [
    Flag("output", "out", str, None, "A new folder for figures.json, the tests' log and a profiler trace."),
    Flag("method", "parts", list, _PARTS, "The parts to run."),
    Flag("method", "tiny", bool, False, "Run a very small version, to check the script on a CPU."),
]


def run(values: flags.FlagValues) -> int:
    require_flags(values, "out")
    if unknown := set(values.parts) - set(_PARTS):
        raise InputError(f"--parts takes {', '.join(_PARTS)}, not {unknown.pop()!r}")
    out, started = Path(values.out).expanduser().resolve(), time.perf_counter()
    require_new(out)
    out.mkdir(parents=True)
    # The processes share the device's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        jobs = dict(_rate_jobs(Path(folder), out, values.tiny) if "rates" in values.parts else ())
        jobs |= {"auto on cifar10_pgd": _auto_job(values.tiny)} if "auto" in values.parts else {}
        figures = _in_turns(jobs, Path(folder))
    if "tests" in values.parts:
        figures["tests"] = _tests(out / "tests.txt", values.tiny)
    write_new(
        out / "figures.json", _FORMAT.encode({"parts": figures, "seconds": time.perf_counter() - started})
    )
    display.show_rows(["part", "result"], [[name, _summary(report)] for name, report in figures.items()])
    return int(any("error" in report for report in figures.values()))


def _rate_jobs(folder: Path, out: Path, tiny: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the same 40-step PGD for each network and contender, at a radius too small to break anything."""
    for name, shape, batch, restarts in _TINY if tiny else _FULL_SIZE:
        x, data = np.random.default_rng(0).random((_EXAMPLES, *shape), np.float32), folder / f"{name}.npz"
        np.savez(data, x=x, y=np.zeros(len(x), int))
        job: dict[str, Any] = {
            "model": f"{_NETWORKS}:{name}",
            "twin": f"{_NETWORKS}:{name}",
            "data": str(data),
        }
        job |= {"measure": "restarts", "eps": [1e-5], "steps": 40, "step_fraction": 0.1, "restarts": restarts}
        job |= {"batch_size": batch, "precision": "float32" if tiny else "bfloat16", "thrifty": False}
        job |= {"lanes": None, "devices": None, "profile": str(out / "trace" / name)}
        for contender in (OURS, PLAIN) if tiny else (OURS, PLAIN, COMPILED):
            yield f"{name}, {contender}", job | {"contender": contender}


def _auto_job(tiny: bool) -> dict[str, Any]:
    job = {
        "contender": OURS,
        "measure": "auto",
        "model": str(published.CHECKOUT / "examples" / "cifar10_pgd"),
    }
    data = published.assets() / "data" / "cifar10_test.npz"
    return job | {"data": str(data), "examples": 2 if tiny else 1000, "eps": [8 / 255]}


def _in_turns(jobs: dict[str, dict[str, Any]], folder: Path) -> dict[str, Report]:
    """Lets all the contenders get ready at once, and then has each take its timings alone."""
    figures: dict[str, Report] = {}
    with contextlib.ExitStack() as stack:
        common = {"norm": "linf", "bounds": (0, 1), "seed": 0}
        contenders = {
            name: stack.enter_context(Contender(common | job, folder)) for name, job in jobs.items()
        }
        deadline = time.perf_counter() + _COMPILE_SECONDS
        for contender in contenders.values():
            contender.wait_until_ready(deadline)
        for name, contender in contenders.items():
            try:
                figures[name] = contender.report(_TURN_SECONDS)
            except InputError as error:
                figures[name] = {"error": str(error)}
    return figures


def _tests(log: Path, tiny: bool) -> Report:
    tests = published.CHECKOUT / "tests" / "engine" / ("core/test_losses.py" if tiny else "")
    workers = 0 if tiny else max((os.cpu_count() or 1) - 2, 1)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"-n={workers}",
        f"--rootdir={published.CHECKOUT}",
    ]
    with log.open("w") as file:
        try:
            done = subprocess.run([*command, tests], stdout=file, stderr=file, timeout=_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            return {"error": f"they took more than {_TEST_SECONDS} s"}
    return {"error" if done.returncode else "outcome": log.read_text().strip().rpartition("\n")[2]}


def _summary(report: Report) -> str:
    shown = {
        "error": "failed: {}",
        "outcome": "{}",
        "gradients_per_second": "{:,.0f} gradients/s",
        "runs_per_second": "{:,.0f} runs/s",
        "busy": "device {:.0%} busy",
        "survivors": "{} survivors",
        "seconds": "{:.1f} s",
        "first_seconds": "first call {:.0f} s",
    }
    return "; ".join(
        text.format(report[name]) for name, text in shown.items() if report.get(name) is not None
    )


if __name__ == "__main__":
    sys.exit(cli.run_script(__name__, sys.argv[1:]))
