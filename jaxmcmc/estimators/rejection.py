"""Rejection sampling: exact, independent draws under an envelope."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.estimators.weighing import ProposalEvaluator, describe_nans, run_with_evaluator
from jaxmcmc.resources import require_memory
from jaxmcmc.runtime.layout import ACCELERATOR_FACTOR
from jaxmcmc.runtime.threads import map_in_parallel
from jaxmcmc.trees import PyTree, count_bytes, move_chain_axis_first

ROUNDING_ULPS = 8  # by which rounding may appear to exceed a tight envelope
PILOT_BATCHES = 16  # that estimate the acceptance rate before a run is refused as too slow
MAX_WORK = 2**40  # minutes on a CPU


@dataclass(frozen=True, eq=False)
class RejectionResult:
    draws: PyTree  # NumPy leaves (draw, ...)
    acceptance_rate: float
    num_proposals: int
    problems: list[str]
    seed: Any


class RejectionBatch(NamedTuple):
    accepted: PyTree  # leaves (..., draw)
    max_log_weight: float
    violating_draw: PyTree  # the draw that exceeds the envelope most, or None
    log_expected_accepts: float  # the log of the sum of acceptance probabilities; pilot batches only
    nan_count: int


def rejection_sample(
    logdensity: Callable[..., Any],
    proposal: Any,
    log_bound: float,
    *,
    num_draws: int,
    data: PyTree = None,
    dtype: Any = None,
    seed: Any = None,
) -> RejectionResult:
    """Independent draws from `logdensity`, which must never exceed `proposal.log_prob + log_bound`.

    Args:
        logdensity: `f(position)`, or `f(position, data)`.
        proposal: A distribution with NumPyro's `sample(key, sample_shape)` and `log_prob(x)`.
        log_bound: An upper bound on `logdensity - proposal.log_prob`.
        num_draws: The number of accepted draws to return.
        data: A pytree of arrays.
        dtype: `"float32"`, `"float64"`, or `None` for float32 unless its precision is insufficient.
        seed: An integer or a JAX key. `None` takes a fresh one.
    """
    num_draws, log_bound = (
        checks.require_count("num_draws", num_draws),
        checks.require_number("log_bound", log_bound),
    )
    return run_with_evaluator(
        lambda evaluator: _sample(evaluator, log_bound, num_draws), logdensity, proposal, data, dtype, seed
    )


def _sample(evaluator: ProposalEvaluator, log_bound: float, num_draws: int) -> RejectionResult:
    require_memory(num_draws * count_bytes(evaluator.one_draw), f"{num_draws:,} draws", "Lower num_draws.")
    draws = jax.tree.map(lambda leaf: np.empty((*leaf.shape, num_draws), leaf.dtype), evaluator.one_draw)
    accepted = proposed = nan_count = 0
    log_expected_accepts = max_log_weight = -np.inf
    for batch in map_in_parallel(lambda index: _reject_batch(evaluator, index, log_bound), itertools.count()):
        if batch.violating_draw is not None:
            _raise_envelope_violation(evaluator, batch, log_bound)
        for destination, new in zip(jax.tree.leaves(draws), jax.tree.leaves(batch.accepted), strict=True):
            destination[..., accepted : accepted + new.shape[-1]] = new[..., : num_draws - accepted]
        accepted, proposed, nan_count = (
            accepted + new.shape[-1],
            proposed + evaluator.size,
            nan_count + batch.nan_count,
        )
        if accepted >= num_draws:
            break
        log_expected_accepts, max_log_weight = (
            np.logaddexp(log_expected_accepts, batch.log_expected_accepts),
            max(max_log_weight, batch.max_log_weight),
        )
        if proposed == PILOT_BATCHES * evaluator.size:
            _require_feasible(evaluator, num_draws, log_expected_accepts - np.log(proposed), max_log_weight)
    problems = describe_nans(nan_count, proposed)
    return RejectionResult(
        move_chain_axis_first(draws), accepted / proposed, proposed, problems, evaluator.seed
    )


def _reject_batch(evaluator: ProposalEvaluator, index: int, log_bound: float) -> RejectionBatch:
    draws, log_weights, magnitudes, log_uniforms, _ = evaluator.evaluate_batch(index)
    excess, violating_draw, log_expected_accepts = log_weights - log_bound, None, -np.inf
    max_log_weight = float(np.fmax.reduce(log_weights, initial=-np.inf))
    if max_log_weight > log_bound:
        tolerance = ROUNDING_ULPS * np.finfo(excess.dtype).eps * (1 + np.nan_to_num(magnitudes, posinf=0))
        if (excess > tolerance).any():
            violating_draw = jax.tree.map(lambda leaf: leaf[..., np.nanargmax(excess)], draws)
    if index < PILOT_BATCHES and np.isfinite(max_log_weight):
        log_expected_accepts = (
            max_log_weight - log_bound + np.log(np.nansum(np.exp(log_weights - max_log_weight)))
        )
    indices = np.flatnonzero(log_uniforms < excess)
    accepted = jax.tree.map(lambda leaf: leaf.take(indices, axis=-1), draws)
    return RejectionBatch(
        accepted,
        max_log_weight,
        violating_draw,
        log_expected_accepts,
        int(np.count_nonzero(np.isnan(excess))),
    )


def _raise_envelope_violation(evaluator: ProposalEvaluator, batch: RejectionBatch, log_bound: float) -> None:
    """Raising the bound midway would bias earlier draws. More batches refine the suggestion."""
    others = (_reject_batch(evaluator, index, log_bound) for index in range(PILOT_BATCHES))
    worst = max(batch, *others, key=lambda batch: batch.max_log_weight)
    position = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), worst.violating_draw)
    raise ValueError(
        f"log_bound must be at least {worst.max_log_weight:.7g}, which logdensity - proposal.log_prob "
        f"reaches at {position!s:.120}, but is {log_bound:.7g}. The draws would be biased. Raise it, or "
        "use a proposal with heavier tails."
    )


def _require_feasible(
    evaluator: ProposalEvaluator, num_draws: int, log_rate: float, max_log_weight: float
) -> None:
    if max_log_weight == -np.inf:
        raise ValueError(
            f"The acceptance rate is 0: the target has no density at any of "
            f"{PILOT_BATCHES * evaluator.size:,} proposals. Choose a proposal that covers its support."
        )
    work = (evaluator.traced.program.cost.work + 64) / (
        1 if jax.default_backend() == "cpu" else ACCELERATOR_FACTOR
    )
    if np.log(num_draws * work) - log_rate > np.log(MAX_WORK):
        raise ValueError(
            f"The acceptance rate is about {_format_from_log(log_rate)}, so {num_draws:,} draws would take "
            f"{_format_from_log(np.log(num_draws) - log_rate)} proposals. The highest log weight seen is "
            f"{max_log_weight:.4g}: lower log_bound towards it, choose a closer proposal, or use jm.sample."
        )


def _format_from_log(value: float) -> str:
    exponent, fraction = divmod(value / np.log(10), 1)
    return f"{10**fraction:.1f}e{exponent:+03.0f}"
