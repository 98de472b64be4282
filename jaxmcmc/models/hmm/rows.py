"""The matrices' rows given the states: counts, conditional draws and the marginal likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jaxmcmc import keys, random
from jaxmcmc.models.hmm.inputs import Prior, Tokens


class Counts(NamedTuple):
    transitions: Any  # (state + 1, state): the last row counts initial states
    emissions: Any  # (state, symbol)


def count_pairs(first: jax.Array, second: jax.Array | int, shape: tuple[int, int]) -> jax.Array:
    flat = jnp.zeros(shape[0] * shape[1], np.int32)
    pairs = first * shape[1] + second
    return flat.at[pairs].add(1, mode="promise_in_bounds", wrap_negative_indices=False).reshape(shape)


def count_events(states: jax.Array, tokens: Tokens, prior: Prior) -> Counts:
    size = len(prior.alpha)
    previous = jnp.where(tokens.is_first, size, jnp.roll(states, 1))
    return Counts(
        count_pairs(previous, states, (size + 1, size)),
        count_pairs(states, tokens.symbols, (size, len(prior.beta))),
    )


def draw_rows(key: jax.Array, counts: Counts, prior: Prior) -> dict[str, jax.Array]:
    transition_key, emission_key = jax.random.split(key)
    transitions = random.dirichlet(transition_key, prior.alpha + counts.transitions)
    emission = random.dirichlet(emission_key, prior.beta + counts.emissions)
    return {"start": transitions[-1], "transition": transitions[:-1], "emission": emission}


def compute_log_joint(counts: Counts, prior: Prior) -> jax.Array:
    """Return log p(observations, states) with the rows integrated out, which cannot underflow."""
    return _integrate_dirichlet(counts.transitions, prior.alpha) + _integrate_dirichlet(
        counts.emissions, prior.beta
    )


def swap_labels(key: jax.Array, states: jax.Array, counts: Counts, prior: Prior) -> tuple[Counts, jax.Array]:
    """A Metropolis move that swaps two labels. The rows are integrated out, so redraw them next.

    Under unequal `alpha`, each labelling is a mode with its own weight, and sweeps do not move between them.
    """
    pair_key, accept_key = jax.random.split(key)
    labels = jnp.arange(len(prior.alpha), dtype=np.int32)
    first, second = jax.random.randint(pair_key, (2,), 0, len(labels), np.int32)
    swap = jnp.where(labels == first, second, jnp.where(labels == second, first, labels))
    log_ratio = _integrate_dirichlet(counts.transitions, prior.alpha[swap]) - _integrate_dirichlet(
        counts.transitions, prior.alpha
    )
    new = jnp.where(keys.log_uniform(accept_key, ()) < log_ratio, swap, labels)
    return Counts(counts.transitions[jnp.append(new, len(new))][:, new], counts.emissions[new]), new[states]


def _integrate_dirichlet(counts: jax.Array, concentrations: jax.Array) -> jax.Array:
    """Return the Dirichlet-categorical log probability of sequences with these counts."""
    total = concentrations.sum()
    terms = jnp.where(counts > 0, gammaln(concentrations + counts) - gammaln(concentrations), 0)
    return jnp.sum(terms.sum(axis=-1) + gammaln(total) - gammaln(total + counts.sum(axis=-1)))
