"""The resources of one run, which stay the same while its `RunState` changes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxmcmc.diagnostics.convergence import ConvergenceChecks
from jaxmcmc.diagnostics.divergences import Divergences
from jaxmcmc.diagnostics.mixing import Advice
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.diagnostics.monitor import MANY_CHAINS, Monitor
from jaxmcmc.options import Options
from jaxmcmc.runtime.executor import Executor
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.placement import Placement
from jaxmcmc.runtime.progress import Progress
from jaxmcmc.runtime.state import RunState
from jaxmcmc.runtime.stores import Stores
from jaxmcmc.runtime.synchronization import SyncPoint
from jaxmcmc.trees import count_entries

MAX_ROUNDS_ELEMENTS = 2**21  # entries times chains; the snapshots of a chunk's rounds then take 128 MiB


@dataclass(frozen=True)
class Run:
    job: Job
    executor: Executor
    stores: Stores
    progress: Progress
    sync_point: SyncPoint
    is_extension: bool  # of a finished run, whose draws must not be discarded
    summary_cache: list[Any] = field(default_factory=list)  # the latest adaptation states and their summaries

    @property
    def options(self) -> Options:
        return self.job.options

    @property
    def placement(self) -> Placement:
        return self.executor.placement

    @property
    def num_chains(self) -> int:
        return self.executor.layout.num_chains

    @property
    def can_promote(self) -> bool:
        return self.job.can_promote and not self.is_extension

    @cached_property
    def parts(self) -> dict[str, Any]:
        """The adaptive parts of the transition."""
        return self.job.transition.adaptive_parts

    @cached_property
    def may_compile_rounds(self) -> bool:
        """Compiling the adaptation takes a second or two, which one fit on a CPU does not repay."""
        is_worthwhile = self.options.is_batched or not self.placement.devices.on_cpu
        is_one_tile = len(self.executor.layout.tiles) == 1 and self.num_chains >= MANY_CHAINS
        is_small = 0 < self.job.transition.unconstrained_size * self.num_chains <= MAX_ROUNDS_ELEMENTS
        return is_worthwhile and is_one_tile and is_small and self.job.round_steps == 1

    @property
    def is_tempered(self) -> bool:
        return self.job.transition.replica_count > 1

    @cached_property
    def checks(self) -> ConvergenceChecks:
        job = self.job
        return ConvergenceChecks(
            job.monitored, job.model_info.labels, job.may_be_constant, _choose_advice(self.options)
        )

    def create_monitor(self) -> Monitor:
        return Monitor.create(count_entries(self.job.monitored), self.num_chains, len(self.job.stats.names))

    def create_moments(self) -> RunningMoments | None:
        is_needed = self.options.moments_only
        return RunningMoments.create(count_entries(self.job.kept), self.num_chains, 2) if is_needed else None

    def count_batches(self, is_precise: bool) -> int:
        """With many chains the error comes from between-chain variance; with few, from batch means."""
        return 4 if self.num_chains >= MANY_CHAINS else max(32, 256 // self.num_chains) if is_precise else 16

    def count_draws(self, state: RunState) -> int:
        if self.stores.draws:
            return self.stores.draws.num_draws
        assert state.moments is not None
        return int(state.moments.counts.min())

    def get_divergences(self, state: RunState) -> Divergences:
        return Divergences(state.monitor, self.job.stats.names, self.options.thin, self.options.planned_ess)

    def count_non_finite(self, state: RunState) -> np.ndarray:
        """The numbers of proposals so far with a NaN log density, and with +inf."""
        counts = self.placement.gather(state.chains, lambda tile: (tile.nan_count, tile.infinite_count))
        return np.sum(counts, axis=1)


def _choose_advice(options: Options) -> Advice:
    """A message never blames an option that was not passed, nor advises passing one that was."""
    more_draws = "For a longer run, pass num_draws or a larger thin."
    if options.num_draws is not None:
        more_draws = "Raise num_draws or thin."
    elif not options.has_default_target:
        more_draws = "Raise target_ess or thin."
    more_warmup = "Raise num_warmup, or leave it at None."
    if options.num_warmup is None:
        more_warmup = "For a longer warm-up than the automatic one, pass num_warmup."
    can_temper = options.kernel.tempering_obstacle is None
    return Advice(
        more_draws, more_warmup, " To cross between modes, wrap the kernel in jm.Tempered." * can_temper
    )
