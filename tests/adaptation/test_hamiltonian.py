"""A badly adapted kernel is still exact, so no test of the draws covers these rules."""

import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.adaptation.samples import CenteredSamples
from jaxmcmc.protocols import Phase, Snapshot

CHAIN_COUNT = 2048


@pytest.fixture
def window():
    """An HMC adaptation, its state at the start of a window, and its chains."""
    position = np.random.default_rng(1).normal(size=(2, CHAIN_COUNT))
    chains = jm.Chains([Snapshot(np.zeros(CHAIN_COUNT), position, -position)], Phase.WINDOW, 0, 512)
    adaptation = jm.HMC().build_adaptation()
    return adaptation, adaptation.start_phase(adaptation.init_state(chains), chains), chains


def test_a_trajectory_crosses_a_direction_that_is_wider_than_its_gradients_suggest(window):
    adaptation, state, chains = window
    offsets, gradients = np.random.default_rng(0).normal(size=(2, 2, CHAIN_COUNT))
    state = adaptation.refit_metric(state, chains, CenteredSamples(offsets * [[25], [1]], gradients))
    length = adaptation.get_params(state).step_count * state.step_size * state.metric.compute_sds()[0, 0]
    assert 1 < length / 25 < 3


def test_a_limited_step_size_does_not_grow_back(window):
    adaptation, state, chains = window
    limited, ones = adaptation.limit_step_size(state, 0.6), np.ones((1, CHAIN_COUNT))
    info = jm.StepInfo(ones, extras={"step_size": limited.step_size * ones, "energy_error": 1e-6 * ones})
    assert adaptation.update_state(limited, chains, info).step_size < 0.9 * state.step_size
