"""A result's summary table, computed a few entries at a time to bound the memory."""

import datetime
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.diagnostics.estimates import (
    Estimates,
    compute_batches,
    compute_estimates,
    estimate_leaves,
    move_chain_axis_last,
)
from jaxmcmc.resources import count_cores
from jaxmcmc.trees import PyTree, describe_one_draw, flatten_with_names

type Coords = Mapping[str, Sequence[Any]]
type Dims = Mapping[str, Sequence[str]]

# A large run is subsampled. Each pair is a budget of draws over all entries, and the minimum for one entry.
RANK_BUDGET, MIN_RANKED_DRAWS = 2**21, 2**15
SORT_BUDGET, MIN_SORTED_DRAWS = 2**23, 2**16
MIN_RANKED_CHAINS = 32
RANK_BIN_COUNT = 2**10  # normal scores from this many quantile bins correlate over 0.9998 with exact ones
BLOCK_ENTRIES = 128  # `estimate_leaves` holds a few float64 values for each entry, chain and batch


def estimate_in_blocks(draws: PyTree) -> Estimates:
    leaves = [np.moveaxis(move_chain_axis_last(leaf), -1, 0) for leaf in jax.tree.leaves(draws)]
    return estimate_leaves(
        [
            leaf[..., start : start + BLOCK_ENTRIES]
            for leaf in leaves
            for start in range(0, leaf.shape[-1] or 1, BLOCK_ENTRIES)
        ]
    )


def select_variables(tree: PyTree, var_names: Any) -> list[str]:
    """The leaf names that `var_names` selects, in its order. A subtree's name selects all of its leaves."""
    names = list(flatten_with_names(tree))
    requested = (
        [var_names] if isinstance(var_names, str) else list(var_names) if np.iterable(var_names) else []
    )
    if not requested or not all(isinstance(name, str) for name in requested):
        raise TypeError(f"var_names must be a name or a list of names, but got {var_names!r:.60}.")
    included: list[str] = []
    excluded: list[str] = []
    for given in requested:
        is_excluded = given.startswith("~") and given not in names
        root = given[is_excluded:]
        matches = [root] if root in names else [name for name in names if name.startswith(f"{root}.")]
        if not matches:
            raise ValueError(f"var_names has {given!r}, but the variables are {names!r:.200}.")
        (excluded if is_excluded else included).extend(matches)
    if not (selected := [name for name in dict.fromkeys(included or names) if name not in excluded]):
        raise ValueError(f"var_names must leave at least one variable, but is {var_names!r:.60}.")
    return selected


