"""`init=result`."""

from functools import partial

import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as jm
from jaxmcmc.models import grid, ising
from jaxmcmc.testing import within_error
from tests.support import has_diagnostic, has_moments, standard_normal

SDS = np.geomspace(0.01, 100, 6)


def logdensity(x, means):
    return standard_normal((x - means) / SDS)


@pytest.fixture(scope="module")
def first():
    return jm.sample(logdensity, np.zeros(6), data=30 * SDS, seed=0)


def count_warmup_gradients(result):
    return result.gradient_count - result.stats["n_steps"].sum()


def test_slightly_changed_data_need_a_third_of_the_warmup(first):
    result = jm.sample(logdensity, first, data=30.1 * SDS, seed=1)
    assert result.converged
    assert has_moments(result, 30.1 * SDS, SDS)
    assert count_warmup_gradients(result) < count_warmup_gradients(first) / 3


def test_very_different_data_still_give_their_posterior(first):
    result = jm.sample(logdensity, first, data=-500 * SDS, seed=1)
    assert result.converged
    assert has_moments(result, -500 * SDS, SDS)


def test_without_warmup_the_adapted_parameters_are_kept(first):
    result = jm.sample(logdensity, first, data=30 * SDS, num_warmup=0, num_draws=64, seed=1)
    assert result.converged
    assert result.adapted_params[""].step_size == first.adapted_params[""].step_size


def test_a_result_of_other_shapes_is_refused_by_leaf(first):
    with pytest.raises(ValueError, match=r"init of shape \(6,\)"):
        jm.sample(lambda x: standard_normal(x - np.zeros(4)), first)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kernel": jm.RandomWalk()}, {"num_chains": 200}, {"dtype": "float64"}])
def test_other_options_than_the_first_run(first, options):
    result = jm.sample(logdensity, first, data=30 * SDS, seed=1, **options)
    assert result.converged
    assert has_moments(result, 30 * SDS, SDS)


@pytest.mark.slow
def test_a_loaded_run_passes_on_its_reparameterization(tmp_path):
    def funnel(p):
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, np.e ** (p["v"] / 2)).sum()

    init = {"v": 0.0, "x": np.zeros(9)}
    cold = jm.sample(funnel, init, keep=lambda p: p["v"], seed=0, checkpoint=tmp_path)
    result = jm.sample(funnel, jm.load(tmp_path), seed=1)
    assert result.converged
    assert result.num_warmup < cold.num_warmup / 3
    assert has_diagnostic(result, "reparameterized", "v", "note")
    assert within_error(result.mean["v"], 0, result.mcse["v"])


@pytest.mark.slow
@pytest.mark.parametrize("sample", [grid.sample, partial(ising.sample, ising.lattice(4, 4))])
def test_the_built_in_models_start_from_a_result(sample):
    sizes = {"num_warmup": 0, "num_draws": 3, "seed": 0}
    first = sample(num_chains=8, **sizes)
    expected = sample(init=jm.PerChain(first.draws[:, -1]), **sizes)
    np.testing.assert_array_equal(sample(init=first, **sizes).draws, expected.draws)
