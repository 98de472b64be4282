"""Apply a function to every stored draw, a batch at a time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.resources import require_memory
from jaxmcmc.tracing import Traced, trace, trace_random
from jaxmcmc.trees import PyTree, count_bytes, count_entries

BATCH_ELEMENTS = 2**19  # array elements: 2 MiB of float32
MAX_BATCH_SIZE = 2**14  # draws


def map_draws(f: Callable[..., PyTree], draws: PyTree, data: PyTree, seed: Any) -> PyTree:
    """Apply `f` to each draw. `draws` and the result have NumPy leaves (chain, draw, ...)."""
    checks.require_function("f", f, "f(position)")
    checks.require_arguments("f", f, *([] if seed is None else ["key"]), "position", data=data)
    data = checks.cast_to_working_precision(checks.convert_to_arrays(data, "data"), "data")
    one_draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), draws)
    traced = jax.device_put((trace if seed is None else trace_random)(f, one_draw, data=data))
    key_data = None if seed is None else keys.derive_key_data(seed, 1, keys.MAP_STREAM)[0]

    num_chains, num_draws = jax.tree.leaves(draws)[0].shape[:2]
    total_draws = num_chains * num_draws
    advice = "Sum inside f, or sample with a larger thin and fewer draws."
    require_memory(total_draws * count_bytes(traced.returns), "The results of map", advice)
    results = jax.tree.map(lambda s: np.empty((total_draws, *s.shape), s.dtype), traced.returns)
    batch_size = np.clip(
        BATCH_ELEMENTS // (traced.program.cost.width + count_entries(one_draw)), 1, MAX_BATCH_SIZE
    )

    for start in range(0, total_draws, batch_size):
        # The last batch is padded, so that all batches share one compiled program.
        draw, chain = np.divmod(np.minimum(np.arange(start, start + batch_size), total_draws - 1), num_chains)
        batch = jax.tree.map(lambda leaf, at=(chain, draw): leaf[at], draws)
        values = _map_batch(traced, batch, key_data, np.uint32(start // batch_size))
        for result, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
            result[start : start + batch_size] = np.asarray(value)[: total_draws - start]
    return jax.tree.map(lambda x: x.reshape(num_draws, num_chains, *x.shape[1:]).swapaxes(0, 1), results)


@BoundedJit
def _map_batch(f: Traced, batch: PyTree, key_data: jax.Array | None, index: jax.Array) -> PyTree:
    if key_data is None:
        return jax.vmap(f)(batch)
    batch_size = len(jax.tree.leaves(batch)[0])
    return jax.vmap(f)(
        keys.draw_key_data(jax.random.fold_in(keys.wrap(key_data), index), batch_size, ()), batch
    )
