"""Models as jostle stores them: a folder with the architecture in JSON and the weights in safetensors."""

import dataclasses
import hashlib
import math
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax import Array

from jostle.engine.core.classifier import INTERPOLATIONS, Classifier, Resizing
from jostle.engine.core.errors import MAX_COUNT, InputError, require_choice, require_count, require_positive
from jostle.engine.core.formats import Content, Format, encode_arrays, require
from jostle.engine.core.owned_files import OwnedFiles
from jostle.engine.results.settings import OVERWRITE_ADVICE
from jostle.models.checkpoints.files import require_size
from jostle.models.checkpoints.state import dotted
from jostle.models.networks.catalogue import FAMILIES
from jostle.models.torch_import import graph

MANIFEST, WEIGHTS = "model.json", "weights.safetensors"
_FIELDS = {
    **dict.fromkeys(("family", "origin", "sha256"), str),
    "config": dict,
    "mean": [float],
    "std": [float],
    "clean_accuracy": (float, None),
    "resizing": (list, None),
}
# The sizes that may be 0: a convolution's padding, and the bottleneck width of a block that has none.
_MAY_BE_ZERO = re.compile(r"convnet stages\.\d+\.(3|padding)|residual stages\.\d+\.(2|bottleneck)")
_LAYER_COUNTS = re.compile(r"cifar_resnet blocks|vit depth|residual stages\.\d+\.(0|blocks)")


def _upgrade(content: Content) -> None:
    """Brings version 1, which did not record how photographs are resized, to version 2."""
    content["resizing"] = None


_FORMAT = Format("model", 2, _FIELDS, _upgrade)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A Flax network, or the graph of a PyTorch module, with its input normalisation.

    Attributes:
        family: The name of a network class in `FAMILIES`, or "torch_graph".
        config: The arguments of that class, or the graph. Either way it includes `input_shape`.
        weights: The arrays, under their dotted paths in the network.
        mean: What is subtracted from inputs in [0, 1]: one value, or one per channel.
        std: What they are then divided by.
        clean_accuracy: The accuracy that the model is known to reach, from 0 to 1. Evaluations check it.
        origin: One line on where the weights came from.
        resizing: How photographs were brought to the input shape in training, if that is known.
    """

    family: str
    config: dict[str, Any]
    weights: dict[str, np.ndarray]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    clean_accuracy: float | None = None
    origin: str = ""
    resizing: Resizing | None = None

    def __post_init__(self) -> None:
        channels = self.config["input_shape"][-1]
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
                raise InputError(
                    f"{name} needs one finite value, or one for each of {channels} channels, not {values}"
                )
        if min(self.std) <= 0:
            raise InputError(f"std must be positive, not {self.std}")
        if max(self.mean) > 1 and len(self.config["input_shape"]) == 3:
            raise InputError(f"mean and std are for pixels in [0, 1]; write {max(self.mean):g}/255 and so on")
        if self.resizing is not None:
            require_choice("interpolation", self.resizing.interpolation, INTERPOLATIONS)
            if not 0 < self.resizing.crop_share <= 1:
                raise InputError(f"crop_share must be above 0 and at most 1, not {self.resizing.crop_share}")
        if self.clean_accuracy is not None and not 0 <= self.clean_accuracy <= 1:
            raise InputError(f"clean_accuracy must be a share from 0 to 1, not {self.clean_accuracy:g}")

    def classifier(self, name: str = "model", source: str | None = None) -> Classifier:
        """Builds the network, and refuses weights that do not fit it exactly."""
        plain = self._from_graph() if self.family == graph.FAMILY else self._from_flax()
        return Classifier(
            _Normalised(plain.apply, dataclasses.replace(self, weights={})),
            plain.params,
            stochastic=plain.stochastic,
            input_shape=tuple(self.config["input_shape"]),
            clean_accuracy=self.clean_accuracy,
            resizing=self.resizing,
            name=name,
            source=source,
        )

    def normalise(self, x: Array) -> Array:
        """Applies `mean` and `std` to a batch with its channels last."""
        if (self.mean, self.std) == ((0,), (1,)):
            return x
        return (x - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def _from_graph(self) -> Classifier:
        network = graph.Graph.from_config(self.config)
        network.check(self.weights)
        return Classifier(network, jax.device_put(self.weights), stochastic=network.stochastic)

    def _from_flax(self) -> Classifier:
        from flax import nnx

        _require_sizes(self.family, self.config, len(self.weights))
        network = pkgutil.resolve_name(FAMILIES[self.family])
        module = nnx.eval_shape(lambda: network(**self.config, rngs=nnx.Rngs(0)))
        state = nnx.state(module)
        variables = {".".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(state)}
        for path in sorted(variables.keys() | self.weights.keys()):
            wanted = variables[path].shape if path in variables else "none"
            found = self.weights[path].shape if path in self.weights else "none"
            if wanted != found:
                raise InputError(
                    f"the weights do not fit a {self.family}: {path} needs shape {wanted}, but has {found}"
                )
            variables[path].set_value(self.weights[path])
        nnx.update(module, state)
        model = Classifier.from_flax(module)
        # Trace it once, since sizes that are each valid may still not fit together.
        batch = jax.ShapeDtypeStruct((1, *self.config["input_shape"]), "float32")
        jax.eval_shape(model.apply, model.params, batch)
        return model

    def save(self, folder: Path, overwrite: bool = False) -> None:
        """Writes the model folder. Another model there is refused unless `overwrite` is true."""
        require_room(folder, overwrite)
        weights = encode_arrays(self.weights)
        content = {name: value for name, value in vars(self).items() if name != "weights"}
        content["sha256"] = hashlib.sha256(weights).hexdigest()
        OwnedFiles(folder, _FORMAT.kind).write({WEIGHTS: weights, MANIFEST: _FORMAT.encode(content)})


def _require_sizes(family: str, config: dict[str, Any], arrays: int) -> None:
    """Refuses a number that no network could have, before it divides by zero or builds a billion layers."""
    for name, value in dotted(config).items():
        if name == "norm_eps":
            require_positive(name, value)
        elif not isinstance(value, str | bool) or name.endswith(tuple("0123456789")):
            entry = f"{family} {name}"
            most = arrays if _LAYER_COUNTS.fullmatch(entry) else MAX_COUNT
            require_count(f"config.{name}", value, least=0 if _MAY_BE_ZERO.fullmatch(entry) else 1, most=most)


def require_room(folder: Path, overwrite: bool) -> None:
    """Refuses a folder where saving would replace a user's file, or another model unless `overwrite`."""
    OwnedFiles(folder, _FORMAT.kind).require_room(MANIFEST, WEIGHTS)
    if not overwrite and any((folder / name).exists() for name in (MANIFEST, WEIGHTS)):
        raise InputError(f"{folder} already holds a model; {OVERWRITE_ADVICE}")


