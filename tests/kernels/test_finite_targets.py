"""Kernels on a few states, against transition matrices built here from the definitions."""

import itertools
from functools import cache
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import ALPHA, counts_follow, mean_is, step_from
from tests.support import slow_except

SIZE = 6
TARGET = np.array([1, 3, 2, 6, 4, 1.5]) / 17.5
SYMMETRIC = sum(p * np.roll(np.eye(SIZE), k, 1) for k, p in [(1, 0.3), (-1, 0.3), (3, 0.4)])
ASYMMETRIC = sum(p * np.roll(np.eye(SIZE), k, 1) for k, p in [(1, 0.5), (-1, 0.2), (2, 0.1), (-2, 0.2)])
NUM_CHAINS = 120_000


def logdensity(x):
    return jnp.log(TARGET)[x]


def propose_from(matrix):
    return lambda key, x: jax.random.categorical(key, jnp.log(matrix)[x]).astype(x.dtype)


def log_proposal(to, start):
    return jnp.log(ASYMMETRIC)[start, to]


def build_ring_matrix(radius):
    return sum(np.roll(np.eye(SIZE), k, 1) for k in range(-radius, radius + 1) if k) / (2 * radius)


def clipped_walk(key, x):
    return jnp.clip(x + jax.random.choice(key, np.array([-2, -1, 1, 2])), 0, SIZE - 1)


def compute_exact_matrix(target, proposal, limit=1.0):
    flow = target[:, None] * proposal
    ratio = np.divide(flow.T, flow, out=np.zeros_like(flow), where=flow > 0)
    moves = proposal * np.minimum(ratio, limit)
    return moves + np.diag(1 - moves.sum(axis=1))


class Case(NamedTuple):
    kernel: object
    proposal: np.ndarray


CORRECT = {
    "lattice": Case(jm.LatticeWalk(2, 0, SIZE - 1), build_ring_matrix(2)),
    "metropolis": Case(jm.Metropolis(propose_from(SYMMETRIC)), SYMMETRIC),
    "hastings": Case(jm.MetropolisHastings(propose_from(ASYMMETRIC), log_proposal), ASYMMETRIC),
    "adapter": Case(jm.Adapter(lambda f: blackjax.rmh(f, propose_from(SYMMETRIC))), SYMMETRIC),
}
BROKEN = {
    "lattice that clips": Case(jm.Metropolis(clipped_walk), build_ring_matrix(2)),
    "omits q": Case(jm.Metropolis(propose_from(ASYMMETRIC)), ASYMMETRIC),
    "inverts q": Case(
        jm.MetropolisHastings(propose_from(ASYMMETRIC), lambda to, start: log_proposal(start, to)), ASYMMETRIC
    ),
    "adapter that omits q": Case(jm.Adapter(lambda f: blackjax.rmh(f, propose_from(ASYMMETRIC))), ASYMMETRIC),
}
CASES = CORRECT | BROKEN
for_each_case = pytest.mark.parametrize("name", CASES)


@cache
def count_transitions(name, steps=1):
    """Counts of (start, end) over chains that start from exact draws."""
    starts = np.random.default_rng(0).choice(SIZE, NUM_CHAINS, p=TARGET)
    ends = step_from(starts, CASES[name].kernel, logdensity, steps)
    return np.bincount(starts * SIZE + ends, minlength=SIZE**2).reshape(SIZE, SIZE)


@pytest.mark.parametrize("proposal", [build_ring_matrix(2), SYMMETRIC, ASYMMETRIC])
def test_the_exact_matrices_are_reversible_and_reach_every_state(proposal):
    matrix = compute_exact_matrix(TARGET, proposal)
    flow = TARGET[:, None] * matrix
    assert matrix.min() >= -1e-15
    np.testing.assert_allclose(flow, flow.T, atol=1e-12)
    np.testing.assert_allclose(np.linalg.matrix_power(matrix, 500), np.tile(TARGET, (SIZE, 1)), atol=1e-12)


def test_weights_without_the_min_break_detailed_balance():
    weights = compute_exact_matrix(TARGET, SYMMETRIC, limit=np.inf)
    flow = TARGET[:, None] * weights
    assert np.abs(flow - flow.T).max() > 0.01
    assert np.abs(TARGET @ weights - TARGET).max() > 0.01


