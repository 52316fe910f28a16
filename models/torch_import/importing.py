"""The whole import: copy, export, check. PyTorch is loaded only when it starts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jostle.engine.classifier import Classifier
from jostle.engine.errors import InputError
from jostle.models.store import StoredModel
from jostle.models.torch_import import graph

if TYPE_CHECKING:
    from jostle.models.torch_import.parity import Parity


def is_torch_module(value: Any) -> bool:
    """Whether `value` is a `torch.nn.Module`, found without importing PyTorch."""
    return any(base.__module__ == "torch.nn.modules.module" for base in type(value).__mro__)


def translate(module: Any, input_shape: Sequence[int]) -> "tuple[StoredModel, Parity]":
    """Returns a module as a stored graph, and how closely that matches it."""
    if not is_torch_module(module):
        raise InputError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}")
    shape = graph.checked_shape(input_shape)
    import torch

    from jostle.models.torch_import import export, modules, parity, randomness

    # The caller may be inside `no_grad`, `inference_mode` or `autocast`.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        model = modules.private_copy(module)
        with modules.original_at_rest(module):
            modules.put_in_inference_mode(model, shape)
            modules.refuse_channels_first(model, shape)
            randomness.refuse_hidden_draws(lambda: modules.try_on(model, shape))
            translated, weights = export.export(model, shape)
            config = translated.config()
            found = parity.check(model, graph.Graph.from_config(config), weights)
    origin = f"{type(modules.unwrapped(module)).__name__}, exported by PyTorch {torch.__version__}"
    return StoredModel(graph.FAMILY, config, weights, origin=origin), found


def from_torch(module: Any, input_shape: Sequence[int], *, name: str | None = None) -> Classifier:
    """Translates a PyTorch module to JAX, and checks its logits and input gradients against PyTorch's.

    Args:
        module: A `torch.nn.Module` from a batch to logits. It is left as it is: a copy is put in inference
            mode, in float32. If it draws random numbers, the classifier is stochastic.
        input_shape: Of one example. Three numbers are (H, W, C): the module is given NCHW, and the
            classifier takes NHWC. Inputs of any other rank reach the module unchanged.
        name: What results call the model. By default its class.

    Raises:
        InputError: If the module cannot be translated faithfully. The message names the cause.
    """
    stored, _ = translate(module, input_shape)
    return stored.classifier(name or stored.origin.partition(",")[0])
