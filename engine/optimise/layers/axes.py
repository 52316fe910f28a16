"""The description of a spatial axis, and the padding, that the rewritten convolutions share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Axis(NamedTuple):
    """One spatial axis of a convolution: `out[o] = sum_k w[k] * spread(x)[o * stride + k - pad]`.

    `spread` puts `dilation - 1` zeros between neighbouring inputs. `inputs` and `outputs` are the lengths of
    `x` and `out`, and `taps` is that of the kernel `w`.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    pad: int

    def transposed(self) -> "Axis":
        """Returns the axis of the convolution that computes the input gradient, with the flipped kernel."""
        pad = self.taps - 1 - self.pad
        return Axis(self.outputs, self.inputs, self.taps, self.dilation, self.stride, pad)


def padded(x: Array, axis: int, before: int, length: int) -> Array:
    """Puts `before` zeros at the start of an axis, and then pads or crops its end to reach `length`.

    A negative `before` crops the start. This concatenates, since XLA does not vectorise a pad that it has
    fused.
    """
    x = lax.slice_in_dim(x, max(-before, 0), min(length - before, x.shape[axis]), axis=axis)

    def zeros(count: int) -> Array:
        return jnp.zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)

    before = max(before, 0)
    return jnp.concatenate([zeros(before), x, zeros(length - before - x.shape[axis])], axis)
