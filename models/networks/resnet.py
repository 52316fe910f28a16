"""The CIFAR ResNet of He et al. (2016), whose shortcuts have no weights."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array


class _ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (3, 3), stride, padding=1, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, epsilon=1e-5, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        y: Array = self.norm(self.conv(x))
        return y


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.stride, self.extra = stride, (outputs - inputs) // 2
        self.first = _ConvNorm(inputs, outputs, stride, rngs)
        self.second = _ConvNorm(outputs, outputs, 1, rngs)

    def __call__(self, x: Array) -> Array:
        shortcut = x
        if self.stride > 1:
            shortcut = jnp.pad(
                x[:, :: self.stride, :: self.stride], [(0, 0)] * 3 + [(self.extra, self.extra)]
            )
        return nnx.relu(self.second(nnx.relu(self.first(x))) + shortcut)


class CifarResNet(nnx.Module):
    """Three stages of `blocks` blocks each, for a depth of `6 * blocks + 2`."""

    def __init__(
        self, input_shape: Sequence[int], blocks: int, width: int, classes: int, *, rngs: nnx.Rngs
    ) -> None:
        self.stem = _ConvNorm(input_shape[-1], width, 1, rngs)
        widths = [width << stage for stage in range(3) for _ in range(blocks)]
        self.blocks = nnx.List(
            _Block(inputs, outputs, outputs // inputs, rngs)
            for inputs, outputs in zip([width, *widths], widths, strict=False)
        )
        self.head = nnx.Linear(widths[-1], classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))
