"""Prepare the terms of a sum, so that on a CPU XLA vectorizes both the terms and their addition."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.batching.values import Value
from jaxmcmc.staging import materialize

MAX_FUSED_TERMS = 4  # XLA does not vectorize a longer sum that is fused with its terms
MIN_FOLDED_TERMS = 2**14
SEGMENT_COUNTS = 8, 16  # of two successive folds


def prepare_sum_terms(terms: Value, axes: tuple[int, ...], num_chains: int) -> jax.Array:
    """An array with the same sum over `axes`."""
    array = terms.array
    if array.size <= MAX_FUSED_TERMS * num_chains or jax.default_backend() != "cpu":
        return array
    axis = max(axes, key=array.shape.__getitem__, default=-1)
    # With large data a tile holds one chain, and XLA adds its terms one by one. A fold is vectorized, and
    # the first also saves writing the terms out, but it is slower where it fuses with a gather.
    if num_chains > 1 or terms.is_gathered or array.shape[axis] < MIN_FOLDED_TERMS:
        return materialize(array)
    for segment_count in SEGMENT_COUNTS:
        array = materialize(_fold_axis(array, axis, segment_count))
    return array


def _fold_axis(array: jax.Array, axis: int, segment_count: int) -> jax.Array:
    """Split `axis` into `segment_count` equal segments and add them. The last may overlap its predecessor."""
    size = array.shape[axis]
    length = -(-size // segment_count)
    total = lax.slice_in_dim(array, size - length, size, axis=axis)
    if overlap := segment_count * length - size:
        total = jnp.where(lax.broadcasted_iota(int, total.shape, axis) < overlap, 0, total)
    for start in range(0, size - length, length):
        total += lax.slice_in_dim(array, start, start + length, axis=axis)
    return total
