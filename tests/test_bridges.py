import os
import subprocess
import sys
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import mean_is, within_error

if TYPE_CHECKING:
    from jax import Array

COUNTS = np.array([[3, 0, 2, 5], [9, 7, 12, 8], [1, 1, 0, 2]])  # (group, repeat)
MASK = np.array([[1, 1, 1, 0], [1, 1, 1, 1], [0, 1, 1, 0]], bool)


def get_rate_posterior(mask):
    """Under a Gamma(2, 1) prior."""
    return stats.gamma(2 + (COUNTS * mask).sum(axis=1), scale=1 / (1 + mask.sum(axis=1)))


def counts_model(counts, mask=None, prior_shape=2.0):
    with numpyro.plate("group", 3, dim=-2):
        rate = numpyro.sample("rate", dist.Gamma(prior_shape, 1))
        numpyro.deterministic("wait", 1 / rate)
        with numpyro.plate("repeat", 4, dim=-1), numpyro.handlers.mask(mask=True if mask is None else mask):
            numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def check_groups(result, rates):
    data = result.to_arviz()
    assert data.log_likelihood["counts"].dims[2:] == data.observed_data["counts"].dims == ("group", "repeat")
    np.testing.assert_array_equal(data.observed_data["counts"], COUNTS)
    np.testing.assert_allclose(data.log_likelihood["counts"], stats.poisson.logpmf(COUNTS, rates), atol=1e-4)
    residuals = (data.posterior_predictive["counts"].values - rates) / np.sqrt(rates)
    assert mean_is(residuals.reshape(-1, 12), 0)
    assert mean_is(residuals.reshape(-1, 12) ** 2, 1)
    return data


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_a_numpyro_model_keeps_its_sites_and_plates_and_can_be_compared():
    import arviz as az

    result = jm.sample_numpyro(counts_model, COUNTS, options={"seed": 0})
    assert result.converged
    assert within_error(
        result.mean["rate"][:, 0], get_rate_posterior(COUNTS >= 0).mean(), result.mcse["rate"][:, 0]
    )
    np.testing.assert_allclose(result.draws["wait"], 1 / result.draws["rate"], rtol=1e-5)
    data = check_groups(result, result.draws["rate"])
    assert data.posterior["rate"].dims[2] == data.posterior["wait"].dims[2] == "group"

    misspecified = jm.sample_numpyro(counts_model, counts=COUNTS, prior_shape=40.0, options={"seed": 0})
    assert az.compare({"misspecified": misspecified.to_arviz(), "correct": data}).index[0] == "correct"
    assert not hasattr(result.to_arviz(posterior_predictive=False), "posterior_predictive")


@pytest.mark.slow
def test_mask_excludes_observations():
    result = jm.sample_numpyro(counts_model, COUNTS, MASK, options={"seed": 0, "keep": jm.Moments()})
    mean, error = result.mean["rate"][:, 0], result.mcse["rate"][:, 0]
    assert within_error(mean, get_rate_posterior(MASK).mean(), error)
    assert not within_error(mean, get_rate_posterior(COUNTS >= 0).mean(), error)


@pytest.mark.slow
def test_a_support_may_depend_on_another_site_and_a_factor_is_not_an_observation():
    def model():
        upper = numpyro.sample("upper", dist.Uniform(0, 1))
        numpyro.factor("tilt", jnp.log(upper))  # so upper is Beta(2, 1)
        numpyro.sample("below", dist.Uniform(0, upper))
        numpyro.sample("shares", dist.Dirichlet(np.array([1.0, 2.0, 3.0])))
        numpyro.sample("pair", dist.MultivariateNormal(np.zeros(2), np.eye(2)), obs=np.ones((5, 2)))

    result = jm.sample_numpyro(model, options={"seed": 0, "init": {"upper": 0.5}})
    assert result.converged
    for name, exact in {"upper": 2 / 3, "below": 1 / 3, "shares": np.array([1, 2, 3]) / 6}.items():
        assert within_error(result.mean[name], exact, result.mcse[name])
    data = result.to_arviz()
    assert list(data.log_likelihood.data_vars) == ["pair"]
    assert data.posterior_predictive["pair"].shape[2:] == (5, 2)


