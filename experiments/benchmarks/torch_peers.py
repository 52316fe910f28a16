"""Measures the PyTorch libraries. It is a script: `python -P torch_peers.py JOB.json`, which prints JSON.

It imports nothing of jostle or JAX, whose threads would slow PyTorch down, and so it calls the user's
function itself, or builds its own module from a converted model's folder.
"""

import contextlib
import functools
import importlib.util
import json
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

Job = dict[str, Any]
BatchAttack = Callable[[Tensor, Tensor], Tensor]


class Twin(nn.Module):
    """A converted model, rebuilt as an ordinary PyTorch module with frozen weights."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.stored = json.loads((folder / "model.json").read_bytes())
        for name, weight in safetensors.torch.load_file(folder / "weights.safetensors").items():
            if name.endswith("kernel"):
                weight = weight.permute(3, 2, 0, 1) if weight.ndim == 4 else weight.T
            self.register_buffer(name.replace(".", "_"), weight.contiguous())
        self.mean, self.std = (
            nn.Parameter(torch.tensor(self.stored[name]).view(-1, 1, 1)) for name in ("mean", "std")
        )
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if (self.stored["mean"], self.stored["std"]) != ([0], [1]):
            x = (x - self.mean) / self.std
        return self._convnet(x) if self.stored["family"] == "convnet" else self._resnet(x)

    def _convnet(self, x: Tensor) -> Tensor:
        config = self.stored["config"]
        activate = getattr(functional, config.get("activation", "relu"))
        for number, (_, _, stride, padding, *pool) in enumerate(config["stages"]):
            kernel, bias = self._take(f"convs.{number}", "kernel", "bias")
            x = activate(functional.conv2d(x, kernel, bias, stride, padding))
            x = functional.max_pool2d(x, pool[0]) if pool and pool[0] > 1 else x
        x = x.permute(0, 2, 3, 1).flatten(1)
        for number in range(len(config["widths"])):
            x = functional.linear(
                activate(x) if number else x, *self._take(f"dense.{number}", "kernel", "bias")
            )
        return x

    def _resnet(self, x: Tensor) -> Tensor:
        x, blocks = self._conv_norm(x, "stem", 1).relu(), self.stored["config"]["blocks"]
        for number in range(3 * blocks):
            halves, extra = number in (blocks, 2 * blocks), x.shape[1] // 2
            y = self._conv_norm(x, f"blocks.{number}.first", 2 if halves else 1).relu()
            shortcut = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, extra, extra)) if halves else x
            x = (self._conv_norm(y, f"blocks.{number}.second", 1) + shortcut).relu()
        return functional.linear(x.mean((2, 3)), *self._take("head", "kernel", "bias"))

    def _conv_norm(self, x: Tensor, name: str, stride: int) -> Tensor:
        x = functional.conv2d(x, self._take(f"{name}.conv", "kernel")[0], None, stride, 1)
        mean, var, scale, bias = self._take(f"{name}.norm", "mean", "var", "scale", "bias")
        return functional.batch_norm(x, mean, var, scale, bias)

    def _take(self, layer: str, *names: str) -> list[Tensor]:
        return [getattr(self, f"{layer}.{name}".replace(".", "_")) for name in names]


class Counted(nn.Module):
    """A model that counts its passes."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.forwards, self.backwards = inner, 0, 0

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.inner(x)
        self.forwards += len(x)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


def _load(twin: str) -> nn.Module:
    file, _, function = twin.rpartition(":")
    if not file.endswith(".py"):
        return Twin(Path(twin))
    sys.path.insert(0, str(Path(file).parent))
    module: nn.Module = getattr(importlib.import_module(Path(file).stem), function)()
    return module.float()


def _torchattacks(model: Counted, job: Job, eps: float) -> BatchAttack:
    import torchattacks

    build = torchattacks.PGD if job["norm"] == "linf" else torchattacks.PGDL2
    attack = build(model, eps=eps, alpha=eps * job["step_fraction"], steps=job["steps"])
    # MultiAttack restarts only the examples that are still unbroken.
    chosen: BatchAttack = torchattacks.MultiAttack([attack] * job["restarts"]) if job["thrifty"] else attack
    return chosen


def _foolbox(model: Counted, job: Job, eps: float) -> BatchAttack:
    import foolbox

    build = foolbox.attacks.LinfPGD if job["norm"] == "linf" else foolbox.attacks.L2PGD
    attack = build(rel_stepsize=job["step_fraction"], steps=job["steps"])
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=job["device"])
    return lambda x, y: attack(wrapped, x, y, epsilons=eps)[1]


def _mock_extras() -> None:
    """adv-lib imports these for plots and perceptual distances, which the attacks here do not use."""
    for name in ("visdom", "torchvision"):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            sys.modules[name] = mock.MagicMock()


