"""Evaluate any sampler's draws: their ESS, and whether they match the reference."""

from pathlib import Path
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from experiments.benchmarks.suite import native
from experiments.benchmarks.suite.posterior import Estimates, Posterior

MANY_CHAINS = 16
REFERENCE_DRAWS = 12_000  # over all chains
REFERENCE_SEED = 1000  # no timed run has it
MAX_DENSE_SIZE = 50  # parameters, up to which the reference run has a dense metric
FALSE_ALARM_RATE = 1e-3


def flatten_draws(tree: dict) -> np.ndarray:
    """(chain, draw, entry), in the order of the names."""
    return np.concatenate([np.reshape(x, (*x.shape[:2], -1)) for x in jax.tree.leaves(tree)], axis=-1)


def map_draws(function: Any, draws: Any) -> Any:
    return jax.device_get(jax.jit(jax.vmap(jax.vmap(function)))(draws))


def compute_reported(posterior: Posterior, draws: dict) -> np.ndarray:
    if (report := posterior.report) is None:
        return flatten_draws(draws)
    with jax.enable_x64(True):
        float64_draws = jax.tree.map(lambda x: x.astype(np.float64), draws)
        return flatten_draws(map_draws(lambda p: report(p, posterior.data), float64_draws))


def _estimate_mcse(values: np.ndarray) -> np.ndarray:
    """From the spread of many chains' means, or from a few chains' autocorrelations."""
    if len(values) >= MANY_CHAINS:
        return values.mean(axis=1).std(axis=0, ddof=1) / np.sqrt(len(values))
    from numpyro.diagnostics import effective_sample_size

    return values.std(axis=(0, 1)) / np.sqrt(effective_sample_size(values))


def compute_estimates(values: np.ndarray) -> tuple[Estimates, float]:
    """Of draws shaped (chain, draw, entry), with the least ESS over the entries and their squares."""
    parts, min_ess = [], np.inf
    for start in range(0, values.shape[-1], 64):  # to bound the memory
        part = values[..., start : start + 64].astype(np.float64)
        mean = part.mean(axis=(0, 1))
        squares = (part - mean) ** 2
        sd, errors = np.sqrt(squares.mean(axis=(0, 1))), (_estimate_mcse(part), _estimate_mcse(squares))
        min_ess = np.min([min_ess, *(sd / errors[0]) ** 2, *(squares.std(axis=(0, 1)) / errors[1]) ** 2])
        parts.append((mean, sd, errors[0], errors[1] / (2 * sd)))
    return Estimates(*map(np.concatenate, zip(*parts, strict=True))), float(np.nan_to_num(min_ess))


def compute_z_scores(
    values: np.ndarray, reference: Estimates, estimates: Estimates | None = None
) -> np.ndarray:
    """How far each mean and standard deviation lies from the reference, in combined standard errors."""
    estimates = estimates or compute_estimates(values)[0]
    mcse_sd = reference.mcse_sd
    if mcse_sd is None:  # posteriordb's draws are as good as independent
        kurtosis = (((values - estimates.mean) / estimates.sd) ** 4).mean(axis=(0, 1))
        mcse_sd = reference.mcse_mean * np.sqrt(kurtosis - 1) / 2
    assert estimates.mcse_sd is not None
    z = np.r_[
        (estimates.mean - reference.mean) / np.hypot(estimates.mcse_mean, reference.mcse_mean),
        (estimates.sd - reference.sd) / np.hypot(estimates.mcse_sd, mcse_sd),
    ]
    if len(values) >= MANY_CHAINS:  # an error from chain means makes z Student's t; this is its normal score
        from scipy import stats

        z = stats.norm.isf(stats.t.sf(np.abs(z), len(values) - 1))
    return np.abs(z)


def compute_z_limit(count: int) -> float:
    return -NormalDist().inv_cdf(FALSE_ALARM_RATE / (2 * count))


def check_draws(posterior: Posterior, draws: dict, reference: Estimates) -> tuple[float, bool]:
    """The minimum ESS, and whether the draws match `reference`, with one false alarm in 1000 runs."""
    values = flatten_draws(draws := posterior.select(draws))
    estimates, ess = compute_estimates(values)
    z = (
        compute_z_scores(compute_reported(posterior, draws), reference)
        if posterior.report
        else compute_z_scores(values, reference, estimates)
    )
    return ess, bool(z.max() < compute_z_limit(100 * z.size))


def read_reference(path: Path) -> Estimates:
    return Estimates(*np.load(path))


def load_reference(posterior: Posterior, model: native.NativeModel, path: Path) -> Estimates:
    """The posterior's own, or that of a long run of Stan, which is stored at `path`."""
    if posterior.reference is not None:
        return posterior.reference
    if not path.exists():
        is_small = posterior.logdensity and sum(map(np.size, posterior.init.values())) <= MAX_DENSE_SIZE
        metric = "dense_e" if is_small else "diag_e"
        run = native.build_stan(model, REFERENCE_DRAWS // native.count_cores(), metric, is_reference=True)
        values = compute_reported(posterior, posterior.select(run(REFERENCE_SEED).get_position()))
        np.save(path, np.array(compute_estimates(values)[0]))
    return read_reference(path)
