"""Several devices, several hosts, and what an accelerator needs."""

import dataclasses
import socket
from functools import partial

import jax
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.checkpoint.identity import compute_digest
from jaxmcmc.jax_compat import iterate_equations
from jaxmcmc.models import football, grid, hmm
from jaxmcmc.runtime import layout, placement, programs, storage
from jaxmcmc.runtime.devices import Devices, Hardware
from jaxmcmc.tracing import Cost, trace_random
from tests.runtime.sharded import SCALES, sample_with_hmc
from tests.support import assert_same, collect_outputs, has_moments, read_outputs, start_python, walk

GPU = Hardware(on_cpu=False, num_devices=1, num_threads=1, device_bytes=2**34)


def start_sharded_process(devices, *args):
    return start_python(
        "-m", "tests.runtime.sharded", *args, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices)
    )


@pytest.mark.slow
def test_four_devices(tmp_path):
    read_outputs(start_sharded_process(4, tmp_path / "run"))
    with jax.default_device(jax.devices("cpu")[0]):  # one device resumes with the same four tiles
        assert_same(
            sample_with_hmc(num_draws=120, checkpoint=tmp_path / "run").draws, np.load(tmp_path / "run.0.npy")
        )


@pytest.mark.slow
def test_two_hosts_of_two_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    read_outputs(*(start_sharded_process(2, tmp_path / "run", port, host) for host in range(2)))
    assert_same(np.load(tmp_path / "run.0.npy"), np.load(tmp_path / "run.1.npy"))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jm.sample(lambda x: -x @ np.eye(3) @ x, np.zeros(3), num_warmup=30, num_draws=1),
        lambda: jm.sample(
            jax.jit(lambda x: -x @ x), np.zeros(3), kernel=jm.RandomWalk(), num_warmup=50, num_draws=1
        ),
        pytest.param(
            lambda: football.sample(football.premier_league_2013_14(), num_draws=1), marks=pytest.mark.slow
        ),
        lambda: hmm.sample([0, 1, 1, 2, 0, 0, 2, 1], 2, num_chains=8, num_warmup=20, num_draws=20),
    ],
    ids=["hmc", "adaptive walk", "football", "hmm"],
)
@pytest.mark.slow
def test_a_chunk_never_calls_the_host_and_multiplies_in_full_precision(call, monkeypatch):
    jaxprs, get_programs = [], placement.get_programs

    def get_recording_programs(*args):
        real = get_programs(*args)

        def advance(*operands, shapes):
            jaxprs[:] = [real.advance.trace(*operands, shapes=shapes).jaxpr]
            return real.advance(*operands, shapes=shapes)

        return real._replace(advance=advance)

    monkeypatch.setattr(placement, "get_programs", get_recording_programs)
    call()
    equations = list(iterate_equations(jaxprs[0].jaxpr))
    assert not [
        equation for equation in equations if equation.effects or "callback" in equation.primitive.name
    ]
    precisions = {
        equation.params["precision"] for equation in equations if equation.primitive.name == "dot_general"
    }
    assert precisions <= {(jax.lax.Precision.HIGHEST,) * 2}


def test_only_what_is_read_leaves_a_device(monkeypatch):
    expected, sent, send = collect_outputs(walk(num_draws=20)), [], Devices.send
    monkeypatch.setattr(Devices, "send", lambda self, tree: sent.append(tree) or send(self, tree))

    def count_sent():
        buffers = [tree[0] for tree in sent if type(tree) is tuple and hasattr(tree[0], "kept")]
        sent.clear()
        return len(jax.tree.leaves(buffers))

    assert_same(collect_outputs(walk(num_draws=20)), expected)
    assert count_sent()
    walk(keep=jm.Moments())
    assert not count_sent()


