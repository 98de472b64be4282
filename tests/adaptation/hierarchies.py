"""Hierarchical models in the centred form, each with a reference for its hyperparameters.

A model's position has the hyperparameters, unconstrained, under "h".
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.stats import norm
from scipy import linalg, special


class Model(NamedTuple):
    logdensity: Callable
    init: dict
    data: Any
    compute_marginal: Callable | None = None  # the log density of h, up to a constant, in NumPy
    non_centred: Callable | None = None  # a log density of the same init, with the same marginal of h


def log_half_normal(log_scale):
    """The density of the logarithm of a standard half-normal."""
    return (log_scale - np.e ** (2 * log_scale) / 2).sum()


def compute_gaussian_marginal(covariance, observations):
    factor = np.linalg.cholesky(covariance)
    whitened = linalg.solve_triangular(factor, observations, lower=True)
    return -np.log(factor.diagonal()).sum() - whitened @ whitened / 2


def make_funnel(size):
    def logdensity(p, data):
        return norm.logpdf(p["h"][0], 0, 3) + norm.logpdf(p["u"], 0, jnp.exp(p["h"][0] / 2)).sum()

    return Model(logdensity, {"h": np.zeros(1), "u": np.zeros(size - 1)}, 0.0, lambda h: -(h[0] ** 2) / 18)


def make_groups(count, scale, seed=0):
    generator = np.random.default_rng(seed)
    errors = generator.choice([1, 1, 2, 3, 5], count) ** -0.5
    means = generator.normal(1, np.hypot(scale, errors))

    def logdensity(p, data):
        prior = norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["u"], p["mu"], jnp.exp(p["h"][0])).sum()
        return log_half_normal(p["h"]) + prior + norm.logpdf(data[0], p["u"], data[1]).sum()

    def compute_marginal(h):
        variances = np.exp(2 * h[0]) + errors**2
        precision, shift = (1 / variances).sum() + 1 / 25, (means / variances).sum()
        deviance = (np.log(variances) + means**2 / variances).sum() - shift**2 / precision + np.log(precision)
        return log_half_normal(h) - deviance / 2

    return Model(
        logdensity, {"h": np.zeros(1), "mu": 0.0, "u": np.zeros(count)}, (means, errors), compute_marginal
    )


def make_series(length, step, seed=0):
    """A random walk from 0, observed with noise of unknown sd."""
    generator = np.random.default_rng(seed)
    observations = generator.normal(generator.normal(0, step, length).cumsum())

    def logdensity(p, observations):
        prior = norm.logpdf(jnp.diff(p["u"], prepend=0), 0, jnp.exp(p["h"][0])).sum()
        return log_half_normal(p["h"]) + prior + norm.logpdf(observations, p["u"], jnp.exp(p["h"][1])).sum()

    def compute_marginal(h):
        """The differences of the observations have a tridiagonal covariance."""
        step_variance, noise_variance = np.exp(2 * h)
        bands = np.outer([step_variance + 2 * noise_variance, -noise_variance], np.ones(length))
        bands[0, 0] -= noise_variance
        factor, differences = linalg.cholesky_banded(bands, lower=True), np.diff(observations, prepend=0)
        square = differences @ linalg.cho_solve_banded((factor, True), differences)
        return log_half_normal(h) - np.log(factor[0]).sum() - square / 2

    return Model(logdensity, {"h": np.zeros(2), "u": np.zeros(length)}, observations, compute_marginal)


def make_linear_model(penalties, design, scales, seed=0, has_unknown_noise=False):
    """penalties[k] u ~ N(0, exp(h[k])²), u[0] ~ N(0, 5²), and the data ~ N(design u, 1 or exp(h[-1])²)."""
    generator, size = np.random.default_rng(seed), design.shape[1]
    rows = np.vstack([np.eye(size)[:1], *penalties])
    counts = [1, *map(len, penalties)]
    observations = generator.normal(
        design @ np.linalg.solve(rows, generator.normal(0, np.repeat([1, *scales], counts)))
    )
    loadings = design @ np.linalg.inv(rows)

    def logdensity(p, observations):
        sds = jnp.repeat(jnp.append(5.0, jnp.exp(p["h"][: len(penalties)])), np.array(counts))
        noise_sd = jnp.exp(p["h"][-1]) if has_unknown_noise else 1
        likelihood = norm.logpdf(observations, design @ p["u"], noise_sd).sum()
        return log_half_normal(p["h"]) + norm.logpdf(rows @ p["u"], 0, sds).sum() + likelihood

    def compute_marginal(h):
        factor = loadings * np.repeat([5, *np.exp(h[: len(penalties)])], counts)
        noise = np.exp(2 * h[-1] * has_unknown_noise) * np.eye(len(design))
        return log_half_normal(h) + compute_gaussian_marginal(factor @ factor.T + noise, observations)

    init = {"h": np.zeros(len(penalties) + has_unknown_noise), "u": np.zeros(size)}
    return Model(logdensity, init, observations, compute_marginal)


def make_nested():
    unit = np.eye(1 + 8 + 48)
    penalties = [unit[1:9] - unit[0], unit[9:] - unit[1:9].repeat(6, axis=0)]
    return make_linear_model(penalties, 1.5 * unit[9:], [0.5, 0.3])


def make_crossed():
    unit, (first, second) = np.eye(1 + 20 + 6), np.divmod(np.arange(120), 6)
    return make_linear_model(
        [unit[1:21], unit[21:]], unit[0] + unit[1 + first] + unit[21 + second], [0.3, 0.5]
    )


def make_spline():
    """40 coefficients with a second-order random walk as their prior."""
    unit = np.eye(40)
    design = np.maximum(1 - np.abs(np.linspace(0, 39, 100)[:, None] - np.arange(40)), 0)
    return make_linear_model([np.vstack([unit[1] - unit[0], np.diff(unit, 2, axis=0)])], design, [0.02])


def make_regression():
    design = np.c_[np.ones(60), np.random.default_rng(1).normal(size=(60, 30))]
    return make_linear_model([np.eye(31)[1:]], design, [0.1], has_unknown_noise=True)


def make_correlated_effects(count=60, seed=0):
    """Intercepts and slopes with sds exp(h[:2]), and an LKJ(2) prior on their correlation tanh(h[2])."""
    generator = np.random.default_rng(seed)
    design = np.stack([np.ones((count, 4)), generator.normal(size=(count, 4))], axis=-1)
    effects = generator.multivariate_normal([1, -1], [[0.36, 0.06], [0.06, 0.04]], count)
    observations = generator.normal(np.einsum("gre,ge->gr", design, effects))

    def compute_log_prior(h):
        return log_half_normal(h[:2]) - 4 * jnp.logaddexp(h[2], -h[2])

    def logdensity(p, observations):
        h, (first, second) = p["h"], ((p["u"] - p["mu"]) * jnp.exp(-p["h"][:2])).T
        prior = (
            norm.logpdf(first) + norm.logpdf(second, jnp.tanh(h[2]) * first, 1 / jnp.cosh(h[2])) - h[:2].sum()
        )
        likelihood = norm.logpdf(observations, (design * p["u"][:, None]).sum(axis=-1)).sum()
        return compute_log_prior(h) + norm.logpdf(p["mu"], 0, 5).sum() + prior.sum() + likelihood

    def compute_marginal(h):
        covariance = np.outer(np.exp(h[:2]), np.exp(h[:2])) * np.where(np.eye(2), 1, np.tanh(h[2]))
        inverses = np.linalg.inv(design @ covariance @ design.mT + np.eye(4))
        precision = (design.mT @ inverses @ design).sum(axis=0) + np.eye(2) / 25
        shift = np.einsum("gre,grs,gs->e", design, inverses, observations)
        square = np.einsum("gr,grs,gs", observations, inverses, observations) - shift @ np.linalg.solve(
            precision, shift
        )
        log_determinant = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(inverses)[1].sum()
        return log_half_normal(h[:2]) - 4 * np.logaddexp(h[2], -h[2]) - (square + log_determinant) / 2

    init = {"h": np.zeros(3), "mu": np.zeros(2), "u": np.zeros((count, 2))}
    return Model(logdensity, init, observations, compute_marginal)


def make_autoregression(length=200, is_volatility=False, seed=0):
    """AR(1) states about mu, with innovation sd exp(h[0]) and a Beta(20, 1.5) prior on (φ + 1) / 2."""
    generator, states = np.random.default_rng(seed), np.zeros(length)
    for index in range(1, length):
        states[index] = generator.normal(0.95 * states[index - 1], 0.25)
    observations = generator.normal(0, np.exp(states / 2)) if is_volatility else generator.normal(states, 1.5)

    def compute_outer_terms(p, states, observations):
        h = p["h"]
        prior = log_half_normal(h[0]) + 20 * jax.nn.log_sigmoid(h[1]) + 1.5 * jax.nn.log_sigmoid(-h[1])
        parameters = (0, jnp.exp(states / 2)) if is_volatility else (states, 1.5)
        return prior + norm.logpdf(p["mu"], 0, 5) + norm.logpdf(observations, *parameters).sum()

    def logdensity(p, observations):
        sd, angle, offsets = jnp.exp(p["h"][0]), p["h"][1] / 2, p["u"] - p["mu"]
        first = norm.logpdf(offsets[0], 0, sd * jnp.cosh(angle))
        others = norm.logpdf(offsets[1:], jnp.tanh(angle) * offsets[:-1], sd).sum()
        return first + others + compute_outer_terms(p, p["u"], observations)

    def non_centred(p, observations):
        angle, shocks = p["h"][1] / 2, jnp.exp(p["h"][0]) * p["u"]
        shocks = shocks.at[0].multiply(jnp.cosh(angle))
        offsets = jax.lax.scan(lambda last, shock: (jnp.tanh(angle) * last + shock,) * 2, 0.0, shocks)[1]
        return norm.logpdf(p["u"]).sum() + compute_outer_terms(p, p["mu"] + offsets, observations)

    def compute_marginal(h):
        lags = np.abs(np.arange(length) - np.arange(length)[:, None])
        covariance = (np.exp(h[0]) * np.cosh(h[1] / 2)) ** 2 * (np.tanh(h[1] / 2) ** np.arange(length))[lags]
        prior = log_half_normal(h[0]) + 20 * special.log_expit(h[1]) + 1.5 * special.log_expit(-h[1])
        return prior + compute_gaussian_marginal(covariance + 25 + 2.25 * np.eye(length), observations)

    init = {"h": np.zeros(2), "mu": 0.0, "u": np.zeros(length)}
    return Model(logdensity, init, observations, None if is_volatility else compute_marginal, non_centred)


def make_horseshoe(is_centred, count=50, seed=0):
    """Means with the sds exp(h[0] + local), both half-Cauchy, each observed once."""
    observations = np.random.default_rng(seed).normal(np.where(np.arange(count) < 5, 6.0, 0))

    def log_half_cauchy(log_scale):
        return -jnp.logaddexp(log_scale, -log_scale).sum()

    def logdensity(p, observations):
        sds = jnp.exp(p["h"][0] + p["local"])
        prior, means = (
            (norm.logpdf(p["u"], 0, sds), p["u"]) if is_centred else (norm.logpdf(p["u"]), sds * p["u"])
        )
        terms = prior + norm.logpdf(observations, means)
        return log_half_cauchy(p["h"]) + log_half_cauchy(p["local"]) + terms.sum()

    def compute_marginal(h):
        local = np.linspace(-25, 25, 501)[:, None]
        variances = 1 + np.exp(2 * (h[0] + local))
        terms = -np.logaddexp(local, -local) - (np.log(variances) + observations**2 / variances) / 2
        return special.logsumexp(terms, axis=0).sum() - np.logaddexp(h[0], -h[0])

    init = {"h": np.zeros(1), "local": np.zeros(count), "u": np.zeros(count)}
    return Model(logdensity, init, observations, compute_marginal)


def make_heavy_tailed_groups(family, count=40, seed=0):
    """Effects about 0 with a Laplace or Student t prior of scale exp(h[0]), each observed once."""
    observations = np.random.default_rng(seed).normal(0, 1.1, count)

    def compute_log_prior(values):
        return stats.laplace.logpdf(values) if family == "laplace" else stats.t.logpdf(values, 5)

    def logdensity(p, observations):
        prior = compute_log_prior(p["u"] * jnp.exp(-p["h"][0])) - p["h"][0]
        return log_half_normal(p["h"]) + (prior + norm.logpdf(observations, p["u"])).sum()

    grid = np.linspace(-40, 40, 4001)[:, None]

    def compute_marginal(h):
        prior = -np.abs(grid) if family == "laplace" else -3 * np.log1p(grid**2 / 5)
        terms = prior - (observations - np.exp(h[0]) * grid) ** 2 / 2
        return log_half_normal(h) + special.logsumexp(terms, axis=0).sum()

    return Model(logdensity, {"h": np.zeros(1), "u": np.zeros(count)}, observations, compute_marginal)


def integrate_marginal(model, draws):
    """The means and sds of h, by the trapezoidal rule. `draws` only centre and scale the grid."""
    draws = draws.reshape(-1, draws.shape[-1]).astype(float)
    nodes = np.linspace(-3.4, 3.4, {1: 201, 2: 35, 3: 23}[draws.shape[1]])  # out to 15 sds, after sinh
    points = np.stack(np.meshgrid(*[nodes] * draws.shape[1]), axis=-1).reshape(-1, draws.shape[1])
    values = draws.mean(axis=0) + draws.std(axis=0) * np.sinh(points)

    def compute_marginal(h):
        try:
            return model.compute_marginal(h)
        except np.linalg.LinAlgError:  # only where a scale is far out in its prior's tail
            return -np.inf

    with np.errstate(all="ignore"):
        log_weights = np.array(list(map(compute_marginal, values))) + np.log(np.cosh(points)).sum(axis=1)
    weights = special.softmax(np.nan_to_num(log_weights, nan=-np.inf, posinf=-np.inf))
    return weights @ values, np.sqrt(weights @ (values - weights @ values) ** 2)


MODELS = {
    "funnel_10": lambda: make_funnel(10),
    "funnel_100": lambda: make_funnel(100),
    "groups": lambda: make_groups(50, 0.3),
    "nested": make_nested,
    "crossed": make_crossed,
    "spline": make_spline,
    "regression": make_regression,
    "series": lambda: make_series(200, 0.1),
    "correlated": make_correlated_effects,
    "autoregression": make_autoregression,
    "ar_volatility": lambda: make_autoregression(is_volatility=True),
    "horseshoe": lambda: make_horseshoe(True),
    "horseshoe_non_centred": lambda: make_horseshoe(False),
    "laplace": lambda: make_heavy_tailed_groups("laplace"),
    "student_t": lambda: make_heavy_tailed_groups("t"),
}
