"""Random crops and flips of NHWC images."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_SHIFT_SHARE = 8


def augment(kind: str, key: Array, x: Array) -> Array:
    """Applies one of `recipe.AUGMENTATIONS` to a batch. Crops are padded with each image's edge pixels."""
    crop_key, flip_key = jax.random.split(key)
    if "flip" in kind:
        x = jnp.where(jax.random.bernoulli(flip_key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)
    if "crop" in kind:
        size, reach = x.shape[1:], min(x.shape[1:3]) // _SHIFT_SHARE
        corners = jax.random.randint(crop_key, (len(x), 2), 0, 2 * reach + 1)
        padded = jnp.pad(x, [(0, 0), (reach, reach), (reach, reach), (0, 0)], mode="edge")
        x = jax.vmap(lambda image, corner: lax.dynamic_slice(image, (*corner, 0), size))(padded, corners)
    return x
