"""Simulation-based calibration (Talts and others 2018): a true value ranks uniformly among the draws."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc.datasets import derive_seeds
from jaxmcmc.result import Result
from jaxmcmc.trees import PyTree

MAX_RANKED_DRAWS = 127  # per fit; more hardly add power


def simulate_datasets(simulate: Callable[[jax.Array], Any], count: int, seed: Any) -> tuple[list, PyTree]:
    """Each simulation's parameters, and all their data with a leading axis."""
    pairs = [simulate(key) for key in jax.random.split(jax.random.key(derive_seeds(seed, 1)[0] >> 33), count)]
    if not (isinstance(pairs[0], tuple) and len(pairs[0]) == 2):
        raise TypeError(f"simulate must return (parameters, data), but returned {pairs[0]!r:.80}.")
    truths, datasets = zip(*pairs, strict=True)
    return list(truths), jax.tree.map(lambda *leaves: np.stack(leaves), *datasets)


def select_independent_draws(result: Result) -> PyTree:
    """Leaves (draw, ...): the last draw of each chain, or evenly spaced ones if there are few chains."""
    if result.draws is None:
        raise ValueError("check_calibration needs stored draws, but the sampler has keep=jm.Moments().")
    per_chain = max(1, 32 // result.num_chains)
    rows = result.num_draws - 1 - np.arange(per_chain) * result.num_draws // per_chain
    return jax.tree.map(lambda leaf: leaf[:MAX_RANKED_DRAWS, rows].reshape(-1, *leaf.shape[2:]), result.draws)


def compute_rank_fractions(
    truth: np.ndarray, draws: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """For each entry, the rank of `truth` among `draws`. Random tie-breaking makes it uniform on (0, 1)."""
    below, ties = (draws < truth).sum(axis=0), (draws == truth).sum(axis=0)
    return (below + (ties + 1) * generator.uniform(size=len(truth))) / (len(draws) + 1)


def compute_p_values(fractions: np.ndarray) -> dict[str, np.ndarray]:
    """For each column, the exact p-values of departures from uniformity."""
    from scipy import stats

    scores, count = stats.norm.ppf(fractions), len(fractions)
    return {
        "too low": stats.norm.sf(scores.sum(axis=0) / np.sqrt(count)),
        "too high": stats.norm.cdf(scores.sum(axis=0) / np.sqrt(count)),
        "too narrow": stats.chi2.sf(np.square(scores).sum(axis=0), count),
        "too wide": stats.chi2.cdf(np.square(scores).sum(axis=0), count),
        "of the wrong shape": stats.ks_1samp(fractions, stats.uniform.cdf, axis=0).pvalue,
    }