def _adv_lib(model: Counted, job: Job, eps: float) -> BatchAttack:
    _mock_extras()
    from adv_lib.attacks import pgd_linf

    return functools.partial(
        pgd_linf, model, ε=eps, steps=job["steps"], relative_step_size=job["step_fraction"]
    )


def _loop(model: Counted, job: Job, eps: float) -> BatchAttack:
    """Plain PGD with PyTorch's defaults, or at its fastest: compiled, channels last, at `precision`."""
    step: float = eps * job["step_fraction"]
    fastest = job["contender"] == "torch.compile"
    layout = torch.channels_last if fastest else torch.contiguous_format
    network = model.inner.to(memory_format=layout)  # type: ignore[call-overload]
    if fastest:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
            job["precision"] != "float32"
        )

    @torch.compile(dynamic=False, disable=not fastest)
    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(
            job["device"], torch.bfloat16, enabled=fastest and job["precision"] == "bfloat16"
        ):
            return functional.cross_entropy(network(x), y, reduction="sum")

    @torch.compile(dynamic=False, disable=not fastest)
    def take_step(x_adv: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        return (x_adv + step * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)

    def attack(x: Tensor, y: Tensor) -> Tensor:
        x = x.contiguous(memory_format=layout)
        x_adv = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
        for _ in range(job["steps"]):
            (gradient,) = torch.autograd.grad(loss(x_adv.requires_grad_(), y), x_adv)
            x_adv = take_step(x_adv.detach(), gradient, x)
        return x_adv

    return attack


_CONTENDERS = {
    "torchattacks": _torchattacks,
    "foolbox": _foolbox,
    "adv-lib": _adv_lib,
    "PyTorch loop": _loop,
    "torch.compile": _loop,
}


def _survivors(model: Counted, attack: BatchAttack, x: Tensor, y: Tensor, batch: int) -> Tensor:
    """Returns whether each example is classified correctly both clean and attacked."""
    verdicts = []
    for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
        x_adv = attack(inputs, labels)
        with torch.no_grad():
            verdicts.append((model(inputs).argmax(1) == labels) & (model(x_adv).argmax(1) == labels))
    return torch.cat(verdicts).cpu()


def _gradient_rate(model: Counted, job: Job, x: Tensor, y: Tensor) -> Job:
    """Finds the best batch size, and then takes the best of as many seconds of timings as jostle gets."""
    build, eps = _CONTENDERS[job["contender"]], job["eps"][0]

    def timed(batch: int, steps: int, seconds: float) -> float:
        attack, rows = build(model, {**job, "steps": steps}, eps), torch.arange(batch) % len(x)
        rate, deadline = 0.0, time.perf_counter() + seconds
        while (started := time.perf_counter()) < deadline or not rate:
            attack(x[rows], y[rows]).cpu()
            rate = max(rate, batch * steps / (time.perf_counter() - started))
        return rate

    rates: dict[int, float] = {}
    for batch in job["batch_sizes"]:
        try:
            warm_up = timed(batch, 1, 0)
            # Fewer steps tell batch sizes apart just as well where a run is long.
            steps = min(max(round(job["seconds"] * timed(batch, 1, 0) / batch), 2), job["steps"])
            rates[batch] = timed(batch, steps, job["seconds"])
        except torch.OutOfMemoryError:
            if not rates:
                raise
            break
        # The rate can dip and rise again, so the search goes on while steps are cheap.
        past_best = batch / max(rates, key=rates.__getitem__)
        if past_best >= (4 if batch / rates[batch] > job["seconds"] / 20 else 64):
            break
    best = max(rates, key=rates.__getitem__)
    return {
        "gradients_per_second": timed(best, job["steps"], job["timings"] * job["seconds"]),
        "batch_size": best,
        "compile_seconds": batch / warm_up * (job["contender"] == "torch.compile"),
    }


def _restarts(model: Counted, job: Job, x: Tensor, y: Tensor) -> Job:
    """Compiles, waits for this process's turn, and takes the best rate of a few runs on a full batch."""
    attack = _CONTENDERS[job["contender"]](model, job, job["eps"][0])
    rows = torch.arange(job["batch_size"]) % len(x)
    timer = timeit.Timer(lambda: attack(x[rows], y[rows]).sum().item())
    first = timer.timeit(1)
    print("ready")
    sys.stdin.read()
    runs = len(rows) / min(timer.repeat(3, 1))
    figures = {"gradients_per_second": runs * job["steps"], "runs_per_second": runs}
    return figures | {"first_seconds": first, "batch_size": len(rows), "torch": torch.__version__}


def _sweep(model: Counted, job: Job, x: Tensor, y: Tensor) -> Job:
    attacks = [_CONTENDERS[job["contender"]](model, job, eps) for eps in job["eps"]]
    started = time.perf_counter()
    survivors, unbroken = [], torch.ones(len(x), dtype=torch.bool)
    for attack in attacks:
        for _ in range(1 if job["thrifty"] else job["restarts"]):
            unbroken &= _survivors(model, attack, x, y, job["batch_size"])
        survivors.append(int(unbroken.sum()))
    return {
        "seconds": time.perf_counter() - started,
        "survivors": survivors,
        "passes": model.forwards + model.backwards,
    }


def _strength(model: Counted, job: Job, x: Tensor, y: Tensor) -> Job:
    """Runs pyautoattack's standard ensemble, or one of its attacks with the standard settings."""
    import pyautoattack

    norm = job["norm"].capitalize()
    ensemble = pyautoattack.AutoAttack(
        model, norm=norm, eps=job["eps"][0], seed=job["seed"], device=job["device"]
    )
    if job["attack"]:
        ensemble.attacks_to_run = [job["attack"]]
    robust = _survivors(model, lambda x, y: ensemble.run_standard_evaluation(x, y)[0], x, y, len(x))
    return {"robust": robust.nonzero().ravel().tolist(), "passes": model.forwards + model.backwards}


class _OutOfQueries(Exception):
    pass


class _Nearest(nn.Module):
    """Notes the nearest adversarial query of each example, and stops an attack when its queries run out.

    Every point that another library tries then counts, as it does for jostle, under the same budget.
    """

    def __init__(self, model: nn.Module, job: Job, x: Tensor, y: Tensor) -> None:
        super().__init__()
        self.model, self.x, self.y, self.left = model, x, y, job["queries"]
        self.order = {"l0": 0, "l2": 2, "linf": torch.inf}[job["norm"]]
        self.distances = torch.where(model(x).argmax(1) == y, torch.inf, 0.0)

    def forward(self, x_adv: Tensor) -> Tensor:
        if not self.left:
            raise _OutOfQueries
        logits: Tensor = self.model(x_adv)
        self.left -= 1
        change = (x_adv.detach() - self.x).abs()
        sizes = (change.amax(1) if self.order == 0 else change).flatten(1).norm(self.order, dim=1)
        valid = (logits.argmax(1) != self.y) & ((x_adv - 0.5).abs().flatten(1).amax(1) <= 0.5 + 1e-6)
        self.distances = torch.where(valid, torch.minimum(sizes, self.distances), self.distances)
        return logits


def _distances(model: Counted, job: Job, x: Tensor, y: Tensor) -> Job:
    """Runs a minimum-norm attack. One that needs a start gets the nearest example of another class."""
    _mock_extras()
    import foolbox
    from adv_lib import attacks as adv_lib

    watched, queries, attacks = _Nearest(model, job, x, y).eval(), job["queries"], foolbox.attacks
    wrapped = foolbox.PyTorchModel(watched, bounds=(0, 1), device=job["device"])
    apart = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(model(x).argmax(1) == y[:, None], torch.inf)
    start = {"starting_points": x[apart.argmin(1)]}
    runs: dict[str, Callable[[], Any]] = {
        "sigma-zero": lambda: adv_lib.sigma_zero(watched, x, y, queries),
        "FMN": lambda: adv_lib.fmn(watched, x, y, norm=0, steps=queries),
        "PDPGD": lambda: adv_lib.pdpgd(watched, x, y, norm=0, num_steps=queries),
        "L0FMN": lambda: attacks.L0FMNAttack(steps=queries, max_stepsize=10.0).run(wrapped, x, y),
        "HopSkipJump": lambda: attacks.HopSkipJumpAttack(steps=queries, constraint=job["norm"]).run(
            wrapped, x, y, **start
        ),
        "Boundary": lambda: attacks.BoundaryAttack(steps=queries).run(wrapped, x, y, **start),
    }
    with contextlib.suppress(_OutOfQueries):
        runs[job["attack"]]()
    return {"distances": watched.distances.tolist(), "queries": queries - watched.left}


_MEASURES = {
    "restarts": _restarts,
    "rate": _gradient_rate,
    "sweep": _sweep,
    "strength": _strength,
    "distances": _distances,
}


def main(job: Job) -> Job:
    """Runs the measurement that a job names, and returns its figures."""
    torch.manual_seed(job["seed"])
    job["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model = Counted(_load(job["twin"])).eval().requires_grad_(False).to(job["device"])
    with np.load(job["data"]) as data:
        x, y = torch.from_numpy(data["x"]).permute(0, 3, 1, 2), torch.from_numpy(data["y"]).long()
    device = torch.cuda.get_device_name() if job["device"] == "cuda" else "cpu"
    measure = _MEASURES[job["measure"]]
    return measure(model, job, x.contiguous().to(job["device"]), y.to(job["device"])) | {"device": device}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(Path(sys.argv[1]).read_bytes()))))
