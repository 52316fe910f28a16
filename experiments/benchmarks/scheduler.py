"""Times the scheduler, on models that cost next to nothing, beside bare loops that do only the arithmetic.

`python -m jostle.experiments.benchmarks.scheduler [PART ...]` runs the parts `runs`, `breaks`, `classes` and
`million`, or those named. All figures are of warm calls, and each contender has its best batch size.
"""

import concurrent.futures
import functools
import resource
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jostle.engine.api.evaluate import evaluate
from jostle.engine.attacks.pgd import PGD
from jostle.engine.core.classifier import Classifier
from jostle.engine.optimise.precision import FULL, frozen_at
from jostle.engine.results.result import Cost
from jostle.engine.search.layout import choose_layout
from jostle.engine.search.worker import Worker
from jostle.engine.threats import Linf
from jostle.engine.verify.verifier import Verifier
from jostle.experiments.benchmarks import published

_STEPS, _TINY_EPS = 10, 1e-6


def _linear(shape: tuple[int, ...], classes: int, examples: int) -> tuple[Classifier, np.ndarray, np.ndarray]:
    """Returns a random linear model, and random examples with its own predictions as labels."""
    random = np.random.default_rng(0)
    weights = random.normal(size=(np.prod(shape), classes)).astype(np.float32)
    model = Classifier(lambda weights, x: (x.reshape(len(x), -1) - 0.5) @ weights, weights)
    x = random.random((examples, *shape), np.float32)
    return model, x, np.asarray(model(x)).argmax(axis=1)


def _bare_rate(model: Classifier, shape: tuple[int, ...], batch: int, threads: int = 1) -> float:
    """Returns the gradients a second of a jitted loop of PGD restarts, which tests and keeps nothing."""
    frozen = frozen_at(model, batch, shape, jax.default_backend(), FULL)

    def loss(weights: Any, x: Array, y: Array) -> Array:
        logits = frozen.apply(weights, x, jnp.zeros((batch, 2), np.uint32)).logits
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).sum()

    def attack(weights: Any, x: Array, y: Array, restarts: int) -> Any:
        def step(_: int, x_adv: Array) -> Array:
            moved = x_adv + 0.01 * jnp.sign(jax.grad(loss, 1)(weights, x_adv, y))
            return jnp.clip(jnp.clip(moved, x - 0.1, x + 0.1), 0, 1)

        def restart(number: int, total: Array) -> Any:
            start = x + jax.random.uniform(jax.random.key(number), x.shape, x.dtype, -0.1, 0.1)
            return total + jax.lax.fori_loop(0, _STEPS, step, start)

        return jax.lax.fori_loop(0, restarts, restart, x)

    options = choose_layout(model, shape, None).compiler_options if threads > 1 else {}
    program = jax.jit(attack, compiler_options=options | frozen.compiler_options)
    x = jax.device_put(np.random.default_rng(0).random((batch, *shape), np.float32))

    y = jnp.zeros(batch, int)

    def seconds(restarts: int) -> float:
        with concurrent.futures.ThreadPoolExecutor(threads) as executor:
            calls = functools.partial(
                executor.map, lambda _: program(frozen.weights, x, y, restarts).block_until_ready()
            )
            return min(timeit.repeat(lambda: list(calls(range(threads))), number=1, repeat=3))

    restarts = int(0.5 / seconds(1)) + 1
    return threads * batch * restarts * _STEPS / seconds(restarts)


def _best_cost(run: Callable[[], Any]) -> Cost:
    costs: list[Cost] = [run().cost for _ in range(4)]
    return min(costs, key=lambda cost: cost.seconds)


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the shortest time of a few whole calls, and that call's result."""
    timings = [(time.perf_counter(), function(), time.perf_counter()) for _ in range(4)]
    return min(((end - start, result) for start, result, end in timings), key=lambda pair: pair[0])


def runs() -> None:
    """Ten-step PGD on 8 features, at a radius that breaks nothing."""
    model, x, y = _linear((8,), 2, 100_000)
    bare = max(_bare_rate(model, (8,), batch) for batch in (256, 1024, 4096, 16384)) / _STEPS
    print(f"bare loop: {bare:,.0f} runs/s")
    for examples, restarts in ((1, 1_000_000), (1000, 1000), (100_000, 10), (1000, 10)):
        attack = PGD(_STEPS, restarts)
        call = functools.partial(
            evaluate, model, x[:examples], y[:examples], Linf(), _TINY_EPS, attack=attack
        )
        (seconds, result), count = _timed(call), examples * restarts
        host = 1e6 * (seconds - result.cost.stepping_seconds) / count
        rates = f"{count / seconds:,.0f} runs/s, {count / seconds / bare:.2f} of the bare loop"
        print(f"{examples:,} examples x {restarts:,} restarts: {rates}; {host:.2f} us a run outside the pool")


def breaks() -> None:
    """The host's time for a break at CIFAR's shape, from calls that break every example and none."""
    model, x, y = _linear((32, 32, 3), 10, 10_000)
    in_model, scores = [0.0], Verifier.scores

    def timed_scores(*arguments: Any) -> Any:
        started, result = time.perf_counter(), scores(*arguments)
        in_model[0] += time.perf_counter() - started
        return result

    def host_seconds(eps: float) -> float:
        in_model[0] = 0
        # With one worker, the time outside its trips is all the host's.
        cost = evaluate(model, x, y, Linf(), eps, attack=PGD(_STEPS, 1), batch_size=255).cost
        return cost.seconds - cost.stepping_seconds - in_model[0]

    with mock.patch.object(Verifier, "scores", timed_scores):
        broken, unbroken = (min(host_seconds(eps) for _ in range(4)) for eps in (0.1, _TINY_EPS))
    print(
        f"{1e6 * (broken - unbroken) / len(x):.1f} us of host time a break, beside the verifier's model pass"
    )


def classes() -> None:
    """A gradient of a linear model on 8 features with many classes."""
    for count in (1000, 20_000):
        model, x, y = _linear((8,), count, 64)
        bare = max(_bare_rate(model, (8,), batch) for batch in (8, 32, 128, 512))
        attack = PGD(40, 100_000 // count)
        cost = _best_cost(functools.partial(evaluate, model, x, y, Linf(), _TINY_EPS, attack=attack))
        ours = (cost.backwards - cost.idle // 2) / cost.seconds
        print(f"{count:,} classes: {1e6 / ours:.1f} us a gradient; bare {1e6 / bare:.1f} us")


def million() -> None:
    """A million ten-step restarts on one MNIST image, on net A."""
    model = published.classifier("mnist_wk17a_linf01.pth")
    with np.load(published.assets() / "data" / "mnist_test.npz") as data:
        call = functools.partial(evaluate, model, data["x"][:1], data["y"][:1], Linf(), 0.1)
    layout = choose_layout(model, (28, 28, 1), None)
    bare = functools.partial(_bare_rate, model, (28, 28, 1), layout.per_device, layout.workers)
    rates, _ = [bare()], call(attack=PGD(_STEPS, 10_000))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with mock.patch.object(Worker, "trip", autospec=True, side_effect=Worker.trip) as trips:
        cost = call(attack=PGD(_STEPS, 1_000_000)).cost
    grown, rate = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory, cost.backwards / cost.seconds
    share = rate / np.mean([*rates, bare()])
    print(f"{rate:,.0f} gradients/s, {share:.0%} of the bare loop, {trips.call_count} trips")
    print(f"peak memory grew by {grown / 1024:.0f} MB over that of 10,000 restarts")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, breaks, classes, million)}
    for name in sys.argv[1:] or parts:
        parts[name]()
