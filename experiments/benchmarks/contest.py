"""Runs each contender in a fresh process."""

import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from jostle.engine.errors import InputError
from jostle.engine.preflight import prepare_data
from jostle.experiments import loading, options
from jostle.experiments.datasets import sources

OURS = "jostle"
_HERE = Path(__file__).resolve().parent


def obstacle(peer: str, values: flags.FlagValues) -> str | None:
    """Says why a PyTorch library cannot take on the model and threat of the flags, if it cannot."""
    if loading.python_source(values.model) or options.threat_from(values).bounds != (0, 1):
        return "needs a converted model and inputs in [0, 1]"
    return "is not installed" if importlib.util.find_spec(peer) is None else None


def checked_examples(values: flags.FlagValues, eps: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples of the flags as every contender takes them."""
    # This process only checks the input, and must leave the accelerator's memory to the contenders.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    x, y, _ = sources.examples_from(values.data, values.examples)
    data, _ = prepare_data(
        loading.model_from(values.model), x, y, options.threat_from(values), eps, None, None
    )
    return data.inputs.read(np.arange(len(data))), data.labels


def job(values: flags.FlagValues, eps: Sequence[float]) -> dict[str, Any]:
    """Returns what every measurement has in common."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    subject = {name: values[name].value for name in ("model", "norm", "seed")}
    return {**subject, "eps": eps, "bounds": options.threat_from(values).bounds, "device": device}


def measure(contender: str, job: dict[str, Any], x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Returns what a contender reports of `job` on float NHWC inputs. It must compile afresh."""
    with tempfile.TemporaryDirectory() as folder:
        data, path = Path(folder, "data.npz"), Path(folder, "job.json")
        np.savez(data, x=x, y=y)
        path.write_text(json.dumps({**job, "contender": contender, "data": str(data)}))
        script = _HERE / ("ours.py" if contender == OURS else "torch_peers.py")
        environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        done = subprocess.run(
            [sys.executable, "-P", script, path], capture_output=True, text=True, env=environment
        )
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise InputError(f"{contender} failed: {cause}")
    report: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return report


def machine() -> str:
    """Describes the hardware, for the record."""
    return f"{jax.devices()[0].device_kind}; {os.cpu_count()} {platform.machine()} cores"
