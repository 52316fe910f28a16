"""The attacks that AutoAttack is made of, and the other single attacks, against known answers."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jostle
from jostle.engine.attacks.apgd import APGDKernel
from jostle.engine.attacks.kernel import Reply, Task
from jostle.engine.core.losses import ClassPair
from support import Linear, affine, assert_breaks_hold, images_for, linear, published, reference

LINF, L2, L1 = jostle.Linf(None), jostle.L2(None), jostle.L1(None)
every_norm = pytest.mark.parametrize("threat", [LINF, L2, L1], ids=lambda threat: threat.name)


def assert_breaks_all_within(share, case, threat, attack):
    """The attack must break whatever lies within `share` of the radius, and nothing outside it."""
    eps = case.radii(threat)[1]
    result = jostle.evaluate(case.model, case.x, case.y, threat, eps, attack=attack)
    assert not np.any(result.robust() & ~case.robust(threat, share * eps))
    assert result.robust()[case.robust(threat, eps)].all()
    assert_breaks_hold(result, case.model, case.x, case.y)
    return result


@pytest.mark.slow
@every_norm
@pytest.mark.parametrize(
    ("attack", "share"), [("multitargeted", 1), ("odi", 0.8), ("apgd-t", 0.85), ("fab", 0.96), ("spsa", 0.7)]
)
def test_linear_models(threat, attack, share):
    assert_breaks_all_within(share, linear(), threat, attack)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attack",
    [jostle.APGD(), jostle.APGD(loss="dlr"), jostle.FAB(restarts=2, targets=0), "autoattack-plus"],
    ids=range(4),
)
def test_two_classes(attack):
    assert_breaks_all_within(0.96, linear(classes=2), LINF, attack)


def test_untargeted_fab_finds_the_nearest_of_all_the_boundaries():
    assert_breaks_all_within(0.96, linear(classes=10), L2, jostle.FAB(20, targets=0))


@pytest.mark.slow
def test_a_thousand_classes():
    result = assert_breaks_all_within(1, Linear(classes=1000, examples=12), LINF, "autoattack")
    assert result.attacks == ("APGD(cross_entropy)", "APGD(targeted dlr)", "FAB(targeted)", "Square")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threat", "shape", "share"),
    [
        (LINF, (12,), 0.9),
        (LINF, (3, 7, 2), 0.9),
        (LINF, (9, 2), 0.9),
        (L2, (12,), 0.4),
        (L2, (4, 9, 2), 0.3),
        (L1, (2, 4, 5, 1), 0.3),
    ],
)
def test_square_on_any_shape_with_no_gradient(threat, shape, share):
    case = Linear(classes=2, shape=shape)
    shapes = lambda x: jax.ShapeDtypeStruct((len(x), 2), jnp.float32)  # noqa: E731
    case.model = jostle.Classifier(lambda p, x: jax.pure_callback(affine, shapes(x), p, x), case.params)
    assert assert_breaks_all_within(share, case, threat, jostle.Square(600, rescale=True)).cost.backwards == 0


def test_random_search_hits_a_region_as_often_as_its_volume_says():
    model = jostle.Classifier(lambda _, x: x[:, 0] - 0.58)
    x, y = np.full((2000, 2), 0.5), np.zeros(2000, int)
    result = jostle.evaluate(model, x, y, jostle.Linf(), 0.1, attack=jostle.RandomSearch(queries=5))
    assert result.robust_accuracy() == pytest.approx(0.9**5, abs=0.035)


def test_apgd_halves_a_stalled_step_at_the_published_checkpoints():
    x, pair = jnp.zeros(2), ClassPair(0, 0)
    task = Task(x, x, pair, pair, jnp.float32(0.1), jax.random.key(0), 1.0, jnp.int32(101), jnp.zeros(8))
    kernel, halvings = APGDKernel(), []
    state, step = kernel.init(LINF, task, 2), jax.jit(kernel.step)
    for number in range(101):
        size = state.size
        state = step(LINF, task, state, Reply(jnp.zeros(2), -1.0, -1.0, jnp.ones(2), number, task.key))
        if state.size < size:
            halvings.append(number)
    assert halvings == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.slow
@every_norm
@pytest.mark.parametrize("classes", [2, 10])
def test_minimal_distances_match_the_closed_form(threat, classes):
    case = linear(classes=classes)
    exact = case.distances(threat).min(axis=1)
    result = jostle.evaluate(case.model, case.x, case.y, threat, case.radii(threat), attack="fmn")
    assert np.all(result.distances >= exact * (1 - 1e-4))
    np.testing.assert_allclose(result.distances, exact, rtol=0.01)
    radii, accuracy = result.curve()
    np.testing.assert_allclose(radii, np.append(0, np.sort(exact)), rtol=0.01)
    np.testing.assert_allclose(accuracy, np.linspace(1, 0, len(exact) + 1), atol=1e-12)


@pytest.mark.slow
def test_minimal_distances_respect_the_exact_solver():
    name, bounds = "mnist_wk17a_linf01.pth", reference("mnist_wk17a_first500_mip.json")["min_linf_distance"]
    rows = [int(row) for row in bounds]
    x, y = (array[rows] for array in images_for(name))
    found = jostle.evaluate(published(name), x, y, jostle.Linf(), 0.1, attack="fmn").distances
    for distance, known in zip(found, bounds.values(), strict=True):
        assert known["lower"] - 1e-6 <= distance <= 1.15 * (known["upper"] or 0.1)


def test_only_minimal_distances_give_a_curve():
    case = linear()
    with pytest.raises(jostle.InputError, match="fmn"):
        jostle.evaluate(case.model, case.x, case.y, LINF, 0.01, attack="fgsm").curve()


def test_the_default_runs_follow_from_steps_or_queries_and_targets():
    search = types.SimpleNamespace(targeted=False, unmasked_classes=10)

    def runs(attack):
        return [(run.restart, run.queries, run.rank) for run in attack.runs(search, LINF)]

    assert runs(jostle.RandomSearch(queries=7, restarts=2)) == [(0, 7, 0), (1, 7, 0)]
    assert runs(jostle.MultiTargeted(5, 2, targets=2)) == [(0, 6, 1), (0, 6, 2), (1, 6, 1), (1, 6, 2)]


def test_minimal_is_recorded_only_where_the_user_turned_it_off():
    # Saved results must match these settings to be resumed, and run names seed the random draws.
    attacks = (jostle.FAB(), jostle.FMN(), jostle.FMN(minimal=False))
    assert ["minimal" in attack.describe() for attack in attacks] == [False, False, True]
    assert [attack.run_name for attack in attacks] == ["FAB(targeted)", "FMN", "FMN within eps"]
