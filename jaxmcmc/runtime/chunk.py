"""The compiled part of a run: move one tile of chains, and fill a buffer with its draws."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import keys
from jaxmcmc.adaptation.jitter import Jitter
from jaxmcmc.protocols import KernelState, Snapshot, Transition
from jaxmcmc.runtime import loops
from jaxmcmc.runtime.draw_buffer import ChunkMoments, DrawBuffer, Views, get_row, reduce_buffer
from jaxmcmc.runtime.rounds import Rounds
from jaxmcmc.runtime.stats import Stats, flatten_info, list_row_names
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree

START_STREAM = 1  # folded into the run's key for the discrete starts


class Tile(NamedTuple):
    """All that a tile of chains carries from one call to the next."""

    state: KernelState
    stats: jax.Array  # (row, chain): the averaged rows, summed over the current draw's transitions
    nan_count: jax.Array  # (chain,): proposals whose log density was NaN
    infinite_count: jax.Array  # (chain,): and +inf


class Shapes(NamedTuple):
    block_steps: int
    group_rows: int
    sum_kept: bool
    is_unrolled: bool


def init_tile(
    transition: Transition, jitter: Jitter, position: PyTree, stream: jax.Array
) -> tuple[Tile, dict[str, Snapshot]]:
    """A tile at `position` with `jitter` applied. `stream` is the key data and the first chain's index."""
    chains = jax.tree.leaves(position)[0].shape[-1:]
    key = jax.random.fold_in(keys.make_stream_key(stream[:2], first_chain=stream[2]), START_STREAM)
    drawn = transition.draw_discrete(key, position, chains)
    position = jax.tree.map(partial(jnp.where, jitter.redraws_discrete), drawn, position)
    displaced = transition.displace(position, jitter.offsets)
    # A transform and its inverse do not cancel exactly, so a chain without offsets keeps its position.
    position = jax.tree.map(partial(jnp.where, jitter.offsets.any(axis=0)), displaced, position)
    state = transition.hold_discrete(transition.init(position), jitter.hold_steps)
    count = jnp.zeros(chains, np.int32)
    tile = Tile(state, jnp.zeros((len(list_row_names(transition)[0]), *chains)), count, count)
    return tile, transition.take_snapshots(state, None)


def advance_tile(
    transition: Transition,
    views: Views,
    bounds: jax.Array,
    params: dict[str, PyTree] | Rounds,
    stream: jax.Array,
    tile: Tile,
    buffer: DrawBuffer,
    *,
    shapes: Shapes,
) -> tuple[Tile, DrawBuffer, ChunkMoments, dict[str, Snapshot], Rounds | None]:
    """Take steps `start` to `stop` of the run, then reduce the buffer's first `rows` rows.

    The buffer began at step `buffer_start`, and a row takes `thin` steps. All of these are values in
    `bounds`, not shapes, so one program serves every length. With `Rounds` for `params`, it adapts too.
    """
    start, stop, buffer_start, thin, rows = (bounds[i] for i in range(5))
    chains, block_steps = tile.nan_count.shape, np.int32(shapes.block_steps)
    averaged, latest = list_row_names(transition)

    def take_step(
        params: PyTree, noise: PyTree, buffer_step: jax.Array, tile: Tile
    ) -> tuple[Tile, DrawBuffer]:
        state, info = transition.move(noise, tile.state, params)
        stats = {name: value.astype(float)[None] for name, value in flatten_info(info).items()}
        totals = jnp.where(lax.rem(buffer_step, thin) == 0, 0, tile.stats)
        totals += jnp.concatenate([stats[name] for name in averaged])
        if not transition.reads_logdensity:  # it is evaluated for the draws, and the compiler drops it here
            state = state._replace(logdensity=tile.state.logdensity)
        tile = Tile(state, totals, tile.nan_count + info.is_nan, tile.infinite_count + info.is_infinite)
        all_stats = jnp.concatenate([totals / thin, *(stats[name] for name in latest)])
        return tile, DrawBuffer(all_stats, state.logdensity, state.position)

    def run_steps(params: PyTree, start: jax.Array, stop: jax.Array, *carry: PyTree) -> PyTree:
        def run_block(block: jax.Array, carry: tuple[Tile, DrawBuffer]) -> tuple[Tile, DrawBuffer]:
            first = block * block_steps
            key = keys.make_stream_key(stream[:2], first, stream[2])
            noise = transition.draw_noise(key, shapes.block_steps, chains)
            taken = jnp.maximum(start - first, 0), jnp.minimum(stop - first, block_steps)
            own = loops.Block(noise, shapes.block_steps, *taken, first - buffer_start, thin)
            run_loop = loops.run_unrolled if shapes.is_unrolled else loops.run_rolled
            return run_loop(partial(take_step, params), own, *carry)

        return lax.fori_loop(
            lax.div(start, block_steps), lax.div(stop - 1, block_steps) + 1, run_block, carry
        )

    def run_round(
        index: jax.Array, carry: tuple[Tile, DrawBuffer, Rounds]
    ) -> tuple[Tile, DrawBuffer, Rounds]:
        *moving, rounds = carry
        params, edges = (
            rounds.get_params(),
            jnp.concatenate([start[None], rounds.round_ends]).clip(start, stop),
        )
        tile, moved = run_steps(params, edges[index], end := edges[index + 1], *moving)
        snapshots, stats = transition.take_snapshots(tile.state, params), Stats(averaged + latest, True)
        last_stats = get_row(moved.stats, lax.div(end - 1 - buffer_start, thin))[None]
        return tile, moved, rounds.finish_round(index, end, snapshots, stats, last_stats)

    moved, rounds, splits = DrawBuffer(*buffer[:3]), None, None
    if isinstance(params, Rounds):
        indices = (params.round_ends <= start).sum(), (params.round_ends < stop).sum() + 1
        tile, moved, rounds = lax.fori_loop(*indices, run_round, (tile, moved, params))
        latest_params, splits = (
            rounds.get_params(),
            lax.div(jnp.minimum(rounds.batch_ends, stop) - buffer_start, thin),
        )
    else:
        (tile, moved), latest_params = run_steps(params, start, stop, tile, moved), params
    buffer = moved._replace(kept=buffer.kept, monitored=buffer.monitored)
    buffer, moments = reduce_buffer(
        buffer, transition, views, rows, splits, shapes.group_rows, shapes.sum_kept
    )
    if not transition.reads_logdensity:
        logdensity = get_row(buffer.logdensity, jnp.maximum(rows - 1, 0))
        tile = tile._replace(state=tile.state._replace(logdensity=logdensity))
    return tile, buffer, moments, transition.take_snapshots(tile.state, latest_params), rounds


def clip_counts(tile: Tile, steps: int) -> Tile:
    """Clip the counts that could overflow within `steps`."""
    limit = np.iinfo(np.int32).max - steps
    return tile._replace(
        nan_count=jnp.minimum(tile.nan_count, limit), infinite_count=jnp.minimum(tile.infinite_count, limit)
    )


def apply_view(view: Traced, position: PyTree) -> PyTree:
    return view(position)


def take_rows(buffer: DrawBuffer, *, rows: int) -> DrawBuffer:
    return jax.tree.map(lambda leaf: leaf[:rows], buffer)
