"""From a module to a graph, through `torch.export`."""

import contextlib
import io
import logging
import math
import operator
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from jostle.engine.errors import InputError, first_line
from jostle.models.torch_import import graph
from jostle.models.torch_import.graph import Graph, Node
from jostle.models.torch_import.modules import Logits, Shape, as_torch
from jostle.models.torch_import.operations import layers, sampling

# The type of a result is stored with its node, and the rest means nothing in JAX.
_IGNORED = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "generator",
    "implicit",
}
_NARROWED = {"float64": "float32", "int64": "int32"}
# PyTorch rewrites these as other operations, although they share a name with one of ours.
_ALWAYS_DECOMPOSED = {"max.other", "min.other", "where.ScalarOther", "where.ScalarSelf", "where.Scalar",
    "where.default", "var.default", "var.dim", "squeeze.default", "squeeze.dim"}  # fmt: skip
_RESAMPLING = ("upsample_", "_upsample_", "_adaptive_avg_pool")


def export(model: Logits, shape: Shape) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the graph of a module and its weights."""
    try:
        program, batched = _program(model, shape, batch=2), True
    except Exception as error:  # Export runs the user's code, which can raise anything.
        if isinstance(error, InputError) or _depends_on_data(error):
            raise _explained(error) from error
        try:
            # A module that loops over its examples, say, can be exported only for a fixed number of them.
            program, batched = _program(model, shape, batch=1), False
        except Exception as second:
            raise _explained(second) from second
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise InputError(f"the module changes its own state on every call: {', '.join(changed[:5])}")
    translation = _Translation(program)
    translated = Graph(translation.nodes, shape, batched)
    if translated.stochastic and not batched:
        raise InputError("a module that draws random numbers must not loop over its batch, or fix its size")
    return translated, translation.weights


def _program(model: Logits, shape: Shape, batch: int) -> ExportedProgram:
    x = as_torch(torch.zeros(batch, *shape))
    dynamic = ({0: torch.export.Dim.DYNAMIC},) if batch > 1 else None
    model.exporting = True
    try:
        with _quiet():
            program = torch.export.export(model, (x,), dynamic_shapes=dynamic, strict=False)
            table = torch.export.default_decompositions()
            for target in list(table.keys()):
                if _is_ours(target):
                    del table[target]
            return program.run_decompositions(table)
    finally:
        model.exporting = False


def _is_ours(target: Any) -> bool:
    """Whether to keep an operation whole. PyTorch's rewrites are slower, and can differ at a corner."""
    if target.__name__ in _ALWAYS_DECOMPOSED:
        return False
    return _name(target) in graph.NAMES or _name(target).startswith(_RESAMPLING)


