"""Draws from a proposal and their log weights, for rejection and importance sampling."""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.diagnostics.convergence import is_too_fine
from jaxmcmc.estimators import averaging
from jaxmcmc.options import read_precision
from jaxmcmc.precision import InsufficientPrecisionError, can_promote, run_in_sufficient_precision
from jaxmcmc.proposal import Proposal
from jaxmcmc.staging import materialize
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, is_float

MAX_FLOAT32_LOGDENSITY = 2.0**12  # a log density beyond it is rounded by over 0.0005
PILOT_DRAWS = 256


class WeightedBatch(NamedTuple):
    draws: PyTree  # leaves (..., draw)
    log_weights: Any  # NaN where the target's log density is
    magnitudes: Any  # the sum of both absolute log densities, which determines the rounding error
    log_uniforms: Any
    proposal_logdensity: Any


class ProposalEvaluator:
    """Batch k depends on the seed and k alone."""

    def __init__(self, target: Target, proposal: Proposal, seed: Any) -> None:
        def evaluate_draw(key: jax.Array, target: Target) -> tuple[PyTree, jax.Array, jax.Array]:
            draw = jax.tree.map(materialize, proposal.draw(key))
            return (
                draw,
                target.compute_logdensity(draw).astype(float),
                proposal.logdensity(draw).astype(float),
            )

        data = checks.cast_to_working_precision(target.data, "data")
        self.traced = jax.device_put(Target(target.function, data).trace_with(evaluate_draw, random=True))
        self.one_draw, self.size = self.traced.returns[0], averaging.choose_batch_size(self.traced)
        self.seed, self._key_data = seed, keys.derive_key_data(seed, 1)[0]
        self._program = averaging.get_jitted(_evaluate_batch, static=("size",))

    def evaluate_batch(self, index: int) -> WeightedBatch:
        batch = self._program(self.traced, self._key_data, np.uint32(index), size=self.size)
        return jax.tree.map(np.asarray, batch)

    @np.errstate(all="ignore")
    def needs_float64(self) -> bool:
        draws, log_weights, magnitudes, *_ = self.evaluate_batch(0)
        best = np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf).argmax()
        if not np.isfinite(log_weights[best]) or magnitudes[best] > MAX_FLOAT32_LOGDENSITY:
            return True
        floats = [leaf[..., :PILOT_DRAWS].astype(float) for leaf in jax.tree.leaves(draws) if is_float(leaf)]
        return any(is_too_fine(np.abs(leaf.mean(axis=-1)), leaf.std(axis=-1)).any() for leaf in floats)


def run_with_evaluator[T](
    function: Callable[[ProposalEvaluator], T],
    logdensity: Any,
    proposal: Any,
    data: PyTree,
    dtype: Any,
    seed: Any,
) -> T:
    """Call `function` in `dtype`. If that is None, use float32 unless its precision is insufficient."""
    checks.require_function("logdensity", logdensity, "f(position) or f(position, data)")
    given = Target(logdensity, checks.convert_to_arrays(data, "data")), Proposal(proposal)
    seed = secrets.randbits(63) if seed is None else seed
    dtype = None if dtype is None else read_precision(dtype)

    def run() -> T:
        evaluator = ProposalEvaluator(*given, seed)
        if can_promote(dtype) and evaluator.needs_float64():
            raise InsufficientPrecisionError
        return function(evaluator)

    return run_in_sufficient_precision(dtype, run)


def describe_nans(count: int, total: int) -> list[str]:
    text = (
        f"The log density was NaN at {count:,} of {total:,} proposals, and counted as zero density. That is "
        "correct outside the support, where you can return -inf; elsewhere it is a bug."
    )
    return [text] if count else []


def _evaluate_batch(traced: Traced, key_data: jax.Array, index: jax.Array, *, size: int) -> WeightedBatch:
    draw_key, accept_key = jax.random.split(jax.random.fold_in(keys.wrap(key_data), index))
    draws, target, proposal = traced(keys.draw_key_data(draw_key, 1, (size,))[0])
    log_weights = jnp.where(target == -jnp.inf, -jnp.inf, target - proposal)
    return WeightedBatch(
        draws,
        log_weights,
        jnp.abs(target) + jnp.abs(proposal),
        keys.log_uniform(accept_key, (size,), float),
        proposal,
    )