def test_the_accelerator_code_path_samples_the_target(monkeypatch, tmp_path):
    monkeypatch.setattr(Devices, "on_cpu", False)
    options = programs.get_compiler_options("gpu", False)
    assert options == programs.GPU_OPTIONS  # XLA knows them
    monkeypatch.setattr(programs, "get_compiler_options", lambda *args: options)
    monkeypatch.setattr(programs, "_build_programs", programs._build_programs.__wrapped__)
    result = walk(num_chains=None, num_draws=64, checkpoint=tmp_path)
    assert (result.num_chains, result.converged, has_moments(result, 0, 1)) == (2**16, True, True)
    assert has_moments(sample_with_hmc(), 0, SCALES)


@pytest.mark.parametrize("on_disk", [False, True])
def test_draws_stored_by_several_threads_are_the_same(on_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(Devices, "on_cpu", False)
    expected, writes, write = collect_outputs(walk(num_draws=50)), [], storage.Store.write
    monkeypatch.setattr(storage, "WRITE_TASK_BYTES", 1)
    monkeypatch.setattr(storage.Store, "write", lambda *args: writes.append(write(*args)))
    assert_same(collect_outputs(walk(num_draws=50, checkpoint=tmp_path if on_disk else None)), expected)
    assert len(writes) == 50


@pytest.mark.parametrize(("thin", "call_steps"), [(1, 8192), (3, 5), (7, 24), (37, 11)])
@pytest.mark.slow
def test_unrolled_blocks_give_the_draws_of_single_steps(thin, call_steps, monkeypatch):
    def run(on_cpu):
        monkeypatch.setattr(Devices, "on_cpu", on_cpu)
        return grid.sample(num_chains=32, num_warmup=13, num_draws=50, thin=thin, seed=0)

    plan, no_cost = layout.plan_layout, Cost(0, 1)
    fixed_layout = dataclasses.replace(
        plan(GPU, 32, 2, no_cost, no_cost), call_steps=call_steps, buffer_rows=8, group_rows=2
    )
    monkeypatch.setattr(layout, "plan_layout", lambda *args: fixed_layout)
    rolled, unrolled = run(True), run(False)
    assert_same(unrolled.draws, rolled.draws)
    for name, values in rolled.stats.items():
        np.testing.assert_allclose(unrolled.stats[name], values, rtol=1e-4, atol=1e-5)


def test_an_accelerator_gets_keys_that_batch_gamma_draws(monkeypatch):
    def list_key_types(draw):
        equations = iterate_equations(trace_random(draw).program.jaxpr)
        return {
            equation.params["impl"].name for equation in equations if equation.primitive.name == "random_wrap"
        }

    beta, digests = partial(jax.random.beta, a=2.0, b=3.0), set()
    for backend, kind in ("cpu", "splitmix64"), ("gpu", "threefry2x32"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        assert list_key_types(beta) == {kind}
        digests.add(compute_digest(trace_random(beta)))
    assert len(digests) == 1  # a checkpoint from one resumes on the other
    assert list_key_types(lambda key: jm.random.gamma(key, 2.0)) == {"splitmix64"}


def test_default_chains_fill_an_accelerator_within_its_memory():
    cheap, wide = Cost(work=20, width=2), Cost(work=2**22, width=2**22)
    assert layout.choose_num_chains(GPU, 2, cheap) == 2**16
    assert layout.choose_num_chains(GPU._replace(num_devices=8), 2, cheap) == 2**19
    small = GPU._replace(device_bytes=2**32)
    for chains in (
        layout.choose_num_chains(small, 10, wide),
        layout.choose_adaptive_num_chains(small, 10, wide, 4000),
    ):
        assert 4 <= chains <= 2**32 / (8 * 4 * wide.width)


def test_more_chains_than_an_accelerator_holds_are_tiled_or_refused():
    wide, no_cost = Cost(work=2**22, width=2**22), Cost(0, 1)
    assert (
        layout.plan_layout(GPU, 4096, 10, wide, no_cost).tile_chains * 8 * 4 * wide.width <= GPU.device_bytes
    )
    with pytest.raises(ValueError, match=r"on each device, which has 17\.2 GB\. Lower num_chains"):
        layout.plan_layout(GPU, 10**6, 10**4, wide, no_cost)