def _name(target: Any) -> str:
    name: str = target.__name__
    if getattr(target, "namespace", "aten") not in ("aten", "jostle"):
        return str(target)
    return name if name in graph.NAMES else name.partition(".")[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints pages, and the user is to get one line."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _depends_on_data(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__


def _explained(error: Exception) -> InputError:
    if isinstance(error, InputError):
        return InputError(str(error))
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    if _depends_on_data(error):
        return InputError(
            f"the module's control flow or shapes depend on the values of a tensor{place}; "
            "write that step with torch.where, or in JAX with model.with_preprocessing"
        )
    return InputError(f"torch.export fails on the module{place}: {first_line(error)}")


class _Translation:
    """The nodes that the logits need, and the weights that they read."""

    def __init__(self, program: ExportedProgram) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, np.ndarray] = {}
        self._unknown: set[str] = set()
        stored = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        self._tensors: dict[str, Any] = {s.arg.name: stored[s.target] for s in specs if s.target in stored}
        (self._input,) = program.graph_signature.user_inputs
        output = program.graph.output_node().args[0][-1]  # type: ignore[index]
        # What the module computes from its input. Only there does a gradient matter.
        self._live = {self._input}
        for node in program.graph.nodes:
            if _is_tensors(node) and any(source.name in self._live for source in node.all_input_nodes):
                self._live.add(node.name)
        wanted = {output.name}  # type: ignore[union-attr]
        for node in reversed(program.graph.nodes):
            # A draw is kept even if nothing reads it, so that draws stay in step with PyTorch's.
            if node.op == "call_function" and (
                node.name in wanted or _name(node.target) in sampling.OPERATIONS
            ):
                self.nodes.append(self._node(node))
                wanted.update(self.nodes[-1].reads)
        if self._unknown:
            raise InputError(f"the module uses what cannot be translated: {', '.join(sorted(self._unknown))}")
        self.nodes = [*self.nodes[::-1], Node("logits", "alias", [self._encoded(output)], {})]

    def _node(self, node: fx.Node) -> Node:
        name, value = _name(node.target), node.meta.get("val")
        args, options = _arguments(node)
        if name.startswith(_RESAMPLING):
            name, args, options = "resample", [args[0], self._matrices(node)], {}
        elif name == "squeeze":
            # Settled now, so that a batch of one keeps its axis.
            sizes = args[0].meta["val"].shape
            args[1] = [dim for dim in args[1] if isinstance(sizes[dim], int) and sizes[dim] == 1]
        elif name == graph.CUSTOM_BACKWARD:
            live = [i for i, source in enumerate(args[2]) if source.name in self._live]
            args[2:] = [[each[i] for i in live] for each in args[2:]]
            name, args = (name, args) if live else ("alias", args[:1])
        elif name == "getitem" and args[1] and _name(args[0].target) in layers.FIRST_RESULT_ONLY:
            self._unknown.add(f"the indices or statistics of {args[0].target}")
        if name not in graph.NAMES:
            self._unknown.add(str(node.target))
            return Node(node.name, name, [self._encoded(source) for source in node.all_input_nodes], {})
        dtype = _dtype(value) if isinstance(value, Tensor) else None
        if dtype not in (None, *graph.DTYPES):
            self._unknown.add(f"{dtype} numbers")
        return Node(
            node.name, name, self._encoded(args), {k: self._encoded(v) for k, v in options.items()}, dtype
        )

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._encoded(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if not isinstance(value, fx.Node):
            if not isinstance(value, int | float | str | dict | None):
                self._unknown.add(f"an argument {value}")
            return value
        if value.op != "get_attr" and not _is_tensors(value):
            return self._size(value.meta["val"])
        if value.name in self._tensors:
            tensor = self._tensors[value.name].detach()
            dtype = torch.float32 if tensor.is_floating_point() else getattr(torch, _dtype(tensor))
            self.weights[value.name] = tensor.to(dtype).numpy()
        return {"ref": graph.INPUT if value.name == self._input else value.name}

    def _size(self, number: Any) -> Any:
        """A number that was computed from the shapes of tensors."""
        if isinstance(number, int | float):
            return number
        expression = number.node.expr
        symbols = list(expression.free_symbols)
        if isinstance(number, torch.SymInt) and number.node.has_hint() and len(symbols) <= 1:
            one, two, *more = (int(expression.subs(dict.fromkeys(symbols, n))) for n in (1, 2, 3, 1009))
            if more == [one + (n - 1) * (two - one) for n in (3, 1009)]:
                return {"batch": [two - one, 2 * one - two]} if one != two else one
        self._unknown.add("a Python number or a size that depends on the data or the batch, as from .item()")
        return None

    def _matrices(self, node: fx.Node) -> list[dict[str, str]]:
        """A resizing is one matrix per axis. Asking PyTorch for them gets its every convention right."""
        x, *rest = fx.node.map_arg(node.args, lambda source: source.meta["val"])  # type: ignore[arg-type,return-value]
        count = int(_name(node.target).partition("d_")[0].rstrip("d")[-1])
        sizes, names = list(x.shape[-count:]), []  # type: ignore[union-attr]
        if not all(isinstance(size, int) for size in (*sizes, *node.meta["val"].shape[-count:])):
            self._unknown.add(f"{node.target} to a size that depends on the data")
            return []
        for axis, size in enumerate(sizes):
            rows = []
            for line in torch.eye(size):
                image = line.reshape(-1, *[1] * (count - 1 - axis)).expand(1, 1, *sizes).contiguous()
                resized = node.target(image, *rest, **node.kwargs)[0, 0]  # type: ignore[operator]
                rows.append(resized.movedim(axis, 0).reshape(resized.shape[axis], -1)[:, 0].clone())
            names.append(f"{node.name}.{axis}")
            self.weights[names[-1]] = torch.stack(rows).numpy()
        return [{"ref": name} for name in names]


def _is_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor | list | tuple)


def _dtype(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return _NARROWED.get(name, name)


def _arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with their defaults filled in: by position, and those that can only be named."""
    if node.target is operator.getitem or not hasattr(node.target, "_schema"):
        return list(node.args), dict(node.kwargs)
    args, options = [], {}
    for position, argument in enumerate(node.target._schema.arguments):
        given = position < len(node.args)
        value = node.args[position] if given else node.kwargs.get(argument.name, argument.default_value)
        if argument.name in _IGNORED:
            continue
        if argument.kwarg_only:
            options[argument.name] = value
        else:
            args.append(value)
    return args, options
