"""Conditional independence that is derived from a density's operations, checked by brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmcmc.factorization import Factorization

SIZE = 6
RNG = np.random.default_rng(0)
TABLE, MATRIX, ROWS = RNG.normal(size=3), RNG.normal(size=(3, 4)), RNG.normal(size=SIZE)
GROUPS = np.array([5, 0, 0, 2, 2, 3, 1])


def sum_sines(x):
    return jnp.sin(x + 0.3).sum()


def score_transitions(z, lag=1, reverse=False):
    def step(history, index):
        return jnp.append(history[1:], z[index]), jnp.sin(history[0] * z[index])

    return lax.scan(step, jnp.ones(lag, z.dtype), jnp.arange(SIZE), reverse=reverse)[1].sum()


def score_components(z):
    factors = jnp.linalg.cholesky(jnp.asarray(MATRIX @ MATRIX.T) * (1.0 + z[:, None, None]))
    return sum_sines(jax.scipy.linalg.solve_triangular(factors, jnp.ones((SIZE, 3, 1)), lower=True))


def write_to_reference(z):
    reference = jax.new_ref(jnp.zeros(()))
    reference[...] = 1.0 * z[0]
    return sum_sines(reference[...] * z)


# Each density, and the number of colors that it needs.
DENSITIES = {
    "plate": (lambda z: -jnp.sum((ROWS - jnp.asarray(TABLE)[z]) ** 2) / 2 + 3, 1),
    "repeated": (lambda z: 2 * sum_sines(z[:, None] * TABLE) - sum_sines(TABLE[:, None] * z), 1),
    "grouped": (lambda z: sum_sines(z[GROUPS] * np.arange(7)), 1),
    "one_hot": (lambda z: sum_sines(jax.nn.softmax(jax.nn.one_hot(z, 3) @ MATRIX)), 1),
    "checked": (lambda z: jnp.where(jnp.all(z < 2) & jnp.all(z >= 0), sum_sines(z), -jnp.inf), 1),
    "imputed": (lambda z: sum_sines(jnp.ones(9).at[GROUPS[:2]].set(z[:2]) * np.arange(9)), 1),
    "broadcast": (lambda z: jnp.sum(sum_sines(z) + TABLE), 1),
    "multivariate": (score_components, 1),
    "switch": (lambda z: jax.scipy.special.xlogy(ROWS**2, jnp.where(z > 0, 2.0, ROWS**2) + 1).sum(), 1),
    "two_switches": (lambda z: sum_sines(jnp.where(z > 0, 2.0, ROWS) * jnp.where(z > 1, ROWS, 3.0)), 1),
    "chain": (lambda z: sum_sines(z[1:] * z[:-1]), 2),
    "ring": (lambda z: sum_sines(z * jnp.roll(z, 1)), 2),
    "hub": (lambda z: sum_sines(z[0] * z), 2),
    "scattered": (lambda z: sum_sines(jnp.zeros(4).at[GROUPS[1:]].add(z)), 2),
    "scan": (score_transitions, 2),
    "reverse_scan": (lambda z: score_transitions(z, 2, reverse=True), 2),
    "columns": (lambda z: sum_sines(z.reshape(2, 3).T.sum(axis=1)), 2),
    "total": (lambda z: sum_sines(z.sum()), SIZE),
    "product": (lambda z: sum_sines(z) * jnp.sum(z * ROWS), SIZE),
    "any": (lambda z: jnp.where(jnp.any(z > 0), sum_sines(z), -jnp.inf), SIZE),
    "finite_fill": (lambda z: jnp.where(jnp.all(z < 2), sum_sines(z), -5.0), SIZE),
    "cumulative": (lambda z: sum_sines(jnp.cumsum(z)), SIZE),
    "self_indexed": (lambda z: sum_sines(z[2 * z] * ROWS), SIZE),
    "histogram": (lambda z: sum_sines(jnp.bincount(z, length=3)), SIZE),
    "recurrence": (lambda z: lax.scan(lambda c, x: (jnp.sin(c + x),) * 2, 0.0, 1.0 * z)[1].sum(), SIZE),
    "branch": (lambda z: lax.cond(z[0] > 0, sum_sines, lambda z: 1.0 * z.prod(), z), SIZE),
    "reference": (write_to_reference, SIZE),
}
STATES = np.array(list(itertools.product(range(3), repeat=SIZE)), np.int32)


def check_factorization(logdensity):
    """The terms of each component add up to the density, and do not change with the other components."""
    factorization = Factorization(logdensity, STATES[0])
    labels, colors = factorization.label_components(), factorization.colors

    def evaluate(z):
        sums, rest = factorization.sum_terms(z, labels)
        return logdensity(z), sums.sum() + rest, factorization.sum_terms(z, np.arange(SIZE))[0]

    exact, total, conditionals = jax.device_get(jax.jit(lambda states: lax.map(evaluate, states))(STATES))
    np.testing.assert_allclose(total, exact, rtol=1e-4, atol=1e-4)
    exact, conditionals = exact.reshape((3,) * SIZE), conditionals.T.reshape(SIZE, *(3,) * SIZE)
    for index, own in enumerate(conditionals):
        is_finite = np.isfinite(exact).all(axis=index)
        others = np.where(np.isfinite(exact), exact - np.where(np.isfinite(own), own, 0), 0)
        assert np.ptp(others, axis=index)[is_finite].max(initial=0) < 1e-3
        for other in np.flatnonzero(colors == colors[index]):
            assert other == index or (own == own.take([0], axis=other)).all()
    return factorization


@pytest.mark.parametrize("name", DENSITIES)
def test_independence_is_sound_and_found(name):
    logdensity, color_count = DENSITIES[name]
    assert check_factorization(logdensity).colors.max() + 1 == color_count


OPERATIONS = [
    lambda x, y: jnp.sin(x) * y,
    lambda x, y: x.T.reshape(2, 3) - y,
    lambda x, y: x[::-1] + y.sum(axis=0),
    lambda x, y: jnp.concatenate([x[:, 1:], y[:, :1]], axis=1),
    lambda x, y: jnp.pad(x, 1)[1:3, :3],
    lambda x, y: x[np.array([1, 1])] / 3,
    lambda x, y: x.at[0, np.array([2, 2, 0])].add(y[1]),
    lambda x, y: lax.dynamic_update_slice(x, y[:1, :2], (1, 1)),
    lambda x, y: jnp.take_along_axis(x, (y > 0.5).astype(int), axis=1),
    lambda x, y: x @ MATRIX[:, :3],
    lambda x, y: jnp.einsum("ab,ab->b", x, y) + x,
    lambda x, y: jnp.sort(x, axis=0),
    lambda x, y: lax.scan(lambda carry, row: (row, carry * row), y[0], x)[1],
]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(i, marks=pytest.mark.slow) for i in range(6, 100))]
)
def test_random_programs_are_factorized_soundly(seed):
    def logdensity(z):
        rng, arrays = np.random.default_rng(seed), [(z * ROWS).reshape(2, 3)]
        for index in rng.integers(len(OPERATIONS), size=3):
            arrays.append(OPERATIONS[index](arrays[-1], arrays[rng.integers(len(arrays))]))
        return sum_sines(arrays[-1]) - arrays[-2].sum()

    check_factorization(logdensity)


def test_an_index_that_may_be_replaced_is_not_assumed():
    def count_colors(groups):
        return Factorization(lambda z: sum_sines(z[groups] * z), STATES[0]).colors.max() + 1

    assert count_colors(np.arange(SIZE)) == 1
    assert jax.jit(count_colors)(np.arange(SIZE)) == SIZE


def test_long_plates_and_chains_need_one_and_two_colors():
    vector = np.zeros(100_000, np.int32)
    assert Factorization(lambda z: sum_sines(z), vector).colors.max() == 0
    assert Factorization(lambda z: sum_sines(z) + sum_sines(z.sum() + z), vector).is_fully_coupled

    def score_chain(z):
        return lax.scan(lambda last, i: (z[i], jnp.sin(last * z[i])), z[0], jnp.arange(len(z)))[1].sum()

    assert Factorization(score_chain, vector).colors.max() == 1
