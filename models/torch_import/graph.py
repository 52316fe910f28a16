"""A translated model as a list of operations: its JSON form, its size limits, and how it runs in JAX.

A stored graph may come from an untrusted source. It can name only the operations in the tables here, and it
is traced to check its sizes before any array is allocated.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jostle.engine.core import jaxprs
from jostle.engine.core.errors import InputError, first_line
from jostle.models.torch_import.operations import layers, pointwise, reductions, sampling, shapes
from jostle.models.torch_import.tensors import Tensor, channels_last

FAMILY, VERSION = "torch_graph", 2
Layout = Literal["NCHW", "NHWC", "NDHW"]
LAYOUTS = get_args(Layout)
INPUT = "x"
COTANGENT, CUSTOM_BACKWARD = "cotangent", "custom_backward"
"""`custom_backward(value, cotangent, inputs, gradients)` is `value`, with a backward pass that computes
`gradients` from the node `cotangent`. The nodes in between run only then."""
OPERATIONS = pointwise.OPERATIONS | shapes.OPERATIONS | reductions.OPERATIONS | layers.OPERATIONS
NAMES = {*OPERATIONS, *sampling.OPERATIONS, COTANGENT, CUSTOM_BACKWARD}
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "float16", "bfloat16", "float32", "complex64")
MAX_NODES = 20_000
MAX_TENSOR, MAX_VALUES = 2**30, 2**36
"""The most values that a graph may compute for one example: in one tensor, and in all tensors together."""


class Node(NamedTuple):
    """One operation.

    Attributes:
        name: What later nodes call its result.
        op: One of `NAMES`.
        args: JSON values, in which `{"ref": name}` is the input, a weight or an earlier result,
            `{"batch": [a, b]}` is `a * batch size + b`, and `{"float": "-inf"}` is not finite.
        options: Keyword arguments, in the same form.
        dtype: What a single result is cast to.
    """

    name: str
    op: str
    args: list[Any]
    options: dict[str, Any]
    dtype: str | None = None

    @property
    def reads(self) -> list[str]:
        return list(_references([self.args, list(self.options.values())]))


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        yield from itertools.chain.from_iterable(map(_references, value))
    elif isinstance(value, dict) and "ref" in value:
        yield value["ref"]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A translated module. Its nodes run in order, and the last one gives the logits.

    Attributes:
        nodes: The operations.
        input_shape: The shape of one example. An image is (H, W, C), and a volume with no channel axis is
            (D, H, W, 1).
        batched: False if the nodes are valid only for a batch of one, and are vmapped over the examples.
        layout: The layout in which the nodes take images or volumes. Any other input reaches them unchanged.
    """

    nodes: Sequence[Node]
    input_shape: tuple[int, ...]
    batched: bool = True
    layout: Layout = "NCHW"

    @property
    def stochastic(self) -> bool:
        return any(node.op in sampling.OPERATIONS for node in self.nodes)

    def config(self) -> dict[str, Any]:
        """Returns the graph as JSON values."""
        head = {"graph_version": VERSION, "input_shape": list(self.input_shape), "batched": self.batched}
        return {**head, "layout": self.layout, "nodes": [node._asdict() for node in self.nodes]}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Graph":
        """Reads and validates what `config` returned, in this or an earlier version of jostle."""
        config = _upgrade(config)
        if not 0 < len(config["nodes"]) <= MAX_NODES:
            raise InputError(f"a graph has 1 to {MAX_NODES:,} operations, not {len(config['nodes']):,}")
        nodes = [Node(**node) for node in config["nodes"]]
        unknown = ({node.op for node in nodes} - NAMES) | ({node.dtype for node in nodes} - {None, *DTYPES})
        if unknown:
            raise InputError(f"the graph has unknown operations or types: {sorted(unknown, key=str)[:20]}")
        shape, layout = checked_shape(config["input_shape"]), config["layout"]
        if layout not in LAYOUTS or (layout == "NDHW" and shape[3:] != (1,)):
            raise InputError(f"the graph has the layout {layout!r} for examples of shape {shape}")
        return cls(nodes, shape, bool(config["batched"]), layout)

    def check(self, weights: Mapping[str, Any]) -> None:
        """Refuses a graph that does not run on one example, or is too large. Computes nothing."""
        x = jax.ShapeDtypeStruct((1, *self.input_shape), jnp.float32)

        def total(x: Array, weights: Mapping[str, Array]) -> Array:
            return self(weights, x, jax.random.key(0)).sum()

        has_backward = any(node.op == CUSTOM_BACKWARD for node in self.nodes)
        program = jax.make_jaxpr(jax.grad(total) if has_backward else total)(x, weights)
        sizes = jaxprs.result_sizes(program.jaxpr)
        if max(sizes) > MAX_TENSOR or sum(sizes) > MAX_VALUES:
            raise InputError(
                f"for one example, the graph computes {max(sizes):,} values in a tensor and {sum(sizes):,} "
                f"in all; the limits are {MAX_TENSOR:,} and {MAX_VALUES:,}"
            )

    def __call__(self, weights: Mapping[str, Array], x: Array, key: Array | None = None) -> Array:
        """Returns the logits of a batch."""
        count = itertools.count()
        base: Any = key
        return self.run(weights, x, lambda sampler: sampler(jax.random.fold_in(base, next(count))))

    def run(self, weights: Mapping[str, Array], x: Array, draw: sampling.Draw) -> Array:
        """Returns the logits of a batch, with random numbers from `draw`."""
        if self.layout == "NDHW" and x.shape[1:] in (self.input_shape, self.input_shape[:3]):
            x = x.reshape(x.shape[:4])
        elif x.shape[1:] != self.input_shape:
            raise InputError(f"the model takes examples of shape {self.input_shape}, not {x.shape[1:]}")

        def logits(x: Array) -> Array:
            values = {name: Tensor.of(weight) for name, weight in weights.items()}
            permuted = x.ndim == 4 and self.layout == "NCHW"
            values[INPUT] = Tensor(x, channels_last(4)) if permuted else Tensor.of(x)
            result: Array = _Run(values, len(x), draw).through(self.nodes)[self.nodes[-1].name].plain
            return result

        return logits(x) if self.batched else jax.vmap(lambda one: logits(one[None])[0])(x)


