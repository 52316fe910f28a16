import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jostle
from jostle.engine.optimise.freeze import freeze
from support import images_for, published


@jax.default_matmul_precision("highest")
def assert_same_values_and_gradients(model, x, tolerance=1e-3, platform="cpu"):
    """Returns the text of the rewritten model's gradient."""
    frozen = freeze(model.trace(len(x), x.shape[1:]), platform=platform)

    def both(function):
        def total(x):
            logits = function(x)
            return jnp.sum(logits * jnp.cos(jnp.arange(logits.shape[1]))), logits

        return jax.jit(jax.grad(total, has_aux=True))

    tuned = both(lambda x: frozen.apply(frozen.weights, x, np.zeros((len(x), 2), np.uint32))[0])
    for ours, plain in zip(tuned(x), both(model)(x), strict=True):
        # A ReLU that sits within rounding of zero may switch, so compare as a whole.
        assert np.linalg.norm(ours - plain) <= tolerance * np.linalg.norm(plain)
    return tuned.lower(x).as_text()


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed):
    random = np.random.default_rng(seed)
    inputs, outputs = random.choice([1, 3, 16, 40], 2)
    kernel, strides, size = random.integers(1, 6, 2), random.integers(1, 4, 2), random.integers(7, 14, 2)
    padding = [tuple(pair) for pair in random.integers(-1, 4, (2, 2)).tolist()]
    layout = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("NHWC", "OHWI", "NCHW")][seed % 3]
    sizes = {"N": 3, "C": inputs, "H": size[0], "W": size[1]}
    x = random.normal(size=[sizes[axis] for axis in layout[0]]).astype(np.float32)
    sizes = {"I": inputs, "O": outputs, "H": kernel[0], "W": kernel[1]}
    weights = random.normal(size=[sizes[axis] for axis in layout[1]]).astype(np.float32)

    def apply(w, x):
        return lax.conv_general_dilated(
            x, 2 * w, strides.tolist(), padding, dimension_numbers=layout
        ).reshape(3, -1)

    model, platform = (
        jostle.Classifier(apply, weights),
        "gpu" if min(inputs, outputs) < 32 and seed % 2 else "cpu",
    )
    assert "stablehlo.reverse" not in assert_same_values_and_gradients(model, x, platform=platform)


@pytest.mark.parametrize(
    "options", [{"feature_group_count": 2}, {"kernel_dilation": 2}, {"input_dilation": 2}]
)
def test_other_convolutions_are_left_alone(options):
    conv = nnx.Conv(4, 4, (3, 3), padding=1, rngs=nnx.Rngs(0), **options)
    x = np.random.default_rng(0).normal(size=(2, 6, 6, 4)).astype(np.float32)
    assert_same_values_and_gradients(jostle.Classifier(lambda _, x: conv(x).reshape(2, -1)), x)


@pytest.mark.parametrize(
    ("size", "padding", "layout"),
    [((8, 8), "SAME", "NHWC"), ((9, 13), "VALID", "NHWC"), ((6, 7), [(-1, 3), (2, 1)], "NCHW")],
)
def test_wide_layers_need_no_convolution(size, padding, layout):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, *size, 16) if layout == "NHWC" else (3, 16, *size)).astype(np.float32)

    def apply(w, x):
        y = lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=(layout, "HWIO", layout))
        return y.reshape(3, -1)

    model = jostle.Classifier(apply, random.normal(size=(3, 3, 16, 24)).astype(np.float32))
    assert "stablehlo.convolution" not in assert_same_values_and_gradients(model, x, tolerance=2e-5)


@pytest.mark.parametrize(
    ("kernel", "strides", "padding"), [((3, 3), 1, "SAME"), ((5, 2), (2, 3), [(3, -1), (0, 2)])]
)
def test_depthwise_layers_need_no_convolution(kernel, strides, padding):
    conv = nnx.Conv(5, 5, kernel, strides, padding=padding, feature_group_count=5, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, 8, 9, 5)).astype(np.float32)
    model = jostle.Classifier(lambda _, x: (conv(x) * 2).reshape(2, -1))
    assert "stablehlo.convolution" not in assert_same_values_and_gradients(model, x, tolerance=1e-5)


def test_normalisation_is_folded_only_where_nothing_else_reads_it():
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, 3, 3, 3, 3)).astype(np.float32)
    mean, std, scale, per_row = (
        *random.uniform(0.5, 2, (3, 3)).astype(np.float32),
        np.arange(6.0)[:, None, None],
    )

    def conv(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def plain(x):
        return (conv((x - mean) / std, first) - mean) * scale + 1

    def shared(x):
        y = conv(x * std, first) * scale
        return (conv(y / std, second) * per_row + y + 2 / (1 + conv(y, first) ** 2)) * 3

    x = random.uniform(size=(2, 6, 6, 3)).astype(np.float32)
    assert_same_values_and_gradients(jostle.Classifier(lambda _, x: shared(x).reshape(2, -1)), x, 1e-5)
    model = jostle.Classifier(lambda _, x: plain(x).reshape(2, -1))
    assert_same_values_and_gradients(model, x, 1e-5)
    frozen = freeze(model.trace(2, x.shape[1:]), platform="gpu")
    program = jax.make_jaxpr(frozen.apply)(frozen.weights, x, np.zeros((2, 2), np.uint32))
    assert not {"mul", "div"} & {equation.primitive.name for equation in program.eqns}


@pytest.mark.parametrize(
    ("window", "stride", "padding", "rewritten"),
    [
        ((2, 2), (2, 2), "VALID", True),
        ((3, 2), (3, 2), "VALID", True),
        ((3, 3), (2, 2), ((1, 1), (1, 1)), True),
        ((3, 1), (1, 2), "SAME", True),
        ((5, 5), (2, 2), "VALID", False),
    ],
)
def test_max_pooling_with_ties_and_a_ragged_edge(window, stride, padding, rewritten):
    x = np.random.default_rng(0).integers(3, size=(2, 7, 9, 3)).astype(np.float32)
    model = jostle.Classifier(lambda _, x: nnx.max_pool(x, window, stride, padding).reshape(2, -1))
    assert ("select_and_scatter" not in assert_same_values_and_gradients(model, x)) == rewritten


def test_custom_derivatives_and_control_flow_survive():
    @jax.custom_vjp
    def rounded(x):
        return jnp.round(x)

    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (3 * cotangent,))

    def apply(w, x):
        return lax.scan(lambda x, _: (jax.checkpoint(jnp.tanh)(x @ w), None), rounded(x), length=2)[0]

    random = np.random.default_rng(0)
    model = jostle.Classifier(jax.jit(apply), random.normal(size=(4, 4)).astype(np.float32))
    assert_same_values_and_gradients(model, random.normal(size=(2, 4)).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["mnist_fast_fgsm.pth", "mnist_trades_smallcnn.pt", "cifar_resnet20_standard.th", "cifar_resnet4b.pth"],
)
def test_published_networks(name):
    x = images_for(name)[0][:4] / 255
    x = (x + np.random.default_rng(0).uniform(-0.05, 0.05, x.shape)).astype(np.float32)
    assert "stablehlo.reverse" not in assert_same_values_and_gradients(published(name), x)
