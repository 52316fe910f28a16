"""The choice of a pool's size, on a made-up accelerator whose steps take a known time."""

import collections

import numpy as np
import pytest

import jostle
from jostle.engine.attacks.work import Run, RunTable
from jostle.engine.search.block import Block
from jostle.engine.search.layout import Layout
from jostle.engine.search.pool_sizes import PoolSizes, Timings
from jostle.engine.search.worker import Worker
from support import bumpy

FULL = Layout((collections.namedtuple("Device", "platform")("gpu"),), 2, 4096, 2048)
BLOCK = Block(np.arange(1), np.ones(1), np.ones(1), RunTable.of([Run("a", 0, 10)]), np.zeros(1, int))


def sizes_for(rounds, step_seconds, compile_seconds, timings=None):
    """Returns the lanes chosen for rounds of these numbers of runs."""
    sizes, timings, chosen = PoolSizes(FULL), timings or Timings(), []
    for runs in rounds:
        layout = sizes.choose(timings, BLOCK, runs, 1)
        timings.note_compilation(0 if layout in timings.step_seconds else compile_seconds)
        timings.note_step(layout, step_seconds(layout.per_device))
        chosen.append(layout.per_device)
    return chosen


@pytest.mark.parametrize(("runs", "lanes"), [(1, 64), (511, 64), (512, 512), (10**6, 4096)])
def test_the_first_size_is_the_largest_that_the_runs_fill(runs, lanes):
    assert sizes_for([runs], lambda lanes: 1, 1) == [lanes]


@pytest.mark.parametrize(("compile_seconds", "rounds"), [(5, 0), (35, 3), (1000, 6)])
def test_a_size_is_compiled_once_its_lack_has_cost_as_much(compile_seconds, rounds):
    # A small round takes 10 seconds on the full pool, and next to none on the smallest.
    chosen = sizes_for([4096, *[64] * 6], lambda lanes: lanes / 4096, compile_seconds)
    assert chosen == [4096] * (1 + rounds) + [64] * (6 - rounds)


def test_a_size_that_proves_slower_is_given_up():
    assert sizes_for([64, *[4096] * 3], lambda lanes: lanes**1.5, 0)[:2] == [64, 4096]
    assert sizes_for([64, *[4096] * 5], lambda lanes: lanes**1.5, 0)[-1] == 64


def test_a_later_evaluation_uses_the_sizes_that_are_compiled():
    timings = Timings()
    sizes_for([4096], lambda lanes: 0.001, 5, timings)
    assert sizes_for([64], lambda lanes: 0.001, 5, timings) == [4096]


@pytest.mark.slow
def test_the_timings_change_the_sizes_and_no_verdict(monkeypatch):
    model, x, y = bumpy()
    trip, used = Worker.trip, set()
    monkeypatch.setattr(Worker, "trip", lambda worker: used.add(worker.layout.per_device) or trip(worker))
    monkeypatch.setattr(Layout, "platform", "tpu")
    monkeypatch.setattr(
        Timings, "note_compilation", lambda timings, _: setattr(timings, "compile_seconds", np.inf)
    )

    def run(restarts):
        options = {"attack": jostle.PGD(4, restarts), "batch_size": 1024, "precision": "float32"}
        used.clear()
        return jostle.evaluate(model, x, y, jostle.L2(), 0.06, **options), max(used)

    first, small = run(3)
    model.forget("timings")
    large = run(100)[1]
    second, remembered = run(3)
    assert small < large == remembered
    assert 0 < first.robust_accuracy() < first.clean_accuracy
    np.testing.assert_array_equal(first.verdicts.status, second.verdicts.status)
    np.testing.assert_allclose(first.adversarial(), second.adversarial(), atol=1e-4)
