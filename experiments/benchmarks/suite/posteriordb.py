"""Eleven posteriors of posteriordb (Magnusson, Bürkner and Vehtari), read from a directory.

The directory holds `data/NAME.json` and `reference/NAME-MODEL.json`. Every start is naive.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, cauchy, gamma, norm, t

import jaxmcmc as jm
from experiments.benchmarks.suite.posterior import Estimates, Posterior

type Data = dict[str, np.ndarray]


def eight_schools(data: Data) -> Posterior:
    def report(p: dict, data: Data) -> dict:
        return {"theta": p["mu"] + p["tau"] * p["eta"], "mu": p["mu"], "tau": p["tau"]}

    def logdensity(p: dict, data: Data) -> Any:
        prior = norm.logpdf(p["eta"]).sum() + norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
        return prior + norm.logpdf(data["y"], report(p, data)["theta"], data["sigma"]).sum()

    init = {"eta": np.zeros(8), "mu": 0.0, "tau": 1.0}
    return Posterior(logdensity, init, data, {"tau": jm.constraints.positive}, report)


def regression(x: np.ndarray, y: np.ndarray, log_prior: Any) -> Posterior:
    def logdensity(p: dict, data: Data) -> Any:
        return log_prior(p) + norm.logpdf(data["y"], data["x"] @ p["beta"], p["sigma"]).sum()

    init = {"beta": np.zeros(x.shape[1]), "sigma": 1.0}
    return Posterior(logdensity, init, {"x": x, "y": y}, {"sigma": jm.constraints.positive})


def with_intercept(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(columns[0])), *columns])


def ark(data: Data) -> Posterior:
    y = data["y"]
    posterior = regression(
        with_intercept(*(y[5 - lag : -lag] for lag in range(1, 6))),
        y[5:],
        lambda p: norm.logpdf(p["beta"], 0, 10).sum() + cauchy.logpdf(p["sigma"], 0, 2.5),
    )
    return replace(posterior, report=lambda p, _: p | {"alpha": p["beta"][0], "beta": p["beta"][1:]})


def kidiq(data: Data) -> Posterior:
    x = with_intercept(data["mom_hs"], data["mom_iq"], data["mom_hs"] * data["mom_iq"])
    return regression(x, data["kid_score"], lambda p: cauchy.logpdf(p["sigma"], 0, 2.5))


def earnings(data: Data) -> Posterior:
    return regression(with_intercept(data["height"]), data["earn"], lambda p: 0.0)


def sblrc(data: Data) -> Posterior:
    return regression(
        data["X"], data["y"], lambda p: norm.logpdf(p["beta"], 0, 10).sum() + norm.logpdf(p["sigma"], 0, 10)
    )


def mesquite(data: Data) -> Posterior:
    sizes = (np.log(data[name]) for name in ("diam1", "diam2", "canopy_height", "total_height", "density"))
    return regression(with_intercept(*sizes, data["group"]), np.log(data["weight"]), lambda p: 0.0)


def diamonds(data: Data) -> Posterior:
    def log_prior(p: dict) -> Any:
        return (
            norm.logpdf(p["beta"][1:]).sum()
            + t.logpdf(p["beta"][0], 3, 8, 10)
            + t.logpdf(p["sigma"], 3, 0, 10)
        )

    x = data["X"][:, 1:]
    return replace(
        regression(with_intercept(*(x - x.mean(axis=0)).T), data["Y"], log_prior),
        report=lambda p, _: {"Intercept": p["beta"][0], "b": p["beta"][1:], "sigma": p["sigma"]},
    )


def garch(data: Data) -> Posterior:
    def report(p: dict, data: Data) -> dict:
        return {name: p[name] for name in ("mu", "alpha0", "alpha1")} | {"beta1": (1 - p["alpha1"]) * p["u"]}

    def logdensity(p: dict, data: Data) -> Any:
        beta1, first = report(p, data)["beta1"], data["sigma1"] ** 2

        def step(variance: Any, y: Any) -> Any:
            return p["alpha0"] + p["alpha1"] * (y - p["mu"]) ** 2 + beta1 * variance, variance

        _, variances = jax.lax.scan(step, first, data["y"])
        return norm.logpdf(data["y"], p["mu"], jnp.sqrt(variances)).sum() + jnp.log1p(-p["alpha1"])

    init = {"mu": 0.0, "alpha0": 1.0, "alpha1": 0.5, "u": 0.5}
    constraints = {"alpha0": jm.constraints.positive}
    constraints |= dict.fromkeys(("alpha1", "u"), jm.constraints.unit_interval)
    return Posterior(logdensity, init, data, constraints, report)


def gp_pois_regr(data: Data) -> Posterior:
    def report(p: dict, data: Data) -> dict:
        gaps = data["x"][:, None] - data["x"]
        covariance = p["alpha"] ** 2 * jnp.exp(-(gaps**2) / (2 * p["rho"] ** 2)) + 1e-10 * jnp.eye(len(gaps))
        return {"rho": p["rho"], "alpha": p["alpha"], "f": jnp.linalg.cholesky(covariance) @ p["eta"]}

    def logdensity(p: dict, data: Data) -> Any:
        f = report(p, data)["f"]
        prior = gamma.logpdf(p["rho"], 25, scale=1 / 4) + norm.logpdf(p["alpha"], 0, 2)
        return prior + norm.logpdf(p["eta"]).sum() + jnp.sum(data["k"] * f - jnp.exp(f))

    init = {"rho": 1.0, "alpha": 1.0, "eta": np.zeros(len(data["x"]))}
    return Posterior(logdensity, init, data, dict.fromkeys(("rho", "alpha"), jm.constraints.positive), report)


def hmm_example(data: Data) -> Posterior:
    def logdensity(p: dict, data: Data) -> Any:
        log_theta = jnp.log(jnp.stack([p["theta1"], p["theta2"]]))
        emitted = norm.logpdf(data["y"][:, None], p["mu"])

        def step(forward: Any, emitted: Any) -> Any:
            return jax.nn.logsumexp(forward[:, None] + log_theta, axis=0) + emitted, None

        last, _ = jax.lax.scan(step, emitted[0], emitted[1:])
        return jax.nn.logsumexp(last) + norm.logpdf(p["mu"], np.array([3.0, 10.0])).sum()

    init = {"theta1": np.full(2, 0.5), "theta2": np.full(2, 0.5), "mu": np.array([1.0, 2.0])}
    constraints = dict.fromkeys(("theta1", "theta2"), jm.constraints.simplex)
    return Posterior(logdensity, init, data, constraints | {"mu": jm.constraints.positive_ordered_vector})


def low_dim_gauss_mix(data: Data) -> Posterior:
    def logdensity(p: dict, data: Data) -> Any:
        first = jnp.log(p["theta"]) + norm.logpdf(data["y"], p["mu"][0], p["sigma"][0])
        second = jnp.log1p(-p["theta"]) + norm.logpdf(data["y"], p["mu"][1], p["sigma"][1])
        prior = norm.logpdf(p["mu"], 0, 2).sum() + norm.logpdf(p["sigma"], 0, 2).sum()
        return prior + beta.logpdf(p["theta"], 5, 5) + jnp.logaddexp(first, second).sum()

    init = {"mu": np.array([0.0, 1.0]), "sigma": np.ones(2), "theta": 0.5}
    constraints = {"mu": jm.constraints.ordered_vector, "sigma": jm.constraints.positive}
    return Posterior(logdensity, init, data, constraints | {"theta": jm.constraints.unit_interval})


MODELS = {
    "eight_schools": eight_schools,
    "arK": ark,
    "garch": garch,
    "gp_pois_regr": gp_pois_regr,
    "hmm_example": hmm_example,
    "low_dim_gauss_mix": low_dim_gauss_mix,
    "kidiq": kidiq,
    "earnings": earnings,
    "diamonds": diamonds,
    "sblrc": sblrc,
    "mesquite": mesquite,
}


def read(name: str, directory: Path) -> Posterior:
    fields = json.loads((directory / "data" / f"{name}.json").read_bytes())
    posterior = MODELS[name]({field: np.asarray(value, float) for field, value in fields.items()})
    if not (paths := sorted((directory / "reference").glob(f"{name}-*.json"))):
        raise FileNotFoundError(f"{directory / 'reference'} holds no {name}-*.json")
    entries = json.loads(paths[0].read_bytes())
    rows = [entries[entry] for entry in sorted(entries, key=lambda entry: entry.partition("[")[0])]
    mean, sd, mcse = (np.array([row[column] for row in rows]) for column in ("mean", "sd", "mcse_mean"))
    return replace(posterior, reference=Estimates(mean, sd, mcse, None))
