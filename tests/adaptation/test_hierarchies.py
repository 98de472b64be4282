"""Default runs of hierarchical models as people write them, against quadrature or a non-centred run."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as jm
from jaxmcmc.adaptation.reparameterization import assembly, fit, skew
from jaxmcmc.testing import check_calibration, mean_is, within_error
from tests.adaptation import hierarchies
from tests.adaptation.hierarchies import MODELS, integrate_marginal
from tests.support import SHARED, has_diagnostic, needs_shared

# Gradients per effective draw, after warm-up.
MAX_COSTS = {
    **dict.fromkeys(["funnel_10", "funnel_100", "groups", "nested", "crossed"], 15),
    **dict.fromkeys(["series", "spline"], 20),
    **dict.fromkeys(["regression", "correlated", "autoregression", "ar_volatility", "student_t"], 50),
    **dict.fromkeys(["horseshoe", "horseshoe_non_centred"], 100),
    "laplace": 200,  # the kink limits the step size, even in the non-centred form
}
each_seed = pytest.mark.parametrize("seed", range(5))


def sample_model(model, seed, **options):
    return jm.sample(model.logdensity, model.init, data=model.data, seed=seed, **options)


def compute_cost(result):
    return result.stats["n_steps"].sum() / min(np.nanmin(ess) for ess in jax.tree.leaves(result.ess))


def matches_reference(model, result):
    """The chains' means of h and of its squared deviation are independent estimates."""
    draws = result.draws["h"].astype(float)
    if model.compute_marginal:
        mean, sd = integrate_marginal(model, draws)
        return mean_is(draws.mean(axis=1), mean) and mean_is(np.square(draws - mean).mean(axis=1), sd**2)
    other = sample_model(model._replace(logdensity=model.non_centred), 0, kernel=jm.HMC(reparameterize=False))
    deviations = [each - draws.mean(axis=(0, 1)) for each in (draws, other.draws["h"])]
    first, second = (np.concatenate([each, each**2], axis=-1).mean(axis=1) for each in deviations)
    error = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    return within_error(first.mean(axis=0), second.mean(axis=0), error)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if (name, seed) == ("student_t", 0) else pytest.mark.slow)
        for name in MAX_COSTS
        for seed in range(5)
    ],
)
def test_a_hierarchy_is_right_and_efficient(name, seed):
    model = MODELS[name]()
    result = sample_model(model, seed)
    assert result.converged, result.problems
    assert has_diagnostic(result, "reparameterized", severity="note")
    assert matches_reference(model, result)
    assert compute_cost(result) < MAX_COSTS[name]


@pytest.mark.slow
@needs_shared
@each_seed
@pytest.mark.parametrize("name", ["radon_centred", "mrp_centred", "local_level", "volatility"])
def test_an_everyday_centred_model_is_efficient(name, seed):
    specification = importlib.util.spec_from_file_location(name, SHARED / "everyday" / f"{name}.py")
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    result = jm.sample_numpyro(module.model, *module.load_arguments(), options={"seed": seed})
    assert result.converged, result.problems
    assert compute_cost(result) < 20


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [hierarchies.make_groups, hierarchies.make_series])
def test_ten_thousand_effects_are_right(make_model):
    model = make_model(10_000, 0.05)
    result = sample_model(model, 0, keep=lambda p: {"h": p["h"]})
    assert result.converged, result.problems
    assert matches_reference(model, result)


DISABLED_PARTS = {
    "basis": (assembly, "build_basis", lambda factors, total, _: (np.eye(len(total)), [])),
    "skew": (fit, "fit_skew", lambda quantiles: skew.IDENTITY_SKEW),
    "scale map": (fit, "find_scales", lambda *_: None),
    "layer": (fit, "_fit_remainder", lambda best, *_: best),
}


@pytest.mark.slow
@pytest.mark.parametrize("part", DISABLED_PARTS)
@pytest.mark.parametrize("name", ["groups", "spline", "correlated", "horseshoe", "student_t"])
def test_a_map_without_one_part_is_right_or_fails(name, part, monkeypatch):
    monkeypatch.setattr(*DISABLED_PARTS[part])
    model = MODELS[name]()
    result = sample_model(model, 0, kernel=jm.HMC(max_gradient_count=64))
    assert not result.converged or matches_reference(model, result)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_small_random_model_that_is_no_hierarchy_is_right_or_fails(seed):
    """x[0] is standard normal, and the others are Gaussian given it, with nonlinear means and sds."""

    def compute_conditional(first, weights):
        features = jnp.stack([first, jnp.exp(first / 2), jnp.exp(-first), first**2])
        return features @ weights[:4], jnp.exp(weights[4] * first / 2 + weights[5])

    def logdensity(x, weights):
        return norm.logpdf(x[0]) + norm.logpdf(x[1:], *compute_conditional(x[0], weights)).sum()

    generator = np.random.default_rng(seed)
    weights = generator.normal(size=(6, 5)) * (generator.uniform(size=(6, 1)) < 0.5)
    result = jm.sample(logdensity, np.zeros(6), data=weights, seed=seed, num_warmup=300, num_draws=500)
    first = result.draws[..., 0].astype(float)
    assert not result.converged or mean_is(np.c_[first.mean(axis=1), np.square(first).mean(axis=1)], [0, 1])


@pytest.mark.slow
def test_a_centred_hierarchy_is_calibrated():
    def logdensity(p, y):
        prior = norm.logpdf(p["mu"]) + norm.logpdf(p["tau"]) + norm.logpdf(p["u"], p["mu"], p["tau"]).sum()
        return prior + norm.logpdf(y, p["u"]).sum()

    def simulate(key):
        mu, tau, *noise = jax.random.normal(key, (18,))
        effects = mu + jnp.abs(tau) * jnp.array(noise[:8])
        return {"mu": mu, "tau": jnp.abs(tau), "u": effects}, effects + jnp.array(noise[8:])

    init, constraints = {"mu": 0.0, "tau": 1.0, "u": np.zeros(8)}, {"tau": jm.constraints.positive}
    calibration = check_calibration(
        jm.Sampler(logdensity, init, data=np.zeros(8), constraints=constraints), simulate, 400
    )
    assert calibration, calibration.evidence


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_model",
    [
        lambda seed: hierarchies.make_groups(600, 0.05, seed),
        lambda seed: hierarchies.make_horseshoe(True, seed=seed),
    ],
    ids=["a sparse scale map", "a layer"],
)
def test_new_data_compile_nothing_and_batches_are_right(make_model, compilations):
    models = [make_model(seed) for seed in range(2)]
    sampler = jm.Sampler(
        models[0].logdensity, models[0].init, data=models[0].data, num_warmup=200, num_draws=100
    )
    sampler.sample(models[0].data, seed=0)
    compilations.clear()
    assert has_diagnostic(sampler.sample(models[1].data, seed=1), "reparameterized", severity="note")
    assert not compilations
    results = sampler.sample_batch(
        jax.tree.map(lambda *leaves: np.stack(leaves), *(m.data for m in models)), seed=0
    )
    assert all(map(matches_reference, models, results, strict=True))