@for_each_case
def test_the_empirical_matrix_is_the_exact_one(name):
    assert counts_follow(count_transitions(name), compute_exact_matrix(TARGET, CASES[name].proposal)) == (
        name in CORRECT
    )


@for_each_case
def test_detailed_balance(name):
    forward, reverse = (
        count_transitions(name)[np.triu_indices(SIZE, 1)],
        count_transitions(name).T[np.triu_indices(SIZE, 1)],
    )
    used = forward + reverse > 0
    statistic = ((forward - reverse)[used] ** 2 / (forward + reverse)[used]).sum()
    assert (stats.chi2.sf(statistic, used.sum()) > ALPHA) == (name in CORRECT)


@for_each_case
@pytest.mark.parametrize("steps", [1, 20])
def test_exact_draws_stay_exact(name, steps):
    counts = count_transitions(name, steps)
    assert counts.trace() < 0.7 * NUM_CHAINS  # the identity kernel is invariant too
    assert counts_follow(counts.sum(axis=0), TARGET) == (name in CORRECT)


@pytest.mark.parametrize("name", CORRECT)
def test_successive_steps_use_fresh_noise(name):
    matrix = compute_exact_matrix(TARGET, CORRECT[name].proposal)
    assert counts_follow(count_transitions(name, 3), np.linalg.matrix_power(matrix, 3))
    assert not counts_follow(count_transitions(name, 3), np.linalg.matrix_power(matrix, 2))


@pytest.mark.parametrize("name", CORRECT)
def test_the_acceptance_rate_is_the_exact_one(name):
    starts = jm.PerChain(np.random.default_rng(0).choice(SIZE, NUM_CHAINS, p=TARGET))
    result = jm.sample(
        logdensity, starts, kernel=CORRECT[name].kernel, num_warmup=0, num_draws=1, thin=5, seed=2
    )
    exact = 1 - TARGET @ compute_exact_matrix(TARGET, CORRECT[name].proposal).diagonal()
    assert mean_is(result.stats["acceptance_rate"], exact)


@pytest.mark.parametrize("name", slow_except(CASES, "lattice", "hastings", "adapter", "omits q"))
def test_a_bound_kernel_has_the_exact_matrix(name):
    chain = CASES[name].kernel.bind(logdensity)
    starts = np.arange(NUM_CHAINS) % SIZE
    keys = jax.random.split(jax.random.key(3), NUM_CHAINS)
    ends = jax.jit(jax.vmap(lambda key, x: chain.step(key, chain.init(x))[0].position))(keys, starts)
    counts = np.bincount(starts * SIZE + ends, minlength=SIZE**2).reshape(SIZE, SIZE)
    assert counts_follow(counts, compute_exact_matrix(TARGET, CASES[name].proposal)) == (name in CORRECT)


def test_a_lattice_walk_in_two_dimensions_wraps_in_each():
    low, side = -1, 4
    target = np.random.default_rng(1).uniform(1, 5, (side, side))
    states = np.array(list(itertools.product(range(side), repeat=2)))
    distance = np.abs(states[:, None] - states)
    proposal = (np.minimum(distance, side - distance).max(axis=-1) == 1) / 8

    starts = np.arange(NUM_CHAINS) % len(states)
    kernel = jm.LatticeWalk(1, low, low + side - 1)
    ends = step_from(states[starts] + low, kernel, lambda x: jnp.log(target)[x[0] - low, x[1] - low]) - low
    counts = np.bincount(starts * side**2 + ends @ [side, 1], minlength=side**4).reshape(side**2, -1)
    assert counts_follow(counts, compute_exact_matrix(target.ravel(), proposal))
    assert not counts_follow(counts, compute_exact_matrix(target.T.ravel(), proposal))


@pytest.mark.parametrize(
    ("radius", "dimensions"), [(1, 1), (20, 2), pytest.param(2, 3, marks=pytest.mark.slow), (1, 6)]
)
def test_lattice_moves_are_uniform_and_never_stay(radius, dimensions):
    side = 2 * radius + 1
    jumps = step_from(np.zeros((NUM_CHAINS, dimensions), int), jm.LatticeWalk(radius, -50, 50), lambda x: 0.0)
    counts = np.bincount((jumps + radius) @ side ** np.arange(dimensions), minlength=side**dimensions)
    moves = np.arange(side**dimensions) != side**dimensions // 2
    assert counts_follow(counts, moves / moves.sum())
