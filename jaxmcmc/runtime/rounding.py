"""The checks of a run for rounding error, at the positions that its chains have visited."""

import jax
import numpy as np

from jaxmcmc.diagnostics.convergence import is_too_fine
from jaxmcmc.diagnostics.diagnostic import INSUFFICIENT_PRECISION, USE_FLOAT64, Diagnostic
from jaxmcmc.options import DEFAULT_TARGET_ESS
from jaxmcmc.precision import MAX_BATCH_ELEMENTS, POINT_COUNT
from jaxmcmc.protocols import Phase
from jaxmcmc.runtime import adapting
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.state import RunState
from jaxmcmc.saturation import Bounds, count_saturated, find_saturated_entry
from jaxmcmc.supports import get_constraints
from jaxmcmc.transforms import get_bounds
from jaxmcmc.trees import PyTree, concatenate_chains, count_entries, is_float, uses_float64

MIN_CHECKED_MAGNITUDE = 2**10  # a probability near 1 also has a tiny sd, but needs no more digits
SHORT_RUN_WORK = 2**28  # array elements at one gradient per effective draw: a fraction of a second
SCREENED_POSITIONS = 1024  # that are checked for saturation before all the draws are
SHORT_STEP_SIZE = 0.1  # standard deviations; a shorter step may be caused by a rounded gradient


def record_positions(run: Run, state: RunState) -> RunState:
    """Count the chains near a bound, unless the draws will show them; keep the positions of a few chains."""
    evidence = state.evidence
    is_counted = run.job.precision and state.schedule.phase == Phase.SAMPLING and not stores_monitored(run)
    if is_counted and any(bounds := _find_bounds(run.job)):
        monitored = run.placement.gather_monitored(state.chains, state.monitor.chains)[1]
        state = state.update_evidence(
            saturated_counts=evidence.saturated_counts + count_saturated(jax.tree.leaves(monitored), bounds),
            checked_count=evidence.checked_count + len(state.monitor.chains),
        )
    if run.job.precision and run.num_chains < POINT_COUNT // 2:
        state = state.update_evidence(
            visited=[_gather_leaves(run, state), *evidence.visited[: POINT_COUNT - 1]]
        )
    return state


def needs_float64(run: Run, state: RunState) -> bool:
    """Whether a run whose window did not converge can start again in float64, and should."""
    return run.can_promote and bool(
        run.checks.find_rounding(state.monitor) or _measure_rounding(run, state, _has_short_step(run, state))
    )


def needs_float64_before_draws(run: Run, state: RunState) -> bool:
    """The check is repeated after the draws, so here it only saves a long run from being discarded."""
    options, has_short_step = run.options, _has_short_step(run, state)
    is_short_run = (
        run.parts
        and options.num_draws is None
        and options.planned_ess * options.thin * run.job.round_steps * run.job.step_work < SHORT_RUN_WORK
    )
    if not run.can_promote or (is_short_run and not has_short_step and options.checkpoint is None):
        return False
    return bool(_measure_rounding(run, state, checks_gradient=has_short_step))


def _has_short_step(run: Run, state: RunState) -> bool:
    return any(each.step_size < SHORT_STEP_SIZE for each in adapting.summarize_adaptations(run, state))


def diagnose_rounding(run: Run, state: RunState) -> Diagnostic | None:
    """The first rounding error that any check finds in a finished run."""
    precision = run.job.precision
    has_non_finite_gradient = run.get_divergences(state).count_events("_non_finite_gradient") > 0
    return (
        _find_saturation(run, state)
        or run.checks.find_rounding(state.monitor)
        or _find_rounded_moments(run, state)
        or _measure_rounding(run, state, checks_gradient=has_non_finite_gradient)
        or (precision.find_rounded_inputs(_collect_points(run, state)) if precision else None)
    )


def _measure_rounding(run: Run, state: RunState, checks_gradient: bool) -> Diagnostic | None:
    if not (precision := run.job.precision):
        return None
    return precision.find_rounding(_collect_points(run, state), run.placement.evaluate, checks_gradient)


