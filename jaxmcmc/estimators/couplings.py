"""Pairs of chains that each follow a kernel exactly, but share their noise so that they coalesce."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import keys
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.enumeration import Enumerate
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.kernels.lattice_walk import LatticeJump, LatticeWalk
from jaxmcmc.kernels.metropolis import MetropolisTransition
from jaxmcmc.kernels.random_walk import RandomWalk
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, Shape, align_with_entries, stack_entries


class Follower(NamedTuple):
    state: KernelState
    time: jax.Array  # the leader's steps
    met_at: jax.Array  # the time since which the two have been equal, or 0


@dataclass(frozen=True, eq=False)
class Coupled(Kernel):
    """The position is the leader's. The follower starts with it, and waits for `lag` steps.

    With a `lag` of 0, the follower starts at the previous pair's leader, to compare different starts.
    """

    kernel: Kernel
    lag: int = 1

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        return self.kernel.convert_start(target, position, chains)

    def build(self, target: Target, position: PyTree) -> Transition:
        return Pair(self.kernel.build(target, position), np.int32(self.lag))


def build_couplings(kernel: Any) -> list[Coupled]:
    """The candidate couplings. For `Enumerate`, a shared uniform or Gumbel-max noise may meet sooner."""
    if isinstance(kernel, LatticeWalk | RandomWalk) and not kernel.is_adaptive:
        return [Coupled(kernel)]
    return [Coupled(_use_gumbel_coupling(kernel)), Coupled(kernel)]


class GumbelEnumerate(Enumerate):
    """The same kernel. Under shared noise, two chains differ at most twice as often as they must."""

    def choose_index(self, key: jax.Array, uniform: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.argmax(weights / -keys.log_uniform(key, weights.shape, float))


def _use_gumbel_coupling(kernel: Any, location: str = "") -> Kernel:
    if isinstance(kernel, Gibbs):
        blocks = {
            key: _use_gumbel_coupling(block, f" in block {key!r} of Gibbs")
            for key, block in kernel.blocks.items()
        }
        return replace(kernel, blocks=blocks)
    if isinstance(kernel, Enumerate):
        return GumbelEnumerate(kernel.values)
    name = "RandomWalk()" if isinstance(kernel, RandomWalk) and not location else type(kernel).__name__
    raise ValueError(
        "kernel must be LatticeWalk, RandomWalk(scale), or Enumerate alone or in Gibbs, for its chains to be "
        f"coupled, but got {name}{location}."
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pair(Transition):
    inner: Transition
    lag: Any

    @property
    def replica_count(self) -> int:
        return 2

    def draw_discrete(self, key: jax.Array, position: PyTree, chains: Shape) -> PyTree:
        return self.inner.draw_discrete(key, position, chains)

    def init(self, position: PyTree) -> KernelState:
        state = self.inner.init(position)
        zero = jnp.zeros_like(state.logdensity, np.int32)
        follower = jax.tree.map(lambda leaf: jnp.where(self.lag == 0, jnp.roll(leaf, 1, -1), leaf), state)
        return state._replace(extra=Follower(follower, zero, zero))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        coupling_key, key = jax.random.split(key)
        return self.inner.draw_noise(key, steps, chains), keys.log_uniform(coupling_key, (steps, *chains))

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        (noise, log_uniform), (follower, time, met_at) = noise, state.extra
        leader, info = self.inner.move(noise, state._replace(extra=None), params)
        if isinstance(self.inner, MetropolisTransition):
            proposal = self._propose_for_follower(
                self.inner.proposal, noise[0], log_uniform, state.position, follower.position
            )
            moved, _ = self.inner.accept_proposal(proposal, noise[1], follower)
        else:
            moved, _ = self.inner.move(noise, follower, params)
        time += 1
        follower = jax.tree.map(lambda new, old: jnp.where(time > self.lag, new, old), moved, follower)
        chains = time.shape
        equal = (stack_entries(leader.position, chains) == stack_entries(follower.position, chains)).all(
            axis=0
        )
        # Two chains that are both stuck outside the support have not mixed.
        meets = equal & (time >= self.lag) & (met_at == 0) & jnp.isfinite(leader.logdensity)
        return leader._replace(extra=Follower(follower, time, jnp.where(meets, time, met_at))), info

    def _propose_for_follower(
        self, jump: Any, noise: jax.Array, log_uniform: jax.Array, leader: PyTree, follower: PyTree
    ) -> PyTree:
        """The follower's proposal: the leader's where that is possible, or else a reflected jump."""
        chains = noise.shape[1:]
        gap = stack_entries(leader, chains) - stack_entries(follower, chains)
        if isinstance(jump, LatticeJump):
            return jump(_couple_lattice_jump(jump, noise, gap), follower, chains)
        meets, mirrored = _couple_gaussian_jump(
            noise, gap / align_with_entries(jump.scale, chains), log_uniform
        )
        # A copy, since adding the gap back would differ by rounding.
        return jax.tree.map(
            partial(jnp.where, meets), jump(noise, leader, chains), jump(mirrored, follower, chains)
        )


def _couple_lattice_jump(jump: LatticeJump, lead: jax.Array, gap: jax.Array) -> jax.Array:
    """Entry by entry this permutes the box of jumps. The zero jump is excluded, so it is swapped."""
    radius, width = jump.radius.astype(np.int32), jump.high - jump.low + 1
    gap = jnp.where(2 * gap > width, gap - width, jnp.where(2 * gap < -width, gap + width, gap))

    def pair_jump(lead: Any) -> jax.Array:
        return jnp.where(jnp.abs(lead + gap) <= radius, lead + gap, -lead)

    return jnp.where((pair_jump(lead) == 0).all(axis=0), pair_jump(0), pair_jump(lead))


def _couple_gaussian_jump(
    lead: jax.Array, gap: jax.Array, log_uniform: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Reflection-maximal coupling (Jacob, O'Leary and Atchadé 2020), in units of the jump's scale."""
    along, square = (gap * lead).sum(axis=0), (gap * gap).sum(axis=0)
    return log_uniform <= -along - square / 2, lead - 2 * along / jnp.where(square > 0, square, 1) * gap
