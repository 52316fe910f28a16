"""Measures jostle for a `Contest`. Like `torch_peers.py`, it is a script that reads a job's JSON file.

A lane is one slot of the batch, which computes one attack run at a time.
"""

import functools
import json
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jostle.engine.api.evaluate import evaluate
from jostle.engine.attacks.label_only import LabelOnly
from jostle.engine.attacks.pgd import PGD
from jostle.engine.attacks.sigma_zero import SigmaZero
from jostle.engine.core.classifier import Classifier
from jostle.engine.results.result import Result, Status
from jostle.engine.search.layout import size_key
from jostle.engine.threats import THREATS
from jostle.experiments import loading
from jostle.experiments.benchmarks import flops, traces
from jostle.experiments.benchmarks.contest import READY
from jostle.experiments.datasets import sources

Job = dict[str, Any]
Run = Callable[..., Result]


def _pgd(job: Job, restarts: int) -> dict[str, Any]:
    """Returns the arguments of `evaluate` for the PGD that every contender runs."""
    step, frontier = job["step_fraction"], job["thrifty"]
    attack = PGD(job["steps"], restarts, step_fraction=step, loss="cross_entropy", frontier=frontier)
    hardware = {"batch_size": job["lanes"], "precision": job["precision"], "devices": job["devices"]}
    return {"attack": attack, **hardware}


def _gradient_rate(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    """The best rate of several whole evaluations, checks and verification included."""
    # With the model's own labels, every example is attacked.
    first = run(x=x, y=y, eps=0, **_pgd(job, 1))
    y = first.verdicts.prediction[:, 0]

    def timed(examples: int, steps: int) -> tuple[float, Result]:
        rows = np.arange(examples) % len(x)
        result = run(x=x[rows], y=y[rows], early_exit=False, **_pgd(job | {"steps": steps}, 1))
        # Only the steps count: not the query that tests the last iterate, nor lanes that idled.
        attacked = np.count_nonzero(result.verdicts.clean > 0)
        return attacked * steps * result.settings["eot"] / result.cost.seconds, result

    lanes = first.cost.lanes
    compiled = timed(lanes, 1)[1].cost.compile_seconds
    deadline = time.perf_counter() + job["timings"] * job["seconds"]
    timings = [timed(lanes, job["steps"])]
    examples = max(round(timings[0][0] * job["seconds"] / job["steps"] / lanes), 1) * lanes
    while time.perf_counter() < deadline:
        timings.append(timed(examples, job["steps"]))
    rate, best = max(timings, key=lambda timing: timing[0])
    memory = _peak_memory()
    if job["profile"]:
        with jax.profiler.trace(job["profile"]):
            timed(2 * lanes, job["steps"])
    cost, precision = best.cost, best.settings["precision"]
    return {
        "gradients_per_second": rate,
        "batch_size": cost.lanes,
        "compile_seconds": compiled,
        "precision": precision,
        "devices": cost.devices,
        "flops_per_second": rate * flops.per_gradient(model, x.shape[1:]),
        "ceiling_flops_per_second": flops.matmul_ceiling(jax.local_devices()[: cost.devices], precision),
        "size_key": size_key(model, x.shape[1:], jax.local_devices()[: cost.devices]),
        **_efficiency(best),
        **memory,
    }


def _efficiency(result: Result) -> Job:
    """Returns the share of lanes in use, and the share of time, compilation aside, spent outside steps."""
    cost = result.cost
    return {
        "occupancy": 1 - cost.idle / (2 * cost.backwards),
        "scheduler_share": 1 - cost.stepping_seconds / (cost.seconds - cost.compile_seconds),
    }


def _peak_memory() -> Job:
    unit = 1 if sys.platform == "darwin" else 1024
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"peak_bytes": on_device or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def _sweep(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    result = run(x=x, y=y, **_pgd(job, job["restarts"]))
    survivors = [int(result.robust(eps).sum()) for eps in result.eps]
    figures = {"seconds": result.cost.seconds, "survivors": survivors, "passes": result.cost.passes}
    return figures | (_efficiency(result) if result.cost.backwards else {})


def _strength(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    result = run(x=x, y=y, attack=job["attack"])
    # Inconclusive examples were not broken, so in a comparison of strength they count as survivors.
    unbroken = np.isin(result.status(), [Status.SURVIVED, Status.INCONCLUSIVE])
    return {"robust": np.flatnonzero(unbroken).tolist(), "passes": result.cost.passes}


def _distances(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    queries, runs = job["queries"], 1 + SigmaZero.targets
    result = run(x=x, y=y, attack=SigmaZero(queries // runs) if job["norm"] == "l0" else LabelOnly(queries))
    return {"distances": result.distances.tolist(), "queries": queries}


def _take_turn(call: Callable[[], Result]) -> tuple[Result, Job]:
    """Compiles with a first call, waits for this process's turn, and returns the faster of two more calls."""
    first = call().cost
    print(READY)
    sys.stdin.read()
    best = min((call() for _ in range(2)), key=lambda result: result.cost.seconds)
    figures = {"seconds": best.cost.seconds, "first_seconds": first.seconds, "batch_size": best.cost.lanes}
    return best, figures | {"precision": best.settings["precision"]} | _efficiency(best)


def _restarts(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    """The rate of a whole evaluation with many restarts, and the share of it in which the device works."""
    call = functools.partial(run, x=x, y=np.asarray(model(x)).argmax(axis=1), **_pgd(job, job["restarts"]))
    result, figures = _take_turn(call)
    # Only the steps of running lanes count, and not the query that tests the last iterate.
    runs = (result.cost.backwards - result.cost.idle / 2) / (job["steps"] + 1) / result.cost.seconds
    traced, busy = traces.busy_seconds(call, Path(job["profile"]))
    figures |= {"gradients_per_second": runs * job["steps"], "runs_per_second": runs}
    return figures | {"busy": busy and busy / traced.cost.seconds, **_peak_memory()}


def _auto(model: Classifier, run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    result, figures = _take_turn(functools.partial(run, x=x[: job["examples"]], y=y[: job["examples"]]))
    return figures | {"survivors": int(result.robust().sum()), "passes": result.cost.passes}


_MEASURES = {
    "restarts": _restarts,
    "auto": _auto,
    "rate": _gradient_rate,
    "sweep": _sweep,
    "strength": _strength,
    "distances": _distances,
}


def main(job: Job) -> Job:
    """Runs the measurement that a job names, and returns its figures."""
    x, y, _ = sources.examples_from(job["data"])
    model, threat = loading.model_from(job["model"], lambda: x.shape[1:]), THREATS[job["norm"]](job["bounds"])
    run = functools.partial(evaluate, model, threat=threat, eps=job["eps"], seed=job["seed"])
    machine = f"{jax.devices()[0].device_kind}; {os.cpu_count()} {platform.machine()} cores"
    measure = _MEASURES[job["measure"]]
    return measure(model, run, job, x, y) | {"machine": machine, "device": jax.devices()[0].device_kind}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_bytes()))))