def _find_rounded_moments(run: Run, state: RunState) -> Diagnostic | None:
    """No other check sees the values of a `Moments` function. A large constant is no error, though."""
    if not run.can_promote or not state.moments or run.job.kept_is_monitored:
        return None
    leaves = jax.tree.leaves(run.job.kept)
    is_continuous = np.repeat(list(map(is_float, leaves)), [leaf.size for leaf in leaves])
    magnitude, sd = (
        np.abs(state.moments.compute_chain_means()).mean(axis=-1),
        np.sqrt(state.moments.compute_variance()),
    )
    if not (is_continuous & (magnitude > MIN_CHECKED_MAGNITUDE) & is_too_fine(magnitude, sd)).any():
        return None
    return Diagnostic(
        INSUFFICIENT_PRECISION, "error", f"float32 has too few digits for Moments' function. {USE_FLOAT64}"
    )


def _find_saturation(run: Run, state: RunState) -> Diagnostic | None:
    counts, total = np.asarray(state.evidence.saturated_counts), state.evidence.checked_count
    if is_stored := run.job.precision and stores_monitored(run) and any(_find_bounds(run.job)):
        counts, total = _count_saturated_draws(run, SCREENED_POSITIONS)
    if not counts.any():
        return None
    ess = np.fmax(DEFAULT_TARGET_ESS, np.nan_to_num(state.monitor.compute_min_ess(), posinf=0))
    if is_stored:  # the first count is noisy, and would also fail a negligible mass
        counts, total = _count_saturated_draws(run, MAX_BATCH_ELEMENTS // count_entries(run.job.monitored))
    if (entry := find_saturated_entry(counts, total, ess)) is None:
        return None
    name, fraction = run.checks.get_name(1 + entry), counts[entry] / total
    advice = "Use a prior with less mass at the bound, or write the density in terms of its log or logit."
    message = (
        f"{name} has mass within {'float64' if uses_float64() else 'float32'} rounding of a bound "
        f"({fraction:.1%} of draws are close to it), where its transform saturates and biases the draws. "
        f"{advice if uses_float64() else USE_FLOAT64}"
    )
    return Diagnostic(
        "saturated_transform" if uses_float64() else INSUFFICIENT_PRECISION, "error", message, name, fraction
    )


def stores_monitored(run: Run) -> bool:
    return bool(run.stores.draws and (not run.job.views.keep or run.job.model_info.stores_monitored))


def _count_saturated_draws(run: Run, position_count: int) -> tuple[np.ndarray, int]:
    """Each entry's count among about `position_count` evenly spaced draws, and their number."""
    job, store = run.job, run.stores.draws
    assert store is not None
    draws = store.get_draws()[0]
    leaves = jax.tree.leaves({name: draws[name] for name in job.monitored} if job.views.keep else draws)
    stride = max(1, run.num_chains * store.num_draws // max(position_count, 1))
    rows = [np.moveaxis(leaf[:, ::-stride].reshape(-1, *leaf.shape[2:]), 0, -1) for leaf in leaves]
    return count_saturated(rows, _find_bounds(job)), rows[0].shape[-1]


def _find_bounds(job: Job) -> list[Bounds | None]:
    """For each monitored leaf, its bounds, or None if it has no finite one."""
    if job.model_info.bounds is not None:
        bounds = list(job.model_info.bounds)
    elif job.views.monitor:
        return []
    else:
        pairs = zip(get_constraints(job.target.supports), jax.tree.leaves(job.position), strict=True)
        bounds = [None if each is None else get_bounds(each, leaf.shape) for each, leaf in pairs]
    return [pair if pair and any(np.isfinite(side).any() for side in pair) else None for pair in bounds]


def _collect_points(run: Run, state: RunState) -> PyTree:
    leaves = concatenate_chains(_gather_leaves(run, state), *state.evidence.visited)
    return jax.tree.unflatten(jax.tree.structure(run.job.position), leaves)


def _gather_leaves(run: Run, state: RunState) -> list[np.ndarray]:
    count = min(run.num_chains, POINT_COUNT)
    return jax.tree.leaves(
        run.placement.gather_positions(state.chains, np.arange(count) * run.num_chains // count)
    )
