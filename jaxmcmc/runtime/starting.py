"""Validate the model at the initial positions, before warm-up."""

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics.divergences import WHERE_ADVICE
from jaxmcmc.indexing import check_indices
from jaxmcmc.protocols import Transition
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.state import RunState, Status
from jaxmcmc.trees import PyTree, is_float

MISSING_VALUES_ADVICE = (
    "Drop the missing values, or replace them with a number and mask their terms with jnp.where."
)


def check_start(run: Run, state: RunState) -> Status:
    _check_indices(run, state)
    job = run.job
    data = job.target.data if job.model_info.inputs is None else job.model_info.inputs
    if not np.isfinite(run.placement.gather_logdensity(state.chains)).any():
        advice = f"The log density is not finite at the start. {MISSING_VALUES_ADVICE}"
        _check_missing_values(data, job.transition, advice)
        starts = run.placement.gather_positions(state.chains)
        if run.can_promote and job.precision and job.precision.is_finite_in_float64(starts):
            return Status.NEEDS_FLOAT64
        if job.model_info.check_starts:
            job.model_info.check_starts(starts)
    for name, ((logdensity, _, gradient, _),) in state.history.items():
        if gradient is None or not (is_inside := np.isfinite(logdensity)).any():
            continue
        if (is_nan := np.isnan(gradient[:, is_inside]).all(axis=1)).any():
            _check_missing_values(
                data, job.transition, f"The gradient is NaN at every start. {MISSING_VALUES_ADVICE}"
            )
            if run.can_promote:  # the cause may be a float32 overflow
                return Status.NEEDS_FLOAT64
            variable = run.parts[name].get_variable_name(int(is_nan.argmax()))
            raise ValueError(
                f"The gradient of logdensity in {variable} is NaN at every start. {WHERE_ADVICE} "
                "Or pass kernel=jm.RandomWalk(), which needs no gradient."
            )
    return Status.RUNNING


def _check_indices(run: Run, state: RunState) -> None:
    job = run.job
    if job.density is None:
        return
    starts, chain = job.starts, 0
    if not all(map(is_float, jax.tree.leaves(starts))):
        # Of the dispersed starts, the one with the largest integer entries is the likeliest to be invalid.
        starts = run.placement.gather_positions(state.chains)
        integers = [leaf for leaf in jax.tree.leaves(starts) if not is_float(leaf)]
        chain = int(np.argmax(sum(leaf.sum(axis=tuple(range(leaf.ndim - 1))) for leaf in integers)))
    position = jax.tree.map(lambda leaf: np.asarray(leaf)[..., chain], starts)
    check_indices(job.density, position)
    if job.views.keep:
        check_indices(job.views.keep, position, "keep or a deterministic variable")


def _check_missing_values(data: PyTree, transition: Transition, advice: str) -> None:
    """Call only after a non-finite result: otherwise NaN may mark entries that the density masks."""
    checks.require_each(data, lambda x: x == x, "data", "free of NaN", advice)
    for array in jax.tree.leaves(transition):
        if np.ndim(array) and array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(f"logdensity reads an array of shape {array.shape} that holds NaN. {advice}")
