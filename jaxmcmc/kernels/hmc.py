"""Hamiltonian Monte Carlo for chains in lockstep: all take the same number of steps, so none waits."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import checks, keys
from jaxmcmc.adaptation.hamiltonian import HamiltonianAdaptation
from jaxmcmc.adaptation.mode_frames import ModeFrames, assign_modes
from jaxmcmc.adaptation.modes import MAX_JUMP_SIZE
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.jumps import draw_jump_noise, take_jump
from jaxmcmc.kernels.metropolis import accept_or_reject, sanitize_logdensity
from jaxmcmc.kernels.unconstrained import trace_unconstrained_density, wrap_unconstrained
from jaxmcmc.metric import HamiltonianParams, Metric, use_full_precision
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced, sum_costs
from jaxmcmc.trees import PyTree, Shape

MIN_LENGTH_FRACTION = 0.5  # of the longest trajectory; lengths of 1 to 2 sds suit both means and squares
JITTER_POWER = 0.1  # a step is the adapted one times a uniform draw to this power, which breaks resonances
SHORT_STEP_PROBABILITY = 1 / 16  # of a step that is a further 2 to 16 times shorter
MAX_ENERGY_ERROR = 1000.0  # nats; a larger error is a divergence, as in Stan
EXTRAS = ("diverging", "n_steps", "energy", "energy_error", "step_size", "_non_finite_gradient")


@dataclass(frozen=True, eq=False)
class HMC(Kernel):
    """Hamiltonian Monte Carlo. What is given is fixed, and warm-up adapts the rest from all chains together.

    Args:
        target_acceptance: The mean acceptance rate that the step size must reach, between 0 and 1. It is 0.8
            by default.
        max_gradient_count: The most gradients in one trajectory, from 2. It is 1024 by default.
        step_size: The length of one integrator step, which is two leapfrog steps of half that length.
        inverse_mass_matrix: A number, a diagonal or a matrix, over the unconstrained coordinates in the
            order of `jax.tree.leaves(init)`.
        reparameterize: Whether warm-up may learn a reparameterisation for hierarchical scales.
    """

    target_acceptance: float | None = None
    max_gradient_count: int | None = None
    step_size: float | None = None
    inverse_mass_matrix: Any = None
    reparameterize: bool = True

    def __post_init__(self) -> None:
        if self.target_acceptance is not None:
            checks.require_number("target_acceptance", self.target_acceptance, above=0, below=1)
        if self.max_gradient_count is not None:
            checks.require_count("max_gradient_count", self.max_gradient_count, 2)
        if self.step_size is not None:
            checks.require_number("step_size", self.step_size, above=0)
            if self.target_acceptance is not None:
                raise ValueError(
                    f"target_acceptance={self.target_acceptance} has no effect beside the fixed "
                    f"step_size={self.step_size}. Pass one of them."
                )
        if not isinstance(self.reparameterize, bool):
            raise TypeError(f"reparameterize must be True or False, but got {self.reparameterize!r}.")
        self.build_adaptation()  # validates inverse_mass_matrix

    def build_adaptation(self) -> HamiltonianAdaptation:
        options = {
            name: getattr(self, name)
            for name in ("target_acceptance", "max_gradient_count", "step_size", "reparameterize")
        }
        if self.inverse_mass_matrix is not None:
            options["metric"] = Metric.from_covariance(self.inverse_mass_matrix, "inverse_mass_matrix")
        return HamiltonianAdaptation(**{name: value for name, value in options.items() if value is not None})

    def build(self, target: Target, position: PyTree) -> Transition:
        density, size = trace_unconstrained_density(target, position, with_gradient=True)
        if np.shape(self.inverse_mass_matrix)[:1] not in ((), (size,)):
            raise ValueError(
                f"inverse_mass_matrix must have shape ({size},) or ({size}, {size}), for {size} "
                f"unconstrained coordinates, but has shape {np.shape(self.inverse_mass_matrix)}."
            )
        adaptation = replace(
            self.build_adaptation(), gradient_work=sum_costs(density).work, is_whole_target=not target.blocks
        )
        inner = Hamiltonian(density, size, jitters_step=self.step_size is None)
        return wrap_unconstrained(inner, target, position, adaptation, uses_gradient=True)


def _compute_step_jitter(log_uniform: jax.Array, other_log_uniform: jax.Array) -> jax.Array:
    """The short steps let chains into a narrow region, where the other steps diverge and so reveal it."""
    rank = jnp.exp(other_log_uniform) / SHORT_STEP_PROBABILITY
    return jnp.exp(JITTER_POWER * log_uniform - jnp.where(rank < 1, np.log(2) + np.log(8) * rank, 0))


def compute_outer_coefficient(angle: jax.Array) -> jax.Array:
    """The weight b of the first and last momentum updates of a two-stage step; 1/4 gives plain leapfrog.

    This b cancels the energy error of an oscillation that a step turns by `angle`. It is a polynomial fit to
    the root of b²(1 - 2b) angle² + 4b² - 6b + 1 (Blanes, Casas and Sanz-Serna 2014).
    """
    square = jnp.minimum(angle, 2) ** 2
    return 0.190983 + square * (0.0050438 + square * (0.00020147 + square * 0.00001089))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hamiltonian(Transition):
    value_and_gradient: Traced
    size: int = field(metadata={"static": True})
    jitters_step: bool = field(metadata={"static": True})

    @property
    def info_template(self) -> StepInfo:
        return StepInfo(1.0, is_divergent=False, gradient_count=0, extras=dict.fromkeys(EXTRAS, False))

    def init(self, position: jax.Array) -> KernelState:
        value, gradient = self.value_and_gradient(position)
        return KernelState(position, sanitize_logdensity(value), gradient)

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        momentum_key, chain_key, length_key, jump_key = jax.random.split(key, 4)
        return (
            keys.normal(momentum_key, (steps, self.size, *chains)),
            keys.log_uniform(chain_key, (steps, 3, *chains)),
            keys.uniform(length_key, (steps,)),
            draw_jump_noise(jump_key, steps, self.size, chains) if self.size <= MAX_JUMP_SIZE else None,
        )

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        own: HamiltonianParams = params[""]
        if own.mixture is None or own.mixture.count is None:
            return self._move_along_trajectory(noise[:-1], state, own, own.transform or Reparameterization())
        mixture = jax.tree.map(jnp.asarray, own.mixture)
        with use_full_precision():
            frames = ModeFrames.from_positions(mixture, state.position)
        state, info = self._move_along_trajectory(noise[:-1], state, own, frames)
        state, _ = take_jump(noise[-1], state, (state.position, 0), mixture, lambda x: (self.init(x), 0))
        return state, info._replace(gradient_count=info.gradient_count + 1)

    def _move_along_trajectory(
        self, noise: PyTree, state: KernelState, own: HamiltonianParams, transform: Any
    ) -> tuple[KernelState, StepInfo]:
        momentum, (log_uniform, *jitter), length = jax.tree.map(lambda z: z.astype(float), noise)
        exact_count = own.step_count * (MIN_LENGTH_FRACTION + (1 - MIN_LENGTH_FRACTION) * length)
        step_count = jnp.maximum(jnp.ceil(exact_count - 0.2), 1)
        step_size = jnp.broadcast_to(own.step_size, log_uniform.shape)
        if self.jitters_step:
            step_size *= jnp.minimum(exact_count / step_count, 1) * _compute_step_jitter(*jitter)
        gradient_count = 2 * step_count.astype(np.int32)
        with use_full_precision():
            proposed, final_momentum, log_jacobians = self._integrate(
                state, momentum, step_size, gradient_count, own, transform
            )
            if isinstance(transform, ModeFrames):  # the reverse move would use another mode's coordinates
                is_inside = assign_modes(transform.mixture, proposed.position) == transform.modes
                proposed = proposed._replace(logdensity=jnp.where(is_inside, proposed.logdensity, -jnp.inf))

        jacobian_change = log_jacobians[1] - log_jacobians[0]
        kinetic_change = jnp.sum((final_momentum - momentum) * (final_momentum + momentum), axis=0) / 2
        gain = proposed.logdensity - state.logdensity + jacobian_change
        # Far from the typical set a large gain outweighs an energy error. Only the initial phase allows this.
        allowance = jnp.where(own.is_initial_phase, jnp.maximum(gain - 10, 0) / 2, 0)
        moved, info = accept_or_reject(log_uniform, gain - kinetic_change + allowance, proposed, state)

        # A trajectory that leaves the support at an ordinary speed is a plain rejection.
        exit_error = jnp.where(kinetic_change < MAX_ENERGY_ERROR, 0, jnp.inf)
        error = jnp.where(jnp.isfinite(gain), kinetic_change - gain, exit_error)
        error = jnp.where(jnp.isfinite(jacobian_change), error, jnp.inf)
        is_divergent, gradient_counts = ~(error < MAX_ENERGY_ERROR), jnp.full_like(error, gradient_count)
        energy = jnp.sum(momentum**2, axis=0) / 2 - state.logdensity - log_jacobians[0]
        error = jnp.where(is_divergent, MAX_ENERGY_ERROR, error)
        is_non_finite = ~jnp.isfinite(moved.gradient).all(axis=0)
        extras = is_divergent | info.is_nan, gradient_counts, energy, error, step_size, is_non_finite
        return moved, StepInfo(
            info.acceptance_rate,
            is_divergent,
            gradient_counts,
            dict(zip(EXTRAS, extras, strict=True)),
            is_nan=info.is_nan & ~is_divergent,
            is_infinite=info.is_infinite & ~is_divergent,
        )

    def _integrate(
        self,
        state: KernelState,
        momentum: jax.Array,
        step_size: jax.Array,
        gradient_count: jax.Array,
        params: HamiltonianParams,
        transform: Any,
    ) -> tuple[KernelState, jax.Array, tuple[Any, Any]]:
        """Integrate in latent space. Return the state, the momentum, and both ends' log Jacobians."""
        # Leapfrog's error favours a move towards the mode, which is what a distant chain needs.
        outer = jnp.where(
            params.is_initial_phase, 0.25, compute_outer_coefficient(step_size * params.frequency)
        )

        def update_momentum(momentum: jax.Array, gradient: jax.Array, weight: jax.Array) -> jax.Array:
            # Any force that depends on the position alone keeps HMC exact, so a NaN gradient can count as 0.
            force = params.metric.apply_transpose(jnp.where(jnp.isfinite(gradient), gradient, 0))
            return momentum + weight * step_size * force

        def take_leapfrog_step(index: jax.Array, carry: PyTree) -> PyTree:
            latent, latent_gradient, momentum, *_ = carry
            weight = jnp.where(index & 1, 1 - 2 * outer, jnp.where(index == 0, outer, 2 * outer))
            momentum = update_momentum(momentum, latent_gradient, weight)
            latent += step_size / 2 * params.metric.apply_factor(momentum)
            return build_carry(
                latent, momentum, *self.value_and_gradient(transform.compute_position(latent)[0])
            )

        def build_carry(
            latent: jax.Array, momentum: jax.Array, logdensity: jax.Array, gradient: jax.Array
        ) -> PyTree:
            # Without a transform the two gradients are the same, and the loop should not copy one.
            own_gradient = None if transform.is_identity else gradient
            return (
                latent,
                transform.compute_latent_gradient(latent, gradient),
                momentum,
                logdensity,
                own_gradient,
            )

        start = transform.compute_latent(state.position)
        carry = build_carry(start, momentum, state.logdensity, state.gradient)
        end, latent_gradient, momentum, logdensity, gradient = lax.fori_loop(
            np.int32(0), gradient_count, take_leapfrog_step, carry
        )
        position, log_jacobian = transform.compute_position(end)
        proposed = KernelState(position, logdensity, latent_gradient if gradient is None else gradient)
        log_jacobians = transform.compute_position(start)[1], log_jacobian
        return proposed, update_momentum(momentum, latent_gradient, outer), log_jacobians
