"""Tangent spaces of the data, and the part of a perturbation that lies in them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

# Added to the Gram matrix, so that two nearly equal unit vectors do not span a spurious direction.
_RIDGE = 1e-5


class Tangents(NamedTuple):
    """A tangent space at every input, inside one fixed subspace. Only small matrices are made per example.

    Attributes:
        frame: Orthonormal rows that span the subspace, over the flattened features.
        directions: Takes a batch, and gives vectors that span each example's tangent space, in the
            coordinates of `frame`: shape (examples, vectors, rows of `frame`).
    """

    frame: Array
    directions: Partial

    def component(self, x: Array, delta: Array) -> Array:
        """Returns the length of the orthogonal projection of each `delta` on the tangent space at its `x`."""
        exact, vectors = lax.Precision.HIGHEST, self.directions(x)
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=2, keepdims=True), 1e-12)
        within = jnp.matmul(delta.reshape(len(x), -1), self.frame.T, precision=exact)
        along = jnp.matmul(vectors, within[..., None], precision=exact)
        gram = jnp.matmul(vectors, vectors.mT, precision=exact) + _RIDGE * jnp.eye(vectors.shape[1])
        return jnp.sqrt(jnp.maximum(jnp.sum(along * jnp.linalg.solve(gram, along), axis=(1, 2)), 0))
