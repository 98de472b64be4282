"""Means, standard deviations and their Monte Carlo error, from stored draws or from batch means."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from jaxmcmc.diagnostics.autocorrelation import compute_mcse

BETWEEN_CHAIN_MCSE_CHAINS = 512  # with this many, the sd of the chain means gives the MCSE to 3%
MIN_BATCHES = 16  # with fewer, ArviZ's autocorrelation sum stops early and overstates the ESS
SHORT_CHAIN_ESS = 50  # as it does when a chain holds few effective draws
SHORT_CHAIN_DRAWS = 256  # and its autocorrelations are too low by 2 / draws each, which adds up
MAX_TOTAL_BATCHES = 2**14  # over all chains, which bounds the time in ArviZ
SLAB_ELEMENTS = 2**18  # converted to float64 at once: 2 MiB


class Batches(NamedTuple):
    """Each chain's draws, averaged over consecutive batches of nearly equal length."""

    means: np.ndarray  # (batch, entry, chain)
    lengths: np.ndarray  # (batch,)
    variance: np.ndarray  # (entry,): of single draws, over all chains

    def compute_chain_means(self, batches: slice = slice(None)) -> np.ndarray:
        lengths = self.lengths[batches]
        return np.einsum("b,bec->ec", lengths / lengths.sum(), self.means[batches])

    def select(self, entries: np.ndarray) -> Batches:
        return Batches(self.means[:, entries], self.lengths, self.variance[entries])


class Estimates(NamedTuple):
    """Vectors with a value for each entry."""

    mean: np.ndarray
    sd: np.ndarray
    mcse: np.ndarray
    ess: np.ndarray
    is_short: np.ndarray  # the chains are too short for their autocorrelations to be measured


@np.errstate(all="ignore")
def compute_estimates(batches: Batches) -> Estimates:
    """An entry that never varies has no error, and an ESS equal to the number of draws."""
    num_batches, num_entries, num_chains = batches.means.shape
    num_draws = float(batches.lengths.sum()) * num_chains
    chain_means = batches.compute_chain_means()
    mean, sd = chain_means.mean(axis=-1), np.sqrt(batches.variance)

    mcse = np.full(num_entries, np.nan)
    is_short = np.full(num_entries, batches.lengths.sum() < MIN_BATCHES)
    if num_chains > 1:
        mcse = chain_means.std(axis=-1, ddof=1) / np.sqrt(num_chains)
    if num_chains >= 16:
        is_short |= (sd / mcse) ** 2 < SHORT_CHAIN_ESS * num_chains
        is_short |= batches.lengths.sum() < SHORT_CHAIN_DRAWS
    is_long = ~is_short & (sd > 0) & np.isfinite(sd)
    if num_chains < BETWEEN_CHAIN_MCSE_CHAINS and num_batches >= MIN_BATCHES and is_long.any():
        # Standardised, so that their squares neither overflow nor underflow.
        series = (batches.means[:, is_long] - mean[is_long, None]) / sd[is_long, None]
        mcse[is_long] = compute_mcse(series.transpose(1, 2, 0)) * sd[is_long]

    ess = np.minimum((sd / mcse) ** 2, num_draws * max(1, np.log10(num_draws)))  # ArviZ's cap
    ess = np.where(sd == 0, num_draws, ess)
    return Estimates(mean, sd, sd / np.sqrt(ess), ess, is_short)


def estimate_leaves(leaves: list[np.ndarray], ample_ess: float = np.inf) -> Estimates:
    """From stored draws shaped (chain, draw, ...), with the entries of all leaves end to end.

    Autocorrelations are expensive, so they are skipped for entries whose chain means show `ample_ess`.
    """
    estimates = [_estimate_draws(move_chain_axis_last(leaf), ample_ess) for leaf in leaves]
    return Estimates(*map(np.concatenate, zip(*estimates, strict=True)))


def _estimate_draws(draws: np.ndarray, ample_ess: float) -> Estimates:
    if draws.shape[-1] < 16:
        return compute_estimates(compute_batches(draws))
    estimates = compute_estimates(compute_batches(draws, max_batches=1))
    if draws.shape[-1] >= BETWEEN_CHAIN_MCSE_CHAINS:
        return estimates
    pending = np.flatnonzero(~estimates.is_short & (estimates.sd > 0) & (estimates.ess < ample_ess))
    for start in range(0, len(pending), 256):
        entries = pending[start : start + 256]
        refined = compute_estimates(compute_batches(draws, derive=itemgetter(np.s_[:, entries])))
        estimates.mcse[entries], estimates.ess[entries] = refined.mcse, refined.ess
    return estimates


def move_chain_axis_last(leaf: np.ndarray) -> np.ndarray:
    """(draw, entry, chain) from (chain, draw, ...). For a run's own draws this copies nothing."""
    return np.moveaxis(leaf, 0, -1).reshape(leaf.shape[1], -1, leaf.shape[0])


@np.errstate(all="ignore")
def compute_batches(
    draws: np.ndarray,
    max_batches: int = MAX_TOTAL_BATCHES,
    derive: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Batches:
    """Batch draws shaped (draw, entry, chain) in float64, a slab at a time to bound the memory used.

    `derive` turns a slab into the entries to batch.
    """
    origin = derive(draws[:1])[0, :, :1].astype(np.float64)
    num_draws, num_entries, num_chains = len(draws), len(origin), draws.shape[-1]
    num_batches = 1 if num_chains >= BETWEEN_CHAIN_MCSE_CHAINS else MAX_TOTAL_BATCHES // num_chains
    num_batches = min(num_batches, num_draws, max_batches)
    edges = np.arange(num_batches + 1) * num_draws // num_batches
    origin[~np.isfinite(origin)] = 0
    sums, squares = np.zeros((num_batches, num_entries, num_chains)), np.zeros(num_entries)
    slab_rows = max(1, SLAB_ELEMENTS // max(1, num_entries * num_chains))
    for start in range(0, num_draws, slab_rows):
        offsets = derive(draws[start : start + slab_rows]) - origin
        squares += np.einsum("dec,dec->e", offsets, offsets)
        first, last = np.searchsorted(edges, [start, start + len(offsets) - 1], side="right") - 1
        if num_batches == num_draws:
            sums[first : last + 1] = offsets
        elif first == last:
            sums[first] += offsets.sum(axis=0)
        elif offsets[0].size > 256:  # reduceat works a column at a time
            for batch in range(first, last + 1):
                sums[batch] += offsets[max(edges[batch] - start, 0) : edges[batch + 1] - start].sum(axis=0)
        else:
            sums[first : last + 1] += np.add.reduceat(offsets, np.maximum(edges[first : last + 1] - start, 0))

    count, lengths = num_draws * num_chains, np.diff(edges)
    variance = np.maximum(squares - sums.sum(axis=(0, 2)) ** 2 / count, 0) / np.float64(count - 1)
    return Batches(sums / lengths[:, None, None] + origin, lengths, variance)
