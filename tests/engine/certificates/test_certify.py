import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from jax import lax
from numpy.testing import assert_array_equal

import jostle
from jostle.engine.certificates import network, prover
from jostle.engine.certificates.certificate import contradictions
from support import affine, images_for, linear, published, reference


def dense(p, x):
    hidden = jax.nn.relu(x.reshape(len(x), -1) @ p["first"] - 0.3)
    hidden = hidden - jnp.maximum(step := hidden @ p["square"], 0.1 * step)
    return jnp.clip(hidden @ p["square"].T, -1, 1) @ p["last"] + jnp.abs(hidden[:, :3]) / -4


def convolutional(p, x):
    x = jax.nn.relu(
        lax.conv_general_dilated(
            (x - 0.5) / 0.3, p["kernel"], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
    )
    pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    features = jnp.concatenate([pooled.mean(axis=(1, 2)), -lax.stop_gradient(x).max(axis=(1, 2))], axis=1)
    return jostle.bpda(jax.nn.relu)(features @ p["square"]) @ p["last"]


def random_network(apply, seed):
    random = np.random.default_rng(seed)
    shapes = {"first": (9, 8), "square": (8, 8), "last": (8, 3), "kernel": (2, 2, 1, 4)}
    params = {name: random.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
    model, x = (
        jostle.Classifier(apply, params),
        np.clip(random.uniform(-0.2, 1.2, (40, 3, 3, 1)), 0, 1).astype("f"),
    )
    return model, x, np.argmax(model(x), axis=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jostle.EvaluationWarning")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("apply", [dense, convolutional])
def test_no_example_is_both_certified_and_broken(apply, seed):
    model, x, y = random_network(apply, seed)
    threat, radii = (jostle.Linf(), jostle.L2())[seed], np.geomspace(0.002, 0.5, 12)
    result = jostle.evaluate(model, x, y, threat, radii, attack=jostle.PGD(30, 10))
    loose, tight = (jostle.certify(model, x, y, threat, radii, method=method) for method in ("ibp", "crown"))
    for certificate in (loose, tight):
        assert np.all(certificate.radius < result.distances)
        certificate.check(result)
    assert np.all(loose.radius <= tight.radius)
    assert 0 < loose.radius.mean() < tight.radius.mean()
    assert tight.certified_accuracy(radii[0]) > 0.8
    assert np.isfinite(result.distances).any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("apply", [dense, convolutional])
def test_the_bound_on_the_margin_is_below_every_sampled_one_and_tight_for_a_small_ball(apply, seed):
    (model, x, y), random = random_network(apply, 10 + seed), np.random.default_rng(seed)
    bounds, threat = prover.Prover(network.read(model, (3, 3, 1))), jostle.Linf().bind((3, 3, 1))
    for example, eps in zip(range(12), [1e-4, 0.02, 0.1, 0.3] * 3, strict=True):
        points = np.clip(x[example] + eps * random.choice([-1, -0.3, 0.3, 1], (2000, 3, 3, 1)), 0, 1)
        logits = np.asarray(model(points))
        least = np.min(logits[:, y[example]] - np.delete(logits, y[example], axis=1).max(axis=1))
        bound = bounds.margin(x[example], y[example], threat, eps, crown=True)
        assert least - (0.05 if eps < 1e-3 else np.inf) < bound <= least


@pytest.mark.parametrize("method", ["ibp", "crown"])
@pytest.mark.parametrize("threat", [jostle.Linf(), jostle.L2(), jostle.L1(None)])
def test_bounds_are_exact_on_a_linear_model(threat, method):
    case = linear()
    certificate = jostle.certify(
        case.model, case.x, case.y, threat, radii := case.radii(threat), method=method
    )
    for eps in radii:
        assert_array_equal(certificate.certified(eps), case.robust(threat, eps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "last"),
    [
        (lambda h: jax.nn.relu(jnp.maximum(h, -1e9)), jax.nn.log_softmax),
        (lambda h: jnp.clip(jnp.clip(h, -jnp.inf, jnp.inf), 0, 1e7), jax.nn.softmax),
        (jax.nn.leaky_relu, lambda z: jnp.concatenate([z, jnp.full((len(z), 1), -jnp.inf)], axis=1)),
        (lambda h: jax.nn.hard_tanh(2 * h - 1), lambda z: z),
    ],
)
def test_large_limits_branches_integer_weights_and_a_softmax(hidden, last):
    random = np.random.default_rng(0)
    counts, second = (
        random.integers(-128, -100, (6, 8)).astype(np.int8),
        random.normal(size=(8, 3)).astype("f"),
    )
    counts[::2] = -1 - counts[::2]
    counts[1, :4] = -128

    def logits(x):
        return hidden((x - 0.5) @ counts / 100 + np.linspace(-1, 1, 8, dtype="f")) @ second

    model, x = jostle.Classifier(lambda _, x: last(logits(x))), random.random((30, 6), np.float32)
    y, radii = np.argmax(model(x), axis=1), np.geomspace(1e-3, 0.3, 8)
    corners = np.array(list(itertools.product([-1, 0, 1], repeat=6)), np.float32)
    for method in ("ibp", "crown"):
        radius = jostle.certify(model, x, y, jostle.Linf(), radii, method=method).radius
        points = np.clip(x[:, None] + radius[:, None, None] * corners, 0, 1).astype("f")
        assert np.all(np.argmax(logits(points), axis=2) == y[:, None])
        assert np.median(radius) > 0.01


@pytest.mark.slow
def test_an_imported_pytorch_network_is_certified():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(12, 8), torch.nn.ReLU6(), torch.nn.Linear(8, 8), torch.nn.LeakyReLU(0.2)]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3, bias=False), torch.nn.LogSoftmax(1)).eval()
    model, x = jostle.from_torch(net, input_shape=(12,)), linear().x[:20]
    subject = (model, x, np.argmax(model(x), axis=1), jostle.Linf(), [0.001, 0.03, 0.1, 0.3])
    certificate = jostle.certify(*subject)
    certificate.check(jostle.evaluate(*subject, attack="pgd"))
    assert certificate.certified_accuracy(0.001) > 0.8


