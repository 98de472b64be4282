"""Adaptation inside the compiled loop, as on an accelerator, beside the same code on the host."""

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as jm
from jaxmcmc.models import football
from jaxmcmc.runtime import context
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.executor import Executor
from tests.support import has_diagnostic, has_moments, standard_normal

SDS = np.array([0.1, 1, 10])


def sample_scaled(**options):
    return jm.sample(lambda x: standard_normal(x / SDS), np.zeros(3), num_chains=256, seed=0, **options)


@pytest.fixture
def chunks(monkeypatch):
    """Takes the accelerator's code path, and records each chunk's draw count."""
    counts, advance = [], Executor.advance

    def record_chunk(self, chains, step_count, request):
        counts.extend([request.draw_count] * bool(request.draw_count))
        return advance(self, chains, step_count, request)

    monkeypatch.setattr(Devices, "on_cpu", False)
    monkeypatch.setattr(Executor, "advance", record_chunk)
    return counts


def test_compiled_rounds_adapt_as_the_host_does(chunks, monkeypatch):
    compiled = sample_scaled(keep_warmup=True)
    assert (compiled.converged, has_moments(compiled, 0, SDS)) == (True, True)
    assert chunks[:1] == [8]
    assert len(chunks) <= 5
    monkeypatch.setattr(context, "MAX_ROUNDS_ELEMENTS", 0)
    host = sample_scaled(keep_warmup=True)
    is_close = np.isclose(compiled.warmup_draws[:, :4], host.warmup_draws[:, :4], rtol=1e-2, atol=1e-3)
    assert is_close.mean() > 0.99  # rounding changes a rare acceptance


@pytest.mark.slow
def test_batches_that_one_call_sums_are_those_of_the_draws(chunks, monkeypatch):
    monitors, diagnose = [], context.ConvergenceChecks.diagnose
    monkeypatch.setattr(
        context.ConvergenceChecks,
        "diagnose",
        lambda self, *args: monitors.append(args[0]) or diagnose(self, *args),
    )
    result = sample_scaled(thin=3)
    assert chunks[-1] == result.num_draws == 64
    expected = result.draws.reshape(256, 4, 16, 3).mean(axis=2).transpose(1, 2, 0)
    np.testing.assert_allclose(monitors[0].moments.compute_batches().means[:, 1:], expected, atol=1e-4)


@pytest.mark.slow
def test_a_default_football_fit_takes_few_chunks_and_transitions(chunks):
    result = football.sample(football.premier_league_2013_14(), target_ess=10_000, seed=0)
    assert result.converged
    assert len(chunks) <= 6
    assert result.num_warmup + result.num_draws <= 100


@pytest.mark.slow
def test_a_reparameterization_and_modes_are_compiled_too(chunks):
    def funnel(p):
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jax.numpy.exp(p["v"] / 2)).sum()

    result = jm.sample(funnel, {"v": 0.0, "x": np.zeros(9)}, keep=lambda p: p["v"], seed=0)
    assert (result.converged, has_moments(result, 0, 3)) == (True, True)
    result = jm.sample(lambda x: standard_normal(abs(x) - 10), 0.0, seed=0)
    assert (result.converged, has_moments(result, 0, 101**0.5)) == (True, True)
    assert has_diagnostic(result, "multimodal", severity="note")


@pytest.mark.slow
def test_a_compiled_warmup_resumes_to_the_same_bits(chunks, tmp_path, monkeypatch):
    expected, advance = sample_scaled().draws, Executor.advance

    def interrupt_second_chunk(self, chains, step_count, request):
        if step_count:
            raise KeyboardInterrupt
        return advance(self, chains, step_count, request)

    monkeypatch.setattr("jaxmcmc.checkpoint.saving.Checkpoint.is_due", lambda self: True)
    with monkeypatch.context() as patch, pytest.raises(jm.Interrupted):  # noqa: PT012
        patch.setattr(Executor, "advance", interrupt_second_chunk)
        sample_scaled(checkpoint=tmp_path)
    chunks.clear()
    np.testing.assert_array_equal(sample_scaled(checkpoint=tmp_path).draws, expected)
    assert len(chunks) == 3
