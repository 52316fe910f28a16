import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jostle
from jostle.engine.threats import BALLS

every_norm = pytest.mark.parametrize("norm", BALLS.values())


def solved_projection(order, x, point, eps):
    """The nearest point by a general solver, over the sizes of the moves towards `point`."""
    wanted = np.abs(point - x).astype(np.float64)
    room = np.minimum(np.where(point > x, 1 - x, x), eps)
    ball = [] if order == np.inf else [{"type": "ineq", "fun": lambda size: eps**order - np.sum(size**order)}]
    found = scipy.optimize.minimize(
        lambda size: np.sum((size - wanted) ** 2),
        np.zeros_like(wanted),
        jac=lambda size: 2 * (size - wanted),
        bounds=[(0, side) for side in room],
        constraints=ball,
        method="SLSQP",
        tol=1e-13,
    )
    return x + np.sign(point - x) * found.x


@every_norm
@pytest.mark.parametrize("place", ["inside", "corner", "near the faces"])
def test_projection_equals_a_solver(norm, place):
    random, project = np.random.default_rng(0), jax.jit(norm().project)
    for _ in range(10):
        draws = {
            "inside": random.uniform(size=8),
            "corner": random.integers(2, size=8),
            "near the faces": random.beta(0.3, 0.3, 8),
        }
        x = draws[place].astype(np.float32)
        point, eps = (x + random.normal(0, 0.5, 8)).astype(np.float32), random.uniform(0.1, 0.9)
        np.testing.assert_allclose(
            project(x, point, eps), solved_projection(norm.order, x, point, eps), atol=2e-5
        )


def test_jit_tells_the_norms_apart():
    structures = [jax.tree.structure(norm()) for norm in BALLS.values()]
    assert [structures.count(structure) for structure in structures] == [1] * len(structures)


@pytest.mark.parametrize(
    ("threat", "expected"), [(jostle.L2(), [0.1, 0.483232, -0.080539]), (jostle.L1(), [0.1, 0.4, 0])]
)
def test_projection_spends_the_budget_that_clipping_would_waste(threat, expected):
    x = jnp.array([0.9, 0.5, 0.2])
    delta = threat.project(x, x + jnp.array([0.8, 0.6, -0.1]), 0.5) - x
    np.testing.assert_allclose(delta, expected, atol=1e-5)


@every_norm
@pytest.mark.parametrize("gain", [0.3, -1.0, 50.0])
def test_the_shortest_move_to_a_plane_equals_a_solver(norm, gain):
    random = np.random.default_rng(0)
    x, start = random.uniform(size=(2, 8)).astype(np.float32)
    w = np.append(random.normal(size=7), 0).astype(np.float32)
    move = np.asarray(norm().shortest_move(x, start, w, jnp.float32(gain)))
    room = np.where(w * gain > 0, 1 - start, start) * (w != 0)
    reachable = min(abs(gain), np.abs(w) @ room * (1 - 1e-6))
    assert np.all((start + move >= -1e-7) & (start + move <= 1 + 1e-7))
    assert w @ move == pytest.approx(np.sign(gain) * reachable, rel=1e-4)
    # The last variable is the norm.
    sizes_fit = (
        (lambda v: v[-1] - v[:-1])
        if norm is jostle.Linf
        else (lambda v: v[-1] - np.linalg.norm(v[:-1], norm.order))
    )
    solved = scipy.optimize.minimize(
        lambda v: v[-1],
        np.append(room, 8.0),
        bounds=[(0, side) for side in (*room, 8)],
        constraints=[
            {"type": "ineq", "fun": sizes_fit},
            {"type": "ineq", "fun": lambda v: np.abs(w) @ v[:-1] - reachable},
        ],
        method="SLSQP",
        tol=1e-10,
    )
    assert np.linalg.norm(move, norm.order) == pytest.approx(solved.fun, rel=1e-3)


@every_norm
def test_a_point_inside_stays(norm):
    x = jnp.full((3, 2), 0.5)
    np.testing.assert_allclose(norm().project(x, x + 0.01, 0.4), x + 0.01, atol=1e-6)


@every_norm
@pytest.mark.parametrize(("size", "eps"), [(1, 8 / 255), (1, 1e-6), (1e4, 0.5)])
def test_projection_is_inside_the_ball_in_float64(norm, size, eps):
    random, eps = np.random.default_rng(0), np.float32(eps)
    x = random.uniform(0, size, (50, 3072)).astype(np.float32)
    far = x + random.normal(size=x.shape).astype(np.float32)
    projected = np.asarray(jax.vmap(norm((0, size)).project, (0, 0, None))(x, far, eps), np.float64)
    assert np.linalg.norm(projected - x, norm.order, axis=1).max() <= eps


@every_norm
@pytest.mark.parametrize("where", [0.0, 0.5])
def test_random_starts_fill_the_ball(norm, where):
    x, eps, keys = jnp.full(3, where), 0.25, jax.random.split(jax.random.key(0), 4000)
    points = np.asarray(jax.vmap(lambda key: norm().sample(key, x, eps))(keys))
    radii = np.linalg.norm(points - where, norm.order, axis=1) / eps
    assert points.min() >= 0
    assert 0.99 < radii.max() <= 1
    if where or norm is not jostle.Linf:
        assert np.mean(radii < 0.5 ** (1 / 3)) == pytest.approx(0.5, abs=0.03)


@every_norm
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_a_step_has_full_length_whatever_the_size_of_the_gradient(norm, size):
    direction = norm().steepest(jnp.array([3.0, -4.0, 0.0]) * size)
    assert np.linalg.norm(direction, np.inf if norm is jostle.L1 else norm.order) == pytest.approx(1)
    assert not np.any(norm().steepest(jnp.zeros(3)))


@pytest.mark.parametrize(
    ("threat", "complaint"),
    [
        (jostle.Linf((1, 0)), "lower bound"),
        (jostle.Linf((0, np.nan)), "lower bound"),
        (jostle.Linf(1), "pair"),
        (jostle.L2((np.zeros(5), 1)), "broadcast"),
        (jostle.L2(mask=np.zeros(4)), "at least one feature"),
        (jostle.L2(mask=np.full(4, 0.5)), "only 0 and 1"),
    ],
)
def test_bad_limits_are_refused(threat, complaint):
    with pytest.raises(jostle.InputError, match=complaint):
        threat.bind((4,))
