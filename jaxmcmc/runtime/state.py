"""Everything that changes during a run, apart from the stored draws, as one pytree."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.adaptation.geometry import NO_FUNNEL, Funnel
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.diagnostics.monitor import Monitor
from jaxmcmc.protocols import Phase, Snapshot
from jaxmcmc.runtime.placement import DeviceChains
from jaxmcmc.trees import PyTree


class Status(IntEnum):
    RUNNING = 0
    FINISHED = 1
    NEEDS_FLOAT64 = 2  # the run must start again with these two
    NEEDS_REPLICAS = 3


class Schedule(NamedTuple):
    """The position in warm-up. A phase or window is `length` transitions, cut into `round_count` rounds."""

    phase: Phase = Phase.INITIAL
    start_step: int = 0
    length: int = 0
    round_count: int = 0
    round_index: int = 0
    batch_count: int = 0  # of the monitor in this window, or 0 if the window is not monitored
    window_length: int = 0  # of this window, or of the one after this initial phase
    start_height: float = 0.0  # the median log density at the start of this window
    repeat_count: int = 0  # windows repeated at this length, because chains were relocated
    retry_count: int = 0  # times that draws were discarded because of divergences
    transform_count: int = 0  # times that a reparameterisation was replaced
    search_count: int = 0  # search chains that have not been resolved yet

    def get_round_end(self, count: int) -> int:
        """The step at which `count` rounds are complete."""
        return self.start_step + count * self.length // self.round_count

    def ends_batch(self, count: int) -> bool:
        """Whether a batch of the monitor ends when `count` rounds are complete."""
        return (
            count * self.batch_count // self.round_count > (count - 1) * self.batch_count // self.round_count
        )


class DrawPlan(NamedTuple):
    """The position in sampling. `parts` batches make `span` draws; at `max_batches`, pairs are merged."""

    span: int = 0  # 0 before the first draw is planned
    parts: int = 1
    max_batches: int = 0
    batch_count: int = 0
    reached: int = 0  # the draws at the end of the last batch, or at the cap that cut it short
    batch_end: int = 0
    goal: int = 0  # the draws at which the stopping rule is next applied
    max_draws: int = 0  # 0 until this process has computed it

    def list_batch_ends(self, count: int) -> list[int]:
        """The draws at the end of each of the next `count` batches."""
        return [(self.batch_count + 1 + index) * self.span // self.parts for index in range(count)]


class Evidence(NamedTuple):
    """What the final diagnostics need beside the monitor."""

    is_stationary: bool = True  # the last window, as far as is known
    midway: np.ndarray | None = None  # (quantity, monitored chain) at the start of the last window
    relocated_count: int = 0
    restart_gradients: float = 0  # of attempts before a restart
    warmup_gradients: float = 0  # of this attempt before its first kept draw,
    discarded_gradients: float = 0  # and the part of those that went to discarded draws
    funnel: Funnel = NO_FUNNEL
    tail_coordinate: int = 0
    tail_index: float = np.inf
    warmup_nan_count: int = 0  # proposals with a NaN log density, and with +inf, during adaptation
    warmup_infinite_count: int = 0
    saturated_counts: np.ndarray | int = 0  # (entry,): states within rounding of a bound,
    checked_count: int = 0  # out of this many
    visited: Any = ()  # recent positions of a run with few chains, at which to measure rounding


class RunState(NamedTuple):
    """`monitor`, `moments`, `accumulator` and `gradient_counts` are buffers that worker threads add to."""

    chains: DeviceChains
    adaptation: dict[str, PyTree]  # by block name
    history: dict[str, list[Snapshot]]  # the same, in the latent space of each block's transform
    monitor: Monitor
    moments: RunningMoments | None  # of the kept value, under `Moments`
    gradient_counts: np.ndarray  # (chain,); probes count for chain 0
    accumulator: Any
    keep_params: PyTree
    untransformed_history: Any = None  # the last few snapshots of `history`, in unconstrained space
    step_count: int = 0
    warmup_steps: int = 0
    schedule: Schedule = Schedule()
    draw_plan: DrawPlan = DrawPlan()
    evidence: Evidence = Evidence()
    warmup_end_chains: Any = ()  # host leaves of the tiles, while a retry is possible
    status: Status = Status.RUNNING

    def update_schedule(self, **changes: Any) -> RunState:
        return self._replace(schedule=self.schedule._replace(**changes))

    def update_draw_plan(self, **changes: Any) -> RunState:
        return self._replace(draw_plan=self.draw_plan._replace(**changes))

    def update_evidence(self, **changes: Any) -> RunState:
        return self._replace(evidence=self.evidence._replace(**changes))
