import jax
import numpy as np
import pytest
import scipy.stats

import jostle
from jostle.engine.evaluation.recheck import recheck
from support import affine, linear

CASE, SIGMA = linear(classes=2), 0.1
NOISY = jostle.Classifier(
    lambda params, x, key: affine(params, x + SIGMA * jax.random.normal(key, x.shape)),
    CASE.params,
    stochastic=True,
)


def exact_chance(threat, eps):
    w = CASE.w[:, 0] - CASE.w[:, 1]
    pull = eps * np.linalg.norm(w, 1 if threat.order == np.inf else 2)
    return scipy.stats.norm.cdf((np.ptp(CASE.logits, axis=1) - pull) / (SIGMA * np.linalg.norm(w)))


@pytest.mark.slow
@pytest.mark.parametrize(("threat", "radii"), [(jostle.Linf(), [0.01, 0.04]), (jostle.L2(), [0.05, 0.15])])
@pytest.mark.parametrize("eot", [1, 10])
def test_a_noisy_linear_model_matches_its_expected_accuracy(threat, radii, eot):
    result = jostle.evaluate(NOISY, CASE.x, CASE.y, threat, radii, attack=jostle.PGD(10, 2), eot=eot)
    assert result.clean_accuracy == pytest.approx(exact_chance(threat, 0).mean(), abs=0.012)
    for eps in radii:
        chance = exact_chance(threat, eps)
        assert result.robust_accuracy(eps) == pytest.approx(chance.mean(), abs=0.012)
        assert result.robust(eps)[chance > 0.62].all()
        assert not result.robust(eps)[chance < 0.38].any()
    assert recheck(result, NOISY) == []


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["auto", jostle.AutoAttack("rand")], ids=["auto", "rand"])
def test_ensembles_match_the_expected_accuracy_too(attack):
    result = jostle.evaluate(NOISY, CASE.x, CASE.y, jostle.Linf(), 0.04, attack=attack, eot=5)
    assert result.robust_accuracy() == pytest.approx(exact_chance(jostle.Linf(), 0.04).mean(), abs=0.012)


@pytest.mark.parametrize("attack", ["fab", "fmn", "autoattack"])
def test_attacks_that_need_a_boundary_are_refused(attack):
    with pytest.raises(jostle.InputError, match=r"; use .*auto"):
        jostle.evaluate(NOISY, CASE.x, CASE.y, jostle.Linf(), 0.04, attack=attack)


@pytest.mark.slow
def test_missing_the_target_earns_nothing_where_the_model_is_wrong_anyway():
    model = jostle.Classifier(
        lambda _, x, key: x[:, :3] + np.array([9, 0, 0]) + jax.random.normal(key, (3,)), stochastic=True
    )
    with pytest.warns(jostle.EvaluationWarning, match="clean accuracy"):
        result = jostle.evaluate(model, CASE.x, np.ones(60), jostle.Linf(), 0.01, attack="fgsm", target=2)
    assert result.robust_accuracy() == result.clean_accuracy == 0
    assert set(result.status()) == {"misclassified"}


def test_lucky_draws_break_nothing():
    result = jostle.evaluate(NOISY, CASE.x, CASE.y, jostle.Linf(), 1e-3, attack=jostle.PGD(50, 5), eot=1)
    likely = exact_chance(jostle.Linf(), 1e-3) > 0.65
    assert likely.sum() > 30
    assert result.robust()[likely].all()


@pytest.mark.slow
def test_averaging_finds_a_gradient_that_single_draws_hide():
    # The noise leaves the clean answer alone, but swamps every single gradient.
    def apply(params, x, key):
        noise = 12 * jax.random.normal(key, params[0].shape)
        return affine(params, x) + (x - jax.lax.stop_gradient(x)) @ noise

    model, threat = jostle.Classifier(apply, CASE.params, stochastic=True), jostle.Linf()
    eps = CASE.radii(threat)[1]
    one, many = (
        jostle.evaluate(model, CASE.x, CASE.y, threat, eps, attack=jostle.FGSM(), eot=eot)
        for eot in (1, 30_000)
    )
    assert one.robust_accuracy() > 0.7
    assert many.robust_accuracy() == pytest.approx(CASE.robust(threat, eps).mean(), abs=0.02)
    assert many.cost.backwards - many.cost.idle // 2 == 30_000 * 2 * len(CASE.x)


@pytest.mark.slow
def test_draws_do_not_depend_on_the_lane():
    results = [
        jostle.evaluate(
            NOISY,
            CASE.x,
            CASE.y,
            jostle.Linf(),
            0.03,
            attack=jostle.PGD(3, 2),
            eot=2,
            draws=50,
            batch_size=lanes,
        )
        for lanes in (7, None)
    ]
    np.testing.assert_array_equal(*(result.verdicts.robust_probability for result in results))