@pytest.mark.slow
def test_sites_inside_a_scan():
    from numpyro.contrib.control_flow import scan

    def walk_model(y):
        def step(level, y):
            level = numpyro.sample("level", dist.Normal(level))
            return level, numpyro.sample("y", dist.Normal(level), obs=y)

        scan(step, 0.0, y)

    result = jm.sample_numpyro(walk_model, np.array([1.0, 3.0]), options={"seed": 0})
    assert within_error(result.mean["level"], [1, 2], result.mcse["level"])
    np.testing.assert_array_equal(result.to_arviz().observed_data["y"], [1, 3])


def mixture():
    z = numpyro.sample("z", dist.Bernoulli(0.7))
    numpyro.sample("x", dist.Normal(2 * z - 1))


def test_a_discrete_site_is_sampled_by_gibbs():
    kernel = jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": jm.HMC()})
    result = jm.sample_numpyro(mixture, options={"seed": 0, "kernel": kernel})
    for name, exact in {"z": 0.7, "x": 0.4}.items():
        assert within_error(result.mean[name], exact, result.mcse[name])


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=5):
        numpyro.sample("x", dist.Normal())


def normal_mean(heights):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=heights)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (subsampled, (), None, "plate 'rows' subsamples"),
        (lambda: None, (), None, "latent site"),
        (normal_mean, (np.array([1, np.nan]),), None, r"y\[1\] is NaN"),
        (counts_model, (COUNTS,), {"data": 1}, "options takes .* 'data'"),
        (counts_model, (COUNTS,), {"init": {"rat": 1.0}}, r"init must be .* \['rate'\]"),
        (counts_model, (COUNTS,), {"init": {"rate": -1.0}}, "support, but rate"),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_a_numpyro_model_that_cannot_be_sampled_raises_a_specific_error(model, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.sample_numpyro(model, *args, options=options)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_a_pymc_model_keeps_its_names_and_coordinates():
    import arviz as az

    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"group": ["a", "b", "c"], "repeat": range(4)}) as model:
        rate = pm.Gamma("rate", 2, 1, dims="group")
        pm.Deterministic("wait", 1 / rate, dims="group")
        counts = pm.Data("data", COUNTS, dims=("group", "repeat"))
        pm.Poisson("counts", rate[:, None], observed=counts, dims=("group", "repeat"))
        result = jm.sample_pymc(seed=0)
    assert result.converged
    assert result.draws.keys() == {"rate", "wait"}
    assert within_error(result.mean["rate"], get_rate_posterior(COUNTS >= 0).mean(), result.mcse["rate"])
    assert "wait[b]" in result.summary().index

    pm.set_data({"data": COUNTS + 5}, model=model)  # the result must keep the data that it was fitted to
    assert np.isfinite(
        az.loo(check_groups(result, result.draws["rate"][..., None]), pointwise=True).pareto_k
    ).all()


def test_loading_pymc_changes_no_global_setting():
    pytest.importorskip("pymc")
    script = """
import os, jax, jaxmcmc as jm
before = os.environ.get("XLA_FLAGS")
try:
    jm.sample_pymc(None)
except TypeError:
    print(jax.config.jax_enable_x64, os.environ.get("XLA_FLAGS") == before)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert process.stdout.split() == ["False", "True"], process.stderr


def test_annotations_may_name_what_only_a_type_checker_imports():
    def logdensity(mu: Array, y: Array) -> Array:
        return -(mu**2 + (y - mu) ** 2) / 2

    def model(y: Array):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    options = {"kernel": jm.RandomWalk(1.5), "num_chains": 256, "num_warmup": 100, "num_draws": 50, "seed": 0}
    plain = jm.sample(logdensity, 0.0, data=2.0, **options)
    bridged = jm.sample_numpyro(model, y=2.0, options=options)
    assert within_error(plain.mean, 1.0, plain.mcse)
    assert within_error(bridged.mean["mu"], 1.0, bridged.mcse["mu"])
