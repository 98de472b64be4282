"""Fast random keys and noise. A cheap kernel spends most of its time generating random numbers.

The generator is SplitMix64 (Steele, Lea and Flood 2014), as a JAX key type. Its nth output is a hash of
`key + n * GAMMA`, so it needs no loop, and two multiplications where Threefry takes twenty rounds.
"""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.jax_compat import ShapedArray, define_primitive, define_prng_impl
from jaxmcmc.trees import Shape

GAMMA = np.uint64(0x9E3779B97F4A7C15)
# The salts (digits of pi) make split(key), fold_in(key, i) and bits(key) independent.
SPLIT_SALT = np.uint64(0x243F6A8885A308D3)
FOLD_SALT = np.uint64(0x13198A2E03707344)
MAP_STREAM, JITTER_STREAM = (1,), (2,)  # of `Result.map` and of the initial offsets; a run uses the default


def _hash_counter(state: jax.Array, counter: jax.Array) -> jax.Array:
    return _mix_word(state + (counter + np.uint64(1)) * GAMMA)


def _mix_word(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def _pack_state(key: jax.Array) -> jax.Array:
    return key[0].astype(np.uint64) << np.uint64(32) | key[1].astype(np.uint64)


def _unpack_state(state: jax.Array) -> jax.Array:
    shifts = np.uint64(32) - np.uint64(32) * lax.broadcasted_iota(np.uint64, (*state.shape, 2), state.ndim)
    return (state[..., None] >> shifts).astype(np.uint32)


def _make_counters(shape: Shape) -> jax.Array:
    return lax.iota(np.uint64, math.prod(shape)).reshape(shape)


# JAX calls these four only during lowering, so their 64-bit values never appear in the user's trace.
def _seed_key(seed: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return _unpack_state(_hash_counter(seed.astype(np.uint64), _make_counters(())))


def _split_key(key: jax.Array, shape: Shape) -> jax.Array:
    with jax.enable_x64(True):
        return _unpack_state(_hash_counter(_pack_state(key) ^ SPLIT_SALT, _make_counters(shape)))


def _fold_in(key: jax.Array, data: Any) -> jax.Array:
    with jax.enable_x64(True):
        return _unpack_state(_hash_counter(_pack_state(key) ^ FOLD_SALT, data.astype(np.uint64)))


def _generate_bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
    """`key` has shape (2, *batch), and the result (*shape, *batch)."""
    with jax.enable_x64(True):
        counters = _make_counters((*shape, *(1 for _ in key.shape[1:])))
        return (_hash_counter(_pack_state(key), counters) >> np.uint64(64 - width)).astype(f"uint{width}")


SPLITMIX: Any = define_prng_impl(
    key_shape=(2,),
    seed=_seed_key,
    split=_split_key,
    random_bits=_generate_bits,
    fold_in=_fold_in,
    name="splitmix64",
    tag="smix",
)


def _generate_stream_bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
    """For `shape` (step, ..., chain), or (step,) for noise that all chains share."""
    with jax.enable_x64(True):
        first_step, substep_count, first_chain = (key[index].astype(np.uint64) for index in (2, 3, 4))
        counter_shape = (*shape[:-1], 1) if len(shape) > 1 else shape
        first_counter = first_step * substep_count * np.uint64(math.prod(counter_shape[1:]))
        word = _pack_state(key) + (first_counter + _make_counters(counter_shape) + np.uint64(1)) * GAMMA
        if len(shape) > 1:
            # Chain c starts c * GAMMA outputs in. Multiples of the golden ratio are as far apart as can be.
            word += (first_chain + _make_counters(shape[-1:])) * np.uint64(int(GAMMA) ** 2 % 2**64)
        return (_mix_word(word) >> np.uint64(64 - width)).astype(f"uint{width}")


def _keep_stream_position(derive: Any) -> Any:
    """Apply a function of a SplitMix key to the first two words of a stream key."""

    def derive_stream(key: jax.Array, argument: Any) -> jax.Array:
        derived = derive(key[:2], argument)
        return jnp.concatenate([derived, jnp.broadcast_to(key[2:], (*derived.shape[:-1], 3))], axis=-1)

    return derive_stream


# A stream key also holds the indices of a first step and a first chain. Each output depends on its own
# step and chain alone, and not on how a run is cut into tiles and blocks.
STREAM: Any = define_prng_impl(
    key_shape=(5,),
    seed=lambda seed: jnp.append(_seed_key(seed), np.array([0, 1, 0], np.uint32)),
    split=_keep_stream_position(_split_key),
    random_bits=_generate_stream_bits,
    fold_in=_keep_stream_position(_fold_in),
    name="splitmix64_stream",
    tag="smixs",
)


def make_stream_key(key_data: jax.Array, first_step: Any = 0, first_chain: Any = 0) -> jax.Array:
    position = jnp.stack([jnp.asarray(index).astype(np.uint32) for index in (first_step, 1, first_chain)])
    return jax.random.wrap_key_data(jnp.concatenate([key_data, position]), impl=STREAM)


def subdivide_steps(key: jax.Array, count: int) -> jax.Array:
    """A stream key whose leading axis has `count` rows for each step."""
    return jax.random.wrap_key_data(jax.random.key_data(key).at[3].multiply(np.uint32(count)), impl=STREAM)


def _infer_bits_type(key: Any, *, width: int, shape: Shape) -> ShapedArray:
    return ShapedArray((*shape, *key.shape[1:]), np.dtype(f"uint{width}"))


def _batch_bits(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    bits = _bind_bits(jnp.moveaxis(operands[0], axes[0], -1), **params)
    return bits, bits.ndim - 1


_bind_bits = define_primitive("splitmix_bits", _generate_bits, _infer_bits_type, _batch_bits)


def generate_batched_bits(keys: jax.Array, width: int, shape: Shape) -> jax.Array:
    """Each chain's bits from its own key, generated with the chain axis last. `vmap` would transpose."""
    return _bind_bits(jax.random.key_data(keys).T, width=width, shape=shape)


def wrap(key_data: jax.Array) -> jax.Array:
    """The SplitMix key with `key_data`, a uint32 array of shape (2,)."""
    return jax.random.wrap_key_data(key_data, impl=SPLITMIX)


def fast_key(key: jax.Array) -> jax.Array:
    """A SplitMix key drawn from any JAX key."""
    return wrap(jax.random.bits(key, (2,), np.uint32))


def draw_key_data(key: jax.Array, steps: int, chains: Shape) -> jax.Array:
    """The data of a new key for each step and chain, shaped (step, 2, *chains)."""
    return jax.random.bits(key, (steps, 2, *chains), np.uint32)


def derive_key_data(seed: Any, count: int, stream: tuple[int, ...] = ()) -> np.ndarray:
    """The data of `count` independent keys, shaped (count, 2), from an integer or a JAX key.

    For one `seed`, the keys of different values of `stream` are independent.
    """
    entropy: Any = None
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        entropy = np.asarray(jax.random.key_data(seed)).tolist() if seed.shape == () else None
    elif isinstance(seed, jax.Array | np.ndarray) and (seed.shape, seed.dtype) == ((2,), np.uint32):
        entropy = np.asarray(seed).tolist()
    elif isinstance(seed, numbers.Integral | jax.Array | np.ndarray) and np.asarray(seed).ndim == 0:
        number = np.asarray(seed).item()
        entropy = [int(number < 0), abs(number)] if type(number) is int else None
    if entropy is None:
        raise TypeError(f"seed must be an integer, one JAX key or None, but got {seed!r}. Try seed=0.")
    return np.random.SeedSequence(entropy, spawn_key=stream).generate_state(2 * count).reshape(count, 2)


def uniform(key: jax.Array, shape: Shape, dtype: Any = np.float32) -> jax.Array:
    """Uniform draws strictly between 0 and 1. In float32 they reach down to 2^-32."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    width = 8 * dtype.itemsize
    steps = (jax.random.bits(key, shape, f"uint{width}") >> 1).astype(f"int{width}")
    return jnp.minimum((steps.astype(dtype) + 0.5) * 2.0 ** (1 - width), 1 - jnp.finfo(dtype).epsneg)


def log_uniform(key: jax.Array, shape: Shape, dtype: Any = np.float32) -> jax.Array:
    return jnp.log(uniform(key, shape, dtype))


def normal(key: jax.Array, shape: Shape, dtype: Any = np.float32) -> jax.Array:
    """Standard normal draws; in float32 by Box and Muller's method, at half the cost of an inverse CDF."""
    if dtype != np.float32:
        return jax.random.normal(key, shape, dtype)
    radius_key, angle_key = jax.random.split(key)
    angle_bits = jax.random.bits(angle_key, shape, np.uint32).astype(np.int32)
    angle = (angle_bits.astype(np.float32) + 0.5) * (math.pi * 2.0**-32)
    # On (-pi/2, pi/2) six terms of the sine's series reach float32 precision, and they vectorize.
    square, series = angle * angle, jnp.ones((), np.float32)
    for power in (11, 9, 7, 5, 3):
        series = 1 - square * series * (1 / (power * (power - 1)))
    return jnp.sqrt(-2 * log_uniform(radius_key, shape)) * angle * series
