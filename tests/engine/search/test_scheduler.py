import dataclasses
import functools
import itertools
import tracemalloc
from unittest.mock import Mock

import chex
import jax
import numpy as np
import pytest

import jostle
from jostle.engine.attacks.random_search import RandomSearchKernel
from jostle.engine.search.state import SearchState
from jostle.engine.search.worker import Worker
from support import bumpy, linear

RADII = [0.03, 0.06, 0.0601, 0.1]


def sweep(**options):
    model, x, y = bumpy()
    return jostle.evaluate(model, x, y, jostle.L2(), RADII, **{"attack": jostle.PGD(4, 12), **options})


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 7, 64])
def test_the_number_of_lanes_changes_nothing(lanes):
    result, usual = sweep(batch_size=lanes), sweep()
    assert result.cost.lanes == lanes
    assert 0 < result.robust_accuracy(0.1) < result.robust_accuracy(0.03)
    np.testing.assert_array_equal(result.verdicts.status, usual.verdicts.status)
    np.testing.assert_allclose(result.adversarial(0.1), usual.adversarial(0.1), atol=1e-4)


def test_a_subset_with_its_ids_gets_the_same_inputs_and_another_seed_does_not():
    model, x, y = bumpy()
    part = jostle.evaluate(
        model, x[10:], y[10:], jostle.L2(), RADII, attack=jostle.PGD(4, 12), ids=np.arange(10, len(x))
    )
    np.testing.assert_allclose(part.adversarial(0.1), sweep().adversarial(0.1)[10:], atol=1e-6)
    assert not np.allclose(sweep(seed=1).adversarial(0.1), sweep().adversarial(0.1), atol=1e-3)


def test_new_numbers_compile_nothing():
    model, x, y = bumpy()
    evaluate = functools.partial(jostle.evaluate, precision="float32", batch_size=32)
    evaluate(model, x, y, jostle.Linf(), 0.1, attack=jostle.PGD(3, 1))
    events = []

    def listener(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for eps, attack in [
            (0.02, jostle.PGD(9, 30, step_size=0.01, odi_steps=1)),
            ([0.1, 0.2], jostle.FGSM("mixed")),
        ]:
            evaluate(model, x[:9], y[:9], jostle.Linf(), eps, attack=attack, seed=3)
        assert not [event for event in events if "backend_compile" in event]
        evaluate(model, x, y, jostle.Linf(), 0.05, attack=jostle.PGD(3, 1, step_rule="sign"))
        assert [event for event in events if "backend_compile" in event]
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_a_kernel_is_traced_once_for_any_radii_restarts_and_examples():
    @dataclasses.dataclass(frozen=True)
    class Watched(RandomSearchKernel):
        built_in = True

        @chex.assert_max_traces(n=1)
        def step(self, threat, task, state, reply):
            chex.assert_equal_shape([task.x, state.x, reply.gradient])
            chex.assert_shape([task.x, reply.logits], (None,))
            chex.assert_shape([task.eps, reply.loss, reply.margin], ())
            return super().step(threat, task, state, reply)

    class Search(jostle.RandomSearch):
        def kernel(self, threat):
            return Watched()

    model, x, y = bumpy()
    for examples, eps, attack in ((40, 0.05, Search(3)), (9, [0.1, 0.2], Search(5, 4))):
        result = jostle.evaluate(
            model, x[:examples], y[:examples], jostle.Linf(), eps, attack=attack, batch_size=1
        )
        chex.assert_shape(result.adversarial(result.eps[-1]), (examples, 6))


@pytest.mark.slow
def test_host_memory_does_not_grow_with_restarts():
    case = linear()

    def peak(restarts):
        tracemalloc.start()
        result = jostle.evaluate(
            case.model, case.x[:1], case.y[:1], jostle.Linf(), 1e-5, attack=jostle.PGD(1, restarts)
        )
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.cost.backwards - result.cost.idle // 2 == 2 * restarts
        return used

    peak(200_000)
    assert peak(2_000_000) < peak(200_000) + 2**20


def test_a_break_cancels_the_remaining_restarts():
    case = linear()
    result = jostle.evaluate(
        case.model, case.x, case.y, jostle.Linf(), [0.5, 0.6], attack=jostle.PGD(100, 10**9), batch_size=64
    )
    assert result.robust_accuracy(0.5) == 0
    assert result.cost.backwards < 20 * len(case.x)


def test_restarts_of_one_example_fill_the_pool():
    case = linear()
    cost = jostle.evaluate(
        case.model, case.x[:1], case.y[:1], jostle.Linf(), 1e-5, attack=jostle.PGD(5, 20_000)
    ).cost
    assert cost.idle < 0.1 * cost.passes


def test_cost_counts_every_pass_of_the_model():
    case, seen = linear(), {"forwards": 0, "backwards": 0}

    def count(kind, x):
        jax.debug.callback(lambda x: seen.__setitem__(kind, seen[kind] + len(x)), x)
        return x

    counted = jax.custom_vjp(lambda z: count("forwards", z))
    counted.defvjp(
        lambda z: (count("forwards", z), None), lambda _, cotangent: (count("backwards", cotangent),)
    )
    model = case.model.with_preprocessing(counted)
    cost = jostle.evaluate(model, case.x, case.y, jostle.Linf(), 0.02, attack=jostle.PGD(5, 3)).cost
    jax.effects_barrier()
    assert seen == {"forwards": cost.forwards, "backwards": cost.backwards}


@pytest.mark.slow
def test_running_out_of_memory_halves_the_pool_and_changes_no_verdict(monkeypatch):
    usual, advance, calls = sweep(), Worker._advance, itertools.count()

    def cramped(worker, max_steps):
        # The largest pool fails as it is compiled, and the next in the middle of its work.
        if worker.layout.pool_size > 16 or (worker.layout.pool_size > 8 and next(calls) > 4):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")
        return advance(worker, max_steps)

    monkeypatch.setattr(Worker, "_advance", cramped)
    monkeypatch.setattr("jostle.engine.search.layout._cores", lambda: 2)
    result = sweep(batch_size=64)
    assert result.cost.lanes == 16
    assert [finding.check for finding in result.findings].count("memory") == 2
    np.testing.assert_array_equal(result.verdicts.status, usual.verdicts.status)
    np.testing.assert_array_equal(result.verdicts.broken_by, usual.verdicts.broken_by)

    monkeypatch.setattr(Worker, "_advance", Mock(side_effect=MemoryError))
    with pytest.raises(jostle.InputError, match="out of memory on a single example"):
        sweep(batch_size=1)


@pytest.mark.slow
def test_running_out_of_memory_while_planning_is_not_mistaken_for_the_end_of_the_work(monkeypatch):
    monkeypatch.setattr(SearchState, "commit", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        sweep()


def test_an_error_in_the_progress_callback_stops_the_run(tmp_path):
    case = linear()

    def interrupt(progress):
        assert 0 <= progress.done < 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jostle.evaluate(
            case.model,
            case.x,
            case.y,
            jostle.Linf(),
            1e-4,
            attack=jostle.PGD(5, 10**9),
            progress=interrupt,
            out=tmp_path / "run",
        )
    assert not (tmp_path / "run/result.json").exists()
    assert not list(tmp_path.glob("run/arrays-*"))
