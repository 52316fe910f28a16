import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jostle
from support import affine, linear

KEY = jax.random.key(0)


@pytest.mark.parametrize(("threat", "steps"), [(jostle.Linf(), 3), (jostle.L2(), 60)])
@pytest.mark.usefixtures("exact_matmuls")
def test_it_reaches_the_worst_point_of_a_binary_linear_model(threat, steps):
    case, eps = linear(classes=2), np.linspace(0, 0.1, 60, dtype=np.float32)
    towards = (case.w[:, 1] - case.w[:, 0]) * np.where(case.y, -1, 1)[:, None]
    worst = np.sign(towards) if threat.name == "Linf" else towards / np.linalg.norm(towards, axis=1)[:, None]

    @jax.jit
    def attack(params, x, y, eps, key):
        return jostle.perturb(
            lambda x: affine(params, x), x, y, threat, eps, key, steps=steps, step_fraction=1
        )

    x_adv = attack(case.params, case.x, case.y, eps, KEY)
    assert_allclose(x_adv, case.x + eps[:, None] * worst, atol=1e-5)
    assert np.all(np.linalg.norm(np.asarray(x_adv, np.float64) - case.x, threat.order, axis=1) <= eps)


@pytest.mark.slow
def test_no_gradient_flows_through_the_attack():
    case = linear()

    def attacked(params):
        return jostle.perturb(lambda x: affine(params, x), case.x, case.y, jostle.L2(), 0.1, KEY, steps=2)

    def loss(params, x):
        return jnp.sum(affine(params, x) ** 2)

    through = jax.grad(lambda params: loss(params, attacked(params)))(case.params)
    assert_allclose(through[0], jax.grad(loss)(case.params, attacked(case.params))[0], rtol=1e-4, atol=1e-4)


def test_a_loss_of_ones_own_gets_the_aux_and_any_labels():
    x = np.full((3, 2), 0.5, np.float32)
    x_adv = jostle.perturb(
        lambda x: (x, {"sum": x.sum(axis=1)}),
        x,
        np.array([1.0, -1.0, 1.0]),
        jostle.Linf(mask=[1, 0]),
        0.25,
        jax.random.PRNGKey(0),
        steps=1,
        loss=lambda logits, aux, sign: sign * aux["sum"],
        random_start=False,
    )
    assert_allclose(x_adv[:, 0], [0.75, 0.25, 0.75], atol=1e-6)
    assert_array_equal(x_adv[:, 1], 0.5)


def test_half_precision_inputs_lose_no_steps_and_an_unused_aux_may_be_anything():
    case = linear(classes=2)
    x, options = jnp.asarray(case.x, jnp.bfloat16), {"steps": 20, "step_fraction": 0.1, "random_start": False}
    x_adv = jostle.perturb(
        lambda x: (affine(case.params, x), {"mean": x[0]}), x, case.y, jostle.Linf(), 0.004, KEY, **options
    )
    assert_allclose(np.abs(x_adv - x), 0.004, rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros((60, 12), np.uint8)}, "divide uint8 by 255"),
        ({"x": np.full((60, 12), -2.0)}, "outside the threat's bounds"),
        ({"y": np.zeros((60, 4), int)}, "a class number for each"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"threat": jostle.L0()}, "must be jostle.Linf"),
        ({"key": 0}, "key must be a JAX key"),
        ({"y": [4] * 60}, "from 0 to 3"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    case = linear()
    arguments = {"x": case.x, "y": case.y, "threat": jostle.Linf(), "eps": 0.1, "key": KEY} | changes
    with pytest.raises(jostle.InputError, match=message):
        jostle.perturb(case.model, **arguments)
