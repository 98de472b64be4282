"""`Sampler.sample_batch`, and simulation-based calibration on top of it."""

import _thread
import signal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm

import jaxmcmc as jm
from experiments.benchmarks.batches import simulate_hierarchies
from jaxmcmc import datasets
from jaxmcmc.testing import check_calibration, within_error
from tests.support import assert_same, has_diagnostic

ROW_COUNT = 5


def normal_logdensity(mu, data):
    return norm.logpdf(mu).sum() + norm.logpdf(data["y"], mu, data["sd"]).sum()


@pytest.fixture(scope="module")
def sampler():
    data = {"y": np.zeros((ROW_COUNT, 2)), "sd": 1.0}
    return jm.Sampler(normal_logdensity, np.zeros(2), data=data, target_ess=500)


def draw_datasets(count):
    generator = np.random.default_rng(0)
    return {"y": generator.normal(size=(count, ROW_COUNT, 2)), "sd": np.geomspace(0.01, 10, count)}


def test_each_fit_matches_its_exact_posterior(sampler):
    data = draw_datasets(8)
    results = sampler.sample_batch(data, seed=0)
    assert all(result.converged for result in results)
    exact = data["y"].sum(axis=1) / (ROW_COUNT + data["sd"][:, None] ** 2)
    means, errors = (np.array([getattr(result, name) for result in results]) for name in ("mean", "mcse"))
    assert within_error(means, exact, errors)
    assert not within_error(means[::-1], exact, errors[::-1])


def test_a_fit_depends_only_on_the_seed_its_index_and_its_data(sampler, compilations):
    data = jax.tree.map(lambda leaf: leaf[[3, 3, 4]], draw_datasets(8))
    first = sampler.sample_batch(data, seed=1)
    compilations.clear()
    second = sampler.sample_batch(jax.tree.map(lambda leaf: leaf[:2], data), seed=1)
    assert not compilations
    assert_same(first[1].draws, second[1].draws)
    assert not np.array_equal(first[0].draws, first[1].draws)


def test_nan_in_one_data_set_fails_only_its_fit(sampler):
    data = draw_datasets(3)
    data["y"][0, 2, 1] = np.nan
    with pytest.warns(jm.SamplingWarning, match=r"1 of 3 fits.*Data set 0.*y\[2, 1\] is NaN") as caught:
        results = sampler.sample_batch(data, seed=0)
    assert [warning.filename for warning in caught] == [__file__]
    assert [result.converged for result in results] == [False, True, True]
    assert has_diagnostic(results[0], "invalid_data")
    assert np.isnan(np.stack([result.mean for result in results])).all(axis=1).tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sd": np.ones(4)}, r"y has 3 and .*sd has 4"),
        ({"sd": 1.0}, "sd is a single number"),
        ({"y": np.zeros((3, 4, 2))}, r"y has shape \(4, 2\)"),
        ({"z": np.zeros(3)}, "z is unexpected"),
    ],
)
def test_datasets_of_the_wrong_shape_are_refused_by_leaf(sampler, changes, message):
    with pytest.raises(ValueError, match=message):
        sampler.sample_batch(draw_datasets(3) | changes)


def test_an_interrupt_keeps_the_finished_fits(sampler, monkeypatch):
    def interrupt_at_second_fit(fit, *rest, run_fits=datasets.run_fits):
        def fit_or_interrupt(index):
            if index == 1:
                _thread.interrupt_main()
            return fit(index)

        return run_fits(fit_or_interrupt, *rest)

    monkeypatch.setattr(datasets, "run_fits", interrupt_at_second_fit)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(jm.Interrupted) as caught:
        sampler.sample_batch(draw_datasets(500), seed=0)
    signal.signal(signal.SIGINT, previous)
    assert caught.value.results[0].converged
    assert caught.value.results[-1] is None


@pytest.mark.slow
def test_a_numpyro_model_with_one_invalid_data_set():
    def model(exposure, counts):
        numpyro.sample(
            "counts", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1)) * exposure), obs=counts
        )

    sampler = jm.Sampler.from_numpyro(model, np.ones(3), np.ones(3, int), options={"target_ess": 500})
    with pytest.warns(jm.SamplingWarning, match="support"):
        valid, invalid = sampler.sample_batch({"counts": np.array([[4, 5, 9], [1, -1, 0]])}, seed=0)
    assert within_error(valid.mean["rate"], 20 / 4, valid.mcse["rate"])
    assert has_diagnostic(invalid, "invalid_data")


def simulate_normal(key, noise_sd=1.0, assumed_sd=1.0):
    mu, *noise = jax.random.normal(key, (1 + ROW_COUNT, 2))
    return mu, {"y": mu + noise_sd * jnp.array(noise), "sd": assumed_sd}


@pytest.mark.parametrize("noise_sd", [1.0, 3.0])
def test_calibration_passes_only_for_the_simulated_model(sampler, noise_sd):
    check = check_calibration(sampler, lambda key: simulate_normal(key, noise_sd), 30)
    assert bool(check) == (noise_sd == 1), check
    assert noise_sd == 1 or "too narrow" in check.evidence


@pytest.mark.slow
def test_only_a_quantity_of_the_data_detects_a_posterior_that_ignores_them(sampler):
    def simulate(key):
        return simulate_normal(key, assumed_sd=1e3)

    assert check_calibration(sampler, simulate, 100)
    assert not check_calibration(sampler, simulate, 100, quantities=lambda mu, d: ((d["y"] - mu) ** 2).sum())


@pytest.mark.slow
def test_small_centred_hierarchies_converge_though_search_chains_enter_their_necks():
    posterior, data = simulate_hierarchies(40)
    options = {"data": posterior.data, "constraints": posterior.constraints, "target_ess": 1000}
    results = jm.Sampler(posterior.logdensity, posterior.init, **options).sample_batch(data, seed=0)
    assert all(result.converged for result in results)
