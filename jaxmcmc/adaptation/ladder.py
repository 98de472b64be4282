"""The adaptation of a ladder: its temperatures, the kernel on each rung, and the modes to jump to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.adaptation import modes
from jaxmcmc.adaptation.samples import median
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, AdaptationSummary, Chains, Phase, Snapshot, StepInfo
from jaxmcmc.trees import PyTree

MAX_RUNGS = 256
MIN_INITIAL_ROUNDS = 12
MAX_MIXTURE_POINTS = 4096
REFERENCE_WIDTH = 10  # the reference's scale, in standard deviations of the widest mode
MAX_BARRIER = 0.8  # for each pair of rungs; at this value, 68% of swaps fail
# Each round trip is an independent chance to find a mode. Warm-up waits for so many in all, or per ladder,
# until it has done `SEARCH_WORK` (about a minute on a CPU). After that, for twice `MIN_ROUND_TRIPS`.
TARGET_ROUND_TRIPS, TARGET_LADDER_ROUND_TRIPS, SEARCH_WORK = 2**14, 2**8, 2**35
MIN_ROUND_TRIPS = 2  # per ladder, for the run to converge


class LadderParams(NamedTuple):
    betas: Any
    centre: Any  # and the scale of the default reference
    scale: Any
    mixture: Any = None  # a `Mixture`, if the last rung jumps
    inner: Any = None  # the inner kernel's params, with a leading axis of the rungs from 1


class LadderState(NamedTuple):
    params: LadderParams  # without `inner`
    rungs: dict[str, list[PyTree]]  # for each adaptive part, its state on the rungs from 1
    swap_sums: np.ndarray  # (2, pair): the rates of rejected and of possible swaps, summed over rounds
    max_mode_count: int = 1
    is_stationary: bool = False
    change: float = 0.0
    replica_count: int = 0


@dataclass(frozen=True)
class LadderAdaptation(Adaptation):
    """A snapshot's `extra` is the ladder's `Rates`, and each inner part's snapshot by rung."""

    initial_params: LadderParams
    inner: dict[str, Adaptation]
    may_grow: bool
    is_unbounded: np.ndarray  # (entry,): whether the reference's scale follows the modes
    max_inner_size: int
    step_work: int = field(default=0, repr=False)

    def init_state(self, chains: Chains) -> LadderState:
        params = self.initial_params._replace(centre=median(chains.position))
        state = LadderState(params, {}, np.zeros((2, len(params.betas) - 1)))
        return self._map_rungs(state, chains, lambda inner, _, chains, __: inner.init_state(chains))

    def get_params(self, state: LadderState) -> LadderParams:
        def stack_rungs(*leaves: Any) -> np.ndarray:
            return np.array([np.mean(leaf.tree) if isinstance(leaf, PerChain) else leaf for leaf in leaves])

        inner = {
            name: jax.tree.map(stack_rungs, *map(self.inner[name].get_params, rungs))
            for name, rungs in state.rungs.items()
        }
        return state.params._replace(inner=inner)

    def start_phase(self, state: LadderState, chains: Chains) -> LadderState:
        state = state._replace(swap_sums=np.zeros_like(state.swap_sums))
        return self._map_rungs(state, chains, lambda inner, own, chains, _: inner.start_phase(own, chains), 1)

    def update_state(self, state: LadderState, chains: Chains, info: StepInfo) -> LadderState:
        rates, num_chains = chains.snapshots[-1].extra[0], len(chains.logdensity)
        state = state._replace(
            swap_sums=state.swap_sums + np.stack([rates.rejected, rates.possible]).mean(axis=-1)
        )
        state = self._map_rungs(state, chains, lambda inner, *given: inner.update_state(*given))
        if chains.phase != Phase.INITIAL or chains.round_count % max(2, 32 // num_chains):
            return state._replace(is_stationary=False)
        old_betas = state.params.betas
        state, _ = self._place_rungs(self._fit_modes(state, chains, 1 + chains.round_count // 2))
        is_stationary = (
            chains.round_count >= MIN_INITIAL_ROUNDS * (1 + 4 // num_chains)
            and np.abs(np.log(state.params.betas[1:] / old_betas[1:])).max() < 0.7
            and rates.accepted.mean(axis=-1).min(initial=1) > 0.1
        )
        return state._replace(is_stationary=bool(is_stationary))

    def finish_window(self, state: LadderState, chains: Chains) -> LadderState:
        """`change` is 0 once there are enough round trips, if this window found no new mode."""
        state = self._map_rungs(state, chains, lambda inner, own, chains, _: inner.finish_window(own, chains))
        state, barrier = self._place_rungs(self._fit_modes(state, chains, chains.round_count))
        rates, rung_count = chains.snapshots[-1].extra[0], len(state.params.betas)
        if self.may_grow and barrier > MAX_BARRIER * (rung_count - 1) and rung_count < MAX_RUNGS:
            return state._replace(replica_count=min(math.ceil(2 * barrier) + 1, MAX_RUNGS))
        mode_count = int(state.params.mixture.count) if state.params.mixture else 1
        required = 2 * MIN_ROUND_TRIPS * len(chains.logdensity)
        work = self.step_work * np.maximum(self._count_gradients(state) / 2, 1).sum() * int(rates.steps.sum())
        if work <= SEARCH_WORK:
            required = max(
                required, min(TARGET_ROUND_TRIPS, TARGET_LADDER_ROUND_TRIPS * len(chains.logdensity))
            )
        change = float(mode_count > state.max_mode_count or rates.round_trips.sum() < required)
        return state._replace(change=change, max_mode_count=max(mode_count, state.max_mode_count))

    def summarize_state(self, state: LadderState) -> AdaptationSummary:
        """The budget counts only the last rung's gradients, so that tempering may take longer."""
        return AdaptationSummary(
            state.is_stationary,
            state.change,
            gradients_per_step=self._count_gradients(state)[-1],
            replica_count=state.replica_count,
        )

    def limit_step_size(self, state: LadderState, factor: float) -> LadderState:
        rungs = {
            name: [self.inner[name].limit_step_size(own, factor) for own in states]
            for name, states in state.rungs.items()
        }
        return state._replace(rungs=rungs)

    def count_round_steps(self, size: int) -> int:
        return 8  # the memory of the running rates

    def count_window_points(self, size: int) -> int:
        return max(256, 8 * max(len(self.is_unbounded), self.max_inner_size))

    def _map_rungs(
        self, state: LadderState, chains: Chains, function: Callable[..., PyTree], rounds: int | None = None
    ) -> LadderState:
        """Replace each rung's state with `function(adaptation, state, chains, info)`."""
        rounds = rounds or math.ceil(self.count_window_points(0) / len(chains.logdensity))
        rates = chains.snapshots[-1].extra[0]
        rungs: dict[str, list[PyTree]] = {}
        for index, (name, inner) in enumerate(self.inner.items()):
            recent, rungs[name] = [snapshot.extra[1][name] for snapshot in chains.snapshots[-rounds:]], []
            for rung, own in enumerate(state.rungs.get(name) or [None] * len(rates.accepted)):
                snapshots = [Snapshot._make(None if x is None else x[rung] for x in each) for each in recent]
                info = StepInfo(rates.accepted[rung, index][None])
                rungs[name].append(function(inner, own, chains._replace(snapshots=snapshots), info))
        return state._replace(rungs=rungs)

    def _count_gradients(self, state: LadderState) -> np.ndarray:
        """For each rung from 1, in one transition."""
        counts = np.zeros(len(state.params.betas) - 1)
        for name, rungs in state.rungs.items():
            counts += [self.inner[name].summarize_state(own).gradients_per_step for own in rungs]
        return counts

    def _fit_modes(self, state: LadderState, chains: Chains, rounds: int) -> LadderState:
        snapshots = chains.snapshots[-rounds:]
        columns = slice(max(1, MAX_MIXTURE_POINTS // len(snapshots)))
        points = np.hstack([snapshot.position[:, columns] for snapshot in snapshots], dtype=float)
        centre = median(points)
        widths = 1.5 * median(np.abs(points - centre[:, None]))
        mixture = state.params.mixture and modes.fit_mixture(points)
        if mixture and mixture.count:
            centre = mixture.means[: mixture.count].mean(axis=0)
            widths = np.linalg.norm(mixture.factors[: mixture.count], axis=2).max(axis=0)
        scale = np.fmax(self.initial_params.scale, REFERENCE_WIDTH * widths * self.is_unbounded)
        if not np.isfinite([centre, scale]).all():
            return state
        return state._replace(params=state.params._replace(centre=centre, scale=scale, mixture=mixture))

    def _place_rungs(self, state: LadderState) -> tuple[LadderState, float]:
        """Equalise the pairs' rejection rates. Also return the barrier: their sum over a fine ladder."""
        rates = np.clip(np.nan_to_num(state.swap_sums[0] / state.swap_sums[1], nan=1), 1e-3, 0.999)
        lengths = np.sqrt(2 / np.pi) * np.array([NormalDist().inv_cdf((1 + rate) / 2) for rate in rates])
        barriers, betas = np.cumsum(lengths), state.params.betas[1:]
        targets = np.linspace(0, barriers[-1], len(barriers) + 1)[1:]
        logs = np.where(
            targets < barriers[0],
            np.log(betas[0]) + 2 * np.log(targets / barriers[0]),
            np.interp(targets, barriers, np.log(betas)),
        )
        params = state.params._replace(betas=np.concatenate([[0], np.maximum(np.exp(logs[:-1]), 1e-30), [1]]))
        return state._replace(params=params, swap_sums=np.zeros_like(state.swap_sums)), float(barriers[-1])
