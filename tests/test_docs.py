"""Runs the Python examples of each page in order, on a linear model whose answers are known."""

import functools
import importlib.util
import re

import jax.numpy as jnp
import numpy as np
import pytest
from markdown_it import MarkdownIt
from numpy.testing import assert_array_equal

import jostle
from support import ROOT, Linear, affine

torch = pytest.importorskip("torch")

PEERS = ("foolbox", "pyautoattack", "torchattacks")
# Their examples stand for calls that other tests make, or use functions that the reader supplies.
SKETCHES = {"adaptive.md", "attacks.md", "diagnostics.md", "evaluating.md"}


def examples(page):
    """Yields the Python blocks, with blank lines in front so that a traceback points into the page."""
    for token in MarkdownIt().parse((ROOT / "docs" / page).read_text(encoding="utf-8")):
        # The tests do not reach the model hub.
        if token.type == "fence" and token.info == "python" and '"hf:' not in token.content:
            yield "\n" * (token.map[0] + 1) + token.content


@functools.cache
def case():
    """CIFAR-shaped examples, of which a third each fall to any sound attack at 2/255, 4/255 and 8/255."""
    made = Linear(classes=10, shape=(32, 32, 3), examples=6)
    made.w /= 20
    made.params, made.y = (made.w, -0.5 * made.w.sum(axis=0)), np.arange(6)
    depths = np.array([1, 3.1, 7] * 2)[:, None] / 255
    made.x = (0.5 + depths * np.sign(made.w.T[made.y])).astype(np.float32).reshape(made.x.shape)
    made.logits = affine(made.params, made.x.astype(np.float64))
    made.model = jostle.Classifier(affine, made.params, input_shape=(32, 32, 3))
    return made


def given_names():
    """What the pages assume that the reader has."""
    known, dense = case(), torch.nn.Linear(3072, 10)
    dense.weight.data = torch.tensor(known.w.T.reshape(10, 32, 32, 3).transpose(0, 3, 1, 2).reshape(10, -1))
    dense.bias.data = torch.tensor(known.params[1])
    net = torch.nn.Sequential(torch.nn.Flatten(), dense).eval()
    modules = {"jostle": jostle, "jnp": jnp, "np": np, "torch": torch, "__name__": __name__}
    in_jax = {"model": known.model, "apply": affine, "params": known.params, "x": known.x, "y": known.y}
    images, labels = torch.tensor(known.x.transpose(0, 3, 1, 2)), torch.tensor(known.y)
    return modules | in_jax | {"net": net, "module": net, "images": images, "labels": labels}


def exact(eps):
    return [case().robust(jostle.Linf(), radius) for radius in np.atleast_1d(eps)]


@pytest.mark.parametrize(
    "page", sorted({path.name for path in ROOT.glob("docs/*.md") if any(examples(path.name))} - SKETCHES)
)
def test_the_examples_run_and_find_the_exact_answer(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert np.sum(exact(np.array([0, 2, 4, 8]) / 255), axis=1).tolist() == [6, 4, 2, 0]
    names = given_names()
    torch.manual_seed(0)
    for code in examples(page):
        if any(re.search(rf"\b{peer}\b", code) and not importlib.util.find_spec(peer) for peer in PEERS):
            continue
        exec(compile(code, ROOT / "docs" / page, "exec"), names)
        if "robust" in names:
            assert_array_equal(np.atleast_2d(names.pop("robust")), exact(names["eps"]))
        if "result" in names and np.allclose(names["model"](case().x), case().logits, atol=1e-3):
            result = names["result"]
            assert_array_equal([result.robust(eps) for eps in result.eps], exact(result.eps))
