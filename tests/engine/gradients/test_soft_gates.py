import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import jostle
from jostle.engine.core.data import Inputs
from jostle.engine.gradients import soft_gates
from jostle.engine.gradients.activations import find_activations
from jostle.engine.optimise.freeze import freeze
from support import assert_breaks_hold, asset, images_for, linear, published

ACTIVATIONS = {
    "relu": nn.relu,
    "relu6": nn.relu6,
    "leaky": nn.leaky_relu,
    "by hand": lambda h: jnp.where(h > 0, h, 0),
    "clip": lambda h: jnp.clip(h, -0.5, 0.5),
    "abs": jnp.abs,
    "elu": nn.elu,
    "silu": nn.silu,
    "gelu": lambda h: nn.gelu(h, approximate=False),
    "softplus": nn.softplus,
    "tanh": jnp.tanh,
}
X = np.linspace(-2, 2, 18, dtype=np.float32).reshape(3, 6)


def soft_gradient(function, widths, jitter=0.0, seeds=(1, 2, 3)):
    """Returns the logits at `X` and the gradient of their sum, where every unit has a reach of 1."""
    model = jostle.Classifier(lambda _, x: function(x))
    units = soft_gates.measure_units(model, np.zeros((1, 2, 6), np.float32), 1.0, {})
    units = [each and each._replace(reach=each.reach + 1) for each in units]
    frozen, widths = freeze(model.trace(3, (6,)), platform="cpu"), jnp.array(widths)
    softness = soft_gates.Softness(widths, widths, jnp.full(3, jitter))
    wrap = soft_gates.soften(frozen.program, units, softness, jnp.ones(3), jnp.array(seeds) * 2654435)
    logits, pull = jax.vjp(lambda x: frozen.apply(frozen.weights, x, np.zeros((3, 2), "u4"), wrap).logits, X)
    return logits, pull(jnp.ones_like(logits))[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_values_are_exact_and_the_gradient_is_each_example_s_average_slope(name):
    function, widths = ACTIVATIONS[name], np.array([[1.5], [0.7], [0.0]], np.float32)
    logits, gradient = soft_gradient(function, widths[:, 0])
    np.testing.assert_array_equal(logits, function(X))
    average = (function(X + widths) - function(X - widths))[:2] / (2 * widths[:2])
    np.testing.assert_allclose(gradient[:2], average, atol=2e-3)
    np.testing.assert_allclose(gradient[2], jax.grad(lambda x: function(x).sum())(X)[2], atol=2e-3)


def test_the_batch_may_be_on_any_axis_of_its_own():
    expected = soft_gradient(nn.relu, [3.0, 1.0, 2.0])[1]
    np.testing.assert_array_equal(soft_gradient(lambda x: nn.relu(x.T).T, [3.0, 1.0, 2.0])[1], expected)
    stacked = soft_gradient(lambda x: nn.relu(jnp.stack([x, x])).mean(axis=0), [3.0, 1.0, 2.0])[1]
    np.testing.assert_array_equal(stacked, expected)
    in_checkpoint = soft_gradient(jax.checkpoint(nn.relu), [3.0, 1.0, 2.0])[1]
    np.testing.assert_array_equal(in_checkpoint, expected)
    merged = soft_gradient(lambda x: nn.relu(x.reshape(-1, 2)).reshape(x.shape), [3.0, 1.0, 2.0])[1]
    np.testing.assert_array_equal(merged, X > 0)


def test_a_width_of_zero_keeps_the_slope_of_a_sigmoid_at_zero():
    np.testing.assert_allclose(
        soft_gradient(lambda x: nn.sigmoid(x - jax.lax.stop_gradient(x)), [0.0] * 3)[1], 0.25, atol=1e-3
    )


def test_the_jitter_depends_on_the_example_s_own_seed():
    first, second = (soft_gradient(nn.relu, [4.0] * 3, 0.5, seeds)[1] for seeds in ((1, 2, 3), (1, 2, 4)))
    np.testing.assert_array_equal(first[:2], second[:2])
    assert np.all(first[2] != second[2])
    assert np.all(np.abs(first - soft_gradient(nn.relu, [4.0] * 3)[1]) <= 0.25)


@pytest.mark.parametrize(
    "function",
    [lambda x: 2 * x + 1, lambda x: 1.0 * (x > 0), jnp.round, jostle.bpda(jnp.abs), lambda x: x * x[:, ::-1]],
)
def test_other_operations_are_not_activations(function):
    program = jostle.Classifier(lambda _, x: function(x)).trace(3, (6,)).flat
    assert all(each.output not in program.jaxpr.outvars for each in find_activations(program.jaxpr))


def test_the_reach_follows_each_unit_s_weights():
    scales = np.array([1, 10, 100], np.float32)
    model = jostle.Classifier(lambda _, x: nn.relu(x @ np.diag(scales)))
    inputs = Inputs(np.full((1, 3), 0.5, np.float32), (3,))
    pairs = soft_gates.nearby_pairs(jostle.Linf().bind((3,)), inputs, 0.1)
    (units,) = soft_gates.measure_units(model, pairs, 0.1, {})
    np.testing.assert_allclose(units.reach[0], np.sqrt(scales**2 + np.mean(scales**2) / 10), rtol=1e-4)


@pytest.mark.slow
def test_soft_gates_reach_a_unit_that_is_off_at_every_random_start():
    # The one hidden unit comes on only near a corner of the ball, and then decides the class.
    signs = np.resize(np.float32([1, -1, -1]), (40, 1))
    model = jostle.Classifier(lambda _, x: 9 * nn.relu((x - 0.5) @ signs - 3.5) - 1)
    x, y = np.full((4, 40), 0.5), np.zeros(4)
    with pytest.warns(jostle.EvaluationWarning, match="every gradient was zero"):
        assert not jostle.evaluate(model, x, y, jostle.Linf(), 0.1, attack="pgd").success_rate()
    for attack in ("soft-pgd", "auto"):
        result = jostle.evaluate(model, x, y, jostle.Linf(), [0.09, 0.1], attack=attack)
        assert list(result.status(0.1)) == ["broken"] * 4
        assert result.robust(0.09).all()
        assert_breaks_hold(result, model, x, y)


@pytest.mark.slow
def test_a_stochastic_model_with_saturated_units_falls_to_its_closed_form():
    case, threat = linear(classes=2), jostle.Linf()
    eps, w = case.radii(threat)[1], np.diff(case.w, axis=1)

    def apply(_, x, key):
        return jnp.tanh(1e4 * (x - 0.5) @ w) + 0.01 * jax.random.normal(key, (len(x), 1))

    result = jostle.evaluate(jostle.Classifier(apply, stochastic=True), case.x, case.y, threat, eps)
    assert result.robust_accuracy() == pytest.approx(case.robust(threat, eps).mean(), abs=0.02)


@pytest.mark.parametrize("width", [-1, np.nan, "wide"])
def test_a_bad_width_is_refused(width):
    with pytest.raises(jostle.InputError, match="soft_gates"):
        jostle.PGD(soft_gates=width)


@pytest.mark.slow
def test_auto_breaks_examples_that_only_an_exact_solver_had_broken():
    case = json.loads(asset("hard", "known_breakable.json").read_text())[0]
    name = case["checkpoint"].removeprefix("checkpoints/")
    x, y = (array[case["breakable"]] for array in images_for(name))
    result = jostle.evaluate(published(name), x, y, jostle.Linf(), case["eps"], budget=0.25)
    assert np.sum(result.status() == "broken") >= 10
    assert_breaks_hold(result, published(name), x, y)
