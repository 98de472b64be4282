"""The `Result` of a run's state."""

from dataclasses import replace

import jax
import numpy as np

from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.evidence import PosteriorDensity
from jaxmcmc.kernels.tuned import TunedKernel
from jaxmcmc.precision import evaluate_traced
from jaxmcmc.protocols import Phase
from jaxmcmc.result import Result
from jaxmcmc.runtime import adapting, stopping
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.job import has_unbounded_cost
from jaxmcmc.runtime.state import RunState
from jaxmcmc.trees import PyTree, is_float, move_chain_axis_first, uses_float64

PROBED_CHAIN_COUNT = 32
# Multiples of a chain's offset from the mean. With 32 chains, the last reaches about 30 sds.
DISPERSION_FACTORS = np.array([2, 4, 8, 16])


def build_result(run: Run, state: RunState, diagnostics: list[Diagnostic]) -> Result:
    job, stores, kernel = run.job, run.stores, run.options.kernel
    if stores.draws:
        draws, stats = stores.draws.get_draws()
    else:
        *rates, logdensity = state.monitor.stats.compute_chain_means()
        draws, stats = None, job.stats.name_rows(rates, logdensity)
    params, positions = get_adapted_params(run, state), run.placement.gather_positions(state.chains)
    if params:
        kernel = TunedKernel(kernel, params, job.target.supports, job.position)
    density, recover_position = None, job.model_info.recover_position
    if job.density and (recover_position or not job.views.keep):
        density = PosteriorDensity(job.density, job.position, job.target.supports, recover_position)
    result = Result(
        draws=draws,
        warmup_draws=stores.warmup.get_draws()[0] if stores.warmup else None,
        stats=stats,
        diagnostics=diagnostics,
        seed=run.options.seed,
        dtype="float64" if uses_float64() else "float32",
        num_chains=run.num_chains,
        num_warmup=state.warmup_steps,
        num_draws=run.count_draws(state),
        thin=run.options.thin,
        one_draw=job.kept,
        gradient_count=round(state.gradient_counts.sum()),
        tuned_kernel=kernel,
        density=density,
        last_positions=move_chain_axis_first(positions),
        adapted_params=params,
        moments=None if stores.draws else stopping.compute_kept_estimates(run, state),
        coords=job.model_info.coords,
        dims=job.model_info.dims,
    )
    result = replace(result, constant_mcse=_estimate_constant_mcse(run, state, result))
    if job.model_info.build_groups and stores.draws:
        return replace(result, groups=job.model_info.build_groups(result))
    return result


def get_adapted_params(run: Run, state: RunState) -> dict[str, PyTree]:
    """By block name. There are none until warm-up has ended."""
    return adapting.get_shared_params(run, state) if state.schedule.phase == Phase.SAMPLING else {}


def _estimate_constant_mcse(run: Run, state: RunState, result: Result) -> float | list[float]:
    """An event that n independent draws never saw may have a probability of a few times 1 / n."""
    if not result.converged:
        return np.nan
    job = run.job
    if job.model_info.keeps_position:
        return 0.0
    probability = 1 / min(state.monitor.compute_min_ess(), result.num_chains * result.num_draws)
    # An ODE solver or a callback may hang or raise far from the posterior.
    can_probe = (
        job.views.keep and job.model_info.keep_params is None and not has_unbounded_cost(job.views.keep)
    )
    if not can_probe or job.model_info.accumulator or not _may_have_constant_entry(result):
        return probability
    return (probability * _measure_event_sizes(run, state)).tolist()


def _may_have_constant_entry(result: Result) -> bool:
    if result.moments:
        return bool((result.moments.sd == 0).any())
    stride = -(-result.num_draws // PROBED_CHAIN_COUNT)
    subsets = (leaf[:PROBED_CHAIN_COUNT, ::stride] for leaf in jax.tree.leaves(result.draws))
    return any(x.dtype != bool and (x == x[0, 0]).all(axis=(0, 1)).any() for x in subsets)


@np.errstate(all="ignore")
def _measure_event_sizes(run: Run, state: RunState) -> np.ndarray:
    """For each kept entry, its largest change at the smallest dispersion that changes it; 1 if none does."""
    chain_count = min(run.num_chains, PROBED_CHAIN_COUNT)
    positions = run.placement.gather_positions(state.chains, np.arange(chain_count))

    def disperse(leaf: np.ndarray) -> np.ndarray:
        if not is_float(leaf):
            return np.tile(leaf, 1 + 2 * len(DISPERSION_FACTORS))
        center = leaf.mean(axis=-1, keepdims=True)
        parts = [
            center + sign * factor * (leaf - center) for factor in DISPERSION_FACTORS for sign in (1, -1)
        ]
        return np.concatenate([leaf, *parts], axis=-1).astype(leaf.dtype)

    kept = jax.tree.leaves(evaluate_traced(run.job.views.keep, jax.tree.map(disperse, positions)))
    values = np.concatenate([np.asarray(leaf).reshape(-1, leaf.shape[-1]) for leaf in kept]) * 1.0
    changes = np.nan_to_num(np.abs(values[:, chain_count:] - values[:, :1]), posinf=0)
    changes = changes.reshape(len(values), len(DISPERSION_FACTORS), -1).max(axis=-1)
    sizes = changes[np.arange(len(values)), (changes > 0).argmax(axis=1)]
    return np.where(sizes > 0, sizes, 1).astype(float)
