"""Label switching: permutation-invariant statistics for diagnostics, and relabelling of the draws."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.models.hmm.inputs import Prior, Tokens
from jaxmcmc.models.hmm.rows import count_pairs
from jaxmcmc.program_cache import BoundedJit

MONITORED_SYMBOL_COUNT, MONITORED_PAIR_COUNT = 5, 16
VOTING_ROUNDS = 2


def compute_label_invariants(position: dict[str, Any], tokens: Tokens, prior: Prior) -> dict[str, jax.Array]:
    """Return statistics that differ between modes, but not between permutations of equal-prior states."""
    occupancy = position["counts"].transitions.sum(axis=0) / len(tokens.symbols)
    frequencies = np.bincount(tokens.symbols, minlength=len(prior.beta))
    frequent = position["emission"][:, np.argsort(-frequencies, kind="stable")[:MONITORED_SYMBOL_COUNT]]
    first, second = np.triu_indices(frequent.shape[1])
    pairs = position["states"][
        np.random.default_rng(0).integers(len(tokens.symbols), size=(2, MONITORED_PAIR_COUNT))
    ]
    return {
        "sorted_state_occupancy": lax.sort((jnp.asarray(prior.alpha), occupancy), num_keys=2)[1],
        "self_transition_probability": jnp.sum(occupancy * jnp.diagonal(position["transition"])),
        "frequent_symbol_overlap": jnp.sum(
            occupancy[:, None] * frequent[:, first] * frequent[:, second], axis=0
        ),
        "tokens_share_a_state": pairs[0] == pairs[1],
    }


def fit_reference(position: dict[str, Any], log_joints: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Each token's majority state over the half of the chains with the highest `log_joints`."""
    chain_states = position["states"][np.argsort(-log_joints)[: -(-len(log_joints) // 2)]]
    return np.asarray(_compute_consensus(chain_states, alpha))


def relabel_draw(draw: dict[str, jax.Array], reference: jax.Array, alpha: np.ndarray) -> dict[str, jax.Array]:
    """Permute the labels to match `reference`, which has a state for each token."""
    old, new = match_labels(draw["states"], reference, alpha)
    return {
        "start": draw["start"][old],
        "transition": draw["transition"][old][:, old],
        "emission": draw["emission"][old],
        "states": new[draw["states"]],
    }


def match_labels(states: jax.Array, reference: Any, alpha: Any) -> tuple[jax.Array, jax.Array]:
    """Return the old label for each new one, and the inverse, by greedy matching on the Jaccard index."""
    size = len(alpha)
    overlap = count_pairs(states, reference, (size, size))
    agreement = overlap / (1 + overlap.sum(axis=0) + overlap.sum(axis=1, keepdims=True) - overlap)
    labels = jnp.arange(size, dtype=np.int32)

    def assign_best_pair(_: jax.Array, carry: Any) -> Any:
        scores, old, new = carry
        row, column = jnp.divmod(scores.argmax().astype(np.int32), size)
        is_assigned = (labels[:, None] == row) | (labels == column)
        return (
            jnp.where(is_assigned, -1, scores),
            jnp.where(labels == column, row, old),
            jnp.where(labels == row, column, new),
        )

    is_exchangeable = alpha[:, None] == alpha
    return lax.fori_loop(
        0, size, assign_best_pair, (jnp.where(is_exchangeable, agreement, -1), labels, labels)
    )[1:]


@BoundedJit
def _compute_consensus(chain_states: jax.Array, alpha: jax.Array) -> jax.Array:
    def update_consensus(_: jax.Array, reference: jax.Array) -> jax.Array:
        _, new = jax.vmap(partial(match_labels, reference=reference, alpha=alpha))(chain_states)
        relabelled = jnp.take_along_axis(new, chain_states, axis=1)
        token_indices = jnp.arange(len(reference))
        return (
            count_pairs(token_indices, relabelled, (len(reference), len(alpha)))
            .argmax(axis=1)
            .astype(np.int32)
        )

    reference = lax.fori_loop(0, VOTING_ROUNDS, update_consensus, chain_states[0])
    # Among states with equal priors, the most frequent gets the lowest label.
    by_size = jnp.lexsort((-jnp.bincount(reference, length=len(alpha)), alpha))
    return jnp.argsort(alpha)[jnp.argsort(by_size)][reference].astype(np.int32)
