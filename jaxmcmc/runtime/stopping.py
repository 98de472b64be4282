"""The sampling schedule: batches of draws, up to `num_draws` or until `target_ess`. No parameter changes."""

import jax
import numpy as np

from jaxmcmc.diagnostics.estimates import Estimates, compute_estimates, estimate_leaves
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.diagnostics.monitor import MANY_CHAINS
from jaxmcmc.resources import format_bytes
from jaxmcmc.runtime import adapting, budget, probes, rounding, warmup
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.layout import ACCELERATOR_FACTOR, MIN_ACCELERATOR_CHAINS
from jaxmcmc.runtime.recording import Chunk
from jaxmcmc.runtime.rounds import MAX_CHUNK_BATCHES
from jaxmcmc.runtime.state import DrawPlan, RunState, Status
from jaxmcmc.trees import move_chain_axis_first

MIN_DRAWS = 64  # per chain, under `target_ess`; half of it from `MIN_ACCELERATOR_CHAINS` chains
# Caps on transitions without `num_draws`, which bind a kernel without gradients: minutes on a CPU.
MAX_AUTOMATIC_STEPS, MAX_AUTOMATIC_TRANSITIONS = 2**22, 2**28  # of each chain, and of all together
MAX_FAILING_ROUNDS = 2**8  # of draws, in a run that is known to fail
MAX_RETRIES = 4
KEEP_FIT_CHAINS = 64  # that `ModelInfo.fit_keep_params` sees
MIN_TAIL_INDEX = 4.1  # a random walk has no central limit theorem up to 4 (Jarner and Roberts 2007)
DEEP_FUNNEL_RATIO = 10  # of frequencies: 5 for non-centred eight schools, 25 or more for Neal's funnel
FUNNEL_ESS_PER_CHAIN = 50  # as Vehtari and others (2021) ask of each half of a split chain


