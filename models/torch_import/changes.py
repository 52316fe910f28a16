"""Notices that a module has changed since it was imported, without keeping it alive."""

import contextlib
import types
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jostle.models.torch_import.modules import unwrapped


class Watch:
    """Remembers the state of each part of a module.

    The module is often a wrapper that is dropped at once, as in `from_torch(nn.Sequential(normalise, net))`,
    while `net` goes on training. So each part is watched for itself, and `copy`, the import's private copy,
    stands in for those that are gone.
    """

    def __init__(self, module: nn.Module, copy: nn.Module) -> None:
        self._module, self._copy = weakref.ref(module), copy
        self._originals: dict[nn.Module, weakref.ref[nn.Module]] = {}
        self._pair(unwrapped(module), copy)
        self._parts = weakref.WeakSet(module.modules())
        self._states = weakref.WeakKeyDictionary(self._present_states())

    def changed_module(self) -> nn.Module | None:
        """Returns the module as it is now, or None if it is as it was."""
        if self._present_states() == dict(self._states):
            return None
        return self._present(self._copy) if (module := self._module()) is None else module

    def _present_states(self) -> dict[nn.Module, Any]:
        parts = list(self._parts)
        known = frozenset(map(id, parts))
        return {part: _state_of_module(part, known, set()) for part in parts}

    def _pair(self, original: nn.Module, copy: nn.Module) -> None:
        self._originals[copy] = weakref.ref(original)
        for name, child in copy.named_children():
            if (source := original._modules.get(name)) is not None:
                self._pair(unwrapped(source), child)

    def _present(self, copy: nn.Module) -> nn.Module:
        if copy in self._originals and (original := self._originals[copy]()) is not None:
            return original
        stand_in = object.__new__(type(copy))
        children = {name: self._present(child) for name, child in copy._modules.items() if child is not None}
        # A layer that trains within a module that does not would be taken for Monte Carlo dropout.
        training = copy.training or any(
            child.training and not copy.get_submodule(name).training for name, child in children.items()
        )
        vars(stand_in).update(vars(copy), _modules=copy._modules | children, training=training)
        return stand_in


def _state_of_module(module: nn.Module, parts: frozenset[int], seen: set[int]) -> Any:
    # Training mode is switched off by an import, except in a layer that was put back into it.
    left_training = [name for name, child in module.named_children() if child.training > module.training]
    attributes = {name: value for name, value in vars(module).items() if name != "training"}
    return (
        type(module),
        left_training,
        [(name, _state(value, parts, seen)) for name, value in attributes.items()],
    )


def _state(value: Any, parts: frozenset[int], seen: set[int]) -> Any:
    """What a forward pass could read of a value, in a form that compares equal while that is unchanged."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        return _checksum(value)
    if id(value) in parts:
        return weakref.ref(value)
    if id(value) in seen:
        return None
    if isinstance(value, nn.Module):
        return _state_of_module(value, parts, seen | {id(value)})
    if isinstance(value, types.FunctionType):
        captured = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has been deleted.
                captured.append(_state(cell.cell_contents, parts, seen | {id(value)}))
        return value.__code__, captured
    if isinstance(value, Mapping):
        return [(str(key), _state(item, parts, seen | {id(value)})) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_state(item, parts, seen | {id(value)}) for item in value]
    return id(value)


def _checksum(values: Tensor | np.ndarray) -> Any:
    """Reads every value, since an edit through `.data` or NumPy leaves a tensor's version as it was."""
    if isinstance(values, np.ndarray):
        return values.shape, values.dtype, zlib.crc32(values.tobytes())
    if nn.parameter.is_lazy(values) or values.is_meta:
        return None
    dense = (values.dequantize() if values.is_quantized else values).detach().to_dense().cpu()
    as_bytes = (
        dense.resolve_conj().contiguous().reshape(-1).as_strided([dense.numel()], [1]).view(torch.uint8)
    )
    return values.shape, values.dtype, zlib.crc32(as_bytes.numpy().data)
