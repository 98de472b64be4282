"""Each sweep against the enumerated posterior of a tiny model, and Geweke's joint-distribution test."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmcmc as jm
from jaxmcmc.models import hmm
from jaxmcmc.models.hmm import rows, sampler, states
from jaxmcmc.models.hmm.inputs import Prior, Tokens, read_tokens
from jaxmcmc.testing import counts_follow, mean_is, step_from
from tests.support import slow_except

ALPHA, BETA = np.array([0.6, 1.5]), np.array([0.5, 1.2, 0.8])
ONE_SEQUENCE, THREE_SEQUENCES = [[0, 2, 2, 1, 0]], [[0, 2], [1], [2, 2, 0]]


def count_reference(path, sequences, size, num_symbols):
    transitions, emissions, path = np.zeros((size + 1, size)), np.zeros((size, num_symbols)), iter(path)
    for sequence in sequences:
        previous = size
        for symbol in sequence:
            state = next(path)
            transitions[previous, state] += 1
            emissions[state, symbol] += 1
            previous = state
    return transitions, emissions


def enumerate_paths(sequences, alpha, beta):
    """Each path's log joint, and its posterior means of the rows."""

    def log_beta(a):
        return special.gammaln(a).sum(axis=-1) - special.gammaln(a.sum(axis=-1))

    log_joints, means = [], []
    for path in itertools.product(range(len(alpha)), repeat=sum(map(len, sequences))):
        pairs = list(zip(count_reference(path, sequences, len(alpha), len(beta)), (alpha, beta), strict=True))
        log_joints.append(sum((log_beta(n + a) - log_beta(a)).sum() for n, a in pairs))
        means.append(
            np.concatenate([((n + a) / (n + a).sum(axis=1, keepdims=True)).ravel() for n, a in pairs])
        )
    return np.array(log_joints), np.array(means)


def matches_enumeration(sequences, sweep, alpha=ALPHA, beta=BETA, num_warmup=60):
    options = {"num_chains": 40_000, "num_warmup": num_warmup, "num_draws": 1, "keep": lambda p: p}
    result = hmm.sample(
        sequences, len(alpha), alpha=alpha, beta=beta, sweep=sweep, align=False, seed=0, **options
    )
    end = {name: draws[:, 0] for name, draws in result.draws.items()}
    log_joints, means = enumerate_paths(sequences, alpha, beta)
    paths = np.ravel_multi_index(end["states"].T, [len(alpha)] * end["states"].shape[1])
    matrices = np.hstack([end[name].reshape(len(paths), -1) for name in ("transition", "start", "emission")])
    posterior = special.softmax(log_joints)
    cells = np.where(
        posterior * len(paths) < 10, posterior.argmax(), np.arange(len(posterior))
    )  # pool the rare paths
    counts_match = counts_follow(
        np.bincount(cells[paths], minlength=len(cells)), np.bincount(cells, posterior, len(cells))
    )
    is_correct = counts_match and mean_is(matrices, posterior @ means)
    if is_correct:
        np.testing.assert_allclose(result.stats["lp"][:, 0], log_joints[paths], atol=1e-4)
    return is_correct


def passes_geweke(sweep):
    """Alternating sweeps and resimulated observations must preserve the joint distribution."""
    is_first, prior, size = read_tokens(THREE_SEQUENCES, None).is_first, Prior(ALPHA, BETA), 40_000

    def sample_joint(rng):
        p = {"start": rng.dirichlet(ALPHA, size), "transition": rng.dirichlet(ALPHA, (size, 2))}
        p["emission"], chains, path = rng.dirichlet(BETA, (size, 2)), np.arange(size), []
        for first in is_first:
            path.append(
                rng.multinomial(1, p["start"] if first else p["transition"][chains, path[-1]]).argmax(-1)
            )
        p["states"] = np.stack(path, axis=1)
        return p | {"symbols": rng.multinomial(1, p["emission"][chains[:, None], p["states"]]).argmax(-1)}

    def recount(states, symbols):
        return rows.count_events(states, Tokens(symbols, is_first), prior)

    def observe(key, p):
        symbols = jm.random.categorical(key, p["emission"][p["states"]])
        return symbols, recount(p["states"], symbols)

    def bind_symbols(block):
        return jm.Exact(
            lambda key, p: block.draw(
                key, p, (Tokens(p["symbols"], is_first), jax.tree.map(jnp.asarray, prior))
            )
        )

    def compute_features(p):
        chains, y = np.arange(size)[:, None], p["states"]
        likelihoods = p["emission"][chains, y, p["symbols"]], p["transition"][chains, y[:, :-1], y[:, 1:]]
        values = np.hstack(
            [x.reshape(size, -1) for x in (*(p[n] for n in sampler.MATRICES), *likelihoods, y)]
        )
        return np.hstack([values, values**2])

    blocks = {
        names: bind_symbols(block) for names, block in sampler.build_kernel(sweep, prior).blocks.items()
    }
    start = sample_joint(np.random.default_rng(0))
    start["counts"] = jax.vmap(recount)(jnp.asarray(start["states"]), start["symbols"])
    end = step_from(start, jm.Gibbs(blocks | {("symbols", "counts"): jm.Exact(observe)}), None, steps=20)
    assert (end["states"] != start["states"]).mean() > 0.2
    return mean_is(compute_features(end) - compute_features(sample_joint(np.random.default_rng(1))), 0)


