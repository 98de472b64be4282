"""Each coupled chain follows its kernel, and the bound covers exact distances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from experiments.structures import EXACT_DISTANCES, KERNEL
from jaxmcmc import keys
from jaxmcmc.estimators import couplings
from jaxmcmc.estimators.mixing_time import STANDARD_ERRORS, compute_upper_bounds
from jaxmcmc.models import grid
from jaxmcmc.supports import read_supports
from jaxmcmc.target import Target
from jaxmcmc.testing import counts_follow, follows
from jaxmcmc.trees import describe_one_chain
from tests.support import slow_except, standard_normal

PAIRS, RING = 200_000, np.log([4.0, 1, 1, 1, 8, 1, 2])


def take_coupled_step(coupling, logdensity, leader, follower):
    """The positions of many pairs after one coupled step, as (pair, ...)."""
    starts = [np.broadcast_to(np.asarray(x)[..., None], (*np.shape(x), PAIRS)) for x in (leader, follower)]
    target = Target(logdensity, supports=read_supports(None, starts[0]))
    pair = coupling.build(target, describe_one_chain(starts[0], (PAIRS,)))

    @jax.jit
    def step(first, second):
        state = pair.init(first)
        state = state._replace(
            extra=state.extra._replace(state=pair.inner.init(second), time=state.extra.time + 1)
        )
        noise = jax.tree.map(
            lambda leaf: leaf[0], pair.draw_noise(keys.make_stream_key(np.zeros(2, np.uint32)), 1, (PAIRS,))
        )
        state, _ = pair.move(noise, state, {})
        return state.position, state.extra.state.position

    return [np.moveaxis(np.asarray(side), -1, 0) for side in step(*starts)]


def lattice_follower_is_correct(follower):
    coupling = couplings.Coupled(jm.LatticeWalk(2, 0, 6))
    _, ends = take_coupled_step(coupling, lambda x: 0.0, np.int32([0, 1]), np.int32(follower))
    jumps = (ends - follower + 2) % 7
    expected = np.zeros((7, 7))
    expected[:5, :5], expected[2, 2] = 1 / 24, 0
    return counts_follow(np.bincount(jumps @ [7, 1], minlength=49), expected.ravel())


@pytest.mark.parametrize("follower", [[0, 1], [1, 1], [6, 3], [3, 5], [2, 6]], ids=str)
def test_a_follower_on_a_lattice_makes_the_kernels_jumps(follower):
    assert lattice_follower_is_correct(follower)


def test_the_jump_check_detects_a_follower_that_proposes_no_move(monkeypatch):
    monkeypatch.setattr(
        couplings,
        "_couple_lattice_jump",
        lambda jump, lead, gap: jnp.where(abs(lead + gap) <= 2, lead + gap, -lead),
    )
    assert not lattice_follower_is_correct([1, 1])


def gaussian_follower_is_correct():
    scale, gap = np.float32([1, 3]), np.float32([0.7, -2])
    leader, follower = take_coupled_step(couplings.Coupled(jm.RandomWalk(scale)), lambda x: 0.0, gap, 0 * gap)
    overlap, met = (
        2 * stats.norm.cdf(-np.linalg.norm(gap / scale) / 2),
        (leader == follower).all(axis=1).sum(),
    )
    normal = all(follows(follower / scale @ line, stats.norm) for line in ([1, 0], [0, 1], [0.6, -0.8]))
    return normal and counts_follow([met, PAIRS - met], [overlap, 1 - overlap])


def test_a_gaussian_follower_is_correct_and_meets_at_the_maximal_rate(monkeypatch):
    assert gaussian_follower_is_correct()
    original = couplings._couple_gaussian_jump
    monkeypatch.setattr(
        couplings, "_couple_gaussian_jump", lambda lead, *rest: (original(lead, *rest)[0], lead)
    )
    assert not gaussian_follower_is_correct()


@pytest.mark.parametrize(
    "coupling", couplings.build_couplings(jm.Enumerate(range(7))), ids=["gumbel", "uniform"]
)
def test_enumeration_keeps_its_conditionals(coupling):
    for side in take_coupled_step(coupling, lambda x: jnp.asarray(RING)[x], np.int32(0), np.int32(3)):
        assert counts_follow(np.bincount(side, minlength=7), np.exp(RING) / np.exp(RING).sum())


def test_the_curve_is_the_mean_of_j_with_a_margin():
    times, lag = np.random.default_rng(0).geometric(0.02, 5000), 30
    counts = np.maximum(0, np.ceil((times[:, None] - np.arange(1024)) / lag))
    curve, means, errors = (
        compute_upper_bounds(times, lag)[:1024],
        counts.mean(axis=0),
        counts.std(axis=0) / 5000**0.5,
    )
    assert (curve >= np.minimum(np.minimum.accumulate(means + STANDARD_ERRORS * errors), 1)).all()
    variances = (
        (counts**2).mean(axis=0)[100:300] * curve[100:300] / means[100:300]
    )  # if the mean were the bound
    np.testing.assert_allclose(curve[100:300] - means[100:300], STANDARD_ERRORS * np.sqrt(variances / 5000))
    assert curve[-1] == pytest.approx(STANDARD_ERRORS**2 / 5000)


def bound_covers_distance(result, matrix, start, target):
    distributions_by_step = [start]
    for _ in range(300):
        distributions_by_step.append(distributions_by_step[-1] @ matrix)
    distances = np.abs(np.array(distributions_by_step) - target).sum(axis=1) / 2
    return (result.curve[:301] >= distances - 1e-12).all() and result.steps < 8 * np.argmax(
        distances <= result.tolerance
    )


@pytest.mark.parametrize("seed", slow_except(range(3), 0))
def test_the_bound_covers_the_exact_distance_on_a_ring(seed):
    target, matrix = np.exp(RING) / np.exp(RING).sum(), np.zeros((7, 7))
    for x in range(7):
        for y in (x - 1) % 7, (x + 1) % 7:
            matrix[x, y] = min(1, target[y] / target[x]) / 2
    matrix += np.diag(1 - matrix.sum(axis=1))
    options = {"kernel": jm.LatticeWalk(1, 0, 6), "tolerance": 0.02, "data": RING, "seed": seed}
    assert bound_covers_distance(
        jm.mixing_time(lambda x, log_weights: log_weights[x], 0, **options), matrix, np.eye(7)[0], target
    )


@pytest.mark.slow
def test_the_bound_covers_the_exact_distance_of_a_gibbs_sweep():
    """Enumerate draws its starts uniformly."""
    joint = np.array([[30.0, 1], [1, 6]]) / 38
    matrix = np.einsum(
        "a,cb,cd->abcd", np.ones(2), joint / joint.sum(axis=0), joint / joint.sum(axis=1)[:, None]
    )
    kernel = jm.Gibbs({"a": jm.Enumerate([0, 1]), "b": jm.Enumerate([0, 1])})
    result = jm.mixing_time(
        lambda p: jnp.log(joint)[p["a"], p["b"]], {"a": 0, "b": 0}, kernel=kernel, tolerance=0.01, seed=0
    )
    assert bound_covers_distance(result, matrix.reshape(4, 4), np.full(4, 1 / 4), joint.ravel())


@pytest.mark.parametrize("centre", [0, 1e8], ids=["float32", "float64"])
@pytest.mark.slow
def test_a_distant_start_raises_the_bound(centre):
    result = jm.mixing_time(
        lambda x: standard_normal(x - centre), centre + 40.0, kernel=jm.RandomWalk(1.0), tolerance=0.1, seed=0
    )
    assert 40 / stats.norm.pdf(0) < result.steps < 300  # far from the mode, only inward jumps are accepted


@pytest.mark.slow
def test_the_grid():
    result = jm.mixing_time(grid.logdensity, np.full(2, -200), kernel=KERNEL, tolerance=0.01, seed=0)
    assert (result.curve[list(EXACT_DISTANCES)] >= list(EXACT_DISTANCES.values())).all()
    assert 1011 <= result.steps <= 8 * 1011
    assert result.curve[result.steps] <= 0.01 < result.curve[result.steps - 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": jm.HMC()}, "but got HMC"),
        ({"kernel": jm.RandomWalk()}, r"but got RandomWalk\(\)"),
        ({"kernel": jm.Gibbs({"x": jm.RandomWalk(1.0)})}, "RandomWalk in block 'x'"),
        *[({"tolerance": value}, "tolerance must be") for value in (0, 1, np.nan, "small", 1e-9)],
        ({"init": jm.PerChain(np.zeros(3))}, "init must be one position"),
        (
            {"logdensity": lambda x: 0.0, "init": np.zeros(50), "most_steps": 10},
            "did not meet within 10 steps",
        ),
        ({"logdensity": lambda x: jnp.log(x > 1e3), "most_steps": 100}, "never found a finite log density"),
    ],
)
def test_bad_input_is_rejected(changes, message):
    call = {
        "logdensity": standard_normal,
        "init": 0.0,
        "kernel": jm.RandomWalk(1.0),
        "tolerance": 0.1,
        "seed": 0,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        jm.mixing_time(**call | changes)


@pytest.mark.slow
def test_a_heavy_tail_raises_the_lag():
    result = jm.mixing_time(
        lambda x: -jnp.log1p(x * x), 0.0, kernel=jm.RandomWalk(2.0), tolerance=0.05, seed=0
    )
    assert result.lag > max(8, result.steps / 8)  # the pilot alone chooses a lag of 8


def compute_ring_distance(log_weights, start, steps):
    """The exact total variation of a LatticeWalk of radius 1 after `steps`."""
    size, target = len(log_weights), np.exp(log_weights) / np.exp(log_weights).sum()
    neighbours = np.roll(np.eye(size), 1, 0) + np.roll(np.eye(size), -1, 0)
    matrix = neighbours * np.minimum(1, target / target[:, None]) / 2
    matrix += np.diag(1 - matrix.sum(axis=1))
    return np.abs(np.linalg.matrix_power(matrix, steps)[start] - target).sum() / 2


def make_ring_call(barrier, seed=0):
    log_weights = np.array([0.0, 0, 0, -barrier] * 2)
    return {
        "logdensity": lambda x, log_weights: log_weights[x],
        "init": 1,
        "kernel": jm.LatticeWalk(1, 0, 7),
        "data": log_weights,
        "seed": seed,
    }


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
def test_two_wells_on_a_ring_have_no_bound(seed):
    with pytest.raises(ValueError, match="dispersed starts did not meet"):
        jm.mixing_time(**make_ring_call(16, seed), tolerance=0.01)


@pytest.mark.parametrize("barrier", slow_except([4, 6, 9], 6))
def test_a_barrier_that_chains_can_cross_has_a_true_bound(barrier):
    call = make_ring_call(barrier)
    assert compute_ring_distance(call["data"], 1, jm.mixing_time(**call, tolerance=0.1).steps) <= 0.1


@pytest.mark.slow
def test_select_minimum_rejects_two_wells():
    with pytest.raises(ValueError, match="dispersed starts did not meet"):
        jm.select_minimum(lambda x: x / 7, **make_ring_call(30), bound=1, epsilon=0.2, delta=0.1)


def test_a_distant_mode_of_a_random_walk_matters_only_if_it_has_mass():
    def logdensity(x, log_weight):
        return jnp.logaddexp(standard_normal(x / 0.2), log_weight + standard_normal((x - 6) / 0.2))

    call = {"kernel": jm.RandomWalk(0.4), "tolerance": 0.05, "seed": 0, "most_steps": 2000}
    for log_weight in 0.0, 50.0:
        with pytest.raises(ValueError, match="dispersed starts did not meet"):
            jm.mixing_time(logdensity, 0.0, data=log_weight, **call)
    assert jm.mixing_time(logdensity, 0.0, data=-50.0, **call).steps < 100


@pytest.mark.slow
def test_unequal_modes_that_gibbs_cannot_cross_have_no_bound():
    log_joint = np.array([[0.0, -30], [-30, -4]])
    kernel = jm.Gibbs({"a": jm.Enumerate([0, 1]), "b": jm.Enumerate([0, 1])})
    with pytest.raises(ValueError, match="dispersed starts did not meet"):
        jm.mixing_time(
            lambda p: jnp.asarray(log_joint)[p["a"], p["b"]],
            {"a": 0, "b": 0},
            kernel=kernel,
            tolerance=0.01,
            seed=0,
            most_steps=2000,
        )
