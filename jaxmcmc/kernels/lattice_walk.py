"""Metropolis on an integer lattice with periodic boundaries."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.metropolis import MetropolisTransition
from jaxmcmc.protocols import Transition
from jaxmcmc.target import Target
from jaxmcmc.trees import (
    PyTree,
    Shape,
    align_with_entries,
    count_entries,
    move_chain_axis_first,
    unstack_entries,
)

MAX_BOUND = 2**29  # so that a jump from the edge, and the box's width, fit in 32 bits


@dataclass(frozen=True)
class LatticeWalk(Kernel):
    """Metropolis on the integers from `low` to `high` inclusive, wrapping around at the ends.

    In d dimensions it proposes uniformly among the `(2 * radius + 1)**d - 1` non-zero moves.

    Args:
        radius: The largest move along each axis.
        low: The smallest value of each entry.
        high: The largest value of each entry.
    """

    radius: int
    low: int
    high: int

    def __post_init__(self) -> None:
        radius = checks.require_count("radius", self.radius)
        low = checks.require_count("low", self.low, minimum=-MAX_BOUND)
        high = checks.require_count("high", self.high, minimum=low + 1)
        if high > MAX_BOUND:
            raise ValueError(f"high must be at most {MAX_BOUND}, but got {high}. Shift or shrink the box.")
        if 2 * radius > high - low:
            advice = "With two values, flip between them in jm.Metropolis(propose)."
            if high - low > 1:
                advice = f"Use a radius of at most {(high - low) // 2}."
            raise ValueError(
                f"radius {radius} wraps onto itself: it spans {2 * radius + 1} values, but only "
                f"{high - low + 1} lie from {low} to {high}. {advice}"
            )

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        checks.require_each(
            move_chain_axis_first(position) if chains else position,
            lambda x: (self.low <= x) & (x <= self.high) & (x % 1 == 0),
            name="init",
            rule=f"whole numbers from low to high ({self.low} to {self.high})",
            advice="Start inside that range, or widen it.",
        )
        return jax.tree.map(lambda leaf: leaf.astype(np.int32), position)

    def build(self, target: Target, position: PyTree) -> Transition:
        # Of the moves, the fraction that changes one of the first k entries is (1 - n^-k) / (1 - n^-d).
        fractions = -np.expm1(-np.arange(count_entries(position) + 1) * np.log(2 * self.radius + 1))
        thresholds = np.round(fractions / fractions[-1] * 2**31).astype(np.uint32)
        jump = LatticeJump(np.uint32(self.radius), np.int32(self.low), np.int32(self.high), thresholds)
        return MetropolisTransition(target.trace(position), jump)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatticeJump:
    radius: Any
    low: Any
    high: Any
    thresholds: Any  # (entry + 1,): the distribution of the first entry that moves, as a CDF out of 2^31

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        """Draw the index of the first non-zero entry, which excludes the zero move without rejection."""
        first_key, jump_key = jax.random.split(key)
        first_index = jax.random.bits(first_key, (steps, 1, *chains), np.uint32) >> 1
        bits = jax.random.bits(jump_key, (steps, len(self.thresholds) - 1, *chains), np.uint32)
        must_stay = first_index >= align_with_entries(self.thresholds[1:], chains)
        may_stay = first_index < align_with_entries(self.thresholds[:-1], chains)
        # Ranks 0, 1, 2, 3, 4, ... are lengths 0, 1, 1, 2, 2, ...; a separate bit gives the sign.
        min_rank = (~may_stay).astype(np.uint32)
        rank = min_rank + _multiply_high(bits << 1, 2 * self.radius + 1 - min_rank)
        length = jnp.where(must_stay, 0, (rank + 1) >> 1).astype(np.int32)
        return jnp.where(bits >> 31 == 0, length, -length)

    def __call__(self, noise: jax.Array, position: PyTree, chains: Shape, params: Any = None) -> PyTree:
        def wrap_around(x: jax.Array) -> jax.Array:
            width = self.high - self.low + 1
            return jnp.where(x > self.high, x - width, jnp.where(x < self.low, x + width, x))

        return jax.tree.map(
            lambda x, jump: wrap_around(x + jump), position, unstack_entries(noise, position, chains)
        )


def _multiply_high(first: jax.Array, second: jax.Array) -> jax.Array:
    """The high 32 bits of the 64-bit product. `lax.mulhi` is no faster."""
    (a, b), (c, d) = ((word >> 16, word & 0xFFFF) for word in (first, second))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
