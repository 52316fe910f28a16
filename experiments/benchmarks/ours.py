"""jostle as a contender. Run as a script with a job's JSON file, like `torch_peers.py`."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jostle.engine.attacks.pgd import PGD
from jostle.engine.evaluate import evaluate
from jostle.engine.results.result import Cost, Result, Status
from jostle.engine.threats import THREATS
from jostle.experiments import loading
from jostle.experiments.datasets import sources

Job = dict[str, Any]
Run = Callable[..., Result]
_TIMINGS = 5


def _pgd(job: Job, restarts: int) -> dict[str, Any]:
    attack = PGD(
        job["steps"],
        restarts,
        step_fraction=job["step_fraction"],
        loss="cross_entropy",
        frontier=job["thrifty"],
    )
    return {"attack": attack, "batch_size": job["lanes"], "precision": job["precision"]}


def _gradient_rate(run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    """The best rate of several whole evaluations, checks and verification included."""

    def timed(examples: int) -> tuple[float, Cost]:
        rows = np.arange(examples) % len(x)
        result = run(x=x[rows], y=y[rows], early_exit=False, **_pgd(job, 1))
        # Only the steps count: not the query that tests the last iterate, nor lanes that idled.
        attacked = np.count_nonzero(result.verdicts.clean > 0)
        return attacked * job["steps"] * result.settings["eot"] / result.cost.seconds, result.cost

    first = timed(8)[1]
    rate = timed(2 * first.lanes)[0]
    examples = max(round(rate * job["seconds"] / job["steps"] / first.lanes), 4) * first.lanes
    rate = max(timed(examples)[0] for _ in range(_TIMINGS))
    return {"gradients_per_second": rate, "batch_size": first.lanes, "compile_seconds": first.compile_seconds}


def _sweep(run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    result = run(x=x, y=y, **_pgd(job, job["restarts"]))
    survivors = [int(result.robust(eps).sum()) for eps in result.eps]
    return {"seconds": result.cost.seconds, "survivors": survivors, "passes": result.cost.passes}


def _strength(run: Run, job: Job, x: np.ndarray, y: np.ndarray) -> Job:
    result = run(x=x, y=y, attack=job["attack"])
    # Inconclusive examples were not broken, so they earn no credit beside a peer.
    unbroken = np.isin(result.status(), [Status.SURVIVED, Status.INCONCLUSIVE])
    return {"robust": np.flatnonzero(unbroken).tolist(), "passes": result.cost.passes}


def main(job: Job) -> Job:
    model, (x, y, _) = loading.model_from(job["model"]), sources.examples_from(job["data"])
    threat = THREATS[job["norm"]](job["bounds"])
    run = functools.partial(evaluate, model, threat=threat, eps=job["eps"], seed=job["seed"])
    return {"rate": _gradient_rate, "sweep": _sweep, "strength": _strength}[job["measure"]](run, job, x, y)


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_bytes()))))
