"""The bridges use their libraries' densities, validate observations, and return self-contained results."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.example_libraries import stax
from numpyro.contrib.control_flow import scan
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import within_error
from tests.support import assert_same, slow_except

X = np.linspace(-1, 1, 20)
GROUPS = np.arange(1, 9)


@pytest.fixture
def pm():
    return pytest.importorskip("pymc")


def has_mean(result, name, expected):
    return result.converged and within_error(result.mean[name], expected, result.mcse[name])


def observe(make_distribution, y, mask=True):
    def model():
        rate = numpyro.sample("rate", dist.Beta(2, 2))
        with numpyro.plate("row", len(y)), numpyro.handlers.mask(mask=mask):
            numpyro.sample("y", make_distribution(rate), obs=y)

    return model


def scanned_counts():
    rate = numpyro.sample("rate", dist.Exponential(1))
    scan(lambda _, y: (None, numpyro.sample("y", dist.Poisson(rate), obs=y)), None, np.array([1, 0, -1]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (observe(dist.Bernoulli, np.array([1, 2, 0])), r"'y'.* y\[1\] is 2 "),
        (observe(dist.Exponential, np.array([1, 2, -1.0])), r"y\[2\] is -1.0"),
        (observe(dist.Poisson, np.array([-1, 2, -1]), np.arange(3) > 0), r"y\[2\] is -1 \(1 of 3"),
        (observe(lambda p: dist.Binomial(np.array([3, 1]), p), np.array([2, 2])), r"y\[1\] is 2"),
        (observe(lambda p: dist.Dirichlet(p * np.ones(2)), np.array([[0.5, 0.5], [1, 1]])), r"y\[1\] is \[1"),
        (scanned_counts, r"y\[2\] is -1"),
        (observe(lambda b: dist.Normal(b * X), 2 * X[:, None]), r"'y'.* \(20, 1\).* \(20, 20\)"),
        (observe(dist.Normal, X[:, None]), r"'y'.* \(20, 1\).* \(20, 20\)"),
        (observe(lambda b: dist.Normal(b * X[:, None]), X), r"'y'.* \(20,\).* \(20, 20\)"),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_numpyro_invalid_observation_is_reported_by_site(model, message):
    with pytest.raises(ValueError, match=message):
        jm.sample_numpyro(model)


@pytest.mark.slow
def test_numpyro_index_out_of_bounds():
    def model():
        effects = numpyro.sample("effects", dist.Normal().expand([8]))
        numpyro.sample("y", dist.Normal(effects[GROUPS]), obs=np.ones(8))

    with pytest.raises(IndexError, match=r"index 8 .* length 8"):
        jm.sample_numpyro(model)


@pytest.mark.slow
def test_numpyro_parameters_modules_and_keys_are_fixed():
    def model():
        network = numpyro.module("network", stax.Dense(1), (1, 2))
        offset = numpyro.param("offset", lambda key: jax.random.normal(key))
        noise = jax.random.normal(numpyro.prng_key(), dtype=np.float32)
        centre = numpyro.deterministic("centre", network(np.ones(2))[0] + offset)
        numpyro.sample("x", dist.Normal(centre + noise))

    result = jm.sample_numpyro(model, options={"seed": 0, "init": {"x": 1.0}})
    assert np.ptp(result.draws["centre"]) == 0
    assert has_mean(result, "x", result.mean["centre"] + jax.random.normal(jax.random.key(0)))


@pytest.mark.slow
def test_numpyro_init_beside_a_poisson_latent_site():
    def model():
        numpyro.sample("count", dist.Poisson(numpyro.sample("rate", dist.Gamma(4, 2))))

    kernel = jm.Gibbs({"count": jm.Enumerate(range(30)), "rate": jm.HMC()})
    result = jm.sample_numpyro(
        model, options={"seed": 0, "kernel": kernel, "init": {"rate": 1.5, "count": 2}}
    )
    assert has_mean(result, "rate", 2)
    assert has_mean(result, "count", 2)


@pytest.mark.slow
def test_numpyro_log_density_is_that_of_initialize_model():
    def model():
        top = numpyro.sample("top", dist.Uniform(1, 3))
        numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
        with numpyro.plate("row", 2), numpyro.handlers.scale(scale=2.0):
            numpyro.sample("shares", dist.Dirichlet(top * np.ones(3)))
            numpyro.sample("pair", dist.Uniform(0, top).expand([3]).to_event(1))
        scan(lambda _, __: (None, numpyro.sample("step", dist.Dirichlet(np.ones(3)))), None, None, length=2)

    sizes = {"num_chains": 4, "num_warmup": 20, "num_draws": 4, "kernel": jm.RandomWalk(0.2)}
    with pytest.warns(jm.SamplingWarning):
        result = jm.sample_numpyro(model, options={"seed": 0, **sizes})
    draw = {name: draws[0, -1] for name, draws in result.draws.items()}
    util = numpyro.infer.util
    potential = util.initialize_model(jax.random.key(0), model).potential_fn
    expected = jax.jit(lambda draw: -potential(util.unconstrain_fn(model, (), {}, draw)))(draw)
    assert result.stats["lp"][0, -1] == pytest.approx(float(expected), abs=1e-3)


def test_numpyro_groups_omit_masked_rows_and_survive_mutation_and_pickling():
    y, mask = np.linspace(0, 2, 12), np.arange(12) % 3 > 0
    y[~mask], used = np.nan, y[mask]

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", 12):
            numpyro.deterministic("table", mu * np.ones((12, 12)))
            numpyro.sample("y", dist.Normal(mu).mask(mask), obs=y)

    result = jm.sample_numpyro(model, options={"seed": 0})
    assert has_mean(result, "mu", used.sum() / 9)
    y += 10
    mask[:] = True
    data, copy = result.to_arviz(), pickle.loads(pickle.dumps(result)).to_arviz()
    assert data.posterior["table"].dims[2:] == ("row", "table_dim_1")
    assert list(data.log_likelihood["y_row"]) == [1, 2, 4, 5, 7, 8, 10, 11]
    expected = stats.norm.logpdf(used, result.draws["mu"][..., None])
    np.testing.assert_allclose(data.log_likelihood["y"], expected, atol=1e-4)
    np.testing.assert_array_equal(data.observed_data["y"], used)
    for group in "log_likelihood", "posterior_predictive", "observed_data":
        assert data[group]["y"].shape[-1] == 8
        assert_same(copy[group]["y"].values, data[group]["y"].values)


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
def test_pymc_parameter_checks_truncate_the_posterior(pm, seed):
    with pm.Model():
        pm.Poisson("y", mu=pm.Normal("mu", 1, 1), observed=[0, 0, 0])
        result = jm.sample_pymc(seed=seed)
    assert has_mean(result, "mu", stats.truncnorm(2, np.inf, loc=-2).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("add_observations", "message"),
    [
        (lambda pm, p: pm.Bernoulli("y", p[0], observed=[1, 2, 0]), r"'y'.* y\[1\] is 2"),
        (lambda pm, p: pm.Exponential("y", p[0], observed=[1, 2, -1]), r"y\[2\] is -1"),
        (lambda pm, p: pm.Poisson("y", p[0], observed=[-1, 2]), r"y\[0\] is -1"),
        (lambda pm, p: pm.Normal("y", p[0] * X, observed=X[:, None]), r"\(20, 1\)"),
        (lambda pm, p: pm.Normal("y", p[GROUPS], observed=np.ones(8)), r"index 8 .* (length|size) 8"),
        (lambda pm, p: pm.Normal("y", p[pm.Data("i", GROUPS)], observed=np.ones(8)), r"index 8 .* 8"),
    ],
)
def test_pymc_invalid_observation_or_index_is_reported(pm, add_observations, message):
    with pm.Model() as model:
        add_observations(pm, pm.Beta("p", 2, 2, shape=8))
    with pytest.raises((ValueError, IndexError), match=message):
        jm.sample_pymc(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_pymc_multivariate_imputed_and_constant_terms(pm):
    with pm.Model():
        mu = pm.Normal("mu", shape=2)
        pm.MvNormal("pairs", mu, np.eye(2), observed=np.ones((3, 2)))
        pm.Normal("y", mu[0], observed=np.array([1, np.nan]))
        pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), observed=np.arange(4.0))
        result = jm.sample_pymc(seed=0)
    assert has_mean(result, "mu", [4 / 5, 3 / 4])


@pytest.mark.slow
def test_pymc_initval_coordinates_mutation_and_pickling(pm, tmp_path):
    coords = {
        "day": pd.date_range("2024-01-01", periods=2, tz="UTC"),
        "bin": pd.cut([1, 3], [0, 2, 4]).categories,
        "cell": pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
    }
    x, y = np.array([1.0, 2.0]), np.array([1.0, 3.0])
    with pm.Model(coords=coords):
        slope = pm.Normal("slope", initval=[0.5, 0.5], dims="day")
        pm.Normal("by_bin", dims="bin")
        pm.Gamma("by_cell", 3, 1, initval=[1, 2], dims="cell")
        pm.Normal("y", slope * x, observed=y, dims="cell")
        result = jm.sample_pymc(seed=0)
    assert has_mean(result, "slope", x * y / (1 + x**2))
    assert has_mean(result, "by_cell", 3)
    rows = list(result.summary().index)
    assert {"by_bin[(0, 2]]", "by_cell[a, 1]"} <= set(rows)
    assert any(row.startswith("slope[2024-01-02") for row in rows)
    assert "by_cell[b, 2]" in result.report(tmp_path).read_text(encoding="utf-8")

    expected = stats.norm.logpdf(y, result.draws["slope"] * x)
    x += 10
    y += 10
    data = pickle.loads(pickle.dumps(result)).to_arviz()
    np.testing.assert_allclose(data.log_likelihood["y"], expected)
    np.testing.assert_array_equal(data.observed_data["y"], [1, 3])
    assert data.posterior_predictive["y"].dims[2] == "cell"