def test_weights_inside_a_jitted_function_tell_models_apart(tmp_path):
    case = linear()
    first, second = (
        jostle.Classifier(jax.jit(lambda _, x, sign=sign: affine([sign * each for each in case.params], x)))
        for sign in (1, -1)
    )
    jostle.certify(first, case.x, case.y, jostle.Linf(), 0.01, out=tmp_path)
    with (
        pytest.raises(jostle.InputError, match=r"differs in model\.inner_weights"),
        pytest.warns(match="chance"),
    ):
        jostle.certify(second, case.x, case.y, jostle.Linf(), 0.01, out=tmp_path)


def test_a_subclass_that_narrows_the_search_does_not_narrow_the_certificate():
    class Brightening(jostle.Linf):
        def box(self, x):
            return x, super().box(x)[1]

    case = linear()
    narrowed, whole = (
        jostle.certify(case.model, case.x, case.y, ball(), 0.05) for ball in (Brightening, jostle.Linf)
    )
    assert 0 < whole.certified_accuracy() < 1
    assert_array_equal(narrowed.radius, whole.radius)


def test_the_box_and_the_mask_count_in_the_models_favour():
    model = jostle.Classifier(lambda _, x: x.sum(axis=1) - 0.5)
    x, y = np.array([[1.0, 0.0], [0.5, 0.5]], np.float32), np.ones(2)
    assert jostle.certify(model, x, y, jostle.Linf(), 0.4).certified().tolist() == [True, False]
    assert jostle.certify(model, x, y, jostle.L2(), 0.45).certified().tolist() == [True, False]
    assert jostle.certify(model, x, y, jostle.Linf(mask=[0, 1]), 0.4).certified().tolist() == [True, True]


