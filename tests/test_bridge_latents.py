"""Discrete latent variables and angles through the bridges, against exact answers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import jaxmcmc as jm
from jaxmcmc.bridges.summation import MarkovSummation
from jaxmcmc.kernels.enumeration import IntegerWindows
from jaxmcmc.testing import counts_follow, mean_is, within_error
from tests.support import SHARED, needs_shared, slow_except

slow = pytest.mark.slow
MARKED = {"enumerate": "parallel"}


def has_means(result, **means):
    assert result.converged, result.problems
    return all(within_error(result.mean[name], exact, result.mcse[name]) for name, exact in means.items())


def has_evidence(result, exact):
    evidence = result.estimate_log_evidence(seed=0)
    assert not evidence.problems
    return within_error(evidence.value, exact, evidence.mcse)


def normalize_weights(log_weights):
    return special.softmax(log_weights), special.logsumexp(log_weights)


def is_summed(result):
    return not any(name.startswith("acceptance_rate_") for name in result.stats)


def sample_in(library, numpyro_model, build_pymc_model, *args, **options):
    if library == "numpyro":
        return jm.sample_numpyro(numpyro_model, *args, seed=0, **options)
    pm = pytest.importorskip("pymc")
    with pm.Model():
        build_pymc_model(pm, *args)
        return jm.sample_pymc(seed=0, **options)


LIBRARIES = slow_except(["numpyro", "pymc"], "numpyro")
SLOW_LIBRARIES = slow_except(["numpyro", "pymc"])
SCALES = np.array([1.0, 0.7])
MIXED = np.random.default_rng(0).normal(np.repeat([0, 2.5], [25, 15]), np.repeat(SCALES, [25, 15]))


def mixture(y):
    share, shift = numpyro.sample("share", dist.Beta(2, 2)), numpyro.sample("shift", dist.Normal(3, 1))
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Categorical(jnp.stack([1 - share, share])))
        numpyro.sample("y", dist.Normal(z * shift, jnp.asarray(SCALES)[z]), obs=y)


def build_mixture(pm, y, row_count=None):
    share, shift = pm.Beta("share", 2, 2), pm.Normal("shift", 3, 1)
    z = pm.Categorical("z", pm.math.stack([1 - share, share]), shape=row_count or len(y))
    pm.Normal("y", z * shift, pm.math.stack(list(SCALES))[z], observed=y)


def integrate_mixture(y):
    """The posterior means and the log evidence, by the midpoint rule."""
    share, shift = (np.arange(200)[:, None] + 0.5) / 200, np.linspace(-3, 9, 401)
    first = (1 - share[..., None]) * stats.norm.pdf(y, 0, SCALES[0])
    second = share[..., None] * stats.norm.pdf(y, shift[:, None], SCALES[1])
    log_prior = stats.beta.logpdf(share, 2, 2) + stats.norm.logpdf(shift, 3)
    weights, total = normalize_weights(log_prior + np.log(first + second).sum(axis=-1))
    means = {"share": (weights * share).sum(), "shift": (weights * shift).sum()}
    return means, np.einsum("ab,abn->n", weights, second / (first + second)), total + np.log(0.03 / 200)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_mixtures_assignments_are_summed_out_and_recovered(library):
    result = sample_in(library, mixture, build_mixture, MIXED)
    means, probabilities, log_evidence = integrate_mixture(MIXED)
    assert is_summed(result)
    assert result.draws.keys() == {"share", "shift", "z"}
    assert has_means(result, **means)
    assert has_evidence(result, log_evidence)
    is_uncertain = (probabilities > 0.02) & (probabilities < 0.98)
    assert mean_is(result.draws["z"].mean(axis=1)[:, is_uncertain], probabilities[is_uncertain])
    assert not has_means(result, **integrate_mixture(MIXED + 0.1)[0])

    # Given the parameters the assignments are independent, so their total has this conditional variance.
    share, shift = (result.draws[name][..., None] for name in ("share", "shift"))
    second = share * stats.norm.pdf(MIXED, shift, SCALES[1])
    second /= second + (1 - share) * stats.norm.pdf(MIXED)
    squares = (result.draws["z"] - second).sum(axis=-1) ** 2
    assert mean_is((squares - (second * (1 - second)).sum(axis=-1)).mean(axis=1), 0)
    assert result.to_arviz().log_likelihood["y"].shape[2:] == MIXED.shape


@slow
@pytest.mark.parametrize(
    "kernel",
    [jm.Gibbs({"z": jm.Enumerate([0, 1]), ("share", "shift"): jm.HMC()}), jm.HMC(0.9), jm.Tempered()],
)
def test_a_mixture_under_a_given_kernel(kernel):
    result = jm.sample_numpyro(mixture, MIXED, seed=0, kernel=kernel)
    assert has_means(result, **integrate_mixture(MIXED)[0])
    if isinstance(kernel, jm.HMC):
        repeated = jm.sample_numpyro(mixture, MIXED, seed=1, kernel=result.tuned_kernel)
        assert has_means(repeated, **integrate_mixture(MIXED)[0])


def integrate_change_point(counts):
    """With Exponential(1) rates, and a switch after each element."""
    early, length = np.cumsum(counts), np.arange(1, len(counts) + 1)
    shapes, rates = 1 + np.array([early, early[-1] - early]), 1 + np.array([length, length[-1] - length])
    weights, total = normalize_weights((special.gammaln(shapes) - shapes * np.log(rates)).sum(axis=0))
    return weights, shapes / rates @ weights, total - np.log(len(counts)) - special.gammaln(counts + 1).sum()


@needs_shared
@slow
def test_the_change_point_model():
    import runpy

    model = runpy.run_path(SHARED / "everyday" / "change_point.py")["build_model"]()
    result = jm.sample_pymc(model, seed=0)
    weights, (early, late), log_evidence = integrate_change_point(result.to_arviz().observed_data["y"].values)
    assert has_means(result, switch=weights @ np.arange(1851, 1963), early=early, late=late)
    assert has_evidence(result, log_evidence)


@slow
@pytest.mark.parametrize(("length", "infer"), [(60, {}), (60, MARKED), (600, {})])
def test_a_change_point_is_enumerated_summed_out_or_moved_in_windows(length, infer):
    def model(counts):
        switch = numpyro.sample("switch", dist.DiscreteUniform(0, length - 1), infer=infer)
        rates = numpyro.sample("rates", dist.Exponential(1).expand([2]))
        numpyro.sample("y", dist.Poisson(jnp.where(jnp.arange(length) <= switch, *rates)), obs=counts)

    counts = np.random.default_rng(1).poisson(np.where(np.arange(length) < length // 3, 3, 1))
    result = jm.sample_numpyro(model, counts, seed=0)
    weights, rates, log_evidence = integrate_change_point(counts)
    assert is_summed(result) == bool(infer)
    assert has_means(result, switch=weights @ np.arange(length), rates=rates)
    assert has_evidence(result, log_evidence)


DETECTED = np.array([41, 52, 47, 38, 45])


def population(y):
    size, rate = numpyro.sample("size", dist.Poisson(100)), numpyro.sample("rate", dist.Beta(2, 2))
    numpyro.sample("y", dist.Binomial(size, rate), obs=y)


def build_population(pm, y):
    pm.Binomial("y", pm.Poisson("size", 100, initval=3), pm.Beta("rate", 2, 2), observed=y)


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_unbounded_count_that_starts_outside_the_support(library):
    result = sample_in(library, population, build_population, DETECTED)
    sizes = np.arange(DETECTED.max(), 400)
    hits, misses = 2 + DETECTED.sum(), 2 + len(DETECTED) * sizes - DETECTED.sum()
    likelihood = np.log(special.comb(sizes[:, None], DETECTED)).sum(axis=1) + special.betaln(hits, misses)
    weights, total = normalize_weights(stats.poisson.logpmf(sizes, 100) + likelihood - special.betaln(2, 2))
    assert has_means(result, size=weights @ sizes, rate=weights @ (hits / (hits + misses)))
    assert has_evidence(result, total)


@slow
def test_counts_enter_the_support_near_their_start():
    minima = np.array([0, 1, 3, 40, 7000, 10**6] * 5)
    sizes = {"num_chains": 64, "num_warmup": 1, "num_draws": 1, "keep_warmup": True, "seed": 0}
    init = jm.PerChain(np.zeros((64, 30), int))
    result = jm.sample(
        lambda z: jnp.where(z >= minima, 0, -jnp.inf).sum(), init, kernel=IntegerWindows(0), **sizes
    )
    assert ((minima <= result.warmup_draws) & (result.warmup_draws <= 4 * minima)).all()


@slow
def test_an_unbounded_count_for_each_site():
    rng = np.random.default_rng(0)
    y = rng.binomial(rng.poisson(6, (20, 1)), 0.6, (20, 4))

    def model():
        mean, rate = numpyro.sample("mean", dist.Gamma(6, 1)), numpyro.sample("rate", dist.Beta(6, 4))
        sizes = numpyro.sample("sizes", dist.Poisson(mean).expand([20]))
        numpyro.sample("y", dist.Binomial(sizes[:, None], rate), obs=y)

    means, rates, sizes = np.linspace(1, 25, 97), np.linspace(0.01, 0.99, 99), np.arange(80)
    likelihood = stats.binom.pmf(y, sizes[:, None, None, None], rates[:, None, None]).prod(axis=-1)
    likelihood = np.einsum("mn,nrs->mrs", stats.poisson.pmf(sizes, means[:, None]), likelihood)
    log_prior = stats.gamma.logpdf(means[:, None], 6) + stats.beta.logpdf(rates, 6, 4)
    weights = special.softmax(np.log(likelihood).sum(axis=-1) + log_prior)
    result = jm.sample_numpyro(model, seed=0, target_ess=1000)
    assert has_means(result, mean=weights.sum(axis=1) @ means, rate=weights.sum(axis=0) @ rates)


class CenteredWindows(IntegerWindows):
    """Broken: the current value always has the same index in its window."""

    def list_candidates(self, key, flat, pass_index, is_outside):
        candidates = flat + np.arange(-4, 4)[:, None]
        return candidates, candidates >= 0


@pytest.mark.parametrize(("kernel", "is_correct"), [(IntegerWindows(0), True), (CenteredWindows(0), False)])
def test_integer_windows_match_two_coupled_counts(kernel, is_correct):
    def logdensity(z):
        return -0.3 * z.sum() - 0.2 * jnp.abs(z[0] - z[1])

    sizes = {"num_chains": 20_000, "num_warmup": 30, "num_draws": 1}
    draws = jm.sample(logdensity, np.zeros(2, int), kernel=kernel, seed=0, **sizes).draws[:, 0]
    first, second = np.indices((100, 100)).reshape(2, -1)
    weights = special.softmax(-0.3 * (first + second) - 0.2 * np.abs(first - second))
    expected = np.bincount(np.minimum(first, 5) * 6 + np.minimum(second, 5), weights)
    assert counts_follow(np.bincount(np.minimum(draws, 5) @ [6, 1], minlength=36), expected) == is_correct


@slow
@pytest.mark.parametrize("mean", [0.3, 1e3, 1e6])
def test_counts_of_any_scale_without_a_continuous_variable(mean):
    def model():
        numpyro.sample("count", dist.NegativeBinomial2(mean, 20).expand([3]))

    assert has_means(jm.sample_numpyro(model, seed=0), count=mean)


@slow
def test_a_support_that_depends_on_a_latent_count_without_validation():
    def model():
        upper = numpyro.sample("upper", dist.Poisson(6, validate_args=False))
        numpyro.sample("value", dist.DiscreteUniform(0, upper, validate_args=False))

    assert has_means(jm.sample_numpyro(model, seed=0), upper=6, value=3)


@slow
def test_a_bound_that_is_replaceable_data():
    def model(trials):
        numpyro.sample("count", dist.Binomial(trials, 0.5))

    sampler = jm.Sampler.from_numpyro(model, np.array([4, 2]))
    assert has_means(sampler.sample({"trials": np.array([40, 600])}, seed=0), count=np.array([20, 300]))


def zero_inflated(y):
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Poisson(rate * numpyro.sample("z", dist.Bernoulli(0.6))), obs=y)


def build_zero_inflated(pm, y):
    pm.Poisson("y", pm.Gamma("rate", 2, 1) * pm.Bernoulli("z", 0.6, shape=len(y)), observed=y)


@pytest.mark.parametrize("library", SLOW_LIBRARIES)
def test_impossible_values_leave_the_gradient_finite(library):
    y, rates = np.array([0, 0, 3, 0, 1, 4, 0, 2]), np.linspace(0.001, 15, 3000)
    likelihood = np.log(0.6 * stats.poisson.pmf(y, rates[:, None]) + 0.4 * (y == 0)).sum(axis=1)
    result = sample_in(library, zero_inflated, build_zero_inflated, y)
    assert has_means(result, rate=special.softmax(likelihood + stats.gamma.logpdf(rates, 2)) @ rates)
    assert result.draws["z"][..., y > 0].all()


def enumerate_states(size, compute_log_weight):
    states = np.array(list(itertools.product([0, 1], repeat=size)))
    return special.softmax(list(map(compute_log_weight, states))) @ states


@slow
@pytest.mark.parametrize("size", [4, 8])
def test_elements_of_a_plate_that_a_later_site_couples(size):
    def model():
        with numpyro.plate("row", size):
            z = numpyro.sample("z", dist.Bernoulli(np.linspace(0.2, 0.6, size)))
        numpyro.sample(
            "total", dist.Normal(z.sum() + numpyro.sample("noise", dist.Normal(0, 0.3)), 0.4), obs=3.0
        )

    def compute_log_weight(z):
        return stats.bernoulli.logpmf(z, np.linspace(0.2, 0.6, size)).sum() + stats.norm.logpdf(
            3, z.sum(), 0.5
        )

    result = jm.sample_numpyro(model, seed=0)
    assert is_summed(result) == (size == 4)
    assert has_means(result, z=enumerate_states(size, compute_log_weight))


@slow
@pytest.mark.parametrize("length", [6, 13])
def test_a_marked_markov_chain_in_a_scan(length):
    transitions, y = np.array([[0.8, 0.2], [0.3, 0.7]]), np.sin(np.arange(length))

    def model():
        def step(state, y):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(transitions)[state]), infer=MARKED)
            return state, numpyro.sample("y", dist.Normal(state), obs=y)

        scan(step, 0, y)

    def compute_log_weight(z):
        return np.log(transitions[np.r_[0, z[:-1]], z]).sum() - np.sum((y - z) ** 2) / 2

    result = jm.sample_numpyro(model, seed=0)
    assert is_summed(result)
    assert has_means(result, state=enumerate_states(length, compute_log_weight))


@slow
def test_parallel_markov_chains_with_forbidden_transitions_match_enumeration():
    scores = np.random.default_rng(0).normal(size=(3, 2, 3, 3))
    scores[..., 2, 0] = scores[0, 0, :, 1] = -np.inf

    def logdensity(point):
        z = point["z"] - 1
        pairs = jnp.asarray(scores)[np.arange(3)[:, None], np.arange(2), z[:-1], z[1:]]
        return pairs.sum() + (point["x"] * z).sum() - point["x"] ** 2

    summation = MarkovSummation(logdensity, {"z": np.full((4, 2), 1)}, {"z": np.full((4, 2), 3)})
    states = 1 + np.array(list(itertools.product(range(3), repeat=8))).reshape(-1, 4, 2)
    weights, total = normalize_weights(np.float64(jax.vmap(lambda z: logdensity({"x": 0.3, "z": z}))(states)))
    value, slope = jax.jit(jax.value_and_grad(lambda x: summation.compute_marginal({"x": x})))(0.3)
    np.testing.assert_allclose(
        [value, slope], [total, weights @ (states - 1).sum(axis=(1, 2)) - 0.6], rtol=1e-4
    )
    draw_states = jax.jit(jax.vmap(lambda key: summation.draw_values(key, {"x": 0.3})["z"]))
    draws = np.asarray(draw_states(jax.random.split(jax.random.key(0), 20_000)))
    drawn, listed = ((z[:, 2:, 1] - 1) @ [3, 1] for z in (draws, states))
    expected = np.bincount(listed, weights)
    assert counts_follow(np.bincount(drawn, minlength=9)[expected > 0], expected[expected > 0])
    assert mean_is(draws.reshape(-1, 8), weights @ states.reshape(-1, 8))


@slow
def test_two_summed_sites_of_a_plate_beside_an_unbounded_count():
    y = np.array([1.0, 6.0, 3.5])

    def model():
        count = numpyro.sample("count", dist.Poisson(2))
        with numpyro.plate("row", 3):
            first = numpyro.sample("first", dist.Bernoulli(0.4))
            second = numpyro.sample("second", dist.Binomial(np.array([1, 3, 2]), 0.5))
            numpyro.sample("y", dist.Normal(count + first * second), obs=y)

    count, first, second, _ = np.indices((30, 2, 4, 1))
    joint = stats.bernoulli.pmf(first, 0.4) * stats.binom.pmf(second, [1, 3, 2], 0.5)
    joint = joint * stats.norm.pdf(y, count + first * second)
    rows = joint.sum(axis=(1, 2))
    weights, total = normalize_weights(stats.poisson.logpmf(np.arange(30), 2) + np.log(rows).sum(axis=1))
    means = {
        name: weights @ ((joint * x).sum(axis=(1, 2)) / rows)
        for name, x in {"first": first, "second": second}.items()
    }
    result = jm.sample_numpyro(model, seed=0)
    assert "acceptance_rate_first" not in result.stats
    assert has_means(result, count=weights @ np.arange(30), **means)
    assert has_evidence(result, total)


@slow
def test_a_sampler_freezes_the_index_that_shows_independence():
    def model(group, y):
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([50]))
        numpyro.sample("y", dist.Normal(z[group]), obs=y)

    group, y = np.arange(100) // 2, np.linspace(-0.5, 1.5, 100)
    sampler = jm.Sampler.from_numpyro(model, group, 0 * y)
    result = sampler.sample({"y": y}, seed=0)
    assert is_summed(result)
    assert has_means(result, z=special.expit(np.bincount(group, y - 0.5)))
    with pytest.raises(ValueError, match="cannot replace 'group'"):
        sampler.sample({"group": group[::-1]})


@slow
@pytest.mark.filterwarnings("ignore:Data in y contains missing", "ignore:invalid value encountered in cast")
def test_missing_counts_in_a_pymc_model_are_imputed():
    pm = pytest.importorskip("pymc")
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=np.array([4, np.nan, 6, 3, np.nan]))
        assert has_means(jm.sample_pymc(seed=0), rate=15 / 4, y_unobserved=15 / 4)


def test_a_multinomial_latent_is_refused_by_name():
    with pytest.raises(ValueError, match="discrete latent 'counts' has the support"):
        jm.sample_numpyro(lambda: numpyro.sample("counts", dist.Multinomial(5, np.ones(3) / 3)))


@slow
def test_an_impossible_observation_of_a_pymc_mixture_is_named():
    with pytest.raises(ValueError, match=r"y\[2\] is -1"):
        sample_in("pymc", None, build_zero_inflated, np.array([0, 3, -1]))


def angle_model(concentration):
    numpyro.sample("angle", dist.VonMises(np.array([3.1, -3.14]), concentration))


def build_angle_model(pm, concentration):
    pm.VonMises("angle", np.array([3.1, -3.14]), concentration)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "concentration", [20.0, pytest.param(0.5, marks=slow), pytest.param(2000.0, marks=slow)]
)
def test_angles_cross_the_cut_at_pi(library, concentration):
    result = sample_in(library, angle_model, build_angle_model, concentration)
    offsets = result.draws["angle"].astype(float) - [3.1, -3.14]
    assert result.converged, result.problems
    assert np.abs(result.draws["angle"]).max() <= np.float32(np.pi)
    assert mean_is(np.sin(offsets).mean(axis=1), 0)
    assert mean_is(np.cos(offsets).mean(axis=1), special.i1e(concentration) / special.i0e(concentration))
    assert has_evidence(result, 0)


def bounded(y):
    upper = numpyro.sample("upper", dist.Uniform(0, 2))
    numpyro.sample("y", dist.Normal(numpyro.sample("below", dist.Uniform(0, upper).expand([2]))), obs=y)


def build_bounded(pm, y):
    pm.Normal("y", pm.Uniform("below", 0, pm.Uniform("upper", 0, 2), shape=2), observed=y)


@pytest.mark.parametrize("library", SLOW_LIBRARIES)
def test_per_chain_starts_are_constrained_values(library):
    starts = {"upper": np.array([0.5, 1.0, 1.9]), "below": np.array([0.1, 0.9, 1.5])}
    options = {"kernel": jm.RandomWalk(1e-5), "num_warmup": 0, "num_draws": 1}
    draws = sample_in(library, bounded, build_bounded, np.ones(2), init=jm.PerChain(starts), **options).draws
    np.testing.assert_allclose(draws["upper"][:, 0], starts["upper"], atol=1e-3)
    np.testing.assert_allclose(draws["below"][:, 0].T, [starts["below"]] * 2, atol=1e-3)
    for below, message in ([0.1, 1.2, 1.5], "below is .* in chain 1"), (np.ones((3, 5)), r"below has \(5,\)"):
        with pytest.raises(ValueError, match=message):
            sample_in(
                library, bounded, build_bounded, np.ones(2), init=jm.PerChain(starts | {"below": below})
            )


@slow
def test_pandas_columns_and_option_keywords():
    def model(x, y, label=None, thin=None):
        assert thin == "own"
        slopes = numpyro.sample("slopes", dist.Normal().expand([1 if label is None else label.nunique()]))
        numpyro.sample("y", dist.Normal(slopes[0] * x), obs=y)

    table = pd.DataFrame(
        {"x": pd.array([1, 2, 3], "Int64"), "y": [1.0, 3.0, 2.0], "label": 7}, index=[5, 3, 9]
    )
    options = {
        "kernel": jm.RandomWalk(0.5),
        "num_chains": 64,
        "num_warmup": 50,
        "num_draws": 100,
        "thin": "own",
    }
    result = jm.sample_numpyro(model, table.x, y=table.y, label=table.label, seed=3, **options)
    assert result.seed == 3
    assert within_error(result.mean["slopes"], 13 / 15, result.mcse["slopes"])
    replaced = jm.Sampler.from_numpyro(model, table.x, table.y, **options).sample({"y": -table.y}, seed=0)
    assert within_error(replaced.mean["slopes"], -13 / 15, replaced.mcse["slopes"])
    with pytest.raises(TypeError, match="seed must be given once"):
        jm.sample_numpyro(model, table.x, table.y, options={"seed": 0}, seed=1)


def build_sampler(library, y, **options):
    if library == "numpyro":
        return jm.Sampler.from_numpyro(mixture, y, **options)
    pm = pytest.importorskip("pymc")
    with pm.Model():
        build_mixture(pm, pm.Data("observations", y), len(y))
        return jm.Sampler.from_pymc(options=options)


@pytest.mark.parametrize("library", SLOW_LIBRARIES)
def test_a_batch_starts_from_a_saved_result(library, tmp_path):
    first = build_sampler(library, MIXED).sample(seed=0)
    first.save(tmp_path / "fit.nc")
    datasets = np.stack([MIXED + 0.1, MIXED * np.nan, MIXED - 0.2])
    name = "y" if library == "numpyro" else "observations"
    with pytest.warns(jm.SamplingWarning, match="1 of 3 fits"):
        fits = build_sampler(library, MIXED, init=jm.load(tmp_path / "fit.nc")).sample_batch(
            {name: datasets}, seed=0
        )
    assert "NaN" in fits[1].problems[0]
    for fit, y in zip(fits[::2], datasets[::2], strict=True):
        means, _, log_evidence = integrate_mixture(y)
        assert has_means(fit, **means)
        assert has_evidence(fit, log_evidence)
        assert fit.num_warmup < first.num_warmup


@pytest.mark.parametrize("library", SLOW_LIBRARIES)
def test_a_sweep_starts_from_a_result_of_the_same_shapes_only(library):
    first = sample_in(library, population, build_population, DETECTED)
    second = sample_in(library, population, build_population, DETECTED, init=first)
    assert second.converged
    assert within_error(
        second.mean["size"], first.mean["size"], np.hypot(first.mcse["size"], second.mcse["size"])
    )
    with pytest.raises(ValueError, match="shape of 'below' is absent in the result"):
        sample_in(library, bounded, build_bounded, np.ones(2), init=first)
