"""Counts the bytes that cross between the host and the pools."""

import jax
import numpy as np
import pytest

import jostle
from jostle.engine.search.worker import Worker
from support import linear

SHAPE, TRIP_BYTES = (16, 16, 3), 100
INPUT_BYTES = 4 * int(np.prod(SHAPE))


@pytest.fixture
def measure(monkeypatch):
    """Runs PGD, and returns the result with the bytes sent and fetched, less the counters of each trip."""
    counts, put, get, trip = np.zeros(2, int), jax.device_put, jax.device_get, Worker.trip

    def size(tree):
        return sum(
            np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.Array)
        )

    def counted_put(tree, *arguments, **options):
        counts[0] += size(tree) * (size(tree) > TRIP_BYTES)
        return put(tree, *arguments, **options)

    def counted_get(tree):
        fetched = get(tree)
        counts[1] += size(fetched) * (size(fetched) > TRIP_BYTES)
        return fetched

    def guarded_trip(worker):
        # So nothing reaches the device uncounted. The verifier takes NumPy arrays, and is let through below.
        with jax.transfer_guard_host_to_device("disallow" if not run.breaks else "allow"):
            return trip(worker)

    monkeypatch.setattr(jax, "device_put", counted_put)
    monkeypatch.setattr(jax, "device_get", counted_get)
    monkeypatch.setattr(Worker, "trip", guarded_trip)

    def run(eps, restarts):
        case, counts[:], run.breaks = linear(shape=SHAPE), 0, eps > 1e-6
        options = {"attack": jostle.PGD(3, restarts), "batch_size": 9, "precision": "float32"}
        return jostle.evaluate(case.model, case.x, case.y, jostle.Linf(), eps, **options), *counts.tolist()

    run(0.1, 1)
    return run


@pytest.mark.slow
def test_more_restarts_move_no_more_bytes(measure):
    (few, *small), (many, *large) = measure(1e-6, 30), measure(1e-6, 900)
    assert many.cost.backwards - many.cost.idle // 2 == 4 * 900 * len(many.data) > 20 * few.cost.backwards
    assert small == large
    assert small[0] >= INPUT_BYTES * len(few.data)


def test_the_bytes_fetched_grow_with_the_breaks(measure):
    nothing = measure(1e-6, 1)[2]
    for eps in linear(shape=SHAPE).radii(jostle.Linf(), (0.1, 0.8)):
        result, _, fetched = measure(eps, 1)
        breaks = np.sum(result.status() == "broken")
        # Each break costs its input, padded to a batch of two, and a look at the lanes and at the totals.
        assert breaks * INPUT_BYTES <= fetched - nothing <= breaks * (2 * INPUT_BYTES + 1000 + nothing)
