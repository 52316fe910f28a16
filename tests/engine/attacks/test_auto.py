import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jostle
from support import assert_breaks_hold, bumpy, images_for, linear, published, reference


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat", [jostle.Linf(), jostle.L2(), jostle.L1(None)], ids=lambda threat: threat.name
)
@pytest.mark.parametrize("classes", [2, 10])
def test_linear_models_match_their_closed_form(threat, classes):
    case = linear(classes=classes)
    result = jostle.evaluate(case.model, case.x, case.y, threat, case.radii(threat))
    for eps in result.eps:
        np.testing.assert_array_equal(result.robust(eps), case.robust(threat, eps))
    assert_breaks_hold(result, case.model, case.x, case.y)
    assert "warm Square" in result.attacks


@pytest.mark.slow
def test_a_larger_budget_keeps_every_break():
    # Breaks lie on a few narrow peaks, so they keep coming for a long time.
    smooth, x, _ = bumpy(200)
    model = jostle.Classifier(lambda p, x: smooth.apply(p, 4 * x) + jnp.array([14.0, 0, 0]), smooth.params)
    y = np.argmax(model(x), axis=1)
    small, usual, large = (
        jostle.evaluate(model, x, y, jostle.Linf(), [0.05, 0.12], budget=budget) for budget in (0.01, 0.2, 1)
    )
    for less, more in ((small, usual), (usual, large)):
        assert less.cost.passes < more.cost.passes
        assert np.all(more.distances <= less.distances)
    assert large.robust(0.12).sum() < small.robust(0.12).sum()


def on_bumpy(**options):
    model, x, y = bumpy(200)
    return jostle.evaluate(model, x, y, jostle.Linf(), [0.05, 0.12], **options)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 7])
def test_the_batch_size_does_not_change_the_plan(lanes):
    result, usual = on_bumpy(budget=0.3, batch_size=lanes), on_bumpy(budget=0.3)
    np.testing.assert_array_equal(result.verdicts.status, usual.verdicts.status)


@pytest.mark.slow
def test_it_adapts_when_gradients_point_the_wrong_way():
    case, threat = linear(classes=2, examples=300), jostle.Linf()
    model = case.model.with_preprocessing(lambda x: 2 * jax.lax.stop_gradient(x) - x)
    eps = case.radii(threat)[1]
    result = jostle.evaluate(model, case.x, case.y, threat, eps)
    np.testing.assert_array_equal(result.robust(), case.robust(threat, eps))
    plain = jostle.PGD(restarts=1, loss="margin")
    assert jostle.evaluate(model, case.x, case.y, threat, eps, attack=plain).robust_accuracy() > 0.7


@pytest.mark.slow
def test_exploration_finds_breaks_that_the_margins_hide():
    # The examples with the widest margins have a cliff in a corner of their ball, which no gradient shows.
    def apply(_, x):
        return (
            0.01 * x[:, 1]
            - 1
            - 9 * x[:, 0]
            + jnp.where((x[:, 0] > 0.5) & (x[:, 1:].max(axis=1) < 0.41), 20.0, 0)
        )

    x = np.full((300, 6), 0.5)
    x[:, 0] = np.where(np.arange(300) < 150, 0.1, 0.9)
    result = jostle.evaluate(jostle.Classifier(apply), x, np.zeros(300), jostle.Linf(), 0.1)
    assert result.robust()[:150].all()
    assert result.robust()[150:].sum() <= 3


@pytest.mark.slow
def test_the_result_says_what_the_passes_bought():
    result = on_bumpy()
    passes, accuracy = result.accuracy_by_passes(0.12)
    assert (passes[0], passes[-1]) == (0, result.cost.passes)
    assert (accuracy[0], accuracy[-1]) == (result.clean_accuracy, result.robust_accuracy(0.12))
    assert np.all(np.diff(accuracy) <= 0)
    assert sum(result.breaks_by_attack(0.12).values()) == np.sum(result.status(0.12) == "broken")
    assert 0 <= result.estimated_further_breaks(0.12) < result.robust(0.12).sum()


def test_the_estimate_for_restarts_is_near_what_doubling_them_finds():
    first, doubled = (on_bumpy(attack=jostle.PGD(2, restarts, loss="margin")) for restarts in (8, 16))
    found = first.robust(0.12).sum() - doubled.robust(0.12).sum()
    assert found / 3 <= first.estimated_further_breaks(0.12) <= 3 * found
    assert on_bumpy(attack="fgsm").estimated_further_breaks(0.12) is None


@pytest.mark.parametrize("options", [{"budget": 0}, {"budget": 1e9}, {"budget": 2, "attack": "pgd"}])
def test_a_bad_budget_is_refused(options):
    with pytest.raises(jostle.InputError, match="budget"):
        on_bumpy(**options)


@pytest.mark.slow
def test_noisy_queries_outside_the_ball_decide_nothing():
    # Beyond the ball the model is wrong, and farther out NaN.
    def apply(_, x):
        distance = jnp.linalg.norm(x - 0.5, axis=1)
        return jnp.where(distance > 0.5, jnp.nan, distance - 0.25)

    x = np.full((8, 20), 0.5) + np.eye(8, 20) / 100
    result = jostle.evaluate(jostle.Classifier(apply), x, np.zeros(8), jostle.L2(), 0.2)
    assert "noisy PGD" in result.attacks
    assert result.robust().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "threat", "eps", "left_by_pyautoattack"),
    [("mnist_cnn_a_adv.model", jostle.L2(), 2, 37), ("mnist_wk17a_linf01.pth", jostle.Linf(), 0.175, 24)],
)
@pytest.mark.long
def test_it_beats_autoattack_on_threats_that_a_model_was_not_trained_for(
    name, threat, eps, left_by_pyautoattack
):
    x, y = (array[:200] for array in images_for(name))
    result = jostle.evaluate(published(name), x, y, threat, eps)
    assert result.robust().sum() < left_by_pyautoattack
    assert_breaks_hold(result, published(name), x, y)


@pytest.mark.slow
def test_exactly_the_proven_examples_survive():
    name = "mnist_wk17a_linf01.pth"
    x, y = (array[:500] for array in images_for(name))
    result = jostle.evaluate(published(name), x, y, jostle.Linf(), 0.1)
    assert (
        np.flatnonzero(result.robust()).tolist()
        == reference("mnist_wk17a_first500_mip.json")["certified_robust"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eps", "verified", "attacked"),
    [
        ("mnist_cnn_a_adv.model", 0.3, 152, 153),
        pytest.param("cifar_cnn_a_adv.model", "2/255", 97, 100, marks=pytest.mark.long),
        ("cifar_cnn_a_mix4.model", "2/255", 113, 115),
    ],
)
def test_the_sdp_200_sets_fall_in_their_published_ranges(name, eps, verified, attacked):
    rows = reference("sdp200_indices.json")["mnist" if "mnist" in name else "cifar10"]
    x, y = (array[rows] for array in images_for(name))
    assert verified <= jostle.evaluate(published(name), x, y, jostle.Linf(), eps).robust().sum() <= attacked
