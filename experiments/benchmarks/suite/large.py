"""Three large posteriors on simulated data, and the football season."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, norm

import jaxmcmc as jm
from experiments.benchmarks.suite.posterior import Estimates, Posterior
from jaxmcmc.models import football


def gaussian(size: int = 1000) -> Posterior:
    """Variances spread evenly in the log from 1 to 10⁶, along random axes."""
    random = np.random.default_rng(0)
    axes, variances = np.linalg.qr(random.normal(size=(size, size)))[0], np.logspace(0, 6, size)
    data = {"mean": random.normal(0, 100, size), "whitener": (axes / np.sqrt(variances)).T}

    def logdensity(p: dict, data: dict) -> Any:
        return -jnp.sum((data["whitener"] @ (p["x"] - data["mean"])) ** 2) / 2

    exact = Estimates(data["mean"], np.sqrt(axes**2 @ variances), np.zeros(size), np.zeros(size))
    return Posterior(logdensity, {"x": np.zeros(size)}, data, reference=exact)


def logistic(rows: int = 100_000, columns: int = 20) -> Posterior:
    random = np.random.default_rng(1)
    x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))  # columns correlate at 0.5
    x[:, 0] = 1
    y = random.random(rows) < 1 / (1 + np.exp(-x @ random.normal(0, 0.3, columns)))

    def logdensity(p: dict, data: dict) -> Any:
        logits = data["x"] @ p["beta"]
        return norm.logpdf(p["beta"], 0, 5).sum() + jnp.sum(data["y"] * logits - jax.nn.softplus(logits))

    return Posterior(logdensity, {"beta": np.zeros(columns)}, {"x": x, "y": y.astype(float)})


def volatility(size: int = 2500) -> Posterior:
    """Log variances follow an autoregression, written through its standard normal shocks."""

    def log_variances(p: dict) -> Any:
        def step(level: Any, shock: Any) -> Any:
            return (p["phi"] * level + shock,) * 2

        shocks = p["sigma"] * p["shocks"]
        first = shocks[0] / jnp.sqrt(1 - p["phi"] ** 2)
        return p["mu"] + jnp.append(first, jax.lax.scan(step, first, shocks[1:])[1])

    def logdensity(p: dict, y: Any) -> Any:
        prior = (
            cauchy.logpdf(p["mu"], 0, 10) + cauchy.logpdf(p["sigma"], 0, 5) + norm.logpdf(p["shocks"]).sum()
        )
        return prior + norm.logpdf(y, 0, jnp.exp(log_variances(p) / 2)).sum()

    random, levels = np.random.default_rng(2), [0.0]
    for shock in random.normal(0, 0.25, size - 4):
        levels.append(0.95 * levels[-1] + shock)
    y = random.normal(0, np.exp((np.array(levels) - 1) / 2))
    init = {"mu": 0.0, "phi": 0.0, "sigma": 1.0, "shocks": np.zeros(len(y))}
    constraints = {"phi": jm.constraints.interval(-1, 1), "sigma": jm.constraints.positive}
    return Posterior(logdensity, init, y, constraints, native_data={"y": y})


def football_per_match() -> Posterior:
    season = football.premier_league_2013_14()

    def logdensity(p: dict, matches: dict) -> Any:
        att, defence = (jnp.append(0, p[name]) for name in ("att", "def"))
        at_home = p["home"] + att[matches["home"]] - defence[matches["away"]]
        away = att[matches["away"]] - defence[matches["home"]]
        total = jnp.sum(matches["home_goals"] * at_home - jnp.exp(at_home))
        total += jnp.sum(matches["away_goals"] * away - jnp.exp(away)) + norm.logpdf(p["home"], 0, 100)
        for name in "att", "def":
            mu, tau = p[f"mu_{name}"], p[f"tau_{name}"]
            total += norm.logpdf(p[name], mu, tau**-0.5).sum() + norm.logpdf(mu, 0, 100)
            total += -0.9 * jnp.log(tau) - 0.1 * tau
        return total

    matches = {name: getattr(season, name) for name in ("home", "away", "home_goals", "away_goals")}
    init: dict = {"home": 0.0, "att": np.zeros(19), "def": np.zeros(19), "mu_att": 0.0, "mu_def": 0.0}
    precisions = dict.fromkeys(("tau_att", "tau_def"), 1.0)
    constraints, native_data = (
        dict.fromkeys(precisions, jm.constraints.positive),
        matches | {"host": season.home},
    )
    del native_data["home"]  # in Stan, that is the parameter's name
    return Posterior(
        logdensity, init | precisions, matches, constraints, select=drop_pinned_team, native_data=native_data
    )


def drop_pinned_team(draws: dict) -> dict:
    """`football.sample` shows a strength for the first team too."""
    return {name: x[..., -19:] if name in ("att", "def") else x for name, x in draws.items()}


MODELS: dict[str, Callable[[], Posterior]] = {
    "gaussian": gaussian,
    "logistic": logistic,
    "volatility": volatility,
}
