"""Label switching, convergence, extreme sizes, the simulator and invalid input."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.models import hmm
from jaxmcmc.testing import counts_follow, mean_is, within_error
from tests.models.test_hmm_sweeps import count_reference
from tests.support import assert_same, has_diagnostic, slow_except

TRANSITION = np.array([[0.92, 0.05, 0.03], [0.1, 0.85, 0.05], [0.15, 0.05, 0.8]])
EMISSION = np.array(
    [[0.7, 0.2, 0.05, 0.03, 0.02], [0.03, 0.05, 0.7, 0.2, 0.02], [0.05, 0.03, 0.02, 0.1, 0.8]]
)
TRUTH = hmm.simulate(600, 3, 5, transition=TRANSITION, emission=EMISSION, seed=0)
SHORT_RUN = {"num_chains": 8, "num_warmup": 5, "num_draws": 8, "seed": 0}


@cache
def fit_truth(**options):
    return hmm.sample(TRUTH.observations, 3, seed=0, **options)


def test_the_default_run_recovers_the_matrices_with_labels_matched():
    result = fit_truth()
    assert (result.converged, result.problems) == (True, [])
    assert result.draws.keys() == {"start", "transition", "emission"}
    order = result.mean["emission"][:, [0, 2, 4]].argmax(axis=0)
    for name, truth, indices in (
        ("emission", EMISSION, order),
        ("transition", TRANSITION, np.ix_(order, order)),
    ):
        assert within_error(result.mean[name][indices], truth, result.sd[name][indices])
        assert result.sd[name].max() < 0.1  # a mixture of permutations would have 0.3
    assert list(order) == list(np.argsort(np.argsort(-np.bincount(TRUTH.states))))
    assert (
        hmm.state_probabilities(result, TRUTH.observations).argmax(axis=1) == order[TRUTH.states]
    ).mean() > 0.9
    assert result.to_arviz().posterior["emission"].dims == ("chain", "draw", "state", "symbol")


@pytest.mark.slow
def test_label_switching_alone_does_not_fail_convergence():
    result = fit_truth(align=False)
    assert len(set(result.draws["emission"][:, -1, :, 0].argmax(axis=1))) == 3
    assert (result.converged, result.problems) == (True, [])


@pytest.mark.slow
def test_unequal_priors_give_each_labelling_its_weight():
    result = fit_truth(alpha=(1.0, 1.2, 1.4))
    assert result.converged
    # Each labelling's weight is the prior's ratio, averaged over the posterior under equal priors.
    equal_prior_fit = fit_truth()
    rows = np.concatenate(
        [equal_prior_fit.draws["transition"], equal_prior_fit.draws["start"][:, :, None]], axis=2
    ).astype(float)
    probabilities = np.zeros((equal_prior_fit.num_chains, 3))
    for order in itertools.permutations(range(3)):
        weights = np.prod(rows[..., order] ** np.array([0, 0.2, 0.4]), axis=(2, 3))
        probabilities[:, order.index(equal_prior_fit.mean["emission"][:, 0].argmax())] += weights.mean(axis=1)
    expected = probabilities.mean(axis=0) / probabilities.mean(axis=0).sum()
    errors = [
        (probabilities - expected * probabilities.sum(axis=1, keepdims=True))
        / probabilities.sum(axis=1).mean()
    ]
    errors.append((result.draws["emission"][..., 0].argmax(axis=-1)[..., None] == np.arange(3)).mean(axis=1))
    error = np.sqrt(sum(x.var(axis=0) / len(x) for x in errors))
    assert within_error(errors[1].mean(axis=0), expected, error)


@pytest.mark.parametrize("num_chains", slow_except([4, 64], 64))
@pytest.mark.slow
def test_chains_in_modes_of_equal_density_fail_convergence(num_chains):
    symbols = np.repeat(np.tile([0, 1, 2], 6), 40)  # two states must put two of the three symbols together
    starts = np.array([symbols == chain % 3 for chain in range(num_chains)], int)
    result = hmm.sample(symbols, 2, init=jm.PerChain(starts), num_warmup=200, num_draws=400, seed=0)
    assert not result.converged
    assert has_diagnostic(result, "high_rhat")


@pytest.mark.slow
def test_moments_of_the_states_agree_with_their_probabilities():
    result = fit_truth(keep=jm.Moments(lambda p: jax.nn.one_hot(p["states"][::50], 3)), num_draws=200)
    probabilities = hmm.state_probabilities(fit_truth(), TRUTH.observations)[::50]
    error = np.sqrt(result.mcse**2 + probabilities * (1 - probabilities) / 1000)  # at most that of counting
    assert within_error(result.mean, probabilities, error)


@pytest.mark.slow
def test_stored_states_and_warmup_share_the_matrices_labels():
    result = fit_truth(keep=lambda p: p, keep_warmup=True, num_chains=16, num_warmup=400, num_draws=20)
    for draws in result.draws, result.warmup_draws:
        assert len(set(draws["emission"][:, -1, :, 0].argmax(axis=1))) == 1
        likelihoods = draws["emission"][
            np.arange(16)[:, None], -1, draws["states"][:, -1], TRUTH.observations
        ]
        assert likelihoods.mean() > 0.4


@pytest.mark.slow
def test_a_million_tokens_and_sparse_rows_do_not_underflow():
    truth = hmm.simulate(10**6, 2, 50, beta=0.05, transition=[[0.99, 0.01], [0.02, 0.98]], seed=1)
    options = {"num_symbols": 50, "beta": 0.001, "num_chains": 2, "num_warmup": 2, "num_draws": 2}
    result = hmm.sample(truth.observations, 2, init=truth.states, align=False, seed=0, **options)
    assert result.dtype == "float32"
    np.testing.assert_allclose(result.mean["transition"], truth.transition, atol=5 * np.sqrt(2 * 0.02 / 3e5))
    np.testing.assert_allclose(result.mean["emission"], truth.emission, atol=5 * np.sqrt(2 * 0.25 / 3e5))
    assert np.isfinite(result.stats["lp"]).all()


@pytest.mark.parametrize("sweep", ["blocked", "shuffled", "checkerboard"])
@pytest.mark.slow
def test_one_state_one_token_and_an_unseen_symbol(sweep):
    result = hmm.sample([2], 1, num_symbols=4, sweep=sweep, seed=0)
    assert result.converged
    assert within_error(result.mean["emission"], [0.2, 0.2, 0.4, 0.2], result.mcse["emission"])


@pytest.mark.slow
def test_observations_in_any_container_give_the_same_draws():
    listed = [[0, 1, 1], [2, 0, 1]]
    expected = hmm.sample(listed, 2, **SHORT_RUN).draws
    for equivalent in np.array(listed, float), tuple(map(np.uint8, listed)), [listed[0], [], listed[1]]:
        assert_same(hmm.sample(equivalent, 2, **SHORT_RUN).draws, expected)


@pytest.mark.slow
def test_new_observations_compile_nothing(compilations):
    for seed in 0, 1:
        symbols = np.random.default_rng(seed).integers(4, size=30)
        compilations.clear()
        hmm.sample(np.split(symbols, [5 + seed]), 2, alpha=1 + seed, **SHORT_RUN)
    assert compilations == []


@pytest.mark.slow
def test_float64_and_many_states():
    result = hmm.sample(TRUTH.observations[:50], 40, dtype="float64", **SHORT_RUN)
    np.testing.assert_allclose(result.draws["transition"].sum(axis=-1), 1, atol=1e-12)
    np.testing.assert_allclose(hmm.state_probabilities(result, [0, 1]).sum(axis=1), 1)


def test_the_simulator_follows_the_matrices():
    start = np.array([0.2, 0.5, 0.3])
    simulation = hmm.simulate(
        [1, 30] * 1000, 3, 5, start=start, transition=TRANSITION, emission=EMISSION, seed=0
    )
    transitions, emissions = count_reference(np.concatenate(simulation.states), simulation.observations, 3, 5)
    assert counts_follow(transitions, np.vstack([TRANSITION, start]))
    assert counts_follow(emissions, EMISSION)
    assert mean_is(hmm.simulate(1, 500, 2, beta=[1, 3], seed=0).emission, [0.25, 0.75])


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        ([0, -1], {}, r"observations\[1\] is -1"),
        ([[0], [1, 0.5]], {}, r"observations\[1\]\[1\] is 0.5"),
        ([0, np.nan], {}, r"observations\[1\] is nan"),
        ([0, 3], {"num_symbols": 3}, r"below num_symbols \(3\)"),
        ([], {}, "observations .* is empty"),
        ([[], []], {}, "observations .* is empty"),
        ("abba", {}, "observations must be a sequence of integers"),
        (["a", "b"], {}, "Encode labels"),
        ([0, [1]], {}, "mixes numbers with sequences"),
        ([0, 10**7], {"num_states": 10}, r"num_states \* num_symbols"),
        ([0, 1], {"num_states": 0}, "num_states must be at least 1"),
        ([0, 1], {"beta": 1e-60}, "beta must be positive, from 1e-30"),
        ([0, 1], {"alpha": 0}, "alpha must be positive"),
        ([0, 1], {"beta": [1, -1]}, r"beta\[1\] is -1"),
        ([0, 1], {"alpha": [1, 1, 1]}, "alpha .* each of the 2 states"),
        ([0, 2], {"beta": [1, 1]}, "beta .* each of the 3 symbols"),
        ([0, 1], {"sweep": "random"}, "sweep must be one of"),
        ([0, 1], {"init": [0, 2]}, r"init\[1\] is 2"),
        ([0, 1], {"init": [0]}, "init must give each chain a state"),
        ([0, 1], {"kernel": None}, "takes no kernel"),
    ],
)
def test_bad_input(observations, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hmm.sample(observations, **{"num_states": 2, **options})
