"""The suite's posteriors in PyMC, with the same parameters. Each function adds to the current model."""

import runpy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

type Data = dict[str, Any]

MRP_LEVEL_COUNTS = {"state": 51, "region_full": 5, "age": 4, "edu": 4}


def build_model(name: str, data: Data) -> Any:
    if name == "radon_pymc":
        return runpy.run_path(data["path"])["build_model"]()
    with pm.Model() as model:
        BUILDERS[name](data)
    return model


def add_regression(name: str, data: Data) -> None:
    size = data["x"].shape[1]
    if name == "diamonds":
        intercept, slopes = pm.StudentT("intercept", 3, mu=8, sigma=10), pm.Normal("slopes", shape=size - 1)
        beta = pm.Deterministic("beta", pt.concatenate([intercept[None], slopes]))
    elif name in ("arK", "sblrc"):
        beta = pm.Normal("beta", 0, 10, shape=size)
    else:
        beta = pm.Flat("beta", shape=size)
    sigma_priors = {
        "sblrc": partial(pm.HalfNormal, sigma=10),
        "diamonds": partial(pm.HalfStudentT, nu=3, sigma=10),
    }
    sigma_priors |= dict.fromkeys(("arK", "kidiq"), partial(pm.HalfCauchy, beta=2.5))
    pm.Normal("y", data["x"] @ beta, sigma_priors.get(name, pm.HalfFlat)("sigma"), observed=data["y"])


def add_eight_schools(data: Data) -> None:
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("eta", shape=8)
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def add_garch(data: Data) -> None:
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Beta("alpha1", 1, 2)
    shocks, first = (
        alpha0 + alpha1 * (data["y"][:-1] - mu) ** 2,
        pt.as_tensor(data["sigma1"] ** 2, dtype=float),
    )
    later = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        [shocks],
        [first],
        [(1 - alpha1) * pm.Uniform("u")],
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=data["y"])


def add_gp_pois_regr(data: Data) -> None:
    x, rho, alpha = data["x"], pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    pm.Poisson(
        "k", pt.exp(pt.linalg.cholesky(covariance) @ pm.Normal("eta", shape=len(x))), observed=data["k"]
    )


def add_hmm_example(data: Data) -> None:
    log_theta = pt.log(pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]))
    mu = pm.Deterministic("mu", pm.HalfFlat("gaps", shape=2).cumsum())
    emitted = -((data["y"][:, None] - mu) ** 2) / 2
    forward = pytensor.scan(
        lambda emitted, forward, log_theta: pt.logsumexp(forward[:, None] + log_theta, axis=0) + emitted,
        [emitted[1:]],
        [emitted[0]],
        [log_theta],
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]) - ((mu - np.array([3.0, 10.0])) ** 2).sum() / 2)


def add_low_dim_gauss_mix(data: Data) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[0.0, 1.0])
    theta, sigma = pm.Beta("theta", 5, 5), pm.HalfNormal("sigma", 2, shape=2)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=data["y"])


def add_logistic(data: Data) -> None:
    beta = pm.Normal("beta", 0, 5, shape=data["x"].shape[1])
    pm.Bernoulli("y", logit_p=data["x"] @ beta, observed=data["y"])


def add_gaussian(data: Data) -> None:
    x = pm.Flat("x", shape=len(data["mean"]))
    pm.Potential("density", -((data["whitener"] @ (x - data["mean"])) ** 2).sum() / 2)


def add_volatility(data: Data) -> None:
    phi = pm.Uniform("phi", -1, 1)
    shocks = pm.HalfCauchy("sigma", 5) * pm.Normal("shocks", shape=len(data["y"]))
    first = shocks[0] / pt.sqrt(1 - phi**2)
    later = pytensor.scan(
        lambda shock, level, phi: phi * level + shock, [shocks[1:]], [first], [phi], return_updates=False
    )
    log_variances = pm.Cauchy("mu", 0, 10) + pt.concatenate([first[None], later])
    pm.Normal("y", 0, pt.exp(log_variances / 2), observed=data["y"])


def add_football(data: Data) -> None:
    def add_strengths(name: str) -> Any:
        mu, tau = pm.Normal(f"mu_{name}", 0, 100), pm.Gamma(f"tau_{name}", 0.1, 0.1)
        return pt.concatenate([[0], pm.Normal(name, mu, tau=tau, shape=19)])

    attack, defence, host, away = add_strengths("att"), add_strengths("def"), data["host"], data["away"]
    home_rate = pt.exp(pm.Normal("home", 0, 100) + attack[host] - defence[away])
    pm.Poisson("home_goals", home_rate, observed=data["home_goals"])
    pm.Poisson("away_goals", pt.exp(attack[away] - defence[host]), observed=data["away_goals"])


def add_county_effects(name: str) -> Any:
    return pm.Normal(name, pm.Normal(f"mu_{name}", 0, 10), pm.Exponential(f"sigma_{name}", 1), shape=85)


def add_radon_likelihood(intercept: Any, slope: Any, data: Data) -> None:
    pm.Normal("y", intercept + slope * data["floor"], pm.Exponential("sigma", 1), observed=data["log_radon"])


def add_radon_intercept(data: Data) -> None:
    add_radon_likelihood(add_county_effects("a")[data["county"]], pm.Normal("b", 0, 10), data)


def add_radon_centred(data: Data) -> None:
    add_radon_likelihood(
        add_county_effects("a")[data["county"]], add_county_effects("b")[data["county"]], data
    )


