"""The adaptation of HMC: its step size, its trajectory length and the form of its metric."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxmcmc.adaptation import mass_matrix
from jaxmcmc.adaptation.mode_frames import MODE_DISTANCE, fit_modes
from jaxmcmc.adaptation.modes import Mixture
from jaxmcmc.adaptation.preconditioned import (
    PreconditionedAdaptation,
    PreconditionedState,
    count_initial_rounds,
)
from jaxmcmc.adaptation.reparameterization.fit import fit_reparameterization
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.adaptation.rungs import RungAdaptation
from jaxmcmc.adaptation.samples import CenteredSamples, estimate_largest_sd, median
from jaxmcmc.adaptation.step_size import choose_step_size
from jaxmcmc.metric import HamiltonianParams, Metric
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, AdaptationSummary, Chains, Evaluate, Phase, Snapshot, StepInfo

# In standard deviations of the widest whitened direction. A quarter period, π / 2, decorrelates a Gaussian.
INITIAL_STEP_SIZE, MAX_STEP_SIZE, MAX_TRAJECTORY_LENGTH = 1.6, 1.9, 2.05
MAX_INITIAL_STEP_COUNT = 8  # far from the typical set, a new metric helps more than a long trajectory
RECENT_TRAJECTORIES = 2048  # they hold about 20 of the rare large errors
MAX_GRADIENT = 1e30  # so that the first step size and metric stay within float32's range
MAX_GAUSSIAN_WIDTH = 1.1  # `width` is 1 for a Gaussian, and 1.2 or more for the hierarchies in the tests
TARGET_BOUNDARY_RATE = 0.3  # of trajectories that leave the support


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class HamiltonianState(PreconditionedState):
    max_step_count: float = 1.0  # in a trajectory
    max_step_size: float = np.inf  # once a larger one has proved unstable
    trajectory_scale: float = 1.0  # below 1 where trajectories would leave the support
    boundary_rate: float = 0.0
    frequency: float = 1.0
    transform: Reparameterization = Reparameterization()  # noqa: RUF009 (it is immutable)
    mixture: Mixture = Mixture()  # noqa: RUF009
    # Rows of the step size, the energy error (NaN if it does not count) and the step's jitter.
    trajectories: np.ndarray = field(default_factory=lambda: np.empty((3, 0)))


@dataclass(frozen=True)
class HamiltonianAdaptation(PreconditionedAdaptation):
    target_acceptance: float = 0.8  # as in Stan
    max_gradient_count: int = 1024  # as at Stan's default tree depth
    step_size: float | None = None  # these two are fixed if given
    metric: Metric | None = None
    reparameterize: bool = True
    gradient_work: int = 0
    is_whole_target: bool = True  # the modes of a Gibbs block move with the other blocks

    def init_state(self, chains: Chains) -> HamiltonianState:
        """No first step may carry a chain far, so the gradient sets the first scales."""
        gradient = np.nan_to_num(chains.gradient.astype(float)).clip(-MAX_GRADIENT, MAX_GRADIENT)
        if self.metric is None:
            scale = 1 / np.sqrt(np.maximum(median(np.abs(gradient)), 1))[:, None]
            metric = mass_matrix.build_identity(len(gradient), uses_gradient=True)._replace(scale=scale)
        else:
            metric = self.metric._replace(scale=np.broadcast_to(self.metric.scale, (len(gradient), 1)))
        step_scales = 1 / np.sqrt(np.maximum(np.abs(metric.scale**2 * gradient).max(axis=0), 1))
        return HamiltonianState(metric=metric, step_size=INITIAL_STEP_SIZE, step_scales=step_scales)

    def get_params(self, state: HamiltonianState) -> HamiltonianParams:
        step_sizes, step_count = PerChain(state.step_size * state.step_scales), self._count_steps(state)
        return HamiltonianParams(
            state.metric,
            step_sizes,
            step_count,
            state.frequency,
            state.is_initial_phase,
            state.transform,
            state.mixture,
        )

    def start_phase(self, state: HamiltonianState, chains: Chains) -> HamiltonianState:
        state = super().start_phase(state, chains)
        if chains.phase == Phase.INITIAL:
            return replace(
                state,
                step_size=INITIAL_STEP_SIZE,
                step_scales=np.minimum(state.step_scales * state.step_size / INITIAL_STEP_SIZE, 1),
                max_step_count=1.0,
                trajectories=state.trajectories[:, :0],
            )
        return replace(
            state,
            step_size=self.step_size or state.step_size,
            max_step_count=float(chains.window_length) if chains.phase == Phase.WINDOW else np.inf,
            trajectories=state.trajectories[:, -RECENT_TRAJECTORIES // 8 :],
        )

    def update_state(self, state: HamiltonianState, chains: Chains, info: StepInfo) -> HamiltonianState:
        state = super().update_state(state, chains, info)
        if chains.phase != Phase.INITIAL:
            return state
        xp = chains.position.__array_namespace__()
        return replace(state, max_step_count=xp.minimum((3 + chains.round_count) / 4, MAX_INITIAL_STEP_COUNT))

    def prepare_tracing(self, state: HamiltonianState, size: int, num_chains: int) -> HamiltonianState | None:
        if self.metric is not None or count_initial_rounds(size, num_chains) > 1:
            return None
        padding = np.full((3, RECENT_TRAJECTORIES - state.trajectories.shape[1]), np.nan)
        return replace(state, trajectories=np.hstack([padding, state.trajectories]))

    def summarize_state(self, state: HamiltonianState) -> AdaptationSummary:
        return (
            super()
            .summarize_state(state)
            ._replace(
                gradients_per_step=2 * self._count_steps(state),
                step_size=state.step_size,
                transform=None if state.transform.is_identity else state.transform,
                mixture=None if state.mixture.count is None else state.mixture,
                is_gaussian=self.metric is None and state.width < MAX_GAUSSIAN_WIDTH,
                scale_by_step=lambda gradients: state.step_size * state.metric.apply_transpose(gradients),
            )
        )

    def limit_step_size(self, state: HamiltonianState, factor: float) -> HamiltonianState:
        limit = min(state.max_step_size, factor * state.step_size)
        return replace(state, max_step_size=limit, step_size=self.step_size or min(state.step_size, limit))

    def refit_transform(
        self, state: HamiltonianState, snapshots: list[Snapshot], evaluate: Evaluate
    ) -> HamiltonianState | None:
        """A given step size or metric refers to the unconstrained coordinates, and rules a transform out."""
        if self.step_size or self.metric or state.mixture.count:
            return None
        size, num_chains = (position := snapshots[-1].position).shape
        is_wide = state.width >= MAX_GAUSSIAN_WIDTH or size > mass_matrix.MAX_CHEAP_METRIC_SIZE
        # `width` is robust to a few distant chains, and so misses a mode that only they have found.
        distances = np.linalg.norm(
            (position - median(position)[:, None]) / state.metric.compute_sds(), axis=0
        )
        may_have_modes = self.is_whole_target and (
            is_wide or distances.max() > math.sqrt(size) + MODE_DISTANCE
        )
        if may_have_modes and (mixture := fit_modes(snapshots, evaluate)):
            learned: dict[str, Any] = {"mixture": mixture}
        elif (
            self.reparameterize
            and is_wide
            and (found := fit_reparameterization(snapshots, evaluate, self.gradient_work))
        ):
            learned = {"transform": found}
        else:
            return None
        metric = mass_matrix.build_identity(size, uses_gradient=True)  # z is close to a standard normal
        return HamiltonianState(metric=metric, step_size=1.0, step_scales=np.ones(num_chains), **learned)

    def restore_params(self, state: HamiltonianState, params: HamiltonianParams) -> HamiltonianState | None:
        is_allowed = self.reparameterize or params.transform.is_identity
        restored = super().restore_params(state, params)
        if self.step_size or self.metric or not is_allowed or restored is None:
            return None
        return replace(
            restored,
            width=max(float(params.step_count * params.step_size) / MAX_TRAJECTORY_LENGTH, 1.0),
            frequency=float(params.frequency),
            transform=params.transform,
            mixture=params.mixture,
        )

    def build_rung_adaptation(self) -> Adaptation:
        return RungAdaptation(
            True, self.target_acceptance, self.max_gradient_count, self.step_size, self.metric
        )

    def compute_step_factors(self, info: StepInfo) -> np.ndarray:
        acceptance, error = info.acceptance_rate[-1], info.extras["energy_error"][-1]
        where = error.__array_namespace__().where
        return where(acceptance > 0.6, 2, where(acceptance > 0.05, 0.8, where(error < 100, 0.5, 0.25)))

    def update_step_size(self, state: Any, chains: Chains, info: StepInfo, is_used: np.ndarray) -> Any:
        xp, used = is_used.__array_namespace__(), slice(RECENT_TRAJECTORIES)
        sizes, errors = (info.extras[name][:, used] for name in ("step_size", "energy_error"))
        has_exited = (info.acceptance_rate[:, used] == 0) & (errors == 0) & is_used[used]
        count = len(errors) * is_used[used].sum()
        exit_rate = xp.where(count > 0, has_exited.sum() / xp.maximum(count, 1), state.boundary_rate)
        rate = (state.boundary_rate + exit_rate) / 2
        scale = (state.trajectory_scale * xp.exp(1.5 * (TARGET_BOUNDARY_RATE - exit_rate))).clip(1e-6, 1)
        errors = xp.where(is_used[used] & ~has_exited, errors, np.nan)
        new = xp.stack([sizes, errors, sizes / (state.step_size * state.step_scales[used])]).reshape(3, -1)
        trajectories = xp.hstack([state.trajectories, new])[:, -RECENT_TRAJECTORIES:]
        step_size = choose_step_size(state.step_size, self.target_acceptance, *trajectories)
        limit = xp.minimum(MAX_STEP_SIZE * state.width * scale, state.max_step_size)
        step_size = xp.maximum(xp.minimum(step_size, limit), 1e-12)
        return replace(
            state,
            step_size=self.step_size or step_size,
            boundary_rate=rate,
            trajectory_scale=scale,
            trajectories=trajectories,
        )

    def refit_initial_metric(self, state: Any, chains: Chains, rounds: int) -> Metric:
        return super().refit_initial_metric(state, chains, rounds) if self.metric is None else state.metric

    def refit_metric(self, state: Any, chains: Chains, samples: CenteredSamples) -> Any:
        old, is_bounded = state.metric, state.boundary_rate > 0.1
        metric = self._fit_metric(state, chains, samples, is_bounded) if self.metric is None else old
        forces = metric.apply_transpose(samples.gradients)
        fastest, typical = estimate_largest_sd(forces), np.sqrt(np.mean(np.square(forces)))
        state = replace(
            state,
            metric=metric,
            width=float(
                np.fmax(mass_matrix.estimate_width(metric, samples), 1 if self.metric is None else 1e-12)
            ),
            frequency=float(np.nan_to_num(typical * (fastest / typical) ** 0.25)),
        )
        # The step size carries over in proportion to the fastest oscillation, or else to the size of a move.
        ratio = estimate_largest_sd(old.apply_transpose(samples.gradients)) / fastest
        if is_bounded or not np.isfinite(ratio):
            ratio = np.median(old.compute_sds() / metric.compute_sds())
            state = replace(state, trajectory_scale=min(state.trajectory_scale * ratio, 1.0))
        if 1 / 1.5 < ratio < 1.5 or self.step_size:
            return state
        step_size = float(np.clip(state.step_size * ratio, 1e-12, INITIAL_STEP_SIZE))
        return replace(state, step_size=step_size, trajectories=state.trajectories[:, :0])

    def _fit_metric(self, state: Any, chains: Chains, samples: CenteredSamples, is_bounded: bool) -> Metric:
        old, (size, num_chains) = state.metric, chains.position.shape
        is_small = size <= mass_matrix.MAX_DEFAULT_DENSE
        if is_bounded:  # the gradient carries no information about a boundary that confines the chains
            return mass_matrix.refit(
                old if is_small else Metric(old.compute_sds()), samples._replace(gradients=None)
            )
        if is_small:
            return mass_matrix.refit(old, samples)
        rounds, history = math.ceil(2 * size / num_chains), samples
        if chains.round_count < rounds and size <= mass_matrix.MAX_DENSE:
            history = self.pool_rounds(state, chains, rounds)
        return mass_matrix.choose_form(old, samples, history, self.gradient_work)

    def _count_steps(self, state: HamiltonianState) -> Any:
        xp = state.step_scales.__array_namespace__()
        step_size = state.step_size * xp.where(state.is_initial_phase, median(state.step_scales), 1)
        count = MAX_TRAJECTORY_LENGTH * state.width * state.trajectory_scale / step_size
        return xp.fmin(xp.fmax(count, 1), xp.fmin(state.max_step_count, self.max_gradient_count // 2))
