"""What `test_devices` runs in other processes, since JAX fixes its devices at start-up.

python -m tests.runtime.sharded DIRECTORY [PORT HOST]
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import jax

if __name__ == "__main__" and len(sys.argv) > 2:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.models import grid, hmm
from jaxmcmc.runtime.placement import Placement
from jaxmcmc.testing import mean_is, within_error
from tests.checkpoint.stored_runs import interrupt_sync_points
from tests.runtime.test_streams import CALLS as STREAM_CALLS
from tests.support import assert_same, collect_outputs, has_diagnostic, has_moments, standard_normal, walk

SCALES = np.array([0.1, 1.0, 30.0])
sample_with_hmc = partial(jm.sample, lambda x: standard_normal(x / SCALES), np.ones(3), num_chains=67, seed=0)


def has_independent_streams():
    """On a flat target a chain's steps are its noise. 5003 chains leave the last tile partly empty."""
    steps = np.diff(walk(lambda x: 0.0, num_chains=5003, num_warmup=0, num_draws=200).draws)
    correlations = np.corrcoef(steps, dtype=np.float32) - np.eye(5003, dtype=np.float32)
    return np.abs(correlations).max() < 0.5  # seven standard errors, for 12 million pairs


def get_shared_streams(placement, epoch):
    stream = np.ones(3, np.uint32)
    return [placement.devices.place_arguments([stream] * placement.devices.count)] * placement.group_count


def check_draws_equal_those_of_one_device():
    for call in STREAM_CALLS.values() if jax.process_count() > 1 else [STREAM_CALLS["gibbs"]]:
        with jax.default_device(jax.local_devices()[0]):
            expected = call().draws
        assert_same(call().draws, expected)


def check_answers():
    assert has_independent_streams()
    with pytest.MonkeyPatch.context() as patch:  # the check detects devices that share a stream
        patch.setattr(Placement, "get_streams", get_shared_streams)
        assert not has_independent_streams()

    exact, result = (
        grid.exact_marginals(),
        grid.sample(num_chains=1001, keep=jm.Moments(), target_ess=2000, seed=0),
    )
    assert result.converged
    assert within_error(result.mean, exact.mean, result.mcse)

    result = sample_with_hmc()
    assert (result.converged, result.num_chains, has_moments(result, 0, SCALES)) == (True, 67, True)
    result = walk(num_chains=3, num_draws=20_000, dtype="float64")  # fewer chains than devices
    assert (result.converged, result.draws.dtype) == (True, np.float64)
    assert within_error(result.mean, 0, result.mcse)

    # One chain in the last shard is stuck, and all others are healthy.
    starts = jm.PerChain(np.where(np.arange(67) == 66, 1e3, 0.0))
    result = walk(lambda x: jnp.where(x == 1e3, 0, standard_normal(x)), starts, num_chains=67)
    assert has_diagnostic(result, "stuck_chain")
    assert "Chain 66 is stuck" in " ".join(result.problems)

    # With one state, the rows' posterior is a Dirichlet.
    result = hmm.sample([0, 0, 0, 1], 1, num_chains=9, num_warmup=4, num_draws=200, seed=0)
    assert mean_is(result.draws["emission"][..., 0, 0].ravel(), 4 / 6)


def check_checkpoints(directory):
    expected, is_last_host = sample_with_hmc(num_draws=100), jax.process_index() == jax.process_count() - 1
    interrupt_count, result = 0, None
    with pytest.MonkeyPatch.context() as patch:
        interrupt_sync_points(patch, lambda index: is_last_host and index % 5 == 4)
        while result is None:
            try:
                result = sample_with_hmc(num_draws=100, checkpoint=directory)
            except jm.Interrupted:
                interrupt_count += 1
    assert interrupt_count >= 2
    assert_same(collect_outputs(result), collect_outputs(expected))
    assert_same(collect_outputs(jm.load(directory)), collect_outputs(expected))
    with pytest.raises(ValueError, match=r"seed \(0 there, 1 here\)"):
        sample_with_hmc(num_draws=100, checkpoint=directory, seed=1)
    np.save(f"{directory}.{jax.process_index()}.npy", sample_with_hmc(num_draws=120).draws)


def check_placement():
    started_tiles, start_chains = [], Placement.start_chains

    def start_and_record(self, *args):
        started_tiles.append((chains := start_chains(self, *args)).tiles)
        return chains

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "start_chains", start_and_record)
        unseeded = sample_with_hmc(seed=None, num_draws=4)
        with jax.default_device(jax.local_devices()[-1]):
            walk()
    (sharded_tile,), local_tile = started_tiles[0], started_tiles[1][0]
    assert sharded_tile.state.position.sharding.device_set == set(jax.devices())
    assert local_tile.state.position.sharding.device_set == {jax.local_devices()[-1]}
    assert_same(
        sample_with_hmc(seed=unseeded.seed, num_draws=4).draws, unseeded.draws
    )  # so all hosts took one seed
    if jax.process_count() > 1:
        with pytest.raises(ValueError, match="host 1 differs from host 0 in seed"):
            sample_with_hmc(seed=jax.process_index())


if __name__ == "__main__":
    warnings.simplefilter("ignore", jm.SamplingWarning)
    assert jax.device_count() == 4
    check_answers()
    check_draws_equal_those_of_one_device()
    check_checkpoints(Path(sys.argv[1]))
    check_placement()
