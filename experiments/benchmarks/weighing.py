"""Rejection and importance sampling, beside vectorised NumPy and SciPy."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpyro import distributions
from scipy import special, stats

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark, require_same_mean

WIDTH, CHUNK = 1.2, 2**14  # the peer is fastest in pieces that stay in the cache


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    for dimensions in (5,) if quick else (1, 5, 20):
        yield from _build_for_dimensions(dimensions, 10**5 if quick else 10**7)


def _build_for_dimensions(dimensions: int, proposals: int) -> Iterator[Benchmark]:
    proposal, bound = distributions.Normal(np.zeros(dimensions), WIDTH), dimensions * np.log(WIDTH)

    def logdensity(x: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(x).sum()

    def draw_weighted_chunks(random: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In float32, with the densities written out, which is faster than scipy.stats."""
        for start in range(0, proposals, CHUNK):
            z = random.standard_normal((min(CHUNK, proposals - start), dimensions), np.float32)
            x = WIDTH * z
            yield x, (np.einsum("nd,nd->n", z, z) - np.einsum("nd,nd->n", x, x)) / 2 + np.float32(bound)

    def sample_by_rejection(seed: int, keys: str) -> np.ndarray:
        random = np.random.default_rng(seed)
        return np.concatenate(
            [
                x[random.random(len(x), np.float32) < np.exp(log_w - np.float32(bound))]
                for x, log_w in draw_weighted_chunks(random)
            ]
        )

    def sample_by_importance(seed: int, keys: str) -> Any:
        draws, log_weights = map(
            np.concatenate, zip(*draw_weighted_chunks(np.random.default_rng(seed)), strict=True)
        )
        weights = np.exp(log_weights - (total := special.logsumexp(log_weights)))
        return draws, log_weights, total, 1 / (weights @ weights)

    def check_rejection(ours: Any, theirs: np.ndarray) -> None:
        if stats.ks_2samp(ours.draws[: 10**5, 0], theirs[: 10**5, 0]).pvalue < 1e-6:
            raise AssertionError("the two sides' draws differ")

    accepted = int(proposals * WIDTH**-dimensions)
    yield Benchmark(
        f"rejection, {dimensions} dimensions",
        2,
        proposals,
        lambda seed: jm.rejection_sample(logdensity, proposal, bound, num_draws=accepted, seed=seed),
        sample_by_rejection,
        check_rejection,
        unit="proposal",
        try_philox=False,
    )
    yield Benchmark(
        f"importance, {dimensions} dimensions",
        2,
        proposals,
        lambda seed: jm.importance_sample(logdensity, proposal, num_draws=proposals, seed=seed),
        sample_by_importance,
        lambda ours, theirs: require_same_mean("the log weight", ours.log_weights, theirs[1]),
        unit="proposal",
        try_philox=False,
    )
