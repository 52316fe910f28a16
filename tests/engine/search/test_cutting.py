"""However a round is cut into blocks and dealt out, its runs are those that the attack listed, in order."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import jostle
from jostle.engine.attacks import Attack, Item, RestartAttack, Round
from jostle.engine.attacks.kernel import MAX_KNOBS
from jostle.engine.attacks.registry import ATTACKS
from jostle.engine.search import cutting, layout
from support import bumpy

SEARCH = SimpleNamespace(targeted=False, unmasked_classes=4, clean_logits=np.zeros((1, 4)))
EVERYTHING_UNBROKEN = SimpleNamespace(are_unbroken=lambda examples, eps: eps > 0, register=lambda _: None)
WITH_RESTARTS = {
    name: dataclasses.replace(attack, restarts=39)
    for name, build in ATTACKS.items()
    if isinstance(attack := build(), RestartAttack) and "restarts" in vars(attack)
}


@pytest.mark.parametrize(("first", "capacity"), [(0, 100), (1, 5), (9, 2)])
@pytest.mark.parametrize("name", WITH_RESTARTS)
def test_blocks_give_every_pair_the_attacks_runs(name, first, capacity):
    attack, examples, eps = WITH_RESTARTS[name], np.tile(np.arange(3), 2), np.repeat([0.1, 0.2], 3)
    work = attack.work(SEARCH, jostle.Linf(), examples, eps).from_restart(first)
    made = {example: [] for example in range(3)}
    for _, _, block in cutting.from_restarts(work, np.zeros(6, int), EVERYTHING_UNBROKEN, capacity):
        assert max(block.pairs, len(block.runs.name)) <= capacity
        runs = block.describe(np.arange(block.size))
        rows = (block.first[0] + runs.position // block.pairs) % len(block.runs.name)
        for example, radius, restart, row in zip(runs.example, runs.eps, runs.restart, rows, strict=True):
            made[example].append((radius, restart, block.runs.rank[row], *block.runs.knobs[row]))
    listed = [run for run in attack.runs(SEARCH, jostle.Linf()) if run.restart >= first]
    knobs = [np.pad(np.float32(run.knobs), (0, MAX_KNOBS - len(run.knobs))) for run in listed]
    expected = [
        (eps, run.restart, run.rank, *each)
        for run, each in zip(listed, knobs, strict=True)
        for eps in (0.1, 0.2)
    ]
    assert made == dict.fromkeys(range(3), expected)


def test_items_and_small_blocks_give_the_same_result_as_restarts_on_the_device(monkeypatch):
    pgd, heard = jostle.PGD(4, 12), []

    class Listed(Attack):
        def rounds(self, search, threat):
            pairs = [(example, eps) for eps in search.eps for example in range(len(search.data))]
            items = (
                Item(*pair, run, listener=heard.append) for run in pgd.runs(search, threat) for pair in pairs
            )
            yield Round(pgd.kernel(threat), items)

        def expected_queries(self, search, threat):
            return 1

    def run(attack):
        return jostle.evaluate(
            *bumpy(), jostle.L2(), [0.06, 0.1], attack=attack, batch_size=4, precision="float32"
        )

    expected, results = run(pgd), [run(Listed())]
    assert sum(len(outcome.candidates) for outcome in heard) >= np.sum(expected.status(0.1) == "broken") > 0
    assert max(outcome.queries for outcome in heard) == 5
    monkeypatch.setattr(layout, "LEAST_CAPACITY", 1)
    monkeypatch.setattr(layout, "_PAIRS_PER_LANE", 3)
    for result in (*results, run(pgd)):
        np.testing.assert_array_equal(result.verdicts.status, expected.verdicts.status)
        np.testing.assert_allclose(result.adversarial(0.1), expected.adversarial(0.1), atol=1e-6)
        np.testing.assert_allclose(result.verdicts.margin, expected.verdicts.margin, atol=1e-5)


def test_a_subclass_with_runs_of_its_own_is_not_assumed_to_repeat():
    class Late(jostle.PGD):
        def runs(self, search, threat):
            return (
                run._replace(queries=1 + 20 * (run.restart == 29)) for run in super().runs(search, threat)
            )

    cost = jostle.evaluate(*bumpy(), jostle.L2(), 1e-6, attack=Late(1, 30), precision="float32").cost
    assert cost.backwards - cost.idle // 2 == 40 * (30 + 20)
