"""From PyTorch state dicts to the Flax networks. Widths, depth and classes come from the weights."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from flax import traverse_util

from jostle.engine.errors import InputError
from jostle.models.checkpoints import Weights
from jostle.models.networks.convnet import Stage, feature_shape
from jostle.models.store import StoredModel

Shape = tuple[int, ...]
# The side of MNIST's and of CIFAR's images, by their number of channels.
_USUAL_SIDES = {1: 28, 3: 32}


def _convnet(
    convs: dict[str, Stage], dense: Sequence[str], weights: Weights, shape: Shape | None
) -> StoredModel:
    layers = [weights.conv(name) for name in convs]
    stages = [
        stage._replace(features=len(layer["bias"]))
        for stage, layer in zip(convs.values(), layers, strict=True)
    ]
    shape = _input_shape(shape, layers[0]["kernel"].shape[2])
    heads = [weights.dense(dense[0], feature_shape(shape, stages)), *map(weights.dense, dense[1:])]
    config = {"input_shape": shape, "stages": stages, "widths": [len(head["bias"]) for head in heads]}
    return StoredModel("convnet", config, _flatten({"convs": _numbered(layers), "dense": _numbered(heads)}))


def _cifar_resnet(weights: Weights, shape: Shape | None) -> StoredModel:
    def conv_norm(prefix: str, number: int) -> dict[str, Any]:
        return {
            "conv": weights.conv(f"{prefix}conv{number}", bias=False),
            "norm": weights.batch_norm(f"{prefix}bn{number}"),
        }

    stem, head = conv_norm("", 1), weights.dense("linear")
    depth = next(i for i in itertools.count(1) if f"layer1.{i}.conv1.weight" not in weights)
    prefixes = [f"layer{stage}.{block}." for stage in (1, 2, 3) for block in range(depth)]
    blocks = [{"first": conv_norm(prefix, 1), "second": conv_norm(prefix, 2)} for prefix in prefixes]
    channels, width = stem["conv"]["kernel"].shape[2:]
    config = {
        "input_shape": _input_shape(shape, channels),
        "blocks": depth,
        "width": width,
        "classes": len(head["bias"]),
    }
    return StoredModel(
        "cifar_resnet", config, _flatten({"stem": stem, "blocks": _numbered(blocks), "head": head})
    )


_HALVING, _PLAIN, _POOLED = Stage(0, 4, stride=2, padding=1), Stage(0, 3), Stage(0, 3, pool=2)
ARCHITECTURES: dict[str, Callable[[Weights, Shape | None], StoredModel]] = {
    "net_a": functools.partial(_convnet, {"0": _HALVING, "2": _HALVING}, ["5", "7"]),
    "net_s": functools.partial(
        _convnet,
        {f"feature_extractor.conv{i}": _PLAIN if i % 2 else _POOLED for i in (1, 2, 3, 4)},
        [f"classifier.fc{i}" for i in (1, 2, 3)],
    ),
    "net_l": functools.partial(
        _convnet, {f"conv{i}": _POOLED._replace(padding=1) for i in (1, 2)}, ["linear1", "linear2"]
    ),
    "cifar_resnet": _cifar_resnet,
}


def convert(weights: Weights, architecture: str, input_shape: Shape | None = None) -> StoredModel:
    """Converts a state dict, every key of which must find its place.

    Args:
        weights: From `read_checkpoint`.
        architecture: One of `ARCHITECTURES`.
        input_shape: (H, W, C), if the images are not MNIST's or CIFAR's size.
    """
    if architecture not in ARCHITECTURES:
        raise InputError(f"the architecture must be one of {', '.join(ARCHITECTURES)}, not {architecture!r}")
    try:
        model = ARCHITECTURES[architecture](weights, input_shape)
        weights.require_all_used()
        model.classifier()
    except InputError as error:
        raise InputError(f"cannot convert to {architecture}: {error}") from None
    return model


def _input_shape(given: Shape | None, channels: int) -> Shape:
    if given is None and channels in _USUAL_SIDES:
        return _USUAL_SIDES[channels], _USUAL_SIDES[channels], channels
    if given is None or len(given) != 3 or given[2] != channels:
        raise InputError(
            f"the first layer takes {channels} channels, so give the input shape as H,W,{channels}"
        )
    return given


def _numbered(layers: Sequence[Any]) -> dict[str, Any]:
    return {str(number): layer for number, layer in enumerate(layers)}


def _flatten(tree: dict[str, Any]) -> dict[str, Any]:
    return dict(traverse_util.flatten_dict(tree, sep="."))
