"""The accept step of all kernels, and the Metropolis transition for any proposal."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxmcmc import keys
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.staging import materialize
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape


def accept_or_reject(
    key: jax.Array | float, log_ratio: jax.Array, proposed: KernelState, current: KernelState
) -> tuple[KernelState, StepInfo]:
    """The Metropolis-Hastings decision: accept with probability min(1, exp(log_ratio)).

    A proposal whose log density is NaN or +inf, or whose `log_ratio` is NaN, is rejected and reported. A
    chain outside the support accepts any proposal inside it.

    Args:
        key: A JAX key, or the log of a uniform draw that was generated in advance.
        log_ratio: The log of the acceptance ratio, including any Hastings term.
        proposed: The proposed state.
        current: The current state, with the same structure.

    Returns:
        The next state, and a `StepInfo` with `acceptance_rate`, `is_nan` and `is_infinite`.
    """
    is_key = not jnp.issubdtype(getattr(key, "dtype", float), jnp.floating)
    log_uniform = keys.log_uniform(jnp.asarray(key), jnp.shape(log_ratio)) if is_key else key
    is_finite = jnp.isfinite(proposed.logdensity)
    log_ratio = jnp.where(current.logdensity == -jnp.inf, 0, log_ratio)
    is_valid = is_finite & ~jnp.isnan(log_ratio)
    is_accepted = is_valid & (log_uniform <= log_ratio)
    info = StepInfo(
        acceptance_rate=jnp.where(is_valid, jnp.exp(jnp.minimum(log_ratio, 0)), 0),
        is_nan=jnp.isnan(proposed.logdensity) | (is_finite & ~is_valid),
        is_infinite=proposed.logdensity == jnp.inf,
    )
    return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposed, current), info


def sanitize_logdensity(value: jax.Array) -> jax.Array:
    """A start whose log density is not finite counts as having zero density."""
    return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(float)


class Proposal(Protocol):
    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree: ...

    def __call__(self, noise: PyTree, position: PyTree, chains: Shape, params: Any = None) -> PyTree: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MetropolisTransition(Transition):
    logdensity: Traced
    proposal: Proposal
    log_proposal: Traced | None = None  # None when the proposal is symmetric

    def init(self, position: PyTree) -> KernelState:
        return KernelState(position, sanitize_logdensity(self.logdensity(position)))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        proposal_key, accept_key = jax.random.split(key)
        log_uniform = keys.log_uniform(accept_key, (steps, *chains))
        return self.proposal.draw_noise(proposal_key, steps, chains), log_uniform

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        proposal_noise, log_uniform = noise
        return self.accept_proposal(
            self.proposal(proposal_noise, state.position, log_uniform.shape, params), log_uniform, state
        )

    def accept_proposal(
        self, position: PyTree, log_uniform: jax.Array, state: KernelState
    ) -> tuple[KernelState, StepInfo]:
        proposed = KernelState(
            position, materialize(self.logdensity(position).astype(state.logdensity.dtype))
        )
        log_ratio = proposed.logdensity - state.logdensity
        if self.log_proposal is not None:
            log_reverse = self.log_proposal(state.position, position)
            log_forward = self.log_proposal(position, state.position)
            log_ratio += (log_reverse - log_forward).astype(log_ratio.dtype)
        return accept_or_reject(log_uniform, log_ratio, proposed, state)
