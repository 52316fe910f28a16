import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal

import jostle
from jostle.engine.core.data import Inputs
from jostle.models.training import methods
from jostle.models.training.augment import augment
from jostle.models.training.autoencoder import Autoencoder
from jostle.models.training.recipe import Recipe

SPHERE, KEY = jostle.Hemisphere(40, 4), jax.random.key(0)


def exact_component(x, delta):
    frame, points = SPHERE.embedding, x @ SPHERE.embedding
    within = delta @ frame
    return np.linalg.norm(within - points * np.sum(points * within, axis=1, keepdims=True), axis=1)


def batch_for(method, **settings):
    (x, y), model = (each[:32] for each in SPHERE.examples()), SPHERE.linear_model()
    recipe, threat = Recipe(method, 0.03, steps=2, **settings), jostle.Linf(None)
    return x, y, methods.prepare(recipe, model, x, y, threat, 0.03, KEY, SPHERE.tangents())


def test_the_exact_component_is_that_of_the_projector():
    x, delta = SPHERE.examples()[0][:50], np.random.default_rng(0).normal(size=(50, 40)).astype(np.float32)
    assert_allclose(SPHERE.tangents().component(x, delta), exact_component(x, delta), rtol=1e-3)


@pytest.mark.slow
def test_estimated_tangent_spaces_lie_within_ten_degrees():
    tangents, explained = Autoencoder(2, 64, 1500).fit(Inputs(SPHERE.examples("train")[0], (40,)))
    x = SPHERE.examples()[0][:300]
    bases = [
        np.asarray(each.directions(x)) @ np.asarray(each.frame) for each in (tangents, SPHERE.tangents())
    ]
    pairs = zip(*bases, strict=True)
    angles = [np.degrees(scipy.linalg.subspace_angles(ours.T, exact.T).max()) for ours, exact in pairs]
    assert np.median(angles) < 10
    assert explained > 0.99


@pytest.mark.parametrize("reverse", [False, True])
def test_tart_perturbs_the_more_tangential_half_and_its_reverse_the_other(reverse):
    (x, _, plain), (_, _, chosen) = batch_for("pgd"), batch_for("reverse_tart" if reverse else "tart")
    component = exact_component(x, np.asarray(plain.x) - x)
    perturbed = (component >= np.median(component)) ^ reverse
    assert perturbed.sum() == 16
    assert_array_equal(chosen.x, np.where(perturbed[:, None], plain.x, x))
    assert_array_equal(chosen.weights, 1)


def test_the_rules_at_their_thresholds():
    values = jnp.arange(9.0)
    assert np.flatnonzero(methods.choose(values, "median", reverse=False)[0]).tolist() == [4, 5, 6, 7, 8]
    for reverse, expected in ((False, [6, 7, 8]), (True, [0, 1, 2])):
        attacked, kept = methods.choose(values, "quartile", reverse)
        assert np.flatnonzero(kept).tolist() == [0, 1, 2, 6, 7, 8]
        assert np.flatnonzero(attacked & kept).tolist() == expected


def test_the_loss_of_trades():
    (x, y, made), model = batch_for("trades"), SPHERE.linear_model()
    clean, near = (
        scipy.special.softmax(np.asarray(model(each), float), axis=1) for each in (x, made.neighbours)
    )
    divergence = scipy.stats.entropy(clean, near, axis=1)
    expected = np.mean(-np.log(clean[np.arange(32), y]) + 6 * divergence)
    assert methods.loss(Recipe("trades", 0.03), model, made, y) == pytest.approx(expected, rel=1e-4)
    assert 0.029 < np.abs(made.neighbours - x).max() <= 0.03
    assert divergence.min() > 1e-3


def test_fast_fgsm_takes_one_long_step_whatever_the_steps():
    assert Recipe("fgsm", 0.03, steps=7).attack == (1, 1.25)
    x, _, made = batch_for("fgsm")
    assert 0.25 * 0.03 - 1e-6 <= np.abs(made.x - x).min() < 0.02


def test_augmentation_shifts_and_mirrors():
    image = np.zeros((16, 16, 1), np.float32)
    image[8, 4] = 1
    _, rows, columns, _ = np.nonzero(np.asarray(augment("crop_flip", KEY, np.stack([image] * 200))))
    assert len(rows) == 200
    assert (set(rows), set(columns)) == (set(range(6, 11)), {*range(2, 7), *range(9, 14)})
