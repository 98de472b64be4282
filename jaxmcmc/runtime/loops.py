"""Two ways to loop over a block's steps and record their draws. The step itself is the same."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.jax_compat import iterate_equations
from jaxmcmc.runtime.draw_buffer import DrawBuffer, get_row, set_rows
from jaxmcmc.staging import call_without_inlining
from jaxmcmc.trees import PyTree, describe

MAX_UNROLLED_STEPS = 8
MAX_UNROLLED_OPERATIONS = 2**10  # equations; more take longer to compile than they save in a typical run

type Step = Callable[[PyTree, jax.Array, Any], tuple[Any, DrawBuffer]]  # (noise, buffer step, tile)


class Block(NamedTuple):
    noise: PyTree  # leaves (step, ..., chain)
    steps: int
    start: jax.Array  # the range of its steps that this call takes
    stop: jax.Array
    buffer_step: jax.Array  # of the block's first step, counted from the start of the buffer
    thin: jax.Array

    def get_noise(self, index: jax.Array) -> PyTree:
        return jax.tree.map(lambda noise: get_row(noise, index), self.noise)


def run_rolled(step: Step, block: Block, tile: Any, buffer: DrawBuffer) -> tuple[Any, DrawBuffer]:
    """Every step overwrites its draw's row: a skipped state costs no memory, and the loop no branch."""

    def run_step(index: jax.Array, carry: tuple[Any, DrawBuffer]) -> tuple[Any, DrawBuffer]:
        tile, draw = step(block.get_noise(index), block.buffer_step + index, carry[0])
        return tile, call_without_inlining(_write_draw, carry[1], draw, block.buffer_step + index, block.thin)

    return lax.fori_loop(block.start, block.stop, run_step, (tile, buffer))


def run_unrolled(step: Step, block: Block, tile: Any, buffer: DrawBuffer) -> tuple[Any, DrawBuffer]:
    """A GPU pays microseconds for each operation and iteration, so small steps are unrolled and fused.

    A step has the same offset in its unrolled block wherever a call begins, so its rounding is the same.
    """
    step = jax.jit(step)  # traced once for all of its copies
    traced = step.trace(*describe((block.get_noise(block.start), block.buffer_step, tile)))
    max_size = MAX_UNROLLED_OPERATIONS // sum(1 for _ in iterate_equations(traced.jaxpr))
    size = min(block.steps, MAX_UNROLLED_STEPS, 1 << max(max_size.bit_length() - 1, 0))

    def run_unrolled_block(unrolled_index: Any, carry: tuple[Any, DrawBuffer]) -> tuple[Any, DrawBuffer]:
        (tile, buffer), draws = carry, []
        indices = unrolled_index * size + lax.iota(np.int32, size)
        is_active = lax.optimization_barrier((block.start <= indices) & (indices < block.stop))
        for offset in range(size):
            index = unrolled_index * size + offset
            new_tile, draw = step(block.get_noise(index), block.buffer_step + index, tile)
            tile = jax.tree.map(partial(jnp.where, size == 1 or is_active[offset]), new_tile, tile)
            draws.append(draw._replace(logdensity=tile.state.logdensity, position=tile.state.position))
        return tile, _write_completed_draws(buffer, draws, is_active, block.buffer_step + indices, block.thin)

    if size == block.steps:
        return run_unrolled_block(np.int32(0), (tile, buffer))
    return lax.fori_loop(
        block.start // size, (block.stop - 1) // size + 1, run_unrolled_block, (tile, buffer)
    )


@jax.jit  # not inlined: XLA would otherwise spread a step's writes over threads, at ten times the cost
def _write_draw(buffer: DrawBuffer, draw: DrawBuffer, buffer_step: jax.Array, thin: jax.Array) -> DrawBuffer:
    row = lax.div(buffer_step, thin)
    return jax.tree.map(lambda array, new: set_rows(array, new[None], row), buffer, draw)


def _write_completed_draws(
    buffer: DrawBuffer,
    draws: list[DrawBuffer],
    is_active: jax.Array,
    buffer_steps: jax.Array,
    thin: jax.Array,
) -> DrawBuffer:
    """Steps that complete no draw get an out-of-bounds row, and are dropped."""
    out_of_bounds = len(buffer.stats) + lax.iota(np.int32, len(draws))
    rows = jnp.where(
        is_active & (lax.rem(buffer_steps + 1, thin) == 0), lax.div(buffer_steps, thin), out_of_bounds
    )
    return jax.tree.map(
        lambda array, *new: array.at[rows].set(
            jnp.stack(new), mode="drop", unique_indices=True, wrap_negative_indices=False
        ),
        buffer,
        *draws,
    )
