"""The grid model against enumeration of its 811,801 states."""

from functools import cache

import numpy as np
import pytest

import jaxmcmc as jm
from experiments.grid import compare_to_exact, compute_exact_acceptance, compute_exact_probabilities
from jaxmcmc.models import grid
from jaxmcmc.testing import mean_is, within_error

MEAN_FROM_THE_CORNER = {1: -197.375, 10: -171.541, 50: -37.206, 100: 58.173}
MEAN_FROM_THE_CORNER |= {200: 146.112, 500: 176.613, 1000: 184.847}
EXACT = {"mean of x": 185.9260, "mean of y": 185.9260, "sd of x": 166.4295, "correlation": -0.839401}
EXACT |= {"P(x > 200)": 0.429951, "acceptance rate": 0.849995}
SIX_MEANS = [306.6575, 71.4479, 178.6611, 178.6611, 71.4479, 306.6575]

probabilities = cache(compute_exact_probabilities)


def test_the_transfer_matrix_agrees_with_enumeration():
    two, six = grid.exact_marginals(2), grid.exact_marginals(6)
    np.testing.assert_allclose(two.probabilities[0], probabilities().sum(axis=1), rtol=1e-10)
    assert (two.log_normalizer, six.log_normalizer) == pytest.approx((19.124198, 55.660644), abs=1e-6)
    np.testing.assert_allclose(six.mean, SIX_MEANS, atol=1e-4)
    assert compute_exact_acceptance(probabilities()) == pytest.approx(EXACT["acceptance rate"], abs=1e-6)


def test_moments_and_acceptance_rate_are_exact():
    result = grid.sample(num_chains=4096, num_warmup=3000, num_draws=200, thin=50, seed=0)
    rows = compare_to_exact(result, probabilities())
    assert {name: row["exact"] for name, row in rows.items()} == pytest.approx(EXACT, rel=2e-6)
    assert within_error([row["z"] for row in rows.values()], 0, 1)
    assert result.converged


@pytest.mark.parametrize(("radius", "matches"), [(20, True), (19, False)])
def test_transient_means_from_the_corner_are_exact(radius, matches):
    kernel = jm.LatticeWalk(radius, grid.LOW, grid.HIGH)
    result = grid.sample(kernel=kernel, num_chains=32768, num_warmup=0, num_draws=1000, seed=0)
    x = result.draws[:, np.array(list(MEAN_FROM_THE_CORNER)) - 1, 0]
    assert mean_is(x, list(MEAN_FROM_THE_CORNER.values())) == matches
    assert not result.converged


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_a_default_run_matches_the_exact_means(dimensions):
    result = grid.sample(dimensions, seed=0)
    assert result.converged
    assert result.draws.dtype == np.int32
    assert within_error(result.mean, grid.exact_marginals(dimensions).mean, result.mcse)


def test_a_short_run_in_six_dimensions_does_not_converge():
    assert not grid.sample(6, num_warmup=1000, num_draws=1000, seed=0).converged


def test_bad_input():
    with pytest.raises(ValueError, match="dimensions must be at least 1"):
        grid.sample(0)
    with pytest.raises(ValueError, match=r"init must have shape \(2,\)"):
        grid.sample(init=[0, 0, 0])