@pytest.mark.slow
@pytest.mark.long
def test_most_of_the_exactly_robust_digits_are_certified_and_no_other():
    name = "mnist_wk17a_linf01.pth"
    x, y = (each[:500] for each in images_for(name))
    certified = np.flatnonzero(jostle.certify(published(name), x, y, jostle.Linf(), eps=0.1).certified(0.1))
    assert len(certified) >= 460
    assert set(certified.tolist()) <= set(reference("mnist_wk17a_first500_mip.json")["certified_robust"])


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (jnp.tanh, "tanh"),
        (lambda x: jax.nn.softmax(x) * jnp.arange(4), "exp"),
        (lambda x: x * x[:, ::-1], "mul by a value that depends on the input"),
        (lambda x: 1 / (x + 99), "div by a value"),
        (jostle.bpda(jnp.round), "round"),
        (lambda x: jnp.where(x > 1, x, 0), "gt, except in a continuous piecewise-linear function"),
        (lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), "convert_element_type to bfloat16"),
        (lambda x: lax.fori_loop(0, 2, lambda _, x: 2 * x, x), "scan"),
    ],
)
def test_an_operation_with_no_sound_rule_is_refused_by_name(step, name):
    case = linear()
    with pytest.raises(jostle.InputError, match=f"no sound rule for {name}"):
        jostle.certify(case.wrapped(step), case.x, case.y, jostle.Linf(), 0.01)


@pytest.mark.slow
def test_smoothing_radii_exceed_the_true_distance_no_more_often_than_alpha_allows():
    case, alpha = linear(classes=2, examples=1500), 0.1
    options = {"method": "smoothing", "sigma": 0.15, "samples": 300, "alpha": alpha}
    certificate = jostle.certify(case.model, case.x, case.y, jostle.L2(), 0.01, **options)
    true = case.distances(jostle.L2()).min(axis=1)
    wrong = (certificate.radius > true) | ((certificate.prediction != case.y) & ~certificate.abstained)
    assert (
        scipy.stats.binom.ppf(0.001, 1500, alpha / 3)
        < wrong.sum()
        < scipy.stats.binom.ppf(0.999, 1500, alpha)
    )
    assert np.median(true - certificate.radius) < 0.03
    assert certificate.abstained[true < 0.003].mean() > 0.6
    assert not certificate.abstained[true > 0.1].any()
    assert certificate.confidence == 0.9
    assert "smoothed classifier" in repr(certificate)
    part = jostle.certify(
        case.model, case.x[5:9], case.y[5:9], jostle.Linf(), 0.001, ids=np.arange(5, 9), **options
    )
    np.testing.assert_allclose(part.radius, certificate.radius[5:9] / 12**0.5)


def test_the_report_brackets_the_accuracy_and_a_contradiction_is_an_error(tmp_path):
    case, threat = linear(), jostle.Linf()
    subject = (case.model, case.x, case.y, threat, eps := case.radii(threat)[1])
    with pytest.raises(jostle.InputError, match="no radius above"):
        jostle.certify(*subject, method="smoothing", sigma=0.001, samples=100)
    certificate = jostle.certify(*subject, out=tmp_path)
    result = jostle.evaluate(*subject, attack="fgsm", out=tmp_path)
    jostle.certify(*subject, method="smoothing", sigma=0.2, samples=100, out=tmp_path)
    page, undecided = (tmp_path / "report.html").read_text(), certificate.undecided(result)
    assert_array_equal(undecided, result.robust() & ~case.robust(threat, eps))
    cells = (certificate.certified_accuracy(), undecided.mean(), undecided.sum(), result.robust_accuracy())
    assert "<td>{:.2%}</td><td>{:.2%} ({})</td><td>{:.2%}</td>".format(*cells) in page
    assert all(
        words in page
        for words in ("certified (lower bound)", "empirical (upper bound)", "smoothed classifier only")
    )

    path = tmp_path / "certificate-crown.safetensors"
    assert_array_equal(jostle.load_certificate(path).radius, certificate.radius)
    with pytest.raises(jostle.InputError, match="differs in eps"):
        jostle.certify(*subject[:4], eps / 2, out=tmp_path)
    dataclasses.replace(certificate, radius=np.full(60, eps)).save(path)
    with pytest.raises(jostle.ContradictionError, match="both certified and broken"):
        jostle.certify(*subject, out=tmp_path)
    with pytest.raises(jostle.ContradictionError), pytest.warns(match="already holds"):
        jostle.evaluate(*subject, attack="fgsm", out=tmp_path)
    assert "ERROR" in (tmp_path / "report.html").read_text()
    path.rename(tmp_path / "certificate-ibp.safetensors")
    path.write_bytes(b"damaged")
    assert len(contradictions(result, tmp_path)) == 1
    other = jostle.Classifier(affine, (case.w * 2, case.params[1] * 2))
    with pytest.raises(jostle.InputError, match="differ in their model"):
        certificate.check(jostle.evaluate(other, *subject[1:4], 0))