@pytest.mark.parametrize("sweep", slow_except(states.SWEEPS, "blocked", "checkerboard"))
def test_a_sweep_is_exact(sweep):
    assert matches_enumeration(ONE_SEQUENCE, sweep)
    assert matches_enumeration(THREE_SEQUENCES, sweep)
    assert passes_geweke(sweep)


@pytest.mark.parametrize("sweep", slow_except(states.SWEEPS, "blocked"))
@pytest.mark.slow
def test_a_sweep_is_exact_with_three_exchangeable_states(sweep):
    assert matches_enumeration([[0, 1, 1, 0]], sweep, np.full(3, 0.7), np.full(2, 0.4))


@pytest.mark.slow
def test_rows_that_underflow_leave_the_posterior_exact():
    assert matches_enumeration([[0, 1, 0]], "blocked", np.full(2, 0.01), np.full(2, 0.01), num_warmup=2000)


@pytest.mark.parametrize("sweep", slow_except(states.SWEEPS, "blocked"))
def test_a_sweep_without_the_next_state_is_detected(sweep, monkeypatch):
    from_matrices = states.Factors.from_matrices
    monkeypatch.setattr(
        states.Factors, "from_matrices", lambda p: from_matrices(p)._replace(given_next=jnp.ones((3, 2)))
    )
    assert not matches_enumeration(THREE_SEQUENCES, sweep)
    assert not passes_geweke(sweep)


@pytest.mark.slow
def test_counting_across_sequences_is_detected(monkeypatch):
    count = rows.count_events
    monkeypatch.setattr(
        rows, "count_events", lambda y, x, prior: count(y, x._replace(is_first=np.arange(6) == 0), prior)
    )
    assert not matches_enumeration(THREE_SEQUENCES, "blocked")
    assert not passes_geweke("blocked")


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("case", range(4))
def test_two_passes_equal_visiting_the_tokens_one_by_one(case, size):
    rng, length = np.random.default_rng(case), 50
    p = {"start": rng.dirichlet(np.ones(size)), "transition": rng.dirichlet(np.ones(size), size)}
    p["emission"] = rng.dirichlet(np.ones(4), size)
    tokens = Tokens(rng.integers(4, size=length), np.r_[True, rng.random(length - 1) < 0.1])
    times, uniforms, y = rng.integers(30, size=length), rng.random(length), rng.integers(size, size=length)
    actual = jax.jit(states.visit_in_order)(
        times, uniforms, states.Factors.from_matrices(p), tokens, y.copy()
    )

    for i in np.argsort(times, kind="stable"):
        weights = (p["start"] if tokens.is_first[i] else p["transition"][y[i - 1]]) * p["emission"][
            :, tokens.symbols[i]
        ]
        if i + 1 < length and not tokens.is_first[i + 1]:
            weights = weights * p["transition"][:, y[i + 1]]
        y[i] = np.searchsorted(weights.cumsum(), uniforms[i] * weights.sum())
    np.testing.assert_array_equal(actual, y)


def test_state_probabilities_match_enumeration():
    sizes = {"num_chains": 20_000, "num_warmup": 60, "num_draws": 1}
    result = hmm.sample(THREE_SEQUENCES, 2, alpha=ALPHA, beta=BETA, seed=0, **sizes)
    paths = np.array(list(itertools.product(range(2), repeat=6)))
    exact = special.softmax(enumerate_paths(THREE_SEQUENCES, ALPHA, BETA)[0]) @ paths
    actual = hmm.state_probabilities(result, THREE_SEQUENCES, num_draws=20_000)[:, 1]
    assert np.abs(actual - exact).max() < 4.8 * 0.5 / np.sqrt(20_000)  # no probability has an sd over a half
