"""Self-normalised importance sampling."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.diagnostics.diagnostic import SamplingWarning
from jaxmcmc.estimators.averaging import sum_weighted
from jaxmcmc.estimators.weighing import ProposalEvaluator, describe_nans, run_with_evaluator
from jaxmcmc.resources import require_memory
from jaxmcmc.runtime.threads import map_in_parallel
from jaxmcmc.tracing import trace
from jaxmcmc.trees import PyTree, count_bytes, describe_one_draw, move_chain_axis_first, uses_float64

MIN_ESS = 100
MAX_PARETO_K = 0.7  # Vehtari, Simpson, Gelman, Yao and Gabry (2024)
MAX_FINITE_VARIANCE_SHAPE = 0.5  # of a Pareto tail
MAX_LIGHT_TAIL_PARETO_K = 0.25  # over two standard errors below 0.5, at 10,000 draws


@dataclass(frozen=True, eq=False)
class ImportanceResult:
    draws: PyTree  # NumPy leaves (draw, ...)
    log_weights: np.ndarray  # logdensity - proposal.log_prob
    log_normalizer: float  # the log of the mean weight
    ess: float  # (sum of the weights)^2 / sum of their squares
    pareto_k: float
    problems: list[str]
    seed: Any
    dtype: str

    @property
    def log_normalizer_mcse(self) -> float:
        """The standard error of `log_normalizer`."""
        return float(np.sqrt(max(1 / self.ess - 1 / len(self.log_weights), 0)))

    def expect(self, f: Callable[..., PyTree], data: PyTree = None) -> PyTree:
        """The target's mean of a function.

        Args:
            f: `f(position)`, or `f(position, data)`, which may return any pytree.
            data: A pytree of arrays.
        """
        checks.require_function("f", f, "f(position)")
        checks.require_arguments("f", f, "position", data=data)
        total = self._sum_weighted(f, data, self._weights)
        return jax.tree.map(lambda leaf: leaf / self._weights.sum(dtype=float), total)

    def mcse(self, f: Callable[..., PyTree], data: PyTree = None) -> PyTree:
        """The standard error of `expect(f, data)`, by the delta method. It is NaN where `f` never varied.

        Args:
            f: As for `expect`.
            data: As for `expect`.
        """
        mean = self.expect(f, data)
        reference = jax.tree.map(lambda leaf: leaf[self.log_weights.argmax()], self.draws)

        def compute_deviations(position: PyTree, arrays: PyTree) -> PyTree:
            mean, reference, *args = arrays
            values = f(position, *args)
            squares = jax.tree.map(lambda value, centre: (value - centre) ** 2, values, mean)
            return squares, jax.tree.map(jnp.not_equal, values, f(reference, *args))

        arrays = (mean, reference) if data is None else (mean, reference, data)
        squares, varying = self._sum_weighted(compute_deviations, arrays, self._weights**2)
        errors = jax.tree.map(
            lambda square, varies: np.where(varies > 0, np.sqrt(square), np.nan), squares, varying
        )
        return jax.tree.map(lambda leaf: leaf / self._weights.sum(dtype=float), errors)

    def _sum_weighted(self, f: Callable[..., PyTree], data: PyTree, weights: np.ndarray) -> PyTree:
        with jax.enable_x64(self.dtype == "float64"):
            data = checks.cast_to_working_precision(checks.convert_to_arrays(data, "data"), "data")
            return sum_weighted(trace(f, describe_one_draw(self.draws), data=data), self.draws, weights).total

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.exp(self.log_weights - self.log_weights.max())


def importance_sample(
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    num_draws: int,
    data: PyTree = None,
    dtype: Any = None,
    seed: Any = None,
) -> ImportanceResult:
    """Draws from `proposal`, weighted to represent `logdensity`. Poor weights warn with `SamplingWarning`.

    Args:
        logdensity: `f(position)`, or `f(position, data)`. Constants may be left out.
        proposal: A distribution with NumPyro's `sample(key, sample_shape)` and `log_prob(x)`.
        num_draws: The number of draws from `proposal`.
        data: A pytree of arrays.
        dtype: `"float32"`, `"float64"`, or `None` for float32 unless its precision is insufficient.
        seed: An integer or a JAX key. `None` takes a fresh one.
    """
    num_draws = checks.require_count("num_draws", num_draws)
    result, failures = run_with_evaluator(
        lambda evaluator: _sample(evaluator, num_draws), logdensity, proposal, data, dtype, seed
    )
    if failures:
        warnings.warn(
            "\n- ".join(["The weights cannot be trusted.", *failures]), SamplingWarning, stacklevel=2
        )
    return result


def _sample(evaluator: ProposalEvaluator, num_draws: int) -> tuple[ImportanceResult, list[str]]:
    """The result, and those of its `problems` that are failures."""
    require_memory(
        num_draws * (count_bytes(evaluator.one_draw) + 24), f"{num_draws:,} draws", "Lower num_draws."
    )
    draws = jax.tree.map(lambda leaf: np.empty((*leaf.shape, num_draws), leaf.dtype), evaluator.one_draw)
    log_weights, log_proposal = (np.empty(num_draws, jax.dtypes.canonicalize_dtype(float)) for _ in range(2))
    arrays = jax.tree.leaves((draws, log_weights, log_proposal))

    def fill_batch(start: int) -> tuple[float, float, float, int]:
        """Return the maximum log weight, the sums of weights and squares scaled by it, and the NaN count."""
        batch, columns = (
            evaluator.evaluate_batch(start // evaluator.size),
            slice(start, start + evaluator.size),
        )
        sources = jax.tree.leaves((batch.draws, batch.log_weights, batch.proposal_logdensity))
        for array, source in zip(arrays, sources, strict=True):
            array[..., columns] = source[..., : num_draws - start]
        values = log_weights[columns]
        values[is_nan := np.isnan(values)] = -np.inf
        weights = np.exp(values - (maximum := max(values.max(), np.finfo(values.dtype).min)))
        return maximum, weights.sum(), np.square(weights).sum(), int(np.count_nonzero(is_nan))

    maxima, sums, squares, nan_counts = np.array(
        list(map_in_parallel(fill_batch, range(0, num_draws, evaluator.size))), float
    ).T
    if np.isposinf(maximum := maxima.max()):
        raise ValueError(
            f"A weight is infinite, at draw {log_weights.argmax():,}: there logdensity is +inf, or "
            "proposal.log_prob is -inf at its own draw. Look for a division by zero."
        )
    if not sums.any():
        raise ValueError(
            f"All {num_draws:,} weights are zero: logdensity is -inf or NaN at every draw. Choose a proposal "
            "that covers its support."
        )
    scales = np.exp(maxima - maximum)
    total, pareto_k = scales @ sums, arviz_compat.pareto_k(log_weights)
    ess = float(total**2 / (scales**2 @ squares))
    failures = _find_failures(log_weights, log_proposal, pareto_k, ess)
    result = ImportanceResult(
        draws=move_chain_axis_first(draws),
        log_weights=log_weights,
        log_normalizer=float(maximum + np.log(total / num_draws)),
        ess=ess,
        pareto_k=pareto_k,
        problems=failures + describe_nans(int(nan_counts.sum()), num_draws),
        seed=evaluator.seed,
        dtype="float64" if uses_float64() else "float32",
    )
    return result, failures


def _find_failures(
    log_weights: np.ndarray, log_proposal: np.ndarray, pareto_k: float, ess: float
) -> list[str]:
    failures, max_k = [], min(1 - 1 / np.log10(max(len(log_weights), 10)), MAX_PARETO_K)
    if pareto_k > max_k:
        failures.append(
            f"The weights are heavy-tailed: Pareto k is {pareto_k:.2f}, over {max_k:.2f}, so estimates and "
            "their ESS are unreliable. Use a wider proposal, or jm.sample."
        )
    elif pareto_k > MAX_LIGHT_TAIL_PARETO_K and _has_infinite_variance(log_weights, log_proposal):
        failures.append(
            "The weights are heavy-tailed: they grow towards the proposal's tails too fast to have a finite "
            "variance, so estimates and their standard errors are unreliable. Use a wider proposal, or "
            "jm.sample."
        )
    if ess < MIN_ESS:
        failures.append(
            f"The effective sample size (ESS) of the weights is only {ess:.0f}, and estimates need "
            f"{MIN_ESS}. Raise num_draws, or choose a closer proposal."
        )
    return failures


@np.errstate(all="ignore")
def _has_infinite_variance(log_weights: np.ndarray, log_proposal: np.ndarray) -> bool:
    """Whether the largest weights follow w = q^-k, for the proposal's density q, with a tail shape k > 1/2.

    Hill's estimate of k has under half of Pareto k's standard error, but is also high for bounded weights
    with a low ESS. Those do not rise as q falls, or rise ever more slowly.
    """
    from scipy.stats import linregress

    tail_size = int(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights))))  # as for Pareto k
    tail = np.argpartition(log_weights, -tail_size)[-tail_size:]
    tail = tail[np.argsort(log_weights[tail])]
    x, y = log_weights[tail].astype(float), -log_proposal[tail].astype(float)
    if not MAX_FINITE_VARIANCE_SHAPE < np.mean(x - x[0]) < np.inf:
        return False
    # Each slope estimates 1 / k. The second is of the largest tenth alone.
    fit, start = linregress(x, y), -max(5, tail_size // 10)
    if x[start] == x[-1]:
        return False
    top = linregress(x[start:], y[start:])
    return bool(fit.slope > 3 * fit.stderr and top.slope - 2 * top.stderr < 1 / MAX_FINITE_VARIANCE_SHAPE)
