import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jostle
from support import affine, assert_breaks_hold, bumpy, images_for, linear, published, reference

both_norms = pytest.mark.parametrize("threat", [jostle.Linf(), jostle.L2()], ids=["linf", "l2"])


@both_norms
@pytest.mark.parametrize("classes", [2, 3, 4, 10])
def test_linear_models_match_their_closed_form(threat, classes):
    case = linear(classes=classes)
    radii = case.radii(threat)
    result = jostle.evaluate(case.model, case.x, case.y, threat, radii, attack="pgd")
    for eps in radii:
        np.testing.assert_array_equal(result.robust(eps), case.robust(threat, eps))
    assert_breaks_hold(result, case.model, case.x, case.y)


@both_norms
@pytest.mark.parametrize(
    "attack",
    [
        jostle.FGSM(),
        *(jostle.PGD(20, 1, loss=loss) for loss in ("cross_entropy", "margin", "probability_margin", "dlr")),
        jostle.PGD(60, 1, step_fraction=1 / 4),
        jostle.PGD(20, 1, step_size=0.5, schedule="cosine", odi_steps=2),
        jostle.PGD(20, 1, step_rule=optax.sgd(1.0, momentum=0.5)),
        jostle.PGD(20, 1, loss=lambda logits, aux, y: -logits[y] + logits[1 - y]),
    ],
    ids=range(9),
)
def test_every_setting_solves_two_classes(threat, attack):
    case = linear(classes=2)
    eps = case.radii(threat)[1]
    result = jostle.evaluate(case.model, case.x, case.y, threat, eps, attack=attack)
    np.testing.assert_array_equal(result.robust(), case.robust(threat, eps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threat", "settings", "expected"),
    [
        (jostle.Linf(), {"step_size": 0.03}, [0.06, -0.06]),
        (jostle.Linf(), {"step_fraction": 0.1}, [0.04, -0.04]),
        (jostle.Linf(), {"step_fraction": 0.1, "schedule": "cosine"}, [0.03, -0.03]),
        (jostle.Linf(), {"step_size": 0.04, "step_rule": "normalised"}, [0.06, -0.08]),
        (jostle.L2(), {"step_size": 0.05}, [0.06, -0.08]),
        (jostle.L2(), {"step_size": 0.05, "step_rule": "sign"}, [0.1 / 2**0.5, -0.1 / 2**0.5]),
        (jostle.L2(), {"step_rule": optax.adam(0.02)}, [0.04, -0.04]),
    ],
)
def test_two_steps_land_where_they_should(threat, settings, expected):
    model = jostle.Classifier(lambda _, x: (x - 0.5) @ jnp.array([3.0, -4.0]) - 0.01)
    attack = jostle.PGD(2, 1, random_start=False, loss="margin", **settings)
    result = jostle.evaluate(model, np.full((1, 2), 0.5), [0], threat, 0.2, attack=attack, early_exit=False)
    np.testing.assert_allclose(result.adversarial()[0] - 0.5, expected, atol=1e-5)


def test_the_best_iterate_is_kept_not_the_last():
    model = jostle.Classifier(lambda _, x: 0.01 - jnp.abs(x[:, 0] - 0.6))
    attack = jostle.PGD(2, 1, step_size=0.101, random_start=False)
    result = jostle.evaluate(
        model, np.array([[0.5]]), [0], jostle.Linf(), 0.3, attack=attack, early_exit=False
    )
    assert result.adversarial()[0, 0] == pytest.approx(0.601)


def test_a_custom_loss_reads_aux():
    case = linear(classes=2)
    eps = case.radii(jostle.Linf())[1]
    model = jostle.Classifier(
        lambda p, x: (jnp.sign(affine(p, x) - affine(p, x)[:, ::-1]), {"z": affine(p, x)}), case.params
    )
    attack = jostle.PGD(5, 1, loss=lambda logits, aux, y: aux["z"][1 - y] - aux["z"][y])
    result = jostle.evaluate(model, case.x, case.y, jostle.Linf(), eps, attack=attack)
    np.testing.assert_array_equal(result.robust(), case.robust(jostle.Linf(), eps))


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["pgd", "auto", "apgd-t", "fab", "square"])
def test_only_reaching_the_target_counts(attack):
    # Class 1 leads once the first feature has moved by 0.1, and class 2 once the second has by 0.3.
    model = jostle.Classifier(lambda _, x: jnp.stack([0 * x[:, 0], x[:, 0] - 0.6, x[:, 1] - 0.8], axis=1))
    x = np.full((1, 2), 0.5)
    result = jostle.evaluate(model, x, [0], jostle.Linf(), [0.2, 0.4], target=[2], attack=attack)
    assert [result.status(eps)[0] for eps in result.eps] == ["survived", "broken"]
    assert np.argmax(model(result.adversarial(0.4))) == 2


def test_more_restarts_only_add_breaks():
    model, x, y = bumpy()
    few, many = (
        jostle.evaluate(model, x, y, jostle.Linf(), 0.1, attack=jostle.PGD(3, n)).robust() for n in (1, 40)
    )
    assert not np.any(many & ~few)
    assert many.sum() < few.sum()


def test_the_frontier_gives_the_closed_form_for_fewer_passes():
    case, threat = linear(classes=10), jostle.Linf()
    radii = case.radii(threat, np.arange(1, 9) / 20)
    every, frontier = (
        jostle.evaluate(
            case.model, case.x, case.y, threat, radii, attack=jostle.PGD(frontier=choice), batch_size=32
        )
        for choice in (False, True)
    )
    for eps in radii:
        np.testing.assert_array_equal(frontier.robust(eps), case.robust(threat, eps))
    assert frontier.cost.passes < every.cost.passes / 3


@pytest.mark.slow
def test_exact_verdicts_on_a_verified_network():
    name, exact = "mnist_wk17a_linf01.pth", reference("mnist_wk17a_first500_mip.json")
    x, y = (array[:500] for array in images_for(name))
    result = jostle.evaluate(published(name), x, y, jostle.Linf(), 0.1, attack=jostle.PGD(40, 10))
    # The exact answer is 476. Over 60 seeds, this attack leaves 477 to 480.
    assert result.robust().sum() <= 480
    assert result.robust()[exact["certified_robust"]].all()
    assert np.flatnonzero(result.status() == "misclassified").tolist() == exact["misclassified"]
    assert_breaks_hold(result, published(name), x, y)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 0},
        {"restarts": 1.5},
        {"step_size": -1},
        {"step_size": 1, "step_fraction": 1},
        {"loss": "ce"},
        {"step_rule": "adam"},
        {"schedule": "linear"},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(jostle.InputError, match=next(iter(settings))):
        jostle.PGD(**settings)


def test_a_loss_written_for_a_batch_is_refused():
    case = linear()
    with pytest.raises(jostle.InputError, match="one example"):
        jostle.evaluate(
            case.model, case.x, case.y, jostle.Linf(), 0.1, attack=jostle.PGD(loss=lambda z, aux, y: z[:, 0])
        )
