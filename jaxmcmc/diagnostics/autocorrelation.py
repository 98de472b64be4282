"""The Monte Carlo error of a mean, from autocorrelations.

Most runs need it to stop, and importing ArviZ for it would take as long as compiling. The tests require
the same values as `arviz.mcse`.
"""

import numpy as np

BLOCK_ELEMENTS = 2**18  # of the draws that are transformed at once: 2 MiB of float64


@np.errstate(all="ignore")
def compute_mcse(draws: np.ndarray) -> np.ndarray:
    """For each entry of draws shaped (entry, chain, draw), with at least 4 draws in each chain."""
    blocks = np.array_split(draws, min(len(draws), 1 + draws.size // BLOCK_ELEMENTS))
    return np.concatenate([block.std(axis=(1, 2), ddof=1) / np.sqrt(_compute_ess(block)) for block in blocks])


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence estimator on split chains, as in Vehtari and others (2021)."""
    length = draws.shape[-1] // 2
    halves = np.concatenate([draws[..., :length], draws[..., -length:]], axis=1, dtype=float)
    means, draw_count = halves.mean(axis=-1, keepdims=True), halves[0].size
    power = np.square(np.abs(np.fft.rfft(halves - means, 2 * length))).mean(axis=1)
    covariance = np.fft.irfft(power)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(axis=1, ddof=1))
    correlation[:, 0] = 1

    pair_count = max(1, (length - 1) // 2)
    even = correlation[:, : 2 * pair_count : 2]
    pairs = even + correlation[:, 1 : 2 * pair_count : 2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1) & (np.arange(pair_count) < pair_count - 1)
    last = np.arange(len(pairs)), is_summed.sum(axis=1)
    last_term = np.where((even[last] > 0) | (pairs[last] >= 0), even[last], 0)
    autocorrelation_time = (
        2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=is_summed) - 1 + last_term
    )
    ess = draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
    return np.where(np.ptp(halves, axis=(1, 2)) == 0, draw_count, ess)
