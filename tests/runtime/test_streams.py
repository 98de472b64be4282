"""A chain's random numbers depend only on the seed, the chain's index and the step."""

import dataclasses
from functools import cache, partial

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc import keys
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.runtime import devices, layout
from jaxmcmc.runtime.job import Job
from jaxmcmc.target import Target
from jaxmcmc.testing import ALPHA, counts_follow
from tests.support import assert_same, slow_except, standard_normal

KEY_DATA = np.array([1, 2], np.uint32)


def mixture(p):
    return standard_normal(p["x"] - p["z"]) + standard_normal(p["y"])


def propose_uniform(key, y):
    return y + jax.random.randint(key, (), -2, 3).astype(y.dtype)


BLOCKS = {"z": jm.Enumerate([0, 1]), "x": jm.RandomWalk(1.0), "y": jm.Metropolis(propose_uniform)}
MODELS = {
    "lattice walk": (lambda x: standard_normal(x / 4), np.zeros(2, int), jm.LatticeWalk(3, -20, 20)),
    "random walk": (standard_normal, np.zeros(3), jm.RandomWalk(1.0)),
    "gibbs": (mixture, {"z": 0, "x": 0.0, "y": 0.0}, jm.Gibbs(BLOCKS)),
    "tempered": (standard_normal, np.zeros(2), jm.Tempered(jm.RandomWalk(1.0), num_rungs=3)),
}
CALLS = {
    name: partial(jm.sample, density, init, kernel=kernel, num_chains=67, num_warmup=30, num_draws=45, seed=0)
    for name, (density, init, kernel) in MODELS.items()
}


@cache
def sample_with_default_layout(name):
    return CALLS[name]().draws


@pytest.mark.parametrize("name", slow_except(CALLS, "random walk", "gibbs"))
@pytest.mark.parametrize("sizes", slow_except([(5, 2, 3), (67, 1, 1), (16, 64, 2)], (5, 2, 3)), ids=str)
def test_draws_do_not_depend_on_the_tile_size_block_size_or_thread_count(name, sizes, monkeypatch):
    expected, plan_layout = sample_with_default_layout(name), layout.plan_layout
    changes = dict(zip(("tile_chains", "block_steps", "num_threads"), sizes, strict=True))
    monkeypatch.setattr(
        layout, "plan_layout", lambda *args: dataclasses.replace(plan_layout(*args), **changes)
    )
    assert_same(CALLS[name]().draws, expected)


def test_draws_do_not_depend_on_the_core_count(monkeypatch):
    expected = sample_with_default_layout("random walk")
    monkeypatch.setattr(devices, "count_cores", lambda: 7)
    assert_same(CALLS["random walk"]().draws, expected)


def test_a_stream_key_addresses_one_table_of_bits():
    def generate_bits(first_step, first_chain, shape):
        return jax.random.bits(keys.make_stream_key(KEY_DATA, first_step, first_chain), shape, np.uint32)

    table = generate_bits(0, 0, (9, 3, 11))
    assert_same(generate_bits(4, 6, (2, 3, 5)), table[4:6, :, 6:])
    assert len(np.unique(table)) == table.size


@pytest.mark.parametrize("lag", [(1, 0), (0, 1), (1, 1), (1, -1), (0, 64), (64, 0)], ids=str)
def test_the_bits_of_different_steps_and_chains_are_independent(lag):
    bits = np.asarray(jax.random.bits(keys.make_stream_key(KEY_DATA), (1024, 512), np.uint32))
    axis = 0 if lag[0] else 1
    is_first = np.indices(bits.shape)[axis] // lag[axis] % 2 == 0  # so that no word is in two pairs
    for digits in bits >> 28, bits & 15:
        pairs = (16 * digits + np.roll(digits, np.negative(lag), (0, 1)))[is_first]
        assert counts_follow(np.bincount(pairs), np.full(256, 1 / 256))


def has_uncorrelated_noise(name):
    """Over all entries of a kernel's noise, such as its blocks and rungs, in adjacent steps and chains."""
    density, init, kernel = MODELS[name]
    transition = Job.trace(Target(density), init, Options(kernel=kernel), ModelInfo()).transition
    noise = jax.jit(lambda: transition.draw_noise(keys.make_stream_key(KEY_DATA), 128, (128,)))()
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(noise) if leaf.ndim > 1]
    entries = np.concatenate([leaf.reshape(128, -1, 128) for leaf in leaves], axis=1).swapaxes(0, 1)
    entries = entries[entries.std(axis=(1, 2)) > 0]
    shifted = [entries[:, step::2, chain::2] for step in range(2) for chain in range(2)]
    samples = np.concatenate(shifted).reshape(-1, 64 * 64)
    correlations = stats.spearmanr(samples, axis=1).statistic[np.triu_indices(len(samples), 1)]
    return 64 * np.abs(correlations).max() < stats.norm.isf(ALPHA / 2 / len(correlations))


@pytest.mark.parametrize("name", MODELS)
def test_the_noise_of_different_chains_steps_blocks_and_rungs_is_uncorrelated(name):
    assert has_uncorrelated_noise(name)


def test_the_correlation_check_detects_blocks_that_share_a_key(monkeypatch):
    monkeypatch.setattr(jax.random, "split", lambda key, count=2: jax.numpy.stack([key] * count))
    monkeypatch.setattr(jax.random, "fold_in", lambda key, data: key)
    assert not has_uncorrelated_noise("gibbs")
