"""Errors and sample sizes against autoregressive chains, whose exact values are known."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from jaxmcmc.diagnostics.autocorrelation import compute_mcse
from jaxmcmc.diagnostics.estimates import compute_batches, compute_estimates
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.testing import ALPHA, mean_is


def simulate_autoregression(correlation, num_draws, num_entries, num_chains):
    draws = np.random.default_rng(0).normal(size=(num_draws, num_entries, num_chains))
    for t in range(1, num_draws):
        draws[t] = correlation * draws[t - 1] + np.sqrt(1 - correlation**2) * draws[t]
    return draws


def compute_exact_ess(correlation, num_draws, num_chains):
    lags = np.arange(1, num_draws)
    return num_chains * num_draws / (1 + 2 * np.sum((1 - lags / num_draws) * correlation**lags))


def test_many_short_chains_get_their_true_ess():
    exact = compute_exact_ess(0.9, 8, 1024)  # ArviZ reports 32,058 here
    ess = compute_estimates(compute_batches(simulate_autoregression(0.9, 8, 1, 1024))).ess[0]
    assert round(exact) == 1324
    low, high = stats.chi2.interval(1 - ALPHA, 1023)
    assert low < 1023 * exact / ess < high


@pytest.mark.parametrize(
    ("num_draws", "num_chains"), [(1, 600), (8, 64), (100, 32), (2000, 64), (20_000, 4), (50_000, 1)]
)
@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.9])
def test_the_standard_error_covers_the_truth(correlation, num_draws, num_chains):
    estimates = compute_estimates(
        compute_batches(simulate_autoregression(correlation, num_draws, 100, num_chains))
    )
    assert mean_is((estimates.mean / estimates.mcse) ** 2, 1)
    assert np.median(estimates.ess) == pytest.approx(
        compute_exact_ess(correlation, num_draws, num_chains), rel=0.15
    )


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_the_ess_does_not_depend_on_units(factor):
    draws = simulate_autoregression(0.5, 1000, 1, 4)
    assert compute_estimates(compute_batches(factor * draws)).ess == pytest.approx(
        compute_estimates(compute_batches(draws)).ess
    )


def test_a_constant_has_no_error():
    estimates = compute_estimates(compute_batches(np.full((100, 1, 4), 0.1)))
    assert (estimates.mean, estimates.sd, estimates.mcse, estimates.ess) == (pytest.approx(0.1), 0, 0, 400)


@pytest.mark.parametrize("case", range(10))
def test_running_moments_do_not_depend_on_how_draws_arrive(case, monkeypatch):
    monkeypatch.setattr("jaxmcmc.diagnostics.moments.CACHED_CELLS", 5)  # uneven slabs
    rng = np.random.default_rng(case)
    draws = 10 ** rng.uniform(0, 8) + rng.gamma(2, size=(200, 3, 5))
    moments = RunningMoments.create(3, 5, power_count=4)
    for piece in np.split(draws, np.sort(rng.choice(np.arange(1, 200), 6, replace=False))):
        for chains in slice(0, 2), slice(2, 5):
            part = piece[..., chains]
            moments.add_draws(
                chains, len(part), part[0], np.stack([((part - part[0]) ** k).sum(0) for k in range(1, 5)])
            )
        moments.end_batch()
    squares = (draws - draws.mean(axis=(0, 2), keepdims=True)) ** 2
    np.testing.assert_allclose(
        moments.compute_batches().compute_chain_means(), draws.mean(axis=0), rtol=1e-13
    )
    np.testing.assert_allclose(moments.compute_variance(), draws.var(axis=(0, 2), ddof=1), rtol=1e-6)
    np.testing.assert_allclose(
        moments.compute_square_batches().compute_chain_means(), squares.mean(axis=0), rtol=1e-6
    )
    np.testing.assert_allclose(moments.compute_square_batches().variance, squares.var(axis=(0, 2)), rtol=1e-6)


@pytest.mark.parametrize("correlation", [-0.9, 0, 0.6, 0.999])
def test_the_mcse_equals_that_of_arviz(correlation):
    for num_draws, num_chains in (4, 3), (16, 1), (17, 4), (18, 2), (23, 64), (1001, 9):
        draws = simulate_autoregression(correlation, num_draws, 30, num_chains).transpose(1, 2, 0)
        draws[0] = 1
        assert compute_mcse(draws) == pytest.approx(array_stats.mcse(draws, method="mean"), rel=1e-9)
