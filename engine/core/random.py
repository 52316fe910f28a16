"""Random keys, and the generator that attack kernels draw from.

Every key is a hash of what is being computed, such as the seed, the example and the restart. So the draws
do not depend on the batch size, the device or the order of the work.

On a CPU, each use of JAX's Threefry generator takes up to two seconds to compile, and a random start then
costs a fifth of a small model's gradient. Attacks do not need cryptographic quality, so kernels get keys
for a counter-based integer hash, which `jax.random` accepts like any other key. A stochastic model's own
draws still come from Threefry.
"""

import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl

# The multipliers of MurmurHash3's finaliser, and 2**32 over the golden ratio.
_MULTIPLIERS, _GOLDEN = (np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)), np.uint32(0x9E3779B9)


def _mix(word: Array) -> Array:
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        word = (word ^ (word >> shift)) * multiplier
    return word ^ (word >> 16)


def _hash(key: Array, counter: Array) -> Array:
    return _mix(_mix(counter * _GOLDEN + key[0]) ^ key[1])


def _counters(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _fold_in(key: Array, data: Any) -> Array:
    return _hash(key[::-1], 2 * jnp.asarray(data, np.uint32) + _counters((2,)))


def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return _hash(~key, _counters((*shape, 2)))


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    if width == 64:
        return lax.bitcast_convert_type(_hash(key, _counters((*shape, 2))), np.uint64)
    return _hash(key, _counters(shape)).astype(f"uint{width}")


_IMPLEMENTATION: Any = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.zeros(2, np.uint32), seed),
    split=_split,
    random_bits=_bits,
    fold_in=_fold_in,
    name="jostle",
    tag="jostle",
)


def kernel_key(key_data: Array) -> Array:
    """Wraps the key data from `derive_key` as a JAX key of the hash-based generator."""
    key: Array = jax.random.wrap_key_data(key_data, impl=_IMPLEMENTATION)
    return key


def derive_key(*parts: int | float | str) -> np.ndarray:
    """Hashes plain Python values into key data: two uint32 words. It uses NumPy only."""
    return np.array([digest(*parts)], "<u8").view("<u4")


def digest(*parts: object) -> int:
    """Hashes plain Python values into a number of 64 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def digest_rows(first: np.ndarray, *others: np.ndarray | np.uint64) -> np.ndarray:
    """Hashes each row of some columns into a uint64. A column holds whole numbers, floats or text."""
    total = np.zeros(len(first), np.uint64)
    for column in (first, *others):
        if column.dtype == object:
            column = np.fromiter(map(functools.cache(digest), column), np.uint64)  # type: ignore[arg-type]
        total ^= (
            column.astype(np.float64).view(np.uint64)
            if column.dtype.kind == "f"
            else column.astype(np.uint64)
        )
        # This is one step of the generator SplitMix64.
        total += np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            total = (total ^ (total >> np.uint64(shift))) * np.uint64(multiplier)
    return total
