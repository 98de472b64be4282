"""Simulate data from the model."""

import secrets
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import checks, keys
from jaxmcmc.models.hmm.inputs import read_prior
from jaxmcmc.models.hmm.rows import Counts, draw_rows
from jaxmcmc.random import inverse_cdf
from jaxmcmc.resources import require_memory


@dataclass(frozen=True, eq=False)
class Simulation:
    """`observations` and `states` are each an array, or a list of them if several lengths were given."""

    observations: Any
    states: Any
    start: np.ndarray
    transition: np.ndarray
    emission: np.ndarray


def simulate(
    length: Any,
    num_states: int,
    num_symbols: int,
    *,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    start: Any = None,
    transition: Any = None,
    emission: Any = None,
    seed: Any = None,
) -> Simulation:
    """Simulate states and observations. A matrix that is not given is drawn from its prior.

    Args:
        length: The number of tokens, or a list with one for each sequence.
        num_states: The number of hidden states.
        num_symbols: The number of symbols.
        alpha: The Dirichlet prior of `start` and of each row of `transition`.
        beta: The Dirichlet prior of each row of `emission`.
        start: Initial probabilities, shaped (state,).
        transition: Transition probabilities, shaped (state, next state).
        emission: Emission probabilities, shaped (state, symbol).
        seed: The random seed. By default it is random.
    """
    is_nested = np.ndim(length) > 0
    lengths = [checks.require_count("length", item) for item in (length if is_nested else [length])]
    if not lengths:
        raise ValueError("length must be a number of tokens, or a list of them, but is empty.")
    require_memory(64 * sum(lengths), f"A length of {sum(lengths):,}", "Simulate fewer tokens.")
    prior = read_prior(alpha, beta, num_states, num_symbols)
    key_data = keys.derive_key_data(secrets.randbits(63) if seed is None else seed, 2)

    zero_counts = Counts(np.zeros((num_states + 1, num_states)), np.zeros((num_states, num_symbols)))
    matrices = jax.tree.map(np.asarray, _draw_rows(keys.wrap(key_data[0]), zero_counts, prior))
    for name, given in ("start", start), ("transition", transition), ("emission", emission):
        if given is not None:
            matrices[name] = _validate_matrix(given, name, matrices[name].shape)

    stops = np.cumsum(lengths)
    is_first = np.zeros(stops[-1], bool)
    is_first[stops - lengths] = True
    rng = np.random.default_rng(key_data[1])
    transitions = np.vstack([matrices["transition"], matrices["start"]])
    states = np.array(_simulate_states(keys.wrap(key_data[1]), transitions, is_first))
    symbols = np.empty_like(states)
    for state, row in enumerate(matrices["emission"].astype(float)):
        in_state = states == state
        symbols[in_state] = rng.choice(num_symbols, in_state.sum(), p=row / row.sum())
    if is_nested:
        return Simulation(np.split(symbols, stops[:-1]), np.split(states, stops[:-1]), **matrices)
    return Simulation(symbols, states, **matrices)


def _validate_matrix(given: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    rows = checks.convert_to_array(given, name).astype(float)
    if rows.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {rows.shape}.")
    checks.require_each(rows, lambda x: x >= 0, name, "probabilities", "Use 0 for an impossible event.")
    if not np.allclose(sums := rows.sum(axis=-1), 1, atol=1e-4):
        raise ValueError(f"{name} must have rows that sum to 1, but they sum to {sums}.")
    return rows


_draw_rows = jax.jit(draw_rows)


@jax.jit
def _simulate_states(key: jax.Array, transitions: jax.Array, is_first: jax.Array) -> jax.Array:
    def step(previous: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        uniform, first = inputs
        state = inverse_cdf(uniform, transitions[jnp.where(first, len(transitions) - 1, previous)])
        return state, state

    return lax.scan(step, jnp.int32(0), (keys.uniform(key, is_first.shape), is_first))[1]
