"""Changes that leave every decision as it was must not raise robust accuracy by more than one example."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jostle
from support import bumpy, images_for, linear, published

pytestmark = pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")


def kept(logits):
    return jnp.arange(logits.shape[1]) < logits.shape[1] - 2


def without_last_two(logits):
    return logits[:, :-2]


CHANGES = {
    "scaled up": lambda z: 1e4 * z[:, :-2],
    "scaled down": lambda z: 1e-4 * z[:, :-2],
    "shifted": lambda z: z[:, :-2] + 300 + 10 * z[:, -1:],
    "masked with -inf": lambda z: jnp.where(kept(z), z, -jnp.inf),
    "masked with -1e9": lambda z: jnp.where(kept(z), z, -1e9),
    "masked by adding -1e4": lambda z: z - 1e4 * ~kept(z),
    "masked by adding the lowest float": lambda z: z + np.finfo("f").min * ~kept(z),
    "masked before a softmax": lambda z: jax.nn.softmax(100 * jnp.where(kept(z), z, -jnp.inf)),
    "masked after a softmax": lambda z: jax.nn.softmax(z) * kept(z),
    "sliced after a softmax": lambda z: jax.nn.softmax(z)[:, :-2],
    "softmax": lambda z: jax.nn.softmax(100 * z[:, :-2]),
    "duplicated": lambda z: jnp.tile(z[:, :-2], 2),
    "duplicated a little lower": lambda z: jnp.hstack([z[:, :-2], z[:, :-2] - 0.01]),
    "duplicated before a softmax": lambda z: jax.nn.softmax(jnp.tile(z[:, :-2], 2)),
    "duplicated after a softmax": lambda z: jnp.tile(jax.nn.softmax(100 * z[:, :-2]), 2),
    "reversed": lambda z: z[:, :-2][:, ::-1],
    "reversed after a softmax": lambda z: jax.nn.softmax(100 * z[:, :-2])[:, ::-1],
}
"""Each decides as `without_last_two` does, but for the numbers of the reversed classes."""


def followed_by(model, change):
    return jostle.Classifier(lambda params, x: change(model.apply(params, x)), model.params)


@functools.cache
def linear_case():
    """Six classes, of which the last two are nobody's label, with the exact survivors among the rest."""
    case = linear(classes=6, examples=120)
    rows, distances = case.y < 4, case.distances(jostle.Linf())[:, :4].min(axis=1)
    eps = float(np.sort(distances[rows])[rows.sum() // 2 :][:2].mean())
    assert np.sum((case.distances(jostle.Linf()).min(axis=1) <= eps) & (distances > eps) & rows) > 5
    return case.model, case.x[rows], case.y[rows], eps, distances[rows] > eps


ONE_OF_EACH_KIND = ("scaled up", "shifted", "masked with -1e9", "reversed", "softmax", "duplicated")


@pytest.mark.parametrize(
    "name",
    [name if name in ONE_OF_EACH_KIND else pytest.param(name, marks=pytest.mark.slow) for name in CHANGES],
)
def test_a_change_of_the_logits_leaves_the_closed_form(name):
    model, x, y, eps, exact = linear_case()
    labels = 3 - y if "reversed" in name else y
    result = jostle.evaluate(followed_by(model, CHANGES[name]), x, labels, jostle.Linf(), eps, budget=0.05)
    np.testing.assert_array_equal(result.robust(), exact)
    assert result.trusted
    assert {finding.check for finding in result.findings} <= {"probabilities", "logit_scale"}


@pytest.mark.parametrize("name", ["masked with -1e9", "masked after a softmax", "duplicated"])
def test_named_attacks_see_through_such_changes_too(name):
    model, x, y, eps, exact = linear_case()
    result = jostle.evaluate(followed_by(model, CHANGES[name]), x, y, jostle.Linf(), eps, attack="pgd")
    np.testing.assert_array_equal(result.robust(), exact)


@pytest.mark.slow
def test_a_last_step_that_changes_decisions_is_attacked_with_the_rest():
    case = linear(classes=4)
    model = case.wrapped(lambda z: jnp.where(jnp.arange(4) == 2, z - 0.4, z))
    same = jostle.Classifier(case.model.apply, (case.w, case.params[1] - 0.4 * (np.arange(4) == 2)))
    y = np.argmax(same(case.x), axis=1)
    ours, exact = (
        jostle.evaluate(each, case.x, y, jostle.Linf(), 0.03, attack=attack, budget=budget).robust()
        for each, attack, budget in ((model, "auto", 0.05), (same, "multitargeted", None))
    )
    np.testing.assert_array_equal(ours, exact)


PRIOR = np.array([0, 0, -3.0, -3.0], np.float32)
DECIDING = {
    "a bias after log_softmax": (lambda z: jax.nn.log_softmax(z) + PRIOR, lambda z: z + PRIOR),
    "a prior after a softmax": (lambda z: jax.nn.softmax(z) * np.exp(PRIOR), lambda z: z + PRIOR),
    "a class at 0": (lambda z: jnp.pad(z, ((0, 0), (0, 1))), lambda z: z @ np.eye(4, 5, dtype="f")),
}
"""Last steps that change decisions, each beside an affine step that decides alike."""


@pytest.mark.slow
@pytest.mark.parametrize("name", DECIDING)
def test_a_last_step_that_favours_or_adds_a_class_leaves_the_closed_form(name):
    step, affine_step = DECIDING[name]
    random = np.random.default_rng(1)
    w = (random.normal(size=(40, 4)) + 2 * random.normal(size=(40, 1))).astype("f")
    x, eps = random.uniform(0.2, 0.8, (150, 40)).astype("f"), 0.15
    logits = affine_step((x - 0.5) @ w)
    y, slopes = logits.argmax(axis=1), affine_step(w) - affine_step(0 * w)
    reach = eps * np.linalg.norm(slopes.T[y][:, :, None] - slopes, axis=1)
    exact = np.all(logits.max(axis=1, keepdims=True) - logits >= reach, axis=1)
    model = jostle.Classifier(lambda w, x: step((x - 0.5) @ w), w)
    np.testing.assert_array_equal(jostle.evaluate(model, x, y, jostle.L2(), eps, budget=0.05).robust(), exact)
    assert 0.1 < exact.mean() < 0.9


@pytest.mark.slow
def test_a_class_that_wins_where_the_softmax_is_unsure_is_targeted():
    # The label's probability is 1 / (1 + 9 exp(-z)), which falls to a half at z = log 9.
    def apply(_, x):
        z = jnp.pad(x.sum(axis=1, keepdims=True), ((0, 0), (0, 9))) @ jnp.eye(10)
        return jnp.pad(jax.nn.softmax(z), ((0, 0), (0, 1)), constant_values=0.5)

    x = np.linspace(0.06, 0.15, 12)[:, None] * np.ones(40)
    result = jostle.evaluate(jostle.Classifier(apply), x, np.zeros(12), jostle.L2(), 0.25, budget=0.05)
    np.testing.assert_array_equal(result.robust(), x.sum(axis=1) - 0.25 * np.sqrt(40) > np.log(9))
    assert any("through the last steps" in finding.message for finding in result.findings)


def test_a_copy_that_takes_the_lead_somewhere_still_counts():
    # On every clean input the second class only follows the first. It wins in a corner of the ball.
    def apply(_, x):
        return jnp.stack([x[:, 0], x[:, 0] + 5 * jax.nn.relu(x[:, 1] - 0.58), -x[:, 0]], axis=1)

    x = np.column_stack([np.linspace(0.3, 0.7, 20), np.full(20, 0.5)])
    result = jostle.evaluate(jostle.Classifier(apply), x, np.zeros(20), jostle.Linf(), 0.1, budget=0.05)
    assert not result.robust().any()


def survivors(model, x, y, eps, at=None, **options):
    return jostle.evaluate(model, x, y, jostle.Linf(), eps, **options).robust(at or eps)


@pytest.mark.slow
def test_easy_other_examples_and_other_radii_do_not_help_an_example_on_a_small_network():
    model, x, y = bumpy(1500)
    among_many = survivors(model, x, y, 0.11)
    assert 5 < among_many.sum() < 0.05 * len(x)
    assert survivors(model, x[among_many], y[among_many], 0.11).sum() >= among_many.sum() - 1
    curve = survivors(model, x, y, [0.1, 0.105, 0.11, 0.115, 0.13], 0.11)
    assert curve.sum() <= among_many.sum() + 1


@functools.cache
def digits():
    """A published checkpoint without its last two classes, at a radius that it was not trained for."""
    name = "mnist_wk17a_linf01.pth"
    x, y = (array[:200] for array in images_for(name))
    model, x, y = published(name), x[y < 8], y[y < 8]
    return model, x, y, survivors(followed_by(model, without_last_two), x, y, 0.17)


COMBINED = {
    "scaled, shifted and masked": lambda z: jnp.where(kept(z), 1e-4 * (z + 300 + 10 * z[:, -1:]), -jnp.inf),
    "reversed, a softmax and duplicated": lambda z: jnp.tile(jax.nn.softmax(100 * z[:, :-2])[:, ::-1], 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
@pytest.mark.long
def test_changes_of_the_logits_do_not_help_a_published_checkpoint(name):
    model, x, y, alone = digits()
    labels = 7 - y if "reversed" in name else y
    assert survivors(followed_by(model, COMBINED[name]), x, labels, 0.17).sum() <= alone.sum() + 1


@pytest.mark.slow
@pytest.mark.long
def test_other_examples_other_radii_and_layouts_do_not_help_a_published_checkpoint():
    model, x, y, left = digits()
    model = followed_by(model, without_last_two)
    assert 5 < left.sum() < 0.2 * len(x)
    assert survivors(model, x[left], y[left], 0.17).sum() >= left.sum() - 1
    assert survivors(model, x, y, [0.17, 0.19], 0.17).sum() <= left.sum() + 1
    # Another layout gives the very same search, so a short one shows it.
    usual, moved = (survivors(model, each, y, 0.17, budget=0.01) for each in (x, x.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(moved, usual)
