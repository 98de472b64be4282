"""An array that is either shared by all chains or has a last axis of chains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Value(NamedTuple):
    array: Any
    is_batched: bool
    is_gathered: bool = False  # whether XLA may fuse a gather into it; this affects only speed


def broadcast_to_chains(value: Value, num_chains: int) -> jax.Array:
    if value.is_batched:
        return value.array
    shape = jnp.shape(value.array)
    return jax.lax.broadcast_in_dim(value.array, (*shape, num_chains), range(len(shape)))
