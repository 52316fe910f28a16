"""Answers a module's questions about its own weights during export, where tensors have no values.

`if (std == 0).any()` in torchvision's `Normalize` is such a question. Its answer is the same for every
input, so it is taken from an ordinary run. A question about the input or a random draw gets no answer.
"""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_QUESTIONS = {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item, Tensor.tolist}


class _Varying(TorchDispatchMode):
    """Follows the input and random draws. By storage, so that writing through a view counts."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {x.untyped_storage()}

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() in self._storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _pytree.tree_leaves((args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags or any(map(self.holds, given)):
            tensors = [value for value in _pytree.tree_leaves(result) if isinstance(value, Tensor)]
            self._storages.update(tensor.untyped_storage() for tensor in tensors)
        return result


class Answers(TorchFunctionMode):
    """Records the answers of `run(x)`. Within it as a context, they are given again at the same places."""

    def __init__(self, run: Callable[[Tensor], Any], x: Tensor) -> None:
        super().__init__()
        self._answers: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._varying: _Varying | None = _Varying(x)
        with self._varying, self:
            run(x)
        self._varying = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _QUESTIONS:
            return func(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        answers = self._answers[caller.f_code.co_filename, caller.f_lineno, func]
        if self._varying is None:
            known = answers.popleft() if answers else None
            return func(*args) if known is None else known
        answer = func(*args)
        answers.append(None if self._varying.holds(args[0]) else answer)
        return answer
