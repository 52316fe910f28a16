"""Regenerates the files that ship with jostle: the demo's 1,000 digits and two models, and the weights of the
MNIST defences.

Example:
    python -m jostle.experiments.make_models --train=mnist_train.npz --test=mnist_test.npz --out=.
"""

import io
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from flax import nnx

from jostle.engine.core.files import write_new
from jostle.experiments import cli, demo_files
from jostle.experiments.datasets import sources
from jostle.experiments.flags.base import Flag, require_flags
from jostle.models.defences import mnist
from jostle.models.networks.convnet import ConvNet, Stage
from jostle.models.store import StoredModel
from jostle.models.training.shipped import Objective, classifying, denoising, train

_NET = {"input_shape": mnist.SHAPE, "stages": [Stage(16, 4, 2, 1), Stage(32, 4, 2, 1)], "widths": [100, 10]}
_DEMO, _DEFENCES = Path("experiments", demo_files.FILES.name), Path("models", "defences", mnist.WEIGHTS.name)
_DIGITS = 1000


_THERMOMETER_NET = {**_NET, "input_shape": (*mnist.SHAPE[:2], mnist.LEVELS)}
_AUTOENCODER = {**_NET, "stages": [], "widths": [128, math.prod(mnist.SHAPE)]}
_ON_CODES = classifying(encode=mnist.thermometer_code)
# For each folder: the network's arguments, the objective, the epochs, and what the manifest says of them.
_RECIPES: dict[Path, tuple[dict[str, Any], Objective, int, str]] = {
    _DEMO / demo_files.UNDEFENDED: (_NET, classifying(), 3, "ordinary training"),
    _DEMO / demo_files.DEFENDED: (_NET, classifying(eps=0.3), 10, "adversarial training at Linf 0.3"),
    _DEFENCES / "thermometer": (_THERMOMETER_NET, _ON_CODES, 2, "ordinary training on thermometer codes"),
    _DEFENCES / "autoencoder": (_AUTOENCODER, denoising(0.5), 10, "denoising"),
}


FLAGS = [
    Flag("data", "train", str, None, "MNIST's training set, as an npz file of uint8 images."),
    Flag("data", "test", str, None, "MNIST's test set, in the same form."),
    Flag("data", "only", str, "", "Train only the models whose path contains this text."),
    Flag("output", "out", str, None, "The checkout to write into. Its models are replaced, its digits kept."),
]


def run(values: flags.FlagValues) -> int:
    require_flags(values, "train", "test", "out")
    x, y, _ = sources.examples_from(values.train)
    digits, out = sources.examples_from(values.test, f":{_DIGITS}"), Path(values.out)
    for folder, (config, objective, epochs, training) in _RECIPES.items():
        if values.only in str(folder):
            weights = train(ConvNet(**config, rngs=nnx.Rngs(0)), objective, x, y, epochs, folder.name)
            origin = f"jostle.experiments.make_models: {epochs} epochs of {training}, on MNIST"
            StoredModel("convnet", config, weights, origin=origin).save(out / folder, overwrite=True)
            # A shipped model needs no list of checksums, since git keeps its history.
            (out / folder / "model.checksums").unlink()
    if values.only in str(_DEMO) and not (path := out / _DEMO / demo_files.DIGITS).exists():
        np.savez_compressed(file := io.BytesIO(), x=digits.x, y=digits.y)
        write_new(path, file.getvalue())
    return 0


if __name__ == "__main__":
    sys.exit(cli.run_script(__name__, sys.argv[1:]))
