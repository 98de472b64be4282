"""The warm-up schedule: an initial phase, windows of doubling length, and a final phase.

Without `num_warmup`, the windows are monitored, and end once one passes the stationarity check. A kernel
without adaptation has no final phase. docs/tuning.md gives the schedule as pseudocode.
"""

import math

import jax
import numpy as np

from jaxmcmc.adaptation.jitter import HOLD_ROUNDS
from jaxmcmc.adaptation.mass_matrix import MAX_CHEAP_METRIC_SIZE
from jaxmcmc.adaptation.samples import count_history_points, median
from jaxmcmc.diagnostics.monitor import stack_quantities
from jaxmcmc.precision import is_too_large
from jaxmcmc.protocols import Phase
from jaxmcmc.runtime import adapting, budget, probes, rounding
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.recording import Chunk
from jaxmcmc.runtime.rounds import MAX_CHUNK_ROUNDS
from jaxmcmc.runtime.state import DrawPlan, RunState, Status

UNADAPTED_INITIAL_STEPS, MAX_UNADAPTED_STEPS = 128, 2**17
MAX_STEPS_OUTSIDE_SUPPORT = 2**13  # an automatic warm-up waits this long for chains to find the support
MAX_INITIAL_ROUNDS = 48  # posteriordb's models need 8 to 35; fewer than 16 chains get more
DEFAULT_LAG_ROUNDS = 16  # over which the log density must stop rising, if an adaptation has no such test
MIN_WINDOW_ROUNDS, MIN_WINDOW_POINTS = 8, 512  # rounds, and rounds times chains
MAX_WINDOW_ROUNDS = 2**11  # chains that need more are not mixing
MAX_SETTLED_CHANGE = 0.35  # in the log of any scale over one window: about 40%
NEW_METRIC_CHANGE = 1.5  # after such a change, the chains have a newly opened region to cover
MAX_REPEATS = 2  # of a window after which chains were relocated
MAX_TRANSFORM_FITS = 2  # the second sees states that the first has brought to the typical set
RETRY_STEP_FACTOR = 0.6  # four retries shorten the step eightfold
INFO_STEPS = 32  # the last ones of a round, whose stats the adaptations see


