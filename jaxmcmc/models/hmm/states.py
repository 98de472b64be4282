"""The hidden states given the matrices, by each of the three sweeps. All functions take one chain."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import keys
from jaxmcmc.models.hmm.inputs import Tokens
from jaxmcmc.random import MAX_UNROLLED_CATEGORIES, inverse_cdf
from jaxmcmc.staging import materialize

# Probabilities are clamped to this, so no path underflows and no logs are needed. That changes the weight of
# a path by about MIN_PROBABILITY * tokens / concentration: 1e-9 for a million tokens at 0.001.
MIN_PROBABILITY = 2.0**-60
SCALE = 2.0**20  # so that a product of three clamped factors is still in float32's range
BLOCK_ELEMENTS = 2**6  # tokens times states redrawn at once, so that their weights stay in the cache
MAX_FUSED_PRODUCTS = 8  # terms; XLA does not vectorise a longer sum, which then takes 3 to 10 times as long


class Factors(NamedTuple):
    """Unnormalised weights of a token's state. A neighbour table's last row is for a sequence boundary."""

    given_previous: Any  # (previous state + 1, state)
    given_next: Any  # (next state + 1, state)
    given_symbol: Any  # (symbol, state)

    @classmethod
    def from_matrices(cls, matrices: Mapping[str, jax.Array]) -> Factors:
        transition = matrices["transition"]
        tables = (
            jnp.vstack([transition, matrices["start"]]),
            jnp.vstack([transition.T, jnp.ones(len(transition))]),
            matrices["emission"].T,
        )
        return cls(*(SCALE * jnp.maximum(table, MIN_PROBABILITY) for table in tables))

    @property
    def boundary_index(self) -> int:
        """The row index for a missing neighbour."""
        return len(self.given_previous) - 1

    def redraw(self, uniform: Any, left: Any, symbol: Any, right: Any) -> jax.Array:
        given_symbol = self.given_symbol.at[symbol].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return inverse_cdf(
            uniform,
            _select_row(self.given_previous, left) * given_symbol * _select_row(self.given_next, right),
        )


def filter_forward(factors: Factors, tokens: Tokens) -> jax.Array:
    """Return each token's state probabilities given the tokens up to it, shaped (token, state)."""

    def step(previous: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
        predicted = jnp.where(
            token.is_first, factors.given_previous[-1], multiply_rows(previous, factors.given_previous[:-1])
        )
        weights = predicted * lax.dynamic_index_in_dim(
            factors.given_symbol, token.symbols, keepdims=False, allow_negative_indices=False
        )
        current = weights / _sum_rows(weights)
        return current, current

    return lax.scan(step, factors.given_previous[-1], tokens)[1]


def sweep_blocked(key: jax.Array, factors: Factors, tokens: Tokens, states: jax.Array) -> jax.Array:
    """Draw every state at once, by filtering forward and sampling backward."""

    def step(right: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        uniform, filtered, is_last = inputs
        given_next = _select_row(factors.given_next, jnp.where(is_last, factors.boundary_index, right))
        state = inverse_cdf(uniform, materialize(filtered * given_next))
        return state, state

    inputs = (
        keys.uniform(key, states.shape, float),
        filter_forward(factors, tokens),
        find_sequence_ends(tokens),
    )
    return lax.scan(step, jnp.int32(0), inputs, reverse=True)[1]


def sweep_shuffled(key: jax.Array, factors: Factors, tokens: Tokens, states: jax.Array) -> jax.Array:
    """Redraw one state at a time, in a random order."""
    order_key, draw_key = jax.random.split(key)
    times = jax.random.bits(order_key, states.shape, np.uint32)
    return visit_in_order(times, keys.uniform(draw_key, states.shape, float), factors, tokens, states)


def visit_in_order(
    times: jax.Array, uniforms: jax.Array, factors: Factors, tokens: Tokens, states: jax.Array
) -> jax.Array:
    """Redraw the states in order of `times`, using two scans along the sequence.

    Only the order of neighbours matters. Going right, redraw each token that is due before its right
    neighbour; going left, the rest. Each then sees a neighbour's new state exactly if that came first.
    """
    follows_right_neighbour = jnp.append(times[1:] < times[:-1], False)

    def scan_once(states: jax.Array, is_due: jax.Array, leftwards: bool) -> jax.Array:
        def step(behind: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
            uniform, due, token, is_last, old, ahead = inputs
            left, right = (ahead, behind) if leftwards else (behind, ahead)
            left, right = (
                jnp.where(token.is_first, factors.boundary_index, left),
                jnp.where(is_last, factors.boundary_index, right),
            )
            state = jnp.where(due, factors.redraw(uniform, left, token.symbols, right), old)
            return state, state

        inputs = (
            uniforms,
            is_due,
            tokens,
            find_sequence_ends(tokens),
            states,
            jnp.roll(states, 1 if leftwards else -1),
        )
        return lax.scan(step, jnp.int32(0), inputs, reverse=leftwards)[1]

    return scan_once(
        scan_once(states, ~follows_right_neighbour, leftwards=False), follows_right_neighbour, leftwards=True
    )


def sweep_checkerboard(key: jax.Array, factors: Factors, tokens: Tokens, states: jax.Array) -> jax.Array:
    """Redraw the states at even indices together, and then those at odd indices."""
    length = len(states)
    block_count = max(
        2, length // 2 // max(BLOCK_ELEMENTS // factors.boundary_index, 8)
    )  # XLA fuses a single block badly
    shape = block_count, -(-length // (2 * block_count))

    def split_by_parity(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        padded = jnp.pad(values, (0, 2 * shape[0] * shape[1] - length))
        return padded[0::2], padded[1::2]

    symbols, is_first, is_last = map(split_by_parity, (*tokens, find_sequence_ends(tokens)))
    uniforms = keys.uniform(key, (2, *shape), float)

    def redraw(parity: int, left: jax.Array, right: jax.Array) -> jax.Array:
        left = jnp.where(is_first[parity], factors.boundary_index, left)
        right = jnp.where(is_last[parity], factors.boundary_index, right)
        inputs = uniforms[parity], left, symbols[parity], right
        blocks = [materialize(values.reshape(shape)) for values in inputs]
        return lax.map(lambda block: materialize(factors.redraw(*block)), blocks).ravel()

    _, odd = split_by_parity(states)
    even = redraw(0, jnp.roll(odd, 1), odd)
    odd = redraw(1, even, jnp.roll(even, -1))
    return materialize(jnp.where(np.arange(2) == 0, even[:, None], odd[:, None]).ravel()[:length])


SWEEPS = {"shuffled": sweep_shuffled, "checkerboard": sweep_checkerboard, "blocked": sweep_blocked}


def find_sequence_ends(tokens: Tokens) -> jax.Array:
    return jnp.roll(tokens.is_first, -1)


def multiply_rows(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, elementwise: a matrix product would not vectorise over chains."""
    if len(rows) > MAX_UNROLLED_CATEGORIES:
        return (weights[:, None] * rows).sum(axis=0)
    total = weights[0] * rows[0]
    for count in range(2, len(rows) + 1):
        total += weights[count - 1] * rows[count - 1]
        if count % MAX_FUSED_PRODUCTS == 0 or count == len(rows):
            total = materialize(total)
    return total


def _sum_rows(rows: jax.Array) -> jax.Array:
    return reduce(jnp.add, rows) if len(rows) <= MAX_UNROLLED_CATEGORIES else rows.sum(axis=0)


def _select_row(rows: jax.Array, index: jax.Array) -> jax.Array:
    """`rows[index]`. A select over a few rows vectorises over chains, and a gather does not."""
    if len(rows) > MAX_UNROLLED_CATEGORIES:
        return rows[index]
    selected = jnp.broadcast_to(rows[0], (*jnp.shape(index), rows.shape[1]))
    for number in range(1, len(rows)):
        selected = jnp.where(index[..., None] == number, rows[number], selected)
    return selected
