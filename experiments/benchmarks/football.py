"""The 2013-14 Premier League posterior under a random walk."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.blackjax_peer import build_gaussian_walk, build_peer
from experiments.benchmarks.harness import Benchmark
from jaxmcmc.models import football

MATCHES = football.premier_league_2013_14()
SCALE, THIN = 0.05, 5
START = np.r_[np.zeros(41), 1, 1].astype(np.float32)  # inside the support, as the peer needs
NAMED_START = {"home": 0, "att": np.zeros(20), "def": np.zeros(20)}
NAMED_START |= {"mu_att": 0, "mu_def": 0, "tau_att": 1, "tau_def": 1}


def per_match_logdensity(x: jax.Array) -> jax.Array:
    """As a user would write it, on one vector: home, 19 attacks, 19 defences, two means, two precisions."""
    home, strengths, mu, tau = x[0], x[1:39].reshape(2, 19), x[39:41], x[41:]
    att, defence = jnp.concatenate([jnp.zeros((2, 1)), strengths], axis=1)
    home_rate = home + att[MATCHES.home] - defence[MATCHES.away]
    away_rate = att[MATCHES.away] - defence[MATCHES.home]
    likelihood = jnp.sum(MATCHES.home_goals * home_rate - jnp.exp(home_rate))
    likelihood += jnp.sum(MATCHES.away_goals * away_rate - jnp.exp(away_rate))
    squares = jnp.sum((strengths - mu[:, None]) ** 2, axis=1)
    prior = jnp.sum(8.6 * jnp.log(tau) - tau * (0.1 + squares / 2) - 5e-5 * mu**2) - 5e-5 * home**2
    return jnp.where(jnp.all(tau > 0), likelihood + prior, -jnp.inf)


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    chains, draws = (256, 20) if quick else (4096, 200)
    options: dict = {"kernel": jm.RandomWalk(SCALE), "num_chains": chains, "num_warmup": 0}
    options |= {"num_draws": draws, "thin": THIN}
    ours = {
        "football, the same per-match density": (
            2,
            lambda seed: jm.sample(per_match_logdensity, START, seed=seed, **options),
        ),
        "football.sample against the per-match density (model-level)": (
            8,
            lambda seed: football.sample(MATCHES, init=NAMED_START, seed=seed, **options),
        ),
    }
    for name, (goal, sample) in ours.items():
        blackjax = build_peer(build_gaussian_walk(per_match_logdensity, SCALE), START, chains, draws, THIN)
        yield Benchmark(name, goal, chains * draws * THIN, sample, blackjax)