def start_warmup(run: Run, state: RunState) -> RunState:
    num_warmup = run.options.num_warmup
    if not run.parts:
        length = UNADAPTED_INITIAL_STEPS if num_warmup is None else num_warmup // 2
        return _start_phase(run, state, Phase.INITIAL, length, min(length, 1))
    search_count = 0 if run.is_tempered else run.job.count_search_chains(run.num_chains)
    state = state.update_schedule(window_length=_get_first_window_length(run), search_count=search_count)
    is_inside = np.isfinite(run.placement.gather_logdensity(state.chains)).all()
    if not (run.job.initial_params and is_inside and (restored := adapting.restore_params(run, state))):
        return _start_initial_phase(run, state)
    if num_warmup is None:
        return _start_window(run, restored, restored.schedule.window_length // 2, is_monitored=True)
    return _start_fixed_window(run, restored, restored.schedule.window_length)


def retry_warmup(run: Run, state: RunState) -> RunState:
    """Discard the draws, and continue from the end of warm-up with a shorter step."""
    evidence = state.evidence
    discarded = (
        evidence.discarded_gradients + budget.count_spent_gradients(run, state) - evidence.warmup_gradients
    )
    chains = run.placement.replace_leaves(state.chains, state.warmup_end_chains)
    state = state._replace(
        chains=chains, step_count=state.warmup_steps, draw_plan=DrawPlan(), moments=run.create_moments()
    )
    state = adapting.limit_step_sizes(run, state, RETRY_STEP_FACTOR)
    state = state.update_schedule(retry_count=state.schedule.retry_count + 1).update_evidence(
        saturated_counts=0, checked_count=0, discarded_gradients=discarded
    )
    if run.stores.draws:
        run.stores.draws.clear()
    return _start_window(run, state, state.schedule.window_length)


def plan_chunk(run: Run, state: RunState) -> Chunk:
    schedule = state.schedule
    is_compiled = adapting.has_compiled_rounds(run, state)
    last = min(schedule.round_index + (MAX_CHUNK_ROUNDS if is_compiled else 1), schedule.round_count)
    counts = range(schedule.round_index + 1, last + 1)
    step_count = schedule.get_round_end(last) - state.step_count if counts else 0
    run.progress.show("warm-up", 0, state.step_count, _estimate_end_step(run, state))
    run.stores.reserve_warmup(max(state.step_count + step_count, run.options.num_warmup or 0))
    if is_compiled:
        return Chunk(
            step_count,
            is_monitored=schedule.batch_count > 0,
            round_ends=tuple(map(schedule.get_round_end, counts)),
            batch_ends=tuple(map(schedule.get_round_end, filter(schedule.ends_batch, counts[:-1]))),
        )
    if run.parts:
        last_stats = np.empty((min(step_count, INFO_STEPS), len(run.job.stats.names), run.num_chains))
        return Chunk(step_count, is_monitored=schedule.batch_count > 0, last_stats=last_stats)
    if schedule.batch_count or run.stores.warmup:
        return Chunk(step_count, is_monitored=schedule.batch_count > 0)
    return Chunk(*run.executor.plan_discarded_draws(step_count))


def advance_schedule(run: Run, state: RunState, chunk: Chunk) -> RunState:
    schedule = state.schedule
    if schedule.round_count:
        index = schedule.round_index + max(1, len(chunk.round_ends))
        if state.step_count < schedule.get_round_end(index):
            return state
        if schedule.ends_batch(index):
            state.monitor.moments.end_batch()
        state = state.update_schedule(round_index=index)
        if chunk.round_ends:
            state = adapting.collect_rounds(run, state, len(chunk.round_ends))
        elif chunk.last_stats is not None:
            state = adapting.finish_round(run, state, chunk.last_stats)
    is_complete = state.schedule.round_index == schedule.round_count
    if schedule.phase == Phase.INITIAL and run.parts:
        return _advance_initial_phase(run, state, is_complete)
    if not is_complete:
        return state
    if not run.parts:
        return _finish_unadapted_window(run, state)
    return _finish_window(run, state) if schedule.phase == Phase.WINDOW else _end_warmup(run, state)


def _start_phase(
    run: Run, state: RunState, phase: Phase, length: int, round_count: int, batch_count: int = 0
) -> RunState:
    state = state.update_schedule(
        phase=phase,
        start_step=state.step_count,
        length=length,
        round_count=round_count,
        round_index=0,
        batch_count=batch_count,
    )
    return adapting.map_adaptations(
        run, state, lambda adaptation, own, chains, _: adaptation.start_phase(own, chains)
    )


def _start_initial_phase(run: Run, state: RunState) -> RunState:
    round_count, num_warmup = MAX_INITIAL_ROUNDS * (1 + 16 // run.num_chains), run.options.num_warmup
    if num_warmup is not None:
        round_count = min(round_count, num_warmup // 2 // run.job.round_steps)
    state = _start_phase(run, state, Phase.INITIAL, round_count * run.job.round_steps, round_count)
    return probes.relocate_outside_chains(run, state)


def _advance_initial_phase(run: Run, state: RunState, is_complete: bool) -> RunState:
    # Other blocks need time to follow the discrete entries, once those are released.
    is_holding = (
        state.schedule.search_count and "" not in run.parts and state.schedule.round_index <= HOLD_ROUNDS + 2
    )
    is_stationary = not is_holding and _has_stopped_climbing(run, state)
    if not (is_complete or is_stationary or adapting.find_unbounded_variable(run, state)):
        return state
    state = probes.relocate_outside_chains(run, probes.resolve_search_chains(run, state))
    if run.options.num_warmup is not None:
        return _start_fixed_window(run, state, state.schedule.window_length)
    if is_stationary and run.can_promote and is_too_large(run.placement.gather_logdensity(state.chains)):
        return state._replace(status=Status.NEEDS_FLOAT64)
    return _start_automatic_window(run, state)


def _has_stopped_climbing(run: Run, state: RunState) -> bool:
    for (name, part), summary in zip(
        run.parts.items(), adapting.summarize_adaptations(run, state), strict=True
    ):
        is_stationary = summary.is_stationary
        if is_stationary is None and state.schedule.round_index >= DEFAULT_LAG_ROUNDS:
            first, *_, last = (median(each.logdensity) for each in state.history[name][-DEFAULT_LAG_ROUNDS:])
            is_stationary = first > last - 0.5 * np.sqrt(part.size)
        if not is_stationary:
            return False
    return True


def _start_window(run: Run, state: RunState, length: int, is_monitored: bool = False) -> RunState:
    batch_count = round_count = run.count_batches(is_precise=False) if is_monitored else 4 if run.parts else 1
    if run.parts:
        points = max(
            min(p.adaptation.count_window_points(p.size), count_history_points(p.size))
            for p in run.parts.values()
        )
        rounds = max(points / run.num_chains, min(length / run.job.round_steps / 4, 32))
        round_count = batch_count * math.ceil(rounds / batch_count)
    logdensity, monitored = run.placement.gather_monitored(state.chains, state.monitor.chains)
    midway = stack_quantities(*jax.tree.map(lambda leaf: leaf[None], (logdensity, monitored)))[0]
    state = rounding.record_positions(run, state).update_evidence(midway=midway)
    state = state.update_schedule(window_length=length, start_height=float(np.median(logdensity)))
    if is_monitored:
        state = state._replace(monitor=run.create_monitor())
    return _start_phase(
        run, state, Phase.WINDOW, length, min(round_count, length), batch_count * is_monitored
    )


def _start_automatic_window(run: Run, state: RunState) -> RunState:
    if adapting.find_unbounded_variable(run, state):
        return _start_final_phase(run, state)
    return _start_window(run, state, state.schedule.window_length, is_monitored=True)


def _start_fixed_window(run: Run, state: RunState, length: int) -> RunState:
    """The last window takes all that is left before the final phase."""
    if (remaining := _count_window_steps(run, state)) <= 0:
        return _start_final_phase(run, state)
    return _start_window(run, state, remaining if remaining < 3 * length else length)


def _count_window_steps(run: Run, state: RunState) -> int:
    """The transitions that a given `num_warmup` leaves for further windows."""
    num_warmup = run.options.num_warmup
    assert num_warmup is not None
    final_length = max(num_warmup // 10, min(4 * run.job.round_steps, num_warmup // 4))
    return num_warmup - final_length - state.step_count


def _finish_window(run: Run, state: RunState) -> RunState:
    schedule, length = state.schedule, state.schedule.window_length
    first_length, is_fixed = _get_first_window_length(run), run.options.num_warmup is not None
    state, relocated_count = probes.relocate_outliers(run, state)
    may_refit = (
        schedule.transform_count < MAX_TRANSFORM_FITS
        and not schedule.retry_count
        # After a first relocation, the repeated window gives a cleaner fit.
        and (
            _count_window_steps(run, state) > 0 if is_fixed else schedule.repeat_count or not relocated_count
        )
    )
    is_large = run.job.transition.unconstrained_size > MAX_CHEAP_METRIC_SIZE
    refitted = probes.refit_transforms(run, state) if may_refit and is_large else None
    state = adapting.map_adaptations(
        run,
        refitted or state,
        lambda adaptation, own, chains, name: (
            adaptation.finish_window(own, chains) if own is state.adaptation[name] else own
        ),
    )
    summaries = adapting.summarize_adaptations(run, state)
    if any(summary.replica_count for summary in summaries):
        return state._replace(status=Status.NEEDS_REPLICAS)
    if schedule.retry_count:
        return _start_final_phase(run, state)
    if may_refit and not is_large and (refitted := probes.refit_transforms(run, state)):
        state = refitted
    if is_fixed:
        return _start_fixed_window(run, state, 2 * length)
    if refitted:
        return _start_automatic_window(
            run, state.update_schedule(window_length=2 * first_length, repeat_count=0)
        )

    change = np.inf if relocated_count else max(summary.change for summary in summaries)
    logdensity = run.placement.gather_logdensity(state.chains)
    is_stationary = (
        change < MAX_SETTLED_CHANGE
        and np.isfinite(logdensity).all()
        and run.checks.is_stationary(state.monitor)
    )
    state = state.update_evidence(is_stationary=bool(is_stationary))
    next_length = 2.5 * length  # with the final phase after it
    if (
        is_stationary
        or length >= MAX_WINDOW_ROUNDS * run.job.round_steps
        or next_length > budget.count_affordable_steps(run, state, is_warmup=True)
    ):
        return _start_final_phase(run, state)

    gain = np.median(logdensity) - schedule.start_height if np.isfinite(schedule.start_height) else np.inf
    is_climbing = gain > 10 + 3 * np.sqrt(len(state.monitor.moments.origin))
    if not is_climbing and length > first_length and rounding.needs_float64(run, state):
        return state._replace(status=Status.NEEDS_FLOAT64)
    # Chains that were only just relocated say nothing about how long the others need.
    if change == np.inf and schedule.repeat_count < MAX_REPEATS:
        state = state.update_schedule(repeat_count=schedule.repeat_count + 1)
    else:
        state = state.update_schedule(repeat_count=0, window_length=2 * length)
    if is_climbing or (NEW_METRIC_CHANGE < change < np.inf and length <= 4 * first_length):
        return _start_initial_phase(run, state)
    return _start_automatic_window(run, state)


def _start_final_phase(run: Run, state: RunState) -> RunState:
    length = max(4 * run.job.round_steps, state.schedule.window_length // 4)
    if run.options.num_warmup is not None:
        length = run.options.num_warmup - state.step_count
    elif state.step_count == state.schedule.window_length:  # restored parameters passed their first window
        length = 0
    state = _start_phase(run, state, Phase.FINAL, length, min(length, 2 + length.bit_length() // 4 * 2))
    return probes.probe_geometry(run, state)


def _finish_unadapted_window(run: Run, state: RunState) -> RunState:
    """Without `num_warmup`, the length doubles until the second half passes the stationarity check."""
    schedule, num_warmup = state.schedule, run.options.num_warmup
    if num_warmup is not None:
        remaining = num_warmup - state.step_count
        return _start_window(run, state, remaining) if remaining else _end_warmup(run, state)
    is_inside = np.isfinite(run.placement.gather_logdensity(state.chains)).all()
    if schedule.phase == Phase.WINDOW:
        limit = MAX_UNADAPTED_STEPS if is_inside else MAX_STEPS_OUTSIDE_SUPPORT
        if state.step_count >= min(limit, run.job.model_info.max_steps or limit):
            return _end_warmup(run, state)
        if state.evidence.is_stationary and run.checks.is_stationary(state.monitor):
            return _end_warmup(run, state)
    # A window cannot pass if some chain began it outside the support.
    return _start_window(
        run, state.update_evidence(is_stationary=bool(is_inside)), state.step_count, is_monitored=True
    )


def _end_warmup(run: Run, state: RunState) -> RunState:
    logdensity = run.placement.gather_logdensity(state.chains)
    if (outside := np.flatnonzero(~np.isfinite(logdensity))).size:
        advice = "" if run.options.num_warmup is None else ", or raise num_warmup"
        raise ValueError(
            f"init must lead to a finite log density, but {len(outside):,} of {len(logdensity):,} chains "
            f"(chain {outside[0]} first) were still at a start where it is not, after {state.step_count:,} "
            f"warm-up steps. Start inside the support{advice}."
        )
    if adapting.find_unbounded_variable(run, state):
        state = state.update_evidence(is_stationary=False)
    return state._replace(warmup_steps=state.step_count).update_schedule(phase=Phase.SAMPLING)


def _get_first_window_length(run: Run) -> int:
    return run.job.round_steps * max(MIN_WINDOW_ROUNDS, 4 * math.ceil(MIN_WINDOW_POINTS / run.num_chains / 4))


def _estimate_end_step(run: Run, state: RunState) -> int:
    schedule = state.schedule
    if run.options.num_warmup is not None:
        return run.options.num_warmup
    if schedule.phase == Phase.INITIAL:
        return (
            max(state.step_count, schedule.start_step + 4 * schedule.window_length)
            if run.parts
            else 2 * schedule.length
        )
    return (
        schedule.start_step
        + schedule.length
        + bool(run.parts) * (schedule.phase == Phase.WINDOW) * schedule.length // 4
    )
