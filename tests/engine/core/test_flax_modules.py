"""A classifier follows the NNX module that it was made from."""

import gc
import weakref

import numpy as np
import optax
import pytest
from flax import nnx

import jostle
from jostle.engine.core import flax_modules
from support import linear

CASE = linear()


def network():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(12, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.usefixtures("exact_matmuls")
def test_training_reaches_the_classifier_even_through_a_wrapper_that_is_gone():
    net = network()
    layer, model = net.layers[0], jostle.Classifier.from_flax(nnx.Sequential(net))
    gc.collect()
    y = np.argmax(layer(CASE.x), axis=1)

    def accuracy():
        return jostle.evaluate(model, CASE.x, y, jostle.Linf(), 0, attack="fgsm").robust_accuracy(0)

    assert accuracy() == 1
    # The gradient of the squared weights, at a rate of 1, turns every sign.
    optimiser = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param)
    optimiser.update(layer, nnx.grad(lambda layer: (layer.kernel[...] ** 2).sum())(layer))
    np.testing.assert_allclose(model(CASE.x), layer(CASE.x), atol=1e-5)
    with pytest.warns(jostle.EvaluationWarning, match="no better than chance"):
        assert accuracy() == 0


@pytest.mark.usefixtures("exact_matmuls")
def test_only_other_layers_make_a_new_copy_and_the_module_is_not_kept_alive():
    net = network()
    refresh = flax_modules.refresher(net, jostle.Classifier.from_flax)
    net.eval()
    net.layers[0].bias[...] += 1
    assert refresh() is None
    net.layers[0] = nnx.Linear(12, 4, rngs=nnx.Rngs(1))
    np.testing.assert_allclose(refresh()(CASE.x), net.layers[0](CASE.x), atol=1e-5)
    gone = weakref.ref(net)
    del net
    gc.collect()
    assert (gone(), refresh()) == (None, None)
