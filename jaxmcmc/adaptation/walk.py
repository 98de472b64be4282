"""The adaptation of a random walk, whose step size follows the acceptance rate."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmcmc.adaptation import mass_matrix
from jaxmcmc.adaptation.preconditioned import PreconditionedAdaptation, PreconditionedState
from jaxmcmc.adaptation.rungs import RungAdaptation
from jaxmcmc.metric import WalkParams
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, Chains, StepInfo

OPTIMAL_SCALE = 2.38  # standard deviations over √dimensions (Roberts, Gelman and Gilks 1997)


@dataclass(frozen=True)
class WalkAdaptation(PreconditionedAdaptation):
    size: int = 1
    max_step_scale = 4.0

    def init_state(self, chains: Chains) -> PreconditionedState:
        return PreconditionedState(
            metric=mass_matrix.build_identity(self.size, uses_gradient=False),
            step_size=OPTIMAL_SCALE / math.sqrt(self.size),
            step_scales=np.ones(len(chains.logdensity)),
        )

    def get_params(self, state: PreconditionedState) -> WalkParams:
        return WalkParams(state.metric, PerChain(state.step_size * state.step_scales))

    def count_round_steps(self, size: int) -> int:
        return 4 + 2 * min(size, mass_matrix.MAX_WALK_DENSE)

    def count_window_points(self, size: int) -> int:
        return max(256, 20 * size)  # without gradients, a covariance needs more points

    def build_rung_adaptation(self) -> Adaptation:
        return RungAdaptation(uses_gradient=False, target_acceptance=0.25 + 0.2 / self.size)

    def compute_step_factors(self, info: StepInfo) -> np.ndarray:
        return np.clip(np.sqrt(info.acceptance_rate.mean(axis=0) / self._target_acceptance), 0.25, 1.5)

    def update_step_size(self, state: Any, chains: Chains, info: StepInfo, is_used: np.ndarray) -> Any:
        acceptance = info.acceptance_rate[:, is_used & (state.step_scales == 1)]
        if not acceptance.size:
            return state
        gain = 2.5 * acceptance.size / (acceptance.size + 32 + 8 * chains.round_count)
        return replace(
            state, step_size=state.step_size * np.exp(gain * (acceptance.mean() - self._target_acceptance))
        )

    @property
    def _target_acceptance(self) -> float:
        """On a Gaussian the optimum falls from 0.44 in one dimension to 0.234."""
        return 0.234 + 0.206 / self.size
