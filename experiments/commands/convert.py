"""Converts a model into a folder that the other commands take as --model.

The argument is a checkpoint file (PyTorch, safetensors, npz or Orbax), hf:NAME for a timm model on
the Hugging Face Hub, or file.py:function for a function that returns any PyTorch module. The folder
includes the input normalisation, so that attacks work on pixels in [0, 1]. If the weights do not
determine the whole network, the command says which flags to add.

Example:
    jostle convert wrn_28_10.pt --activation=silu --mean=0 --std=1 --out=wrn
    jostle convert my_model.py:build --input_shape=32,32,3 --out=mine
"""

import dataclasses
from pathlib import Path

from absl import flags

from jostle.engine.core.epsilons import parse_number
from jostle.engine.core.errors import InputError
from jostle.experiments import loading
from jostle.experiments.flags.base import Flag, required_out, values_of
from jostle.models import store
from jostle.models.checkpoints import read_checkpoint
from jostle.models.conversion import ARCHITECTURES, Facts, convert, recognise, robustbench
from jostle.models.conversion.facts import CHOICES
from jostle.models.hub import hub_model
from jostle.models.store import StoredModel

_CHOICE_HELP = {
    "activation": "The activation function.",
    "shortcut": "Whether a pre-activation block's shortcut convolution takes the raw or activated input.",
    "stem": "The first layers of a torchvision ResNet: imagenet has stride 2 and max pooling, plain has "
    "neither, and pooled and strided have one each.",
    "padding": "How strided convolutions are padded: symmetric as in PyTorch, or same as in Flax.",
}
_NETWORK_FLAGS = (*CHOICES, "heads", "norm_eps")
# The entries of a network's config that are sizes, and so are not printed among its choices.
_SIZES = {"input_shape", "stem", "stages", "widths", "classes"}


FLAGS = [
    Flag("data", "arch", str, None, "The checkpoint's architecture: robustbench:NAME for a RobustBench "
         f"entry, or one of {', '.join(ARCHITECTURES)}. All but the net_ ones are recognised from the names "
         "of the weights."),
    Flag("data", "mean", list, None, "The mean that training subtracted from pixels in [0, 1]: one value, "
         "or one per channel."),
    Flag("data", "std", list, None, "The standard deviation that training then divided by. For a model "
         "that takes raw pixels, give --mean=0 --std=1."),
    *(Flag("network", name, choices, None, _CHOICE_HELP[name]) for name, choices in CHOICES.items()),
    Flag("network", "heads", int, None, "The number of attention heads of a vision transformer."),
    Flag("network", "norm_eps", float, None, "The epsilon of a vision transformer's LayerNorm, or of "
         "BatchNorm if it is not 1e-5."),
    Flag("data", "input_shape", list, None, "The shape of one input, as H,W,C. A checkpoint needs it "
         "unless the shape is 28,28,1 or 32,32,3."),
    Flag("data", "key", str, None, "The key of the state dict to use, if the checkpoint holds several."),
    Flag("data", "clean_accuracy", str, None, "The model's published accuracy, such as 0.917. Evaluations "
         "compare theirs with it, to catch a wrong conversion."),
    Flag("output", "out", str, None, "The model folder to write. It is required."),
    Flag("output", "overwrite", bool, False, "Replace the model in --out."),
]  # fmt: skip


def run(values: flags.FlagValues, source_model: str) -> int:
    out, facts = required_out(values), _facts(values)
    store.require_room(out, values.overwrite)
    accuracy = parse_number(values.clean_accuracy, "--clean_accuracy") if values.clean_accuracy else None
    notes: list[str] = []
    if source_model.startswith("hf:"):
        _refuse(values, source_model, "arch", "key")
        model = hub_model(source_model.removeprefix("hf:"), facts)
    elif loading.python_source(source_model) or source_model.endswith(".py"):
        _refuse(values, source_model, "arch", "key", *_NETWORK_FLAGS)
        model = _normalised(loading.stored_from_python(source_model, facts.input_shape), facts)
        model = dataclasses.replace(model, origin=Path(source_model).name)
    else:
        model, notes = _from_checkpoint(source_model, values.arch, values.key, facts)
    if accuracy is not None:
        model = dataclasses.replace(model, clean_accuracy=accuracy)
    model.save(out, values.overwrite)

    print(f"wrote {values.out}: {model.origin} on inputs of shape {tuple(model.config['input_shape'])}")
    if model.family in ("residual", "vit"):
        choices = (f"{name}={value}" for name, value in model.config.items() if value and name not in _SIZES)
        notes.append(f"blocks x width: {robustbench.size_of(model)}; {model.config['classes']} classes")
        notes.append(f"built with {', '.join(choices)}")
    raw = (model.mean, model.std) == ((0,), (1,))
    notes.append("normalisation: " + ("none added" if raw else f"mean {model.mean}, std {model.std}"))
    print(*notes, sep="\n")
    return 0


def _facts(values: flags.FlagValues) -> Facts:
    if values.input_shape and not all(side.isdecimal() for side in values.input_shape):
        raise InputError(f"--input_shape must be whole numbers H,W,C, not {','.join(values.input_shape)}")
    mean, std = (
        tuple(parse_number(value, f"--{name}") for value in values[name].value or ()) or None
        for name in ("mean", "std")
    )
    shape = tuple(map(int, values.input_shape or ())) or None
    return Facts(shape, mean, std, **values_of(values, *_NETWORK_FLAGS))


def _refuse(values: flags.FlagValues, source: str, *names: str) -> None:
    if given := [name for name in names if values[name].present]:
        raise InputError(f"--{given[0]} is for checkpoints, and does not apply to {source}")


def _normalised(model: StoredModel, facts: Facts) -> StoredModel:
    if facts.mean is None or facts.std is None:
        return model
    if (model.mean, model.std) != ((0,), (1,)):
        raise InputError(f"the model already subtracts mean {model.mean}, so leave out --mean and --std")
    return dataclasses.replace(model, mean=facts.mean, std=facts.std)


def _from_checkpoint(
    path: str, architecture: str | None, key: str | None, facts: Facts
) -> tuple[StoredModel, list[str]]:
    kind, _, name = (architecture or "").partition(":")
    if kind.lower() == "robustbench":
        weights = robustbench.read(path, name, key)
        model = robustbench.convert_entry(weights, name, facts)
    else:
        weights = read_checkpoint(path, key)
        model = convert(weights, architecture and architecture.lower(), facts=facts)
    origin = f"{architecture or recognise(weights)} from {Path(path).name}"
    total, dropped = len(weights.arrays), len(weights.dropped)
    note = f"all {total} keys accounted for; {dropped} have no effect, and were dropped"
    return dataclasses.replace(model, origin=origin), [note]
