"""Models with known answers, and access to the shared assets."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import compiling
import jostle
from jostle.experiments.benchmarks import published as checkpoints

ROOT = Path(__file__).resolve().parents[1]


def asset(*parts):
    compiling.optimise()
    folder = checkpoints.assets()
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the shared assets are not at {folder}; set JOSTLE_ASSETS")
    return folder.joinpath(*parts)


def reference(name):
    return json.loads(asset("reference", name).read_text())


@functools.cache
def images_for(checkpoint):
    with np.load(asset("data", "mnist_test.npz" if "mnist" in checkpoint else "cifar10_test.npz")) as data:
        return data["x"], data["y"]


def published(checkpoint):
    """Returns one of the shared checkpoints as a classifier."""
    asset()
    pytest.importorskip("torch")
    return _published(checkpoint)


_published = functools.cache(checkpoints.classifier)


def affine(params, x):
    return x.reshape(len(x), -1) @ params[0] + params[1]


class Linear:
    """A random linear model, labelled by itself, with inputs far enough from 0 and 1 for small radii."""

    def __init__(self, classes=4, shape=(12,), examples=60, seed=0):
        random = np.random.default_rng(seed)
        self.x = random.uniform(0.3, 0.7, (examples, *shape)).astype(np.float32)
        self.w = random.normal(size=(int(np.prod(shape)), classes)).astype(np.float32)
        self.params = (self.w, -0.5 * self.w.sum(axis=0))
        self.logits = affine(self.params, self.x.astype(np.float64))
        self.y = self.logits.argmax(axis=1)
        self.model = jostle.Classifier(affine, self.params)

    def wrapped(self, function, **options):
        """The model with `function` applied to its logits."""
        return jostle.Classifier(lambda params, x: function(affine(params, x)), self.params, **options)

    def distances(self, threat, features=slice(None)):
        """The exact distance of each example to each class's boundary, where the box does not bind."""
        dual = {np.inf: 1, 2: 2, 1: np.inf}[threat.order]
        w = self.w[features].astype(np.float64)
        slopes = np.linalg.norm(w.T[self.y][:, None, :] - w.T[None], dual, axis=2)
        gaps = self.logits.max(axis=1, keepdims=True) - self.logits
        return np.divide(gaps, slopes, out=np.full_like(gaps, np.inf), where=slopes > 0)

    def robust(self, threat, eps):
        return self.distances(threat).min(axis=1) > eps

    def radii(self, threat, shares=(0.25, 0.5, 0.75)):
        """Radii that break these shares of the examples, each halfway between two of their distances."""
        ordered = np.sort(self.distances(threat).min(axis=1))
        return [float(ordered[int(share * len(ordered)) :][:2].mean()) for share in shares]


@functools.cache
def linear(**options):
    """A shared `Linear`, so that tests reuse its compiled programs."""
    return Linear(**options)


@functools.cache
def bumpy(examples=40):
    """A small network on which restarts matter, with inputs and its own labels."""
    import jax.numpy as jnp

    random = np.random.default_rng(1)
    params = [random.normal(size=shape).astype(np.float32) for shape in ((6, 32), (32, 3))]
    model = jostle.Classifier(lambda p, x: jnp.sin(6 * x @ p[0]) @ p[1] + jnp.array([9.0, 0, 0]), params)
    x = random.uniform(size=(examples, 6)).astype(np.float32)
    return model, x, np.asarray(model(x)).argmax(axis=1)


def assert_breaks_hold(result, model, x, y):
    """Checks every claim of a result with plain NumPy, one example at a time."""
    x = np.asarray(x).astype(np.float64) / (255 if x.dtype == np.uint8 else 1)
    for eps in result.eps:
        x_adv, broken = result.adversarial(eps), result.status(eps) == "broken"
        change = (x_adv - x).reshape(len(x), -1)[broken]
        assert np.all(np.linalg.norm(change, result.threat.order, axis=1) <= eps)
        np.testing.assert_array_equal(x_adv[~broken], x.astype(np.float32)[~broken])
        if result.threat.bounds is not None:
            assert np.all((x_adv >= result.threat.bounds[0]) & (x_adv <= result.threat.bounds[1]))
        for row in np.flatnonzero(broken):
            assert np.argmax(model(x_adv[row : row + 1])) != y[row]
