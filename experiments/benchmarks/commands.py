"""`jaxmcmc football`, from a new process to its table, beside a NumPyro script that does the same."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from experiments.benchmarks.harness import Benchmark

# Two chains of 2000 give about the 4000 effective draws of our default.
SCRIPT = """
import json, sys, numpyro
numpyro.set_host_device_count(2)
import jax, jax.numpy as jnp, numpy as np, pandas as pd, numpyro.distributions as dist
table = pd.read_csv(sys.argv[1])
sides, teams = pd.factorize(table[["home", "away"]].to_numpy().ravel(), sort=True)
home, away = sides.reshape(-1, 2).T

def model():
    taus = (numpyro.sample(f"tau_{name}", dist.Gamma(0.1, 0.1)) for name in ("att", "def"))
    att, defence = (
        numpyro.sample(name, dist.ZeroSumNormal(tau**-0.5, (len(teams),)))
        for name, tau in zip(("att", "def"), taus)
    )
    base, bonus = (numpyro.sample(name, dist.Normal(0, 100)) for name in ("intercept", "home"))
    rates = jnp.exp(base + jnp.stack([bonus + att[home] - defence[away], att[away] - defence[home]], 1))
    numpyro.sample("goals", dist.Poisson(rates), obs=table[["home_goals", "away_goals"]].to_numpy())

sizes = {"num_warmup": 500, "num_samples": 2000, "num_chains": 2}
run = numpyro.infer.MCMC(numpyro.infer.NUTS(model), progress_bar=False, **sizes)
run.run(jax.random.key(int(sys.argv[2])))
print(json.dumps({"home": {"mean": float(run.get_samples()["home"].mean())}}))
"""
HOME_ERROR = 0.008  # five standard errors of the difference, for an sd of 0.062 and an ESS of 3000 a side


def require_same_home(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if not (ours["converged"] and abs(ours["home"]["mean"] - theirs["home"]["mean"]) < HOME_ERROR):
        raise AssertionError(f"home differs: {ours['home']} and {theirs['home']}")


def build_benchmark(name: str, directory: str) -> Benchmark:
    """Each side keeps its programs in `directory`, unless that is empty."""
    ours = {"JAXMCMC_CACHE_DIR": directory, "JAX_COMPILATION_CACHE_DIR": ""}
    peer = {"JAX_COMPILATION_CACHE_DIR": directory, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    path = str(files("jaxmcmc.models.football") / "premier_league_2013_14.csv")

    def run(variables: dict[str, str], *args: Any) -> Any:
        command = [sys.executable, *map(str, args)]
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    return Benchmark(
        f"jaxmcmc football, {name}",
        2,
        1,
        lambda seed: run(ours, "-m", "jaxmcmc", "football", path, "--json", "--seed", seed),
        lambda seed, _: run(peer, "-c", SCRIPT, path, seed),
        require_same_home,
        unit="call",
        try_philox=False,
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    with tempfile.TemporaryDirectory() as directory:
        if not quick:
            yield build_benchmark("cold", "")
        yield build_benchmark("both with a compilation cache", directory)
