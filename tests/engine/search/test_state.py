import itertools

import numpy as np
import pytest

import jostle
from jostle.engine.attacks.outcomes import Outcomes
from jostle.engine.attacks.work import Run, RunTable
from jostle.engine.core import tables
from jostle.engine.core.array_store import ArrayStore
from jostle.engine.core.data import Dataset, Inputs
from jostle.engine.gradients.sources import GradientSources
from jostle.engine.search.block import Block, Ledger
from jostle.engine.search.state import SearchState
from jostle.engine.threats import Misclassification
from jostle.engine.verify.verifier import Verdict
from support import linear


@pytest.fixture
def state():
    """One correctly classified example, at the radii 1 and 2."""
    data = Dataset(Inputs(np.zeros((1, 1)), (1,)), np.array([0]), np.array([0]))
    logits, clean = np.array([[1.0, 0.0]]), Verdict.from_matrix(np.array([Verdict(0, True, 0, 1, -1)]))
    model = jostle.Classifier(lambda _, x: x)
    gradients = GradientSources(model, model, np.zeros((1, 1)))
    return SearchState(data, Misclassification(), [1, 2], logits, clean, ArrayStore(), gradients, seed=0)


def outcome(position, eps, distance):
    run = Outcomes.of(1, position=position, eps=eps, name="a", had_signal=True)
    verdicts = Verdict.from_matrix(np.array([Verdict(distance, True, 1, 0, 1)]))
    run.set_candidates(np.array([0]), [np.array([distance])], None, verdicts)
    return run


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_outcomes_count_in_the_order_of_issue(order, state):
    # A sequential search would never have started the third run, whose break is the nearest.
    runs = [outcome(0, 1, np.inf), outcome(1, 2, 1.5), outcome(2, 2, 0.5)]
    listed = RunTable.of([Run("a", 0, 5)] * 3)
    block = Block(np.zeros(3, int), np.array([1, 2, 2]), np.full(3, np.inf), listed, np.arange(3))
    ledger = Ledger(block, np.ones(3, bool))
    for number in order:
        ledger.add(runs[number], state.cancels(runs[number]))
    assert ledger.wanted(0).live.tolist() == [0, 1]
    taken = ledger.take(3)
    assert taken.position.tolist() == [0, 1]
    committed, kept = state.commit(tables.join(runs))
    assert (committed.position.tolist(), kept.tolist()) == ([0, 1], [False, True])
    assert state.distance[0] == 1.5
    assert state.is_unbroken(0, 1)
    assert not state.is_unbroken(0, 2)


def test_an_attack_cannot_write_to_the_arrays_of_its_view(state):
    distance = state.distance
    state.commit(outcome(0, 2, 1.5))
    for array in (state.clean_logits, state.clean_margin, distance, state.nearest_break(0)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = np.inf
    assert distance[0] == 1.5
    for copy in (state.frontier(), state.searched_radius()):
        copy[0] = 9
    assert (state.frontier()[0], state.searched_radius()[0]) == (1, 2)


def test_an_attack_cannot_write_to_the_examples_but_the_user_still_can():
    case, seen = linear(), []

    class Prying(jostle.PGD):
        def rounds(self, search, threat):
            seen.append(search.data)
            return super().rounds(search, threat)

    x = case.x.copy()
    result = jostle.evaluate(
        case.model, x, case.y, jostle.Linf(), 0.01, attack=Prying(1, 1), target=(case.y + 1) % 4
    )
    (data,) = seen
    for array in (data.labels, data.ids, data.targets, data.inputs.array, *data.inputs.bounds):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    assert np.shares_memory(data.inputs.array, x)
    assert x.flags.writeable
    assert result.data.labels.flags.writeable


def test_an_example_keeps_the_nearest_of_the_breaks_that_a_sequential_search_would_find(state):
    # The first break cancels the second run, but not the third, which cancels the last.
    runs = [outcome(0, 2, 1.8), outcome(1, 2, 1.2), outcome(2, 1, 0.9), outcome(3, 1, 0.1)]
    committed, kept = state.commit(tables.join(runs)._replace(restart=np.arange(4)))
    assert (committed.position.tolist(), kept.tolist()) == ([0, 2], [True, True])
    assert state.distance[0] == state.nearest_break(0) == 0.9
    assert state.broken_restart.tolist() == [[2, 0]]
    state.adopt(tables.join(runs))
    assert state.distance[0] == state.nearest_break(0) == 0.1
