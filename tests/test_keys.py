import jax
import numpy as np
import pytest
from scipy import stats

from jaxmcmc import keys
from jaxmcmc.kernels.lattice_walk import _multiply_high
from jaxmcmc.testing import counts_follow, follows, mean_is

KEY = keys.wrap(np.array([1, 2], np.uint32))


def generate_splitmix64(state, count):
    """The published algorithm, in Python's integers."""
    for _ in range(count):
        state = word = (state + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        yield word ^ word >> 31


def test_the_bits_are_those_of_splitmix64():
    expected = list(generate_splitmix64(1 << 32 | 2, 100))
    assert jax.random.bits(KEY, (100,), np.uint32).tolist() == [word >> 32 for word in expected]
    with jax.enable_x64(True):
        assert jax.random.bits(KEY, (100,), np.uint64).tolist() == expected


def test_split_and_fold_in_give_distinct_keys():
    folded = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(100_000))
    words = np.concatenate([jax.random.key_data(k) for k in (folded, jax.random.split(KEY, 100_000))])
    assert len(np.unique(words, axis=0)) == len(words)


def test_adjacent_keys_give_independent_streams():
    def draw_digits(index):
        return jax.random.bits(jax.random.fold_in(KEY, index), (4,), np.uint32) >> 28

    digits = np.asarray(jax.vmap(draw_digits)(np.arange(200_000)))
    for first, second in (digits[::2], digits[1::2]), (digits[:, 0], digits[:, 1]):
        assert counts_follow(np.bincount((16 * first + second).ravel()), np.full(256, 1 / 256))


@pytest.mark.parametrize("axis", [0, 1])
def test_batched_bits_support_vmap(axis):
    grid = jax.random.split(KEY, (2, 3))
    actual = jax.jit(jax.vmap(lambda row: keys.generate_batched_bits(row, 32, (4,)), axis))(grid)
    expected = jax.vmap(jax.vmap(lambda key: jax.random.bits(key, (4,), np.uint32), out_axes=1), axis)(grid)
    np.testing.assert_array_equal(actual, expected)


def test_normal_draws_are_normal_into_the_tails():
    draws = np.asarray(keys.normal(KEY, (4_000_000,)), float)
    edges = np.array([-np.inf, -4.3, -3.5, -2, -1, -0.01, 0, 0.01, 1, 2, 3.5, 4.3, np.inf])
    assert follows(draws, stats.norm)
    assert counts_follow(np.histogram(draws, edges)[0], np.diff(stats.norm.cdf(edges)))
    assert mean_is(np.c_[draws**2, draws**4, draws * np.roll(draws, 1)], [1, 3, 0])
    assert not follows(1.01 * draws, stats.norm)


def test_log_uniforms_are_finite_and_exponential():
    draws = np.asarray(keys.log_uniform(KEY, (2_000_000,)))
    assert -23 < draws.min() <= draws.max() <= 0
    assert follows(-draws, stats.expon)


def test_each_seed_has_its_own_key_data():
    seeds = [0, 1, -1, 2**32, 2**70, jax.random.key(5), jax.random.key(6)]
    assert len({keys.derive_key_data(seed, 1).tobytes() for seed in seeds}) == len(seeds)


@pytest.mark.parametrize(("first", "second"), [(7, np.int64(7)), (jax.random.key(5), jax.random.PRNGKey(5))])
def test_equivalent_seeds_give_the_same_keys(first, second):
    np.testing.assert_array_equal(keys.derive_key_data(first, 3), keys.derive_key_data(second, 3))


def test_the_high_word_of_a_product():
    words = np.append(np.random.default_rng(0).integers(2**32, size=200), [0, 1, 2**32 - 1]).astype(np.uint64)
    actual = _multiply_high(jax.numpy.asarray(words[:, None], np.uint32), jax.numpy.asarray(words, np.uint32))
    np.testing.assert_array_equal(actual, words[:, None] * words >> np.uint64(32))
