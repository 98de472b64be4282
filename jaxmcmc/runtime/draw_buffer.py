"""The draws that a compiled call holds, and their reduction while they are still in the cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.protocols import Transition
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, is_float


class DrawBuffer(NamedTuple):
    """Storage for consecutive draws, with leaves (row, ..., chain). It is reused from call to call."""

    stats: Any
    logdensity: Any
    position: PyTree
    kept: PyTree = None  # these two only where their `Views` function exists
    monitored: PyTree = None


class Views(NamedTuple):
    """Functions of the position, applied once to each draw. None stands for the position itself."""

    keep: Traced | None
    monitor: Traced | None


class PowerSums(NamedTuple):
    """Sums over draws of (x - origin)^k for k = 1, 2, ... With x near its origin, no digits cancel."""

    origin: Any  # (entry, chain)
    sums: Any  # (power, entry, chain)


class ChunkMoments(NamedTuple):
    monitored: PowerSums  # entries: the stats, the log density, then the monitored values
    kept: PowerSums | None


def reduce_buffer(
    buffer: DrawBuffer,
    transition: Transition,
    views: Views,
    rows: jax.Array,
    splits: jax.Array | None,
    group_rows: int,
    sum_kept: bool,
) -> tuple[DrawBuffer, ChunkMoments]:
    """Compute the views of the first `rows` draws, and sum their powers, a group at a time.

    With `splits`, rows at which a batch ends, the monitored sums get a leading axis of parts.
    """
    size = np.int32(group_rows)

    def slice_group(tree: PyTree, group: jax.Array, start: Any = 0, stop: Any = rows) -> PyTree:
        """Rows outside the range repeat the first: they add nothing to sums taken about it."""
        if group_rows == 1:
            return jax.tree.map(lambda array: get_row(array, group)[None], tree)
        indices = group * size + lax.iota(np.int32, group_rows)
        is_filled = (start <= indices) & (indices < stop)
        return jax.tree.map(
            lambda array: jnp.where(
                is_filled.reshape(-1, *(1,) * (array.ndim - 1)),
                lax.dynamic_slice_in_dim(array, group * size, group_rows, allow_negative_indices=False),
                array[:1],
            ),
            tree,
        )

    def sum_powers(tree: PyTree, powers: int, start: Any = 0, stop: Any = rows) -> PowerSums:
        # Each row of a group has sums of its own until the end: XLA vectorises adding, but not reducing.
        def add_group(group: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            offsets = map(
                _subtract_origin, jax.tree.leaves(slice_group(tree, group, start, stop)), origins, strict=True
            )
            return [
                total + _stack_powers(offset, powers) for total, offset in zip(sums, offsets, strict=True)
            ]

        origins = [leaf[0].astype(float) for leaf in jax.tree.leaves(tree)]
        sums = [jnp.zeros((powers, group_rows, *origin.shape)) for origin in origins]
        sums = lax.fori_loop(start // size, lax.div(stop + size - 1, size), add_group, sums)
        chains = origins[0].shape[-1]
        return PowerSums(
            jnp.concatenate([origin.reshape(-1, chains) for origin in origins]),
            jnp.concatenate([total.sum(axis=1).reshape(powers, -1, chains) for total in sums], axis=1),
        )

    def apply_views(position: PyTree) -> dict[str, PyTree]:
        functions = {"kept": views.keep, "monitored": views.monitor}
        derived = {name: function(position) for name, function in functions.items() if function}
        if not transition.reads_logdensity:
            derived["logdensity"] = transition.init(position).logdensity
        return derived

    def add_derived(group: jax.Array, derived: PyTree) -> PyTree:
        positions = slice_group(buffer.position, group)
        if group_rows == 1:  # vmap would move the chain axis, with no benefit
            values = jax.tree.map(lambda x: x[None], apply_views(jax.tree.map(lambda x: x[0], positions)))
        else:
            values = jax.vmap(apply_views)(positions)
        return jax.tree.map(lambda array, new: set_rows(array, new, group * size), derived, values)

    groups = lax.div(rows + size - 1, size)
    is_derived = {
        "kept": views.keep,
        "monitored": views.monitor,
        "logdensity": not transition.reads_logdensity,
    }
    if derived := {name: getattr(buffer, name) for name in is_derived if is_derived[name]}:
        buffer = buffer._replace(**lax.fori_loop(0, groups, add_derived, derived))
    monitored = buffer.stats, buffer.logdensity, buffer.monitored if views.monitor else buffer.position
    if splits is None:
        sums = sum_powers(monitored, 4)
    else:
        edges = jnp.concatenate([0 * rows[None], splits.clip(0, rows), rows[None]])
        sums = lax.map(lambda ends: sum_powers(monitored, 4, *ends), (edges[:-1], edges[1:]))
    return buffer, ChunkMoments(sums, sum_powers(buffer.kept, 2) if sum_kept else None)


def _stack_powers(values: jax.Array, count: int) -> jax.Array:
    """The first `count` powers, along a new leading axis."""
    exponent, powers = lax.broadcasted_iota(np.int32, (count, *values.shape), 0), values
    for power in range(1, count):
        powers *= jnp.where(exponent >= power, values, 1)
    return powers


def _subtract_origin(values: jax.Array, origin: jax.Array) -> jax.Array:
    if is_float(values):
        return values - origin
    integers = values if values.dtype.itemsize >= 4 else values.astype(np.int32)
    # Subtract first, since a large integer does not fit a float.
    return (integers - origin.astype(integers.dtype)).astype(int).astype(float)


def get_row(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def set_rows(array: jax.Array, rows: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, rows, index, axis=0, allow_negative_indices=False)
