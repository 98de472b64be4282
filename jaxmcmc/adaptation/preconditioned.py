"""What the adaptations of HMC and the random walk share: a metric, a step size and a scale for each chain."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxmcmc.adaptation import mass_matrix, outliers
from jaxmcmc.adaptation.samples import CenteredSamples, count_history_points, median, pool_snapshots
from jaxmcmc.metric import Metric
from jaxmcmc.protocols import Adaptation, AdaptationSummary, Chains, Phase, StepInfo

MIN_STEP_SCALE = 1e-30  # within float32's range
STUCK_ACCEPTANCE = 0.02  # below it over a round, a chain's own step shrinks fourfold
MAX_SCALE_DRIFT = 0.25  # in log sd, over the look-back of the stationarity test


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PreconditionedState:
    metric: Metric
    step_size: float
    step_scales: np.ndarray  # (chain,): each chain's step size over the shared one
    is_initial_phase: bool = False
    width: float = 1.0  # the largest standard deviation of the whitened positions
    is_stationary: bool = False
    change: float = 0.0
    heights: list[Any] = field(default_factory=list)  # the median log density in the last initial rounds
    log_sds: list[Any] = field(default_factory=list)  # of the metric, in the same rounds
    window_sds: Any = None  # (2, entry): of the first window and the latest; NaN before those


class PreconditionedAdaptation(Adaptation):
    """In the initial phase every chain has its own step size. Later only a stuck chain does."""

    max_step_scale = 1.0

    def start_phase(self, state: Any, chains: Chains) -> Any:
        step_size, step_scales = state.step_size, state.step_scales
        if state.is_initial_phase:
            typical = median(step_scales)
            step_size, step_scales = step_size * typical, np.minimum(step_scales / typical, 1)
        return replace(
            state,
            step_size=step_size,
            step_scales=np.ones_like(step_scales) if chains.phase == Phase.FINAL else step_scales,
            is_initial_phase=chains.phase == Phase.INITIAL,
            heights=[0.0] * 3,  # placeholders, which keep the state's structure fixed
            log_sds=[0 * state.metric.scale] * 3,
            window_sds=np.full((2, len(chains.position)), np.nan)
            if state.window_sds is None
            else state.window_sds,
        )

    def update_state(self, state: Any, chains: Chains, info: StepInfo) -> Any:
        if chains.phase == Phase.INITIAL:
            return self._update_initial(state, chains, info)
        xp = chains.position.__array_namespace__()
        is_finite = xp.isfinite(chains.logdensity)
        is_typical = ~outliers.find_low_chains(chains.logdensity, len(chains.position))
        state = self.update_step_size(
            state, chains, info, xp.where(is_typical.mean() > 0.75, is_typical, is_finite)
        )
        if chains.phase == Phase.FINAL:
            return state
        is_stuck = (info.acceptance_rate.mean(axis=0) < STUCK_ACCEPTANCE) & is_finite
        step_scales = (state.step_scales * xp.where(is_stuck, 0.25, 4)).clip(MIN_STEP_SCALE, 1)
        return replace(state, step_scales=step_scales)

    def finish_window(self, state: Any, chains: Chains) -> Any:
        rounds = chains.round_count if chains.round_count < 8 else chains.round_count * 3 // 4  # no transient
        if (samples := self.pool_rounds(state, chains, rounds)).point_count < 4:
            return replace(state, change=np.inf)
        new = self.refit_metric(state, chains, samples)
        ratios = [*(new.metric.compute_sds() / state.metric.compute_sds()).ravel(), new.width / state.width]
        sds, first = samples.offsets.std(axis=1), state.window_sds[0]
        window_sds = np.array([sds, first] if np.isnan(first[0]) else [first, sds])
        return replace(new, change=float(np.abs(np.log(ratios)).max()), window_sds=window_sds)

    def summarize_state(self, state: Any) -> AdaptationSummary:
        growth = None
        if state.window_sds is not None:
            first, latest = state.window_sds
            growth = latest / first.__array_namespace__().where(first > 0, first, np.inf)
        return AdaptationSummary(state.is_stationary, state.change, state.metric.compute_sds()[:, 0], growth)

    def restore_params(self, state: Any, params: Any) -> Any:
        if np.shape(params.metric.scale) != state.metric.scale.shape:
            return None
        step_scales = np.ones_like(state.step_scales)
        return replace(
            state, metric=params.metric, step_size=float(params.step_size), step_scales=step_scales
        )

    def select_chains(self, state: Any, sources: np.ndarray) -> Any:
        return replace(state, step_scales=state.step_scales[sources])

    def pool_rounds(self, state: Any, chains: Chains, rounds: int) -> CenteredSamples:
        size = len(chains.position)
        max_points = count_history_points(size)
        if chains.phase == Phase.INITIAL:
            max_points = min(max_points, self.count_window_points(size))
        return pool_snapshots(chains.snapshots[-rounds:], state.metric, max_points, chains.search_count)

    def refit_metric(self, state: Any, chains: Chains, samples: CenteredSamples) -> Any:
        """At the end of a window."""
        return replace(state, metric=mass_matrix.refit(state.metric, samples))

    def refit_initial_metric(self, state: Any, chains: Chains, rounds: int) -> Metric:
        """A low-rank or large dense metric is too expensive to refit in every round."""
        metric, (size, num_chains) = state.metric, chains.position.shape
        if size > mass_matrix.MAX_DEFAULT_DENSE and (metric.dense is not None or metric.basis is not None):
            return metric
        rounds = rounds if metric.dense is not None else min(rounds, 1 + 32 // num_chains)
        samples = self.pool_rounds(state, chains, rounds)
        has_no_window = chains.position.__array_namespace__().isnan(state.window_sds[0, 0])
        # One round after the start, the chains' correlations are still those of the jitter.
        return mass_matrix.refit(metric, samples, diagonal=(chains.round_count == 1) & has_no_window)

    @abstractmethod
    def compute_step_factors(self, info: StepInfo) -> np.ndarray:
        """The factor for each chain's step size after a round of the initial phase."""

    @abstractmethod
    def update_step_size(self, state: Any, chains: Chains, info: StepInfo, is_used: np.ndarray) -> Any:
        """Update the shared step size from the chains in the mask `is_used`."""

    def _update_initial(self, state: Any, chains: Chains, info: StepInfo) -> Any:
        (size, num_chains), xp = chains.position.shape, chains.position.__array_namespace__()
        ordinary_count = num_chains - chains.search_count
        step_scales = (state.step_scales * self.compute_step_factors(info)).clip(
            MIN_STEP_SCALE, self.max_step_scale
        )
        if (rounds := (max_rounds := count_initial_rounds(size, ordinary_count))) > 1:
            rounds = min(rounds, 1 + chains.round_count // 2)  # only the later half of those so far
        metric = self.refit_initial_metric(state, chains, rounds)
        heights = [*state.heights[-2 * max_rounds :], median(chains.logdensity[:ordinary_count])]
        log_sds = [*state.log_sds[-2 * max_rounds :], xp.log(metric.compute_sds())]

        lag, noise = 2 * rounds, 3 / math.sqrt(min(rounds, len(chains.snapshots)) * num_chains)
        largest_changes = xp.sort((log_sds[-1] - log_sds[-1 - lag]) ** 2, axis=0)[-1 - size // 16 :]
        is_stationary = (
            (chains.round_count > lag + 1)
            & (info.acceptance_rate.mean() >= 0.1)
            & (heights[-1] - heights[-1 - lag] < 0.5 * math.sqrt(size))
            & (xp.sqrt(largest_changes.mean()) < MAX_SCALE_DRIFT + noise)
        )
        return replace(
            state,
            metric=metric,
            step_scales=xp.where(xp.isfinite(chains.logdensity), step_scales, 1),
            heights=heights,
            log_sds=log_sds,
            is_stationary=is_stationary,
        )


def count_initial_rounds(size: int, num_chains: int) -> int:
    """The rounds that the initial phase pools, for 1.5 points per dimension."""
    return math.ceil(max(32, 1.5 * size + 16) / num_chains)