def summarize_draws(draws: PyTree, estimates: Estimates, coords: Coords, dims: Dims) -> Any:
    """The columns of `arviz.summary`. Errors come from batch means if chains are too short for ArviZ's."""
    import pandas as pd

    leaves, entry_count = jax.tree.leaves(draws), max(1, len(estimates.mean))
    num_chains, num_draws = leaves[0].shape[:2]

    def choose_subsample(chain_count: int, budget: int) -> tuple[np.ndarray, int]:
        chains = np.sort(np.random.default_rng(0).choice(num_chains, chain_count, replace=False))
        return chains, -(-chain_count * num_draws // budget) | 1  # an odd stride, since some chains alternate

    # Intervals need draws from every chain. Autocorrelations need whole chains.
    budget = max(MIN_SORTED_DRAWS, SORT_BUDGET // entry_count)
    sorted_chains, sorted_stride = choose_subsample(min(num_chains, budget), budget)
    budget = max(MIN_RANKED_DRAWS, RANK_BUDGET // entry_count)
    ranked_count = min(num_chains, max(MIN_RANKED_CHAINS, budget // num_draws))
    ranked_chains, ranked_stride = choose_subsample(ranked_count, budget)

    @np.errstate(all="ignore")
    def summarise_entry(index: int, series: np.ndarray) -> dict[str, Any]:
        """`series` is shaped (draw, chain)."""
        entry = Estimates(*(values[index] for values in estimates))
        sample = np.sort(series[::sorted_stride, sorted_chains].astype(np.float64), axis=None)
        ranked = series[::ranked_stride, ranked_chains].T.astype(np.float64, order="C")
        if not 0 < entry.sd < np.inf:  # constant or non-finite draws give no evidence about mixing
            ess_bulk = ess_tail = mcse_sd = np.nan
        elif entry.is_short or ranked_stride > 1:
            ess_bulk, ess_tail, mcse_sd = _estimate_errors(series, sample, entry)
        else:
            ess_bulk, ess_tail, mcse_sd = arviz_compat.estimate_errors(ranked, num_chains)
        return {
            "mean": entry.mean,
            "sd": entry.sd,
            **arviz_compat.compute_interval(sample),
            "ess_bulk": ess_bulk,
            "ess_tail": ess_tail,
            "r_hat": arviz_compat.compute_rhat(ranked),
            "mcse_mean": entry.mcse,
            "mcse_sd": mcse_sd,
        }

    all_series = (series for leaf in leaves for series in move_chain_axis_last(leaf).swapaxes(0, 1))
    thread_count = min(count_cores(), arviz_compat.MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        rows = list(pool.map(summarise_entry, itertools.count(), all_series, buffersize=4 * thread_count))
    one_draw = describe_one_draw(describe_one_draw(draws))
    return pd.DataFrame(rows, _name_rows(one_draw, coords, dims), dtype=float)


def summarize_moments(one_draw: PyTree, estimates: Estimates, coords: Coords, dims: Dims) -> Any:
    import pandas as pd

    columns = {
        "mean": estimates.mean,
        "sd": estimates.sd,
        "mcse_mean": estimates.mcse,
        "ess_mean": estimates.ess,
    }
    return pd.DataFrame(columns, index=_name_rows(one_draw, coords, dims))


def _estimate_errors(
    series: np.ndarray, sorted_sample: np.ndarray, entry: Estimates
) -> tuple[float, float, float]:
    """The bulk ESS, tail ESS and MCSE of the sd, from batch means of `series` (draw, chain)."""
    from scipy.special import ndtri

    size, tail_probability = len(sorted_sample), arviz_compat.get_tail_probability()
    low, high = np.quantile(sorted_sample, [tail_probability, 1 - tail_probability])
    # Rank normalisation by table lookup: a draw gets the normal score of the middle rank of its bin.
    upper_edges = np.unique(sorted_sample[:: -(1 + size // RANK_BIN_COUNT)])
    ranks = sorted_sample.searchsorted(upper_edges, "right")
    scores = ndtri((ranks - np.diff(ranks, prepend=0) / 2) / size)

    def derive_quantities(slab: np.ndarray) -> np.ndarray:
        normal_scores = scores[upper_edges[:-1].searchsorted(slab.astype(np.float64))]
        return np.concatenate([normal_scores, slab <= low, slab <= high, (slab - entry.mean) ** 2], axis=1)

    derived = compute_estimates(compute_batches(series[:, None], derive=derive_quantities))
    return derived.ess[0], np.fmin(*derived.ess[1:3]), derived.mcse[3] / (2 * entry.sd)


def _name_rows(one_draw: PyTree, coords: Coords, dims: Dims) -> list[str]:
    rows = []
    for name, leaf in flatten_with_names(one_draw).items():
        axes = itertools.zip_longest(leaf.shape, dims.get(name, ()))
        for index in itertools.product(*(_format_labels(coords.get(dim, range(size))) for size, dim in axes)):
            rows.append(f"{name}[{', '.join(index)}]" if index else name)
    return rows


def _format_labels(labels: Sequence[Any]) -> list[str]:
    """Timestamps of every type get the same text, with no time if all are at midnight."""
    import pandas as pd

    if all(isinstance(label, np.datetime64 | datetime.datetime) for label in labels):
        labels = pd.Index(list(labels)).astype(str)
    return list(map(str, labels))
