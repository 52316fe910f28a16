import jax.numpy as jnp
import numpy as np
import pytest

import jostle
from jostle.engine.core.data import Dataset, Inputs
from jostle.engine.verify.verifier import Verifier

X = np.array([[0.25, 0.5, 0.5]], np.float32)
MODEL = jostle.Classifier(lambda _, x: jnp.stack([x[:, 0], jnp.sqrt(x[:, 1] - 0.25)], axis=1))


def judge(x_adv, threat, label=1):
    data = Dataset(Inputs(X, (3,)), np.array([label]), np.array([0]))
    verifier = Verifier(MODEL, threat.bind((3,)), data, 0, 2)
    return next(verifier.judge(np.array([0]), np.array([x_adv], np.float32)).rows())


def test_distance_is_measured_in_float64():
    assert judge([0.55, 0.5, 0.5], jostle.Linf()).distance == float(np.float32(0.55)) - 0.25 > 0.3
    assert judge([0.55, 0.9, 0.5], jostle.L2()).distance == pytest.approx(0.5)


@pytest.mark.parametrize("x_adv", [[-1e-9, 0.5, 0.5], [np.nan, 0.5, 0.5], [0.25, 0.5, 0.5000001]])
def test_inputs_outside_the_threat_set_are_infinitely_far(x_adv):
    assert judge(x_adv, jostle.Linf(mask=[1, 1, 0])).distance == np.inf


def test_a_nan_output_is_no_break():
    verdict = judge([0.9, 0.1, 0.5], jostle.Linf(), label=0)
    assert (verdict.finite, verdict.wrong, verdict.correct) == (False, 0, 0)


@pytest.mark.parametrize("label", [0, 1])
def test_a_tie_goes_to_the_lowest_class(label):
    assert judge([0.5, 0.5, 0.5], jostle.Linf(), label).wrong == label