def add_radon_lkj(data: Data) -> None:
    correlation = 2 * pm.Beta("correlation", 2, 2) - 1  # LKJ(2) in two dimensions
    rows = pt.stack([1.0, 0.0]), pt.stack([correlation, pt.sqrt(1 - correlation**2)])
    factor = pm.Exponential("tau", 1, shape=2)[:, None] * pm.Deterministic("cholesky", pt.stack(rows))
    effects = pm.Normal("mu", 0, 5, shape=2) + pm.Normal("z", shape=(85, 2)) @ factor.T
    add_radon_likelihood(effects[data["county"], 0], effects[data["county"], 1], data)


def add_mrp(data: Data, is_centred: bool = False) -> None:
    logits = pm.Normal("intercept", 0, 2.5) + pm.Normal("b", 0, 2.5) * data["previous_vote"]
    for name, count in MRP_LEVEL_COUNTS.items():
        sigma = pm.HalfNormal(f"sigma_{name}", 1)
        if is_centred:
            logits += pm.Normal(f"a_{name}", 0, sigma, shape=count)[data[name]]
        else:
            logits += (sigma * pm.Normal(f"z_{name}", shape=count))[data[name]]
    pm.Binomial("y", data["trial_count"], logit_p=logits, observed=data["success_count"])


def add_horseshoe(data: Data) -> None:
    row_count, column_count = data["predictors"].shape
    sigma, slab_variance = pm.HalfNormal("sigma", 1), pm.InverseGamma("slab_variance", 2, 8)
    tau = pm.HalfCauchy("tau", 5 / (column_count - 5) * sigma / np.sqrt(row_count))
    squares = (tau * pm.HalfCauchy("local", 1, shape=column_count)) ** 2
    beta = pm.Normal("z", shape=column_count) * pt.sqrt(slab_variance * squares / (slab_variance + squares))
    pm.Normal("y", pm.Normal("intercept") + data["predictors"] @ beta, sigma, observed=data["y"])


def add_hsgp(data: Data) -> None:
    length_scale, frequencies = pm.InverseGamma("length_scale", 5, 0.5), data["frequencies"]
    height = pm.HalfNormal("amplitude", 1) * pt.sqrt(np.sqrt(2 * np.pi) * length_scale)
    weights = (
        height * pt.exp(-((length_scale * frequencies) ** 2) / 4) * pm.Normal("z", shape=len(frequencies))
    )
    pm.Normal("y", data["basis"] @ weights, pm.HalfNormal("sigma", 1), observed=data["y"])


def add_irt(data: Data) -> None:
    item_count, person_count = data["responses"].shape
    a = pm.LogNormal("a", 0, pm.HalfNormal("sigma_a", 1), shape=item_count)
    b = pm.Normal("b", pm.Normal("mu_b", 0, 2), pm.HalfNormal("sigma_b", 2), shape=item_count)
    logits = a[:, None] * (pm.Normal("theta", shape=person_count) - b[:, None])
    pm.Bernoulli("y", logit_p=logits, observed=data["responses"])


def add_latent_gp(data: Data) -> None:
    x = data["x"]
    distance = np.sqrt(5) * np.abs(x[:, None] - x) / pm.InverseGamma("length_scale", 5, 4)
    covariance = pm.HalfNormal("amplitude", 1) ** 2 * (1 + distance + distance**2 / 3) * pt.exp(-distance)
    f = pt.linalg.cholesky(covariance + 1e-4 * np.eye(len(x))) @ pm.Normal("z", shape=len(x))
    pm.Poisson("y", pt.exp(pm.Normal("intercept", 1, 1) + f), observed=data["counts"])


def add_random_walk(name: str, sigma: Any, length: int) -> Any:
    return pm.GaussianRandomWalk(name, sigma=sigma, init_dist=pm.Normal.dist(0, sigma), shape=length)


def add_local_level(data: Data) -> None:
    level = add_random_walk("level", pm.HalfNormal("sigma_level", 1), len(data["y"]))
    pm.Normal("y", level, pm.HalfNormal("sigma", 1), observed=data["y"])


def add_mixture(data: Data) -> None:
    first = pm.Normal("first", 0, 2)
    means = pm.Deterministic("means", pt.stack([first, first + pm.LogNormal("gap", 0, 2)]))
    weights, scales = pm.Dirichlet("weights", np.ones(2)), pm.HalfNormal("scales", 1, shape=2)
    pm.NormalMixture("y", weights, means, scales, observed=data["y"])


def add_sp500_volatility(data: Data) -> None:
    log_volatility = add_random_walk("log_volatility", pm.Exponential("step", 10), len(data["returns"]))
    scale = pt.exp(pm.Normal("level") + log_volatility)
    pm.StudentT("y", pm.Gamma("degrees_of_freedom", 2, 0.1), sigma=scale, observed=data["returns"])


BUILDERS: dict[str, Callable[[Data], None]] = {
    **{
        name: partial(add_regression, name)
        for name in ("arK", "kidiq", "earnings", "mesquite", "sblrc", "diamonds")
    },
    "eight_schools": add_eight_schools,
    "garch": add_garch,
    "gp_pois_regr": add_gp_pois_regr,
    "hmm_example": add_hmm_example,
    "low_dim_gauss_mix": add_low_dim_gauss_mix,
    "logistic": add_logistic,
    "gaussian": add_gaussian,
    "volatility": add_volatility,
    "football": add_football,
    "radon_intercept": add_radon_intercept,
    "radon_centred": add_radon_centred,
    "radon_lkj": add_radon_lkj,
    "mrp": add_mrp,
    "mrp_centred": partial(add_mrp, is_centred=True),
    "horseshoe": add_horseshoe,
    "hsgp": add_hsgp,
    "irt": add_irt,
    "latent_gp": add_latent_gp,
    "local_level": add_local_level,
    "mixture": add_mixture,
    "sp500_volatility": add_sp500_volatility,
}