def remove(folder: Path) -> None:
    """Removes a model's files, except any that jostle did not write or that have been edited."""
    OwnedFiles(folder, _FORMAT.kind).remove(WEIGHTS, MANIFEST)


@dataclasses.dataclass(frozen=True, eq=False)
class _Normalised:
    """Applies the normalisation of `stored`, and then the network. The weights arrive as `params`."""

    network: Callable[..., Any]
    stored: StoredModel

    def __call__(self, params: Any, x: Array, *key: Array) -> Any:
        return self.network(params, self.stored.normalise(x), *key)


def is_imported(model: Classifier) -> bool:
    """Whether a model came from `from_torch`, with no preprocessing or rejection added since."""
    apply = getattr(model, "apply", None)
    return isinstance(apply, _Normalised) and apply.stored.family == graph.FAMILY and not model.reject


def as_stored(model: Classifier) -> StoredModel:
    """Returns the graph and weights of a model from `from_torch`. Refuses one with any steps added."""
    if not is_imported(model) or not isinstance(apply := model.current().apply, _Normalised):
        raise InputError("only a model from from_torch can be saved, with no preprocessing or defence added")
    return dataclasses.replace(
        apply.stored,
        weights=jax.device_get(model.params),
        clean_accuracy=model.clean_accuracy,
        resizing=model.resizing,
    )


def save_model(model: Classifier, folder: str | Path, *, overwrite: bool = False) -> None:
    """Saves an imported PyTorch model as a folder that `load_model` opens without PyTorch.

    Args:
        model: What `from_torch` returned, with no preprocessing or defence added.
        folder: Where to write `model.json` and `weights.safetensors`.
        overwrite: Replace another model in that folder. Files that jostle did not write are never replaced.

    Raises:
        InputError: If the model is of another kind, or the folder is taken.
    """
    as_stored(model).save(Path(folder).expanduser(), overwrite)


def read(folder: Path, source: str) -> Classifier:
    """Loads the model in a folder. `source` is the path as the user typed it, which results record."""
    # Every training run has a "best" and a "last", so those are named after their run too.
    real = folder.resolve()
    name = f"{real.parent.name}/{real.name}" if real.name in ("best", "last") else real.name
    with _FORMAT.open(folder / MANIFEST, f"the model in {folder}") as content:
        try:
            return _assemble(folder, content).classifier(name, source)
        except InputError as error:
            raise InputError(f"the model in {folder} is damaged: {error}") from error


def _assemble(folder: Path, content: Content) -> StoredModel:
    require_size(folder, (folder / WEIGHTS).stat().st_size)
    weights = (folder / WEIGHTS).read_bytes()
    intact = hashlib.sha256(weights).hexdigest() == content["sha256"]
    require(intact, f"{WEIGHTS} does not match its checksum")
    return StoredModel(
        weights=safetensors.numpy.load(weights),
        mean=tuple(content["mean"]),
        std=tuple(content["std"]),
        resizing=content["resizing"] and Resizing(*content["resizing"]),
        **{name: content[name] for name in ("family", "config", "clean_accuracy", "origin")},
    )
