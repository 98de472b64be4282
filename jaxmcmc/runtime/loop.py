"""The host loop: plan a chunk, execute it, advance the schedule, and save if a save is due."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxmcmc.protocols import Phase
from jaxmcmc.runtime import adapting, stopping, warmup
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.recording import execute_chunk
from jaxmcmc.runtime.starting import check_start
from jaxmcmc.runtime.state import Evidence, RunState, Status


def init_run_state(run: Run, discarded_gradients: int) -> RunState:
    """The chains at their starts, before warm-up. `discarded_gradients` are those of earlier attempts."""
    chains = run.executor.start_chains(
        *run.job.draw_starts(run.num_chains),
        partial(adapting.predict_params, run),
    )
    snapshots = run.placement.gather_snapshots(chains)
    gradient_counts = np.full(run.num_chains, float(sum(part.uses_gradient for part in run.parts.values())))
    gradient_counts[0] += discarded_gradients
    state = RunState(
        chains=chains,
        adaptation=adapting.init_adaptations(run, snapshots),
        history={name: [snapshot] for name, snapshot in snapshots.items()},
        untransformed_history={name: [snapshot] for name, snapshot in snapshots.items()},
        monitor=run.create_monitor(),
        moments=run.create_moments(),
        gradient_counts=gradient_counts,
        accumulator=run.job.model_info.accumulator,
        keep_params=run.job.model_info.keep_params,
        evidence=Evidence(restart_gradients=discarded_gradients),
    )
    return state._replace(status=check_start(run, state))


def iterate_states(run: Run, state: RunState) -> Iterator[RunState]:
    """Yield every state from which the run could resume. The last one's status is not `RUNNING`."""
    adaptation = keep_params = None
    while state.status == Status.RUNNING:
        schedule = stopping if state.schedule.phase == Phase.SAMPLING else warmup
        chunk = schedule.plan_chunk(run, state)
        if state.adaptation is not adaptation or chunk.is_atomic:
            params = adapting.build_params(run, state.adaptation, state.schedule, chunk)
            gradient_count = sum(
                each.gradients_per_step for each in adapting.summarize_adaptations(run, state)
            )
            run.executor.set_params(params, gradient_count)
            adaptation = None if chunk.is_atomic else state.adaptation  # an atomic chunk's params are its own
        if state.keep_params is not keep_params:
            run.executor.set_keep_params(keep_params := state.keep_params)
        for state in execute_chunk(run, state, chunk):  # noqa: B020
            if not chunk.is_atomic:
                yield state
        yield (state := schedule.advance_schedule(run, state, chunk))
