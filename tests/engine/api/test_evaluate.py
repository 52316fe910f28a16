"""Inputs and models as users really have them, good and bad."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jostle
from support import Linear, affine, assert_breaks_hold, linear

CASE, LINF = linear(), jostle.Linf()
EPS = CASE.radii(LINF)[1]
EXACT = CASE.robust(LINF, EPS)


def run(model=CASE.model, x=CASE.x, y=CASE.y, threat=LINF, eps=EPS, **options):
    return jostle.evaluate(model, x, y, threat, eps, **options)


def checks(result):
    return {finding.check for finding in result.findings}


def test_figures_follow_from_the_verdicts():
    y = np.where(np.arange(60) < 10, (CASE.y + 1) % 4, CASE.y)
    result = run(y=y)
    survivors = EXACT[10:].sum()
    assert result.status()[:10].tolist() == ["misclassified"] * 10
    assert result.clean_accuracy == 50 / 60
    assert result.robust_accuracy() == survivors / 60
    assert result.success_rate() == (50 - survivors) / 50
    assert result.trusted
    assert not result.findings


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"x": (CASE.x - 0.5) / 0.1}, r"ranges from -1\.9.* to 1\.9.*normalisation inside the model"),
        ({"x": np.where(CASE.x < 0.31, -0.01, CASE.x)}, "ranges from -0.01"),
        ({"x": np.where(CASE.x < 0.31, np.nan, CASE.x)}, "NaN"),
        ({"x": CASE.x[:0], "y": []}, "at least one example"),
        ({"x": CASE.x[:, :5]}, r"fails on examples of shape \(5,\)"),
        ({"x": CASE.x.astype(str)}, "real numbers"),
        ({"x": np.full((60, 12), 3, np.uint8)}, "look like counts or flags"),
        ({"x": np.full((60, 12), 200, np.uint8), "threat": jostle.Linf(None)}, "look like counts or flags"),
        ({"x": np.zeros((60, 12), np.uint8), "threat": jostle.Linf((0, 255))}, "uint8"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": -0.1}, "not negative"),
        ({"eps": [0.1, np.nan]}, "finite"),
        ({"eps": "8/0"}, "fraction"),
        ({"eps": []}, "1 to 1000 values"),
        ({"y": CASE.y + 1}, "run from 1 to 4, but the model's classes are 0 to 3"),
        ({"y": CASE.y - 1}, "run from -1"),
        ({"y": CASE.y + 0.5}, "whole numbers"),
        ({"y": CASE.y[:-1]}, "60 examples"),
        ({"y": np.full((60, 4), 0.25)}, "one-hot"),
        ({"target": CASE.y}, "true label"),
        ({"target": 9}, "targets run from 9"),
        ({"attack": "cw"}, "attack must be one of"),
        ({"attack": []}, "empty"),
        ({"batch_size": 0}, "batch_size"),
        ({"precision": "int8"}, "precision"),
        ({"threat": "linf"}, "threat must be"),
        ({"model": affine}, "jostle.Classifier"),
        ({"model": CASE.wrapped(lambda z: {"boxes": z, "labels": z})}, "must return logits"),
        ({"model": CASE.wrapped(lambda z: z - z.mean(axis=0))}, "rest of its batch"),
        ({"model": CASE.wrapped(lambda z: jax.nn.sigmoid(z[:, 0])), "y": CASE.y % 2}, "before the sigmoid"),
    ],
)
def test_bad_input_gets_one_line(changes, complaint):
    with pytest.raises(jostle.InputError, match=complaint) as caught:
        run(**changes)
    assert "\n" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"y": np.eye(4)[CASE.y]},
        {"y": CASE.y[:, None]},
        {"y": CASE.y.astype(np.float32)},
        {"y": CASE.y.tolist(), "x": CASE.x.tolist()},
        {"x": jnp.asarray(CASE.x), "y": jnp.asarray(CASE.y)},
        {"x": CASE.x.astype(np.float64)},
        {"eps": np.array([EPS, EPS])},
        {"eps": f"{EPS * 255}/255"},
        {"batch_size": 59},
        {"model": CASE.wrapped(jax.nn.softmax)},
        {"model": CASE.wrapped(jax.nn.log_softmax)},
        {"model": CASE.wrapped(lambda z: z * 1e-6)},
        {"model": CASE.wrapped(lambda z: jnp.pad(z, ((0, 0), (0, 1)), constant_values=-jnp.inf))},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_forms_give_the_same_verdicts(changes):
    np.testing.assert_array_equal(run(**changes).robust(), EXACT)


@pytest.mark.parametrize("change", [lambda z: z * 1000, lambda z: z + 1e4])
@pytest.mark.parametrize("attack", ["auto", "pgd"])
def test_scaled_or_shifted_logits_give_the_same_verdicts_and_a_finding(change, attack):
    with pytest.warns(jostle.EvaluationWarning):
        result = run(CASE.wrapped(change), attack=attack)
    np.testing.assert_array_equal(result.robust(), EXACT)
    assert checks(result) == {"logit_scale"}


def test_eps_zero_returns_the_inputs_and_spends_no_gradient():
    result = run(eps=0)
    np.testing.assert_array_equal(result.adversarial(0), CASE.x)
    assert result.robust_accuracy(0) == 1
    assert result.cost.backwards == 0


def test_close_radii_stay_distinct():
    result = run(eps=["8/255", 0.031])
    assert result.eps == (0.031, 8 / 255)
    assert (result.level(0.031), result.level("8/255"), result.level(np.float32(8 / 255))) == (0, 1, 1)
    with pytest.raises(jostle.InputError, match=r"0\.031, 8/255"):
        result.robust(0.03)


def test_a_pixel_just_outside_the_bounds_is_accepted():
    x = CASE.x.copy()
    x[:, 0] = -3e-8
    assert run(x=x, y=np.argmax(CASE.model(x), axis=1)).adversarial().min() == 0


def test_uint8_breaks_hold_against_exact_pixel_values():
    x = np.round(CASE.x * 255).astype(np.uint8)
    y = np.argmax(CASE.model(x), axis=1)
    assert_breaks_hold(run(x=x, y=y, eps=8 / 255), CASE.model, x, y)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"y": (CASE.y + 1) % 4}, "no better than chance"),
        ({"model": dataclasses.replace(CASE.model, clean_accuracy=0.6)}, "saved with the model is 60.0%"),
    ],
)
def test_a_wrong_clean_accuracy_is_reported_before_the_attack(changes, complaint):
    ticks = []
    with pytest.warns(jostle.EvaluationWarning, match=complaint) as caught:
        result = run(**changes, progress=lambda _: ticks.append(len(caught)))
    assert all(ticks)
    assert checks(result) == {"clean_accuracy"}


@pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
def test_all_labels_wrong():
    result = run(y=(CASE.y + 1) % 4)
    assert (result.robust_accuracy(), result.success_rate(), result.cost.backwards) == (0, 0, 0)


def test_one_example():
    assert run(x=CASE.x[:1], y=CASE.y[:1]).robust().tolist() == EXACT[:1].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_means_two_classes(shape):
    case = linear(classes=2)
    model = case.wrapped(lambda z: (z[:, 1] - z[:, 0]).reshape(shape))
    np.testing.assert_array_equal(run(model, case.x, case.y).robust(), case.robust(LINF, EPS))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 100), (8, 64, 1), (2, 3, 2, 2)])
def test_inputs_of_any_rank(shape):
    case = Linear(shape=shape, examples=20)
    eps = case.radii(LINF)[1]
    np.testing.assert_array_equal(run(case.model, case.x, case.y, eps=eps).robust(), case.robust(LINF, eps))


@pytest.mark.slow
def test_a_thousand_classes():
    case = Linear(classes=1000, examples=12)
    eps = case.radii(LINF)[1]
    np.testing.assert_array_equal(run(case.model, case.x, case.y, eps=eps).robust(), case.robust(LINF, eps))


@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False])
def test_channels_first_data_is_transposed(declared):
    case = linear(shape=(4, 5, 3))
    eps = case.radii(LINF)[1]
    model = jostle.Classifier(
        lambda p, x: affine(p, x @ jnp.eye(3)), case.params, input_shape=(4, 5, 3) if declared else None
    )
    result = run(model, case.x.transpose(0, 3, 1, 2), case.y, eps=eps)
    np.testing.assert_array_equal(result.robust(), case.robust(LINF, eps))
    assert checks(result) == {"layout"}
    with pytest.raises(jostle.InputError, match=r"\(5, 3, 4\)"):
        run(model, case.x.transpose(0, 2, 3, 1), case.y)


@pytest.mark.slow
@pytest.mark.parametrize("norm", [jostle.Linf, jostle.L2])
def test_masked_features_keep_their_bits(norm):
    mask = np.arange(12) % 3 > 0
    distances = CASE.distances(norm(), mask).min(axis=1)
    eps = float(np.median(distances))
    result = run(threat=norm(mask=mask), eps=eps)
    assert result.adversarial()[:, ~mask].tobytes() == CASE.x[:, ~mask].tobytes()
    np.testing.assert_array_equal(result.robust(), distances > eps)


@pytest.mark.slow
def test_per_feature_bounds_match_their_closed_form():
    case = linear(classes=2)
    lower, upper = case.x.min(axis=0), case.x.max(axis=0)
    pull = (case.w[:, 1] - case.w[:, 0]) * (1 - 2 * case.y[:, None])
    worst = np.clip(case.x + 0.05 * np.sign(pull), lower, upper)
    result = run(case.model, case.x, case.y, jostle.Linf((lower, upper)), 0.05)
    np.testing.assert_array_equal(result.robust(), affine(case.params, worst).argmax(axis=1) == case.y)
    assert_breaks_hold(result, case.model, case.x, case.y)


@pytest.mark.slow
def test_signed_inputs_with_no_bounds():
    model = jostle.Classifier(lambda p, x: affine(p, x / 100 + 0.5), CASE.params)
    result = run(model, (CASE.x - 0.5) * 100, threat=jostle.Linf(bounds=None), eps=100 * EPS)
    np.testing.assert_array_equal(result.robust(), EXACT)


def test_two_attacks_that_break_disjoint_halves_leave_nothing():
    model = jostle.Classifier(lambda _, x: (jnp.abs(x[:, 0] - 0.5) - 0.25, x[:, 0]))
    x, y = np.array([[0.3], [0.7]] * 5), np.zeros(10, int)
    up, down = (
        jostle.PGD(5, 1, random_start=False, loss=lambda z, aux, y, s=sign: s * aux) for sign in (1, -1)
    )
    accuracies = [
        run(model, x, y, eps=0.1, attack=attack).robust_accuracy() for attack in (up, down, [up, down])
    ]
    assert accuracies == [0.5, 0.5, 0]


@pytest.mark.slow
def test_data_is_read_in_pieces_from_a_memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr("jostle.engine.core.data.CHUNK_BYTES", 4 * 12 * 16)
    np.save(tmp_path / "x.npy", CASE.x)
    sizes = []

    class Watched:
        array = np.load(tmp_path / "x.npy", mmap_mode="r")
        shape, dtype = array.shape, array.dtype

        def __getitem__(self, index):
            sizes.append(len(index))
            return self.array[index]

    np.testing.assert_array_equal(run(x=Watched(), batch_size=4).robust(), EXACT)
    assert max(sizes) <= 16


@pytest.mark.slow
def test_nan_gradients_are_zeroed_and_counted():
    model = jostle.Classifier(lambda p, x: affine(p, x[:, 1:]) + 0 * jnp.sqrt(x[:, :1]), CASE.params)
    with pytest.warns(jostle.EvaluationWarning, match="gradient entries"):
        result = run(model, np.pad(CASE.x, ((0, 0), (1, 0))))
    np.testing.assert_array_equal(result.robust(), EXACT)


def test_an_infinite_gradient_still_moves_its_feature():
    model = jostle.Classifier(lambda _, x: jnp.sqrt(x[:, 0]) - 0.2)
    with pytest.warns(jostle.EvaluationWarning, match="gradient entries"):
        assert run(model, np.zeros((1, 2)), [0], jostle.L2(), 0.1, attack=jostle.FGSM()).status() == [
            "broken"
        ]


@pytest.mark.slow
def test_a_nan_output_is_neither_robust_nor_a_break():
    model = jostle.Classifier(lambda _, x: -jnp.sqrt(x[:, 0] - 0.4) - 1)
    with pytest.warns(jostle.EvaluationWarning):
        result = run(model, np.array([[0.3], [0.45], [0.9]]), [0, 0, 0], eps=0.1)
    assert result.status().tolist() == ["inconclusive", "inconclusive", "survived"]
    assert result.robust_accuracy() == 1 / 3
    assert not result.trusted


def test_dead_gradients_never_count_as_survival():
    model = jostle.Classifier(lambda p, x: affine(p, jnp.round(x * 255) / 255), CASE.params)
    with pytest.warns(jostle.EvaluationWarning, match="every gradient was zero"):
        result = run(model, attack="pgd")
    assert result.robust_accuracy() == 0
    assert "inconclusive" in result.status()
    assert not result.trusted


@pytest.mark.slow
def test_an_nnx_module_is_put_in_inference_mode_on_a_copy():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        nnx.Linear(12, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    model = jostle.Classifier.from_flax(module)
    np.testing.assert_allclose(model(CASE.x), module.layers[0](CASE.x), atol=1e-4)
    assert not module.layers[1].use_running_average
    y = np.argmax(model(CASE.x), axis=1)
    assert_breaks_hold(run(model, y=y, attack=jostle.FGSM()), model, CASE.x, y)


@pytest.mark.usefixtures("exact_matmuls")
def test_a_linen_module_is_called_in_inference_mode_or_refused():
    class Switchable(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            return linen.BatchNorm(use_running_average=not train)(linen.Dense(4)(x))

    module = Switchable()
    variables = module.init(jax.random.key(0), CASE.x)
    expected = module.apply(variables, CASE.x, train=False)
    for model in (
        jostle.Classifier.from_flax(module, variables),
        jostle.Classifier.from_flax(module.bind(variables)),
    ):
        np.testing.assert_allclose(model(CASE.x), expected, atol=1e-6)
    assert run(model, y=np.argmax(expected, axis=1), attack=jostle.FGSM()).clean_accuracy == 1

    stuck = linen.Sequential([linen.Dense(4), linen.BatchNorm(use_running_average=False)])
    with pytest.raises(jostle.InputError, match="use_running_average=True"):
        run(jostle.Classifier.from_flax(stuck, stuck.init(jax.random.key(0), CASE.x)))


def test_different_subsets_have_different_fingerprints():
    part = functools.partial(run, attack=jostle.FGSM())
    prints = [
        part(x=CASE.x[s], y=CASE.y[s]).settings["data"]["fingerprint"]
        for s in (slice(30), slice(30, 60), slice(30))
    ]
    assert prints[0] == prints[2] != prints[1]
