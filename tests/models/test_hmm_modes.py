"""Which chains `hmm.tag` averages, and what it says of the others. The draws are synthetic."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxmcmc import Diagnostic
from jaxmcmc.models import hmm
from jaxmcmc.models.hmm import modes
from jaxmcmc.models.hmm.inputs import read_prior, read_tokens
from tests.support import SHARED, needs_shared, walk

EMISSION = np.array([[0.9, 0.1], [0.1, 0.9]])
TOKENS = read_tokens(np.repeat([0, 1] * 5, 200), 2)
SLOW_SWITCH, FAST_SWITCH = 0.005, 0.5  # the tokens' true probability of a new state, and a poor mode's


def build_result(switch_probabilities):
    """Chains that follow `switch_probabilities`, shaped (chain, draw), with independent noise."""
    shape, rng = switch_probabilities.shape, np.random.default_rng(0)
    switch = switch_probabilities * np.exp(0.1 * rng.normal(size=shape))
    draws = {
        "transition": np.stack([1 - switch, switch, switch, 1 - switch], axis=-1).reshape(*shape, 2, 2),
        "start": np.full((*shape, 2), 0.5),
        "share": np.full((*shape, 2), 0.5),
        "emission": np.broadcast_to(EMISSION, (*shape, 2, 2)),
    }
    return dataclasses.replace(
        walk(),
        draws=draws,
        one_draw=jax.tree.map(lambda leaf: leaf[0, 0], draws),
        stats={"lp": 10 * rng.normal(size=shape) - 3000 * switch_probabilities},
        last_positions=jax.tree.map(lambda leaf: leaf[:, -1], draws),
        diagnostics=[Diagnostic("high_rhat", "error", "over all chains")],
        num_chains=shape[0],
        num_draws=shape[1],
    )


def select_mode(switch_probabilities, best=0, alpha=1.0):
    result = build_result(switch_probabilities)
    sums = np.stack([(result.draws["emission"] ** power).sum(axis=1) for power in (1, 2)])
    in_mode = modes.find_chains_in_mode(best, result, sums)
    return modes.select_mode(result, in_mode, TOKENS, read_prior(alpha, 1.0, 2, 2))


def build_schedule(chain_count=12, draw_count=400):
    """The last chain stays in the poor mode, and the one before it leaves that mode during the draws."""
    switch_probabilities = np.full((chain_count, draw_count), SLOW_SWITCH)
    switch_probabilities[-1] = switch_probabilities[-2, : draw_count // 4] = FAST_SWITCH
    return switch_probabilities


def list_findings(result):
    return [(each.code, each.severity) for each in result.diagnostics]


def test_late_chains_and_negligible_modes_are_excluded_with_a_note():
    result = select_mode(build_schedule())
    assert (result.num_chains, list_findings(result)) == (10, [("separate_modes", "note")])
    assert result.mean["transition"][0, 1] == pytest.approx(SLOW_SWITCH, rel=0.02)
    assert "1 more reached it" in result.problems[0]


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (build_schedule(), {"best": 11}),  # another mode is better
        (build_schedule(), {"alpha": 300.0}),  # the prior favours the other mode
        (build_schedule(5), {}),  # too few chains agree
    ],
)
def test_a_mode_that_may_not_dominate_is_an_error(schedule, options):
    assert list_findings(select_mode(schedule, **options))[0] == ("separate_modes", "error")


def test_the_chains_of_the_mode_must_mix():
    assert ("low_ess", "error") in list_findings(select_mode(build_schedule(draw_count=20)))
    unequal_widths = build_schedule()
    unequal_widths[:5] += np.random.default_rng(1).uniform(-0.002, 0.002, (5, 400))
    assert list_findings(select_mode(unequal_widths))[0] == ("high_rhat", "error")


@pytest.mark.slow
@needs_shared
def test_phage_lambda_converges_to_long_segments():
    tagging = hmm.tag(hmm.read(SHARED / "data/sequences/lambda_virus.fa"), 2, seed=0)
    assert list_findings(tagging.result) == [("separate_modes", "note")]
    assert (np.diagonal(tagging.transition) > 0.9995).all()
