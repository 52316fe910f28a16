"""Runs jostle and other attack libraries on the same model and examples, each in a fresh process.

Each library is called a contender, and those other than jostle are its peers.
"""

import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from jostle.engine.core.classifier import Classifier
from jostle.engine.core.errors import InputError
from jostle.engine.evaluation.ingest import prepare_data
from jostle.experiments import loading
from jostle.experiments.datasets.sources import Examples
from jostle.experiments.flags.data import framing_from, model_and_examples
from jostle.experiments.flags.threat import threat_from
from jostle.models.store import MANIFEST, is_imported, save_model

OURS, PLAIN, COMPILED = "jostle", "PyTorch loop", "torch.compile"
READY = "ready"
Report = dict[str, Any]
_HERE = Path(__file__).resolve().parent
_MODULES = {"adv-lib": "adv_lib", COMPILED: "torch"}
# The families that `torch_peers.py` can build again in PyTorch.
_TWINNED = ("convnet", "cifar_resnet")
_RANDOM_EXAMPLES = 64


@dataclasses.dataclass(frozen=True)
class Contest:
    """A model and examples in files that every contender can read.

    Attributes:
        job: What all measurements have in common. `twin` is the model for PyTorch, if there is one.
    """

    job: dict[str, Any]
    examples: int
    folder: Path

    def obstacle(self, peer: str) -> str | None:
        """Returns why a PyTorch library cannot attack this model under this threat, or None if it can."""
        if self.job["twin"] is None or self.job["bounds"] != (0, 1):
            return "needs the PyTorch module, as --model=file.py:function, and images in [0, 1]"
        return "is not installed" if importlib.util.find_spec(_MODULES.get(peer, peer)) is None else None

    def measure(self, contender: str, **settings: Any) -> Report:
        """Runs one measurement in a new process with empty compilation caches, and returns its figures."""
        with Contender({**self.job, **settings, "contender": contender}, self.folder) as process:
            return process.report()


class Contender:
    """The process of one measurement, with empty compilation caches. It is stopped when its context ends.

    A measurement may print `READY` once it has compiled, and then wait for its turn: the end of its input.
    """

    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._name, self._folder = job["contender"], Path(tempfile.mkdtemp(dir=folder))
        (path := self._folder / "job.json").write_text(json.dumps(job))
        script = _HERE / ("ours.py" if self._name == OURS else "torch_peers.py")
        fresh = {"JAX_ENABLE_COMPILATION_CACHE": "false", "TORCHINDUCTOR_CACHE_DIR": str(self._folder)}
        if devices := job.get("devices"):
            fresh["JAX_NUM_CPU_DEVICES"] = str(devices)
        with (self._folder / "out").open("w") as out, (self._folder / "errors").open("w") as errors:
            command = [sys.executable, "-P", "-u", str(script), str(path)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=errors, env=os.environ | fresh
            )

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait_until_ready(self, deadline: float) -> None:
        """Returns when it waits for its turn or has ended. It is stopped at `deadline`, by `perf_counter`."""
        while self._process.poll() is None and self._last_line("out") != READY:
            if time.perf_counter() > deadline:
                self._process.kill()
            time.sleep(0.1)

    def report(self, seconds: float | None = None) -> Report:
        """Gives it its turn, of at most so many seconds, and returns its figures."""
        try:
            self._process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
        if status := self._process.wait():
            cause = "it was stopped for lack of time or memory" if status < 0 else self._last_line("errors")
            raise InputError(f"{self._name} failed: {cause or f'exit status {status}'}")
        report: Report = json.loads(self._last_line("out"))
        return report

    def _last_line(self, name: str) -> str:
        return (self._folder / name).read_text(errors="replace").strip().rpartition("\n")[2]


@contextlib.contextmanager
def prepared(values: flags.FlagValues, eps: Sequence[float]) -> Iterator[Contest]:
    """Loads and checks what the flags name, and saves it for the contenders. Without --data it is random."""
    threat, platforms = threat_from(values), jax.config.jax_platforms  # type: ignore[attr-defined]
    # This process only checks the input, and must leave the accelerator to the contenders.
    jax.config.update("jax_platforms", "cpu")
    try:
        model, (x, y, _) = model_and_examples(values) if values.data else _random_problem(values)
        data, _ = prepare_data(model, x, y, threat, eps, None, None)
    finally:
        jax.config.update("jax_platforms", platforms)
    with tempfile.TemporaryDirectory() as name:
        folder, ours, twin = Path(name), values.model, None
        np.savez(folder / "data.npz", x=data.inputs.read(np.arange(len(data))), y=data.labels)
        if is_imported(model):
            # Saved, so that jostle's process need not hold PyTorch too.
            save_model(model, folder / "model")
            ours, twin = str(folder / "model"), model.source if loading.python_source(ours) else None
        elif (manifest := Path(model.source or "", MANIFEST)).is_file():
            twin = model.source if json.loads(manifest.read_bytes())["family"] in _TWINNED else None
        twin = twin if len(data.inputs.shape) == 3 else None
        job = {"model": ours, "twin": twin, "data": str(folder / "data.npz")}
        job |= {"norm": values.norm, "seed": values.seed, "eps": eps, "bounds": threat.bounds}
        yield Contest(job, len(data), folder)


def _random_problem(values: flags.FlagValues) -> tuple[Classifier, Examples]:
    shape = framing_from(values).image_shape

    def given_shape() -> tuple[int, ...]:
        if shape is None:
            raise InputError("give --data, or --image_shape=H,W,C for random examples")
        return shape

    model = loading.model_from(values.model, given_shape)
    x = np.random.default_rng(0).random((_RANDOM_EXAMPLES, *(model.input_shape or given_shape())), np.float32)
    # Contenders that need the model to be right label the examples themselves.
    return model, Examples(x, np.zeros(len(x), int), np.arange(len(x)))