def plan_chunk(run: Run, state: RunState) -> Chunk:
    plan, draw_count = state.draw_plan, run.count_draws(state)
    if not plan.max_draws:
        return Chunk(0)
    expected = plan.goal if run.options.target_ess is None else min(plan.goal * 5 // 4, plan.max_draws)
    run.progress.show(
        "sampling", state.warmup_steps, state.step_count, state.warmup_steps + expected * run.options.thin
    )
    if run.stores.draws:
        run.stores.draws.reserve(max(expected, plan.batch_end), spare_up_to=plan.max_draws)
    thin, ends = run.options.thin, plan.list_batch_ends(MAX_CHUNK_BATCHES)
    steps = tuple(state.step_count + (end - draw_count) * thin for end in ends if end < plan.batch_end)
    return Chunk(plan.batch_end - draw_count, thin, is_sampling=True, is_monitored=True, batch_ends=steps)


def advance_schedule(run: Run, state: RunState, chunk: Chunk) -> RunState:
    if not chunk.is_sampling:
        state = _plan_draws(run, state if state.draw_plan.span else _start_sampling(run, state))
    else:
        state = rounding.record_positions(run, _finish_batch(run, state))
        if state.warmup_end_chains and not run.is_extension and run.get_divergences(state).are_too_many:
            state = warmup.retry_warmup(run, state)
            run.sync_point.save(state)  # before any saved draw is overwritten
            return state
    if state.status == Status.RUNNING and state.draw_plan.reached >= max(
        state.draw_plan.goal, run.count_draws(state)
    ):
        state = _apply_stopping_rule(run, state)
    return _start_batch(run, state) if state.status == Status.RUNNING else state


def is_biased(state: RunState) -> bool:
    """Whether a probe found a region that more draws would not reach."""
    return (
        state.evidence.funnel.step_factor < probes.MIN_STEP_FACTOR
        or state.evidence.tail_index < MIN_TAIL_INDEX
    )


def get_funnel_ess(run: Run, state: RunState) -> int:
    """In a deep funnel, mixing in the bulk says little about the ends, so each chain needs its own ESS."""
    return FUNNEL_ESS_PER_CHAIN * run.num_chains * (state.evidence.funnel.frequency_ratio > DEEP_FUNNEL_RATIO)


def compute_kept_estimates(run: Run, state: RunState, ample_ess: float = np.inf) -> Estimates:
    if run.stores.draws:
        return estimate_leaves(jax.tree.leaves(run.stores.draws.get_draws()[0]), ample_ess)
    assert state.moments is not None
    return compute_estimates(state.moments.compute_batches())


def compute_min_ess(run: Run, state: RunState, target_ess: float = 0) -> float:
    """Of the monitored values and, once those reach `target_ess`, of the stored ones too."""
    ess = state.monitor.compute_min_ess()
    if ess < target_ess or not run.job.model_info.kept_must_mix:
        return ess
    error = 4 * np.sqrt(2 / run.num_chains)  # an ESS from the chains' means is never out by more than this
    ample_ess = run.options.planned_ess / (1 - error) if error < 0.75 else np.inf
    if run.job.kept_is_monitored and state.monitor.matches_reported_ess(ample_ess):
        return ess
    found = compute_kept_estimates(run, state, ample_ess)
    return float(np.min(found.ess[found.sd > 0], initial=ess))


def compute_draw_limit(run: Run, state: RunState) -> tuple[int, str]:
    """The most draws per chain under `target_ess`, and the reason."""
    options, store, devices = run.options, run.stores.draws, run.placement.devices
    stored_bytes = store.num_draws * store.bytes_per_draw if store else 0
    capacity = min(devices.gather_from_hosts((stored_bytes + run.stores.backend.get_free_bytes()) // 2))
    if options.num_draws is None:
        speed, reason = 1 if devices.on_cpu else ACCELERATOR_FACTOR * devices.count, "the automatic limit"
        steps = min(
            run.job.model_info.max_steps or MAX_AUTOMATIC_STEPS,
            MAX_AUTOMATIC_TRANSITIONS * speed // run.num_chains,
        )
        if run.parts and not state.evidence.is_stationary:
            steps, reason = MAX_FAILING_ROUNDS * run.job.round_steps, "warm-up never became stationary"
        if run.parts:
            steps = min(steps, budget.count_affordable_steps(run, state, is_warmup=False))
        limits, capacity = (
            [(max(MIN_DRAWS, steps // options.thin), reason)],
            min(capacity, budget.MEMORY_BUDGET),
        )
    else:
        limits = [(options.num_draws, "num_draws")]
    if store:
        limits.append((max(4, capacity // store.bytes_per_draw), f"{format_bytes(capacity)} of draws"))
    return min(limits)


def _start_sampling(run: Run, state: RunState) -> RunState:
    placement, model_info = run.placement, run.job.model_info
    if not state.schedule.retry_count and rounding.needs_float64_before_draws(run, state):
        return state._replace(status=Status.NEEDS_FLOAT64)
    if model_info.fit_keep_params:
        shown = placement.gather(
            state.chains, lambda tile: tile.state[:2], np.arange(min(run.num_chains, KEEP_FIT_CHAINS))
        )
        state = state._replace(keep_params=model_info.fit_keep_params(*move_chain_axis_first(shown)))
    if run.parts:
        nan_count, infinite_count = map(int, run.count_non_finite(state))
        state = state.update_evidence(
            warmup_nan_count=nan_count,
            warmup_infinite_count=infinite_count,
            warmup_gradients=budget.count_spent_gradients(run, state),
        )
    may_retry = run.parts and run.options.num_warmup is None and state.schedule.retry_count < MAX_RETRIES
    may_retry = may_retry and state.evidence.is_stationary and not is_biased(state)
    may_retry = (
        may_retry and budget.count_affordable_steps(run, state, True) > 2 * state.schedule.window_length
    )
    end_chains = placement.gather(state.chains, jax.tree.leaves) if may_retry else []
    return state._replace(monitor=run.create_monitor(), warmup_end_chains=end_chains)


def _plan_draws(run: Run, state: RunState) -> RunState:
    """Once in each process, since a resumed call may ask for another number of draws."""
    options, plan, draw_count = run.options, state.draw_plan, run.count_draws(state)
    min_draws = MIN_DRAWS // (2 if run.num_chains >= MIN_ACCELERATOR_CHAINS else 1)
    if not draw_count:
        count = run.count_batches(is_precise=options.moments_only or options.target_ess is not None)
        if options.target_ess is None:
            # A long run begins with short batches, so that it can be checked if it is asked to end sooner.
            assert options.num_draws is not None
            shortest = max(1, run.executor.layout.call_steps // options.thin)
            halvings = max(0, (options.num_draws // (count * shortest)).bit_length() - 1)
            plan = DrawPlan(max(options.num_draws, count), count << halvings, count)
        else:
            plan = DrawPlan(max(1, min(min_draws, options.num_draws or min_draws) // count) * count, count)
    if run.is_extension or options.target_ess is not None:  # merging pairs must then leave enough batches
        plan = plan._replace(max_batches=max(plan.max_batches, 2 * run.count_batches(is_precise=True)))
    if options.target_ess is None:
        return state._replace(draw_plan=plan).update_draw_plan(
            goal=options.num_draws, max_draws=options.num_draws
        )
    limit = max(compute_draw_limit(run, state)[0], draw_count)
    # The modes' weights change only as replicas make round trips.
    minimum = max(
        min_draws,
        run.count_batches(is_precise=True),
        run.is_tempered * state.warmup_steps // 4 // options.thin,
    )
    return state._replace(draw_plan=plan._replace(goal=min(plan.goal or minimum, limit), max_draws=limit))


def _list_batched_moments(run: Run, state: RunState) -> list[RunningMoments]:
    """With many chains the kept value's error comes from whole chains, so it needs no batches."""
    return [
        state.monitor.moments,
        *([state.moments] if state.moments and run.num_chains < MANY_CHAINS else []),
    ]


def _start_batch(run: Run, state: RunState) -> RunState:
    """The last batch may go past the goal, but is cut short at `max_draws`."""
    plan = state.draw_plan
    if plan.batch_count == plan.max_batches:
        for moments in _list_batched_moments(run, state):
            moments.merge_batch_pairs()
        plan = plan._replace(span=2 * plan.span, batch_count=plan.batch_count // 2)
    count = 1
    if adapting.has_compiled_rounds(run, state):
        # Without stored draws, the saturation check sees only each chunk's last states.
        count = MAX_CHUNK_BATCHES if rounding.stores_monitored(run) else run.num_chains // MANY_CHAINS
        count = min(count, MAX_CHUNK_BATCHES, max(plan.max_batches - plan.batch_count, 1))
    first, *ends = plan.list_batch_ends(count)
    limit = min(plan.goal, first + run.executor.layout.call_steps // run.options.thin)
    batch_end = max([first, *(end for end in ends if end <= limit)])
    return state._replace(draw_plan=plan._replace(batch_end=min(batch_end, plan.max_draws)))


def _finish_batch(run: Run, state: RunState) -> RunState:
    plan = state.draw_plan
    ends = [end for end in plan.list_batch_ends(MAX_CHUNK_BATCHES) if end <= plan.batch_end]
    if plan.batch_end in ends:
        for moments in _list_batched_moments(run, state):
            moments.end_batch()
    return state.update_draw_plan(batch_count=plan.batch_count + len(ends), reached=plan.batch_end)


def _apply_stopping_rule(run: Run, state: RunState) -> RunState:
    """Finish, or set the next goal in proportion to the ESS that is missing."""
    draw_count, limit = run.count_draws(state), state.draw_plan.max_draws
    finished = state._replace(status=Status.FINISHED, warmup_end_chains=[])
    if run.options.target_ess is None or draw_count == limit:
        return finished
    if draw_count >= MAX_FAILING_ROUNDS and (is_biased(state) or run.get_divergences(state).are_too_many):
        return finished
    target_ess = max(run.options.target_ess, get_funnel_ess(run, state))
    if (ess := compute_min_ess(run, state, target_ess)) >= target_ess:
        return finished
    growth = np.nan_to_num(1.1 * target_ess / np.float64(ess), nan=2)
    if run.stores.draws:  # untouched capacity costs nothing, and saves copying the draws
        run.stores.draws.reserve(min(limit, int(draw_count * np.clip(growth, 1.1, 32))), spare_up_to=limit)
    return state.update_draw_plan(
        goal=min(limit, max(draw_count + 1, int(draw_count * np.clip(growth, 1.1, 4))))
    )
