"""The adaptation of HMC or a random walk on one rung of a ladder, from its acceptance rate alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxmcmc.adaptation import mass_matrix
from jaxmcmc.adaptation.samples import pool_snapshots
from jaxmcmc.metric import HamiltonianParams, Metric, WalkParams
from jaxmcmc.protocols import Adaptation, AdaptationSummary, Chains, Phase, StepInfo

TRAJECTORY_LENGTH, MAX_HMC_STEP_SIZE, MAX_WALK_STEP_SIZE = 1.6, 1.7, 100.0  # standard deviations
MAX_STEP_COUNT = 16  # a hot rung has heavy tails, where longer trajectories buy little


class RungState(NamedTuple):
    metric: Metric
    step_size: float
    target_rejection: float
    is_initial_phase: bool = False


@dataclass(frozen=True)
class RungAdaptation(Adaptation):
    uses_gradient: bool
    target_acceptance: float
    max_gradient_count: int = 2 * MAX_STEP_COUNT
    step_size: float | None = None  # these two are fixed if given
    metric: Metric | None = None

    def init_state(self, chains: Chains) -> RungState:
        size = len(chains.position)
        metric = self.metric or mass_matrix.build_identity(size, self.uses_gradient)
        return RungState(metric, self.step_size or 0.5 / math.sqrt(size), 1 - self.target_acceptance)

    def get_params(self, state: RungState) -> HamiltonianParams | WalkParams:
        if not self.uses_gradient:
            return WalkParams(state.metric, state.step_size)
        step_count = self._count_steps(state)
        return HamiltonianParams(state.metric, state.step_size, step_count, 1.0, state.is_initial_phase)

    def start_phase(self, state: RungState, chains: Chains) -> RungState:
        return state._replace(is_initial_phase=chains.phase == Phase.INITIAL)

    def update_state(self, state: RungState, chains: Chains, info: StepInfo) -> RungState:
        acceptance, num_chains = float(info.acceptance_rate.mean()), len(chains.logdensity)
        gain = (
            1.5
            * num_chains
            / (num_chains + 2)
            / (1 if state.is_initial_phase else 1 + chains.round_count / 8)
        )
        factor = 0.3 if acceptance < 0.03 else math.exp(gain * (acceptance - 1 + state.target_rejection))
        limit = MAX_HMC_STEP_SIZE if self.uses_gradient else MAX_WALK_STEP_SIZE
        state = state._replace(step_size=self.step_size or min(max(state.step_size * factor, 1e-12), limit))
        return (
            self._refit_metric(state, chains, 1 + chains.round_count // 2)
            if state.is_initial_phase
            else state
        )

    def finish_window(self, state: RungState, chains: Chains) -> RungState:
        return self._refit_metric(state, chains, chains.round_count)

    def summarize_state(self, state: RungState) -> AdaptationSummary:
        return AdaptationSummary(gradients_per_step=2 * self._count_steps(state) * self.uses_gradient)

    def limit_step_size(self, state: RungState, factor: float) -> RungState:
        step_size = self.step_size or factor * state.step_size
        return state._replace(step_size=step_size, target_rejection=state.target_rejection * factor**2)

    def count_window_points(self, size: int) -> int:
        return max(256, 8 * size)

    def _count_steps(self, state: RungState) -> float:
        return (
            min(max(TRAJECTORY_LENGTH / state.step_size, 1.0), MAX_STEP_COUNT, self.max_gradient_count // 2)
            * 1.0
        )

    def _refit_metric(self, state: RungState, chains: Chains, rounds: int) -> RungState:
        if self.metric:
            return state
        size, num_chains = chains.position.shape
        point_count = self.count_window_points(size)
        snapshots = chains.snapshots[-min(rounds, math.ceil(point_count / num_chains)) :]
        samples = pool_snapshots(snapshots, state.metric, point_count)
        return state._replace(metric=mass_matrix.refit(state.metric, samples))
