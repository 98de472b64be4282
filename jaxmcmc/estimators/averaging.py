"""Weighted sums of a function over many samples, a batch at a time, so as to bound the memory."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.runtime.layout import ACCELERATOR_FACTOR
from jaxmcmc.runtime.programs import get_compiler_options
from jaxmcmc.runtime.threads import map_in_parallel
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree

BATCH_ELEMENTS, MAX_BATCH_SIZE = 2**20, 2**17


class Sums(NamedTuple):
    total: PyTree  # in float64
    max_abs: PyTree  # infinite where there was a NaN


def choose_batch_size(function: Traced) -> int:
    factor = 1 if jax.default_backend() == "cpu" else ACCELERATOR_FACTOR
    return factor * int(np.clip(BATCH_ELEMENTS // function.program.cost.width, 1, MAX_BATCH_SIZE))


@cache
def get_jitted(function: Callable[..., PyTree], static: tuple[str, ...] = ()) -> Any:
    options = get_compiler_options(jax.default_backend(), disable_intra_op_threads=True)
    return BoundedJit(function, static_argnames=static, compiler_options=options)


def sum_weighted(function: Traced, samples: PyTree, weights: np.ndarray | None = None) -> Sums:
    """`samples` has NumPy leaves (sample, ...). A sample of zero weight is ignored, even if NaN."""
    count = len(jax.tree.leaves(samples)[0])
    size = min(choose_batch_size(function), 1 << (count - 1).bit_length())
    function, program = jax.device_put(function), get_jitted(_sum_batch)

    def sum_batch(start: int) -> Sums:
        filled = min(size, count - start)
        rows = (
            slice(start, start + size)
            if filled == size
            else np.arange(start, start + size).clip(max=count - 1)
        )
        batch_weights = (np.arange(size) < filled) * (1.0 if weights is None else weights[rows])
        batch = jax.tree.map(lambda leaf: np.moveaxis(leaf[rows], 0, -1), samples)
        return jax.tree.map(lambda leaf: np.asarray(leaf, float), program(function, batch, batch_weights))

    batches = map_in_parallel(sum_batch, range(0, count, size))
    total, max_abs = next(batches)
    for more in batches:
        total, max_abs = (
            jax.tree.map(np.add, total, more.total),
            jax.tree.map(np.maximum, max_abs, more.max_abs),
        )
    return Sums(total, max_abs)


def _sum_batch(function: Traced, batch: PyTree, weights: jax.Array) -> Sums:
    values = jax.tree.map(lambda leaf: jnp.where(weights > 0, leaf.astype(float), 0), function(batch))
    return Sums(
        jax.tree.map(lambda leaf: (leaf * weights).sum(axis=-1), values),
        jax.tree.map(lambda leaf: jnp.where(jnp.isnan(leaf), jnp.inf, jnp.abs(leaf)).max(axis=-1), values),
    )
