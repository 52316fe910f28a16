"""python write.py FOLDER: writes what one commit of jostle saves. See README.md."""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch

import jostle
from jostle.engine import job
from jostle.engine.results import progress
from jostle.experiments import cli
from jostle.models.store import StoredModel

SHAPE, EPS = (6, 6, 1), [0.02, 0.05]


def write_subject():
    random = np.random.default_rng(0)
    sizes = {"dense.0.kernel": (36, 8), "dense.0.bias": (8,), "dense.1.kernel": (8, 3), "dense.1.bias": (3,)}
    weights = {name: random.normal(size=size).astype(np.float32) for name, size in sizes.items()}
    weights["dense.0.bias"] += 1
    config = {"input_shape": SHAPE, "stages": [], "widths": [8, 3]}
    StoredModel("convnet", config, weights, (0.5,), (1.0,), origin="random weights").save(Path("model"))
    model, x = jostle.load_model("model"), random.uniform(size=(12, *SHAPE)).astype(np.float32)
    logits = np.asarray(model(x))
    y = logits.argmax(axis=1)
    y[0] = (y[0] + 1) % 3
    np.savez("data.npz", x=x, y=y, logits=logits)
    return model, x, y


def write_graph(x):
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32, 3)
    ).eval()
    jostle.save_model(jostle.from_torch(module, input_shape=SHAPE), "graph")
    np.save("graph/logits.npy", module(torch.tensor(x).permute(0, 3, 1, 2)).detach().numpy())


def write_unfinished(model, x, y):
    ticks = itertools.count()

    def stop(_):
        if next(ticks) == 6:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), mock.patch.object(progress.Keeper, "due", True):
        jostle.evaluate(model, x, y, jostle.Linf(), EPS, out="unfinished", progress=stop)


def write_later_formats(model, x, y):
    """Those that commit 1618a50 did not have."""
    from jostle.models.training import architectures

    jostle.certify(model, x, y, jostle.Linf(), EPS, out="run")
    jostle.certify(model, x, y, jostle.L2(), 0.05, method="smoothing", sigma=0.1, samples=200, out="run")
    jostle.measure_shift(model, x, y, {"mirrored": (x[:, :, ::-1], y)}, corruptions=False, out="run")
    noisy = model.with_preprocessing(
        lambda x, key: x + 0.01 * jax.random.normal(key, x.shape), stochastic=True
    )
    jostle.evaluate(
        noisy, x, y, jostle.Linf(), EPS, attack=jostle.PGD(5, 1), eot=2, draws=10, out="stochastic"
    )
    jostle.evaluate(model, x, y, jostle.Patch(stride=2), 1, attack=jostle.PatchPGD(5), out="patch")
    jostle.evaluate(model, x, y, jostle.Spatial(degrees=5, pixels=0.3), attack="grid", out="spatial")
    jostle.evaluate(model, x, y, jostle.UniversalPatch(content=np.ones((2, 2, 1))), out="universal_patch")
    architectures.ARCHITECTURES["mlp"] = lambda classes: ("convnet", {"stages": [], "widths": [4, classes]})
    sphere = "--data=hemisphere --dimension=4 --train_steps=1 --epochs=1 --evaluation=fgsm --examples=0:8"
    for command in (
        f"tart {sphere} --methods=pgd --seeds=1 --out=tart",
        "profile --model=model --data=data.npz --threats=l2 --l2=0.1 --nocorruptions --out=profile",
    ):
        assert cli.main(command.split()) in (0, 1)


def relative_source(model, shape, describe=job.describe_model):
    return describe(model, shape) | {"source": model.source and os.path.relpath(model.source)}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    # These commits record the model's absolute path.
    job.describe_model = relative_source
    subject = write_subject()
    write_graph(subject[1])
    jostle.evaluate(*subject, jostle.Linf(), EPS, attack=jostle.PGD(5, 2), out="run")
    write_unfinished(*subject)
    if hasattr(jostle, "certify"):
        write_later_formats(*subject)
    # Pages and plots are large, so one stands for all.
    for path in Path().rglob("*"):
        drawn = path.suffix in (".html", ".md", ".csv", ".png") or path.name == ".lock"
        if drawn and (path != Path("run/report.html") or not hasattr(jostle, "certify")):
            path.unlink()