def _upgrade(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts a stored graph to the present version. No other code knows the earlier versions."""
    version = config["graph_version"]
    if version > VERSION:
        raise InputError(f"the graph has version {version}; this jostle reads up to {VERSION}")
    # Version 1 had no layout: every module took its images as NCHW.
    return {**config, "layout": "NCHW"} if version < 2 else config


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Returns `shape` as a tuple of integers, and refuses anything that is not the shape of one example."""
    sides = tuple(shape) if isinstance(shape, Sequence) else ()
    if not sides or not all(hasattr(side, "__index__") and side > 0 for side in sides):
        raise InputError(f"input_shape must be positive whole numbers, such as (32, 32, 3), not {shape!r}")
    if math.prod(map(int, sides)) > 2**26:
        raise InputError(f"an example of shape {sides} has more than the limit of {2**26:,} values")
    return tuple(map(int, sides))


@dataclasses.dataclass
class _Run:
    """One evaluation of a list of nodes.

    Attributes:
        values: The input, the weights and the results so far, by name.
        batch: The batch size.
        draw: The source of random numbers. A backward pass has none.
        deferred: The nodes of a custom backward pass, which run only when a gradient is taken.
    """

    values: dict[str, Any]
    batch: int
    draw: sampling.Draw | None
    deferred: dict[str, Node] = dataclasses.field(default_factory=dict)

    def through(self, nodes: Sequence[Node]) -> dict[str, Any]:
        for node in nodes:
            waits = node.op == COTANGENT or not self.deferred.keys().isdisjoint(node.reads)
            if waits and node.op != CUSTOM_BACKWARD:
                self.deferred[node.name] = node
                continue
            try:
                self.values[node.name] = self._result(node)
            except InputError:
                raise
            except Exception as error:  # Arguments that make no sense can raise anything in JAX.
                message = f"the operation {node.op} at {node.name} fails: {first_line(error)}"
                raise InputError(message) from error
        return self.values

    def _result(self, node: Node) -> Any:
        if node.op == CUSTOM_BACKWARD:
            return self._with_backward(*node.args)
        args, options = self.read(node.args), {name: self.read(v) for name, v in node.options.items()}
        if node.op in sampling.OPERATIONS:
            result = sampling.OPERATIONS[node.op](self.draw, *args, **options)
        else:
            result = OPERATIONS[node.op](*args, **options)
        if node.dtype and (result.array.dtype != node.dtype or result.array.weak_type):
            result = result.holding(lax.convert_element_type(result.array, jnp.dtype(node.dtype)))
        return result

    def read(self, value: Any) -> Any:
        """Decodes an argument of a node."""
        match value:
            case list():
                return [self.read(item) for item in value]
            case {"ref": name}:
                return self.values[name]
            case {"batch": [int(factor), int(offset)]}:
                return factor * self.batch + offset
            case {"float": text}:
                return float(text)
        return value

    def _with_backward(self, value: Any, cotangent: Any, inputs: list[Any], gradients: list[Any]) -> Any:
        """Returns `value` with the deferred nodes as its backward pass."""
        nodes = [node for node in self.deferred.values() if node.op != COTANGENT]
        read = itertools.chain(_references(gradients), *(node.reads for node in nodes))
        saved = {name: self.values[name] for name in read if name not in self.deferred}
        self.deferred.clear()
        result, sources = self.read(value), self.read(inputs)
        orders, batch = [source.order for source in sources], self.batch

        def backward(saved: dict[str, Any], incoming: Tensor) -> Any:
            run = _Run({**saved, cotangent["ref"]: incoming}, batch, None)
            run.through(nodes)
            pairs = zip(run.read(gradients), orders, strict=True)
            return None, [gradient.stored_as(order) for gradient, order in pairs], None

        @jax.custom_vjp
        def custom(result: Tensor, sources: list[Array], saved: dict[str, Any]) -> Tensor:
            return result

        custom.defvjp(lambda result, sources, saved: (result, saved), backward)
        return custom(result, [source.array for source in sources], saved)
