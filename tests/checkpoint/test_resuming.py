"""From any save, a run resumes to the same bits as an uninterrupted one."""

import dataclasses
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.checkpoint.directory import Directory
from jaxmcmc.checkpoint.saving import Checkpoint
from jaxmcmc.diagnostics.divergences import Divergences
from jaxmcmc.files import pytrees
from jaxmcmc.models import hmm
from jaxmcmc.runtime import devices, executor, layout
from jaxmcmc.runtime.executor import Executor
from tests.support import assert_same, collect_outputs, has_diagnostic, slow_except, standard_normal, walk

RESUMED_SAVE_COUNT = 10  # of each run


def funnel(p):
    return -(p["v"] ** 2) / 18 - jnp.sum(p["x"] ** 2) * jnp.exp(-p["v"]) / 2 - p["v"]


def mixture(p):
    return jnp.log(0.3 + 0.4 * p["z"]) - (p["x"] - 2 * p["z"] + 1) ** 2 / 2


def scaled(x):
    return standard_normal(x / np.array([0.1, 1.0, 30.0]))


sample_with_hmc = partial(jm.sample, scaled, np.zeros(3), num_chains=64, seed=0)
sample_funnel = partial(jm.sample, funnel, {"v": 0.0, "x": np.zeros(2)}, num_draws=64, seed=0)
BLOCKS = jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": jm.RandomWalk()})
CALLS = {
    "given sizes": partial(walk, thin=3, keep_warmup=True),
    "automatic sizes": partial(walk, num_warmup=None, num_draws=None),
    "moments of few chains": partial(
        walk, num_chains=3, num_warmup=None, num_draws=1001, keep=jm.Moments(jnp.exp)
    ),
    "hmc": sample_with_hmc,
    "hmc of given length": partial(
        sample_with_hmc, num_warmup=60, num_draws=20, keep_warmup=True, dtype="float64"
    ),
    "discarded draws": partial(sample_funnel, kernel=jm.HMC(reparameterize=False)),
    "funnel": sample_funnel,
    "promoted to float64": partial(walk, lambda x: standard_normal(x - 1e8), 1e8),
    "gibbs": partial(
        jm.sample, mixture, {"z": 0, "x": 0.0}, kernel=BLOCKS, num_chains=8, num_draws=100, seed=0
    ),
    "hmm with its warm-up": partial(
        hmm.sample,
        [0, 1, 1, 2, 0, 0, 2, 1],
        2,
        num_chains=8,
        num_warmup=20,
        num_draws=20,
        seed=0,
        keep_warmup=True,
    ),
    "tempered": partial(walk, kernel=jm.Tempered(), num_warmup=None, num_draws=20),
    "a ladder that grows": partial(
        walk,
        lambda x: standard_normal(1e9 * x),
        kernel=jm.Tempered(jm.RandomWalk()),
        num_warmup=600,
        num_draws=20,
    ),
    "hmm": partial(
        hmm.sample, [0, 1, 1, 2, 0, 0, 2, 1], 2, num_chains=8, num_warmup=20, num_draws=20, seed=0
    ),
}


@pytest.fixture
def every_save(monkeypatch, tmp_path):
    """Run a call that saves at every sync point. Return its result, and a copy of each save."""

    def run(call):
        copies, write, save = [], Directory.write, Checkpoint.save

        def write_and_copy(directory, saved):
            write(directory, saved)
            copies.append(shutil.copytree(directory.path, tmp_path / f"copy{len(copies)}"))

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "is_due", lambda self: True)
            patch.setattr(Checkpoint, "save", lambda self, state, wait: save(self, state, True))
            patch.setattr(Directory, "write", write_and_copy)
            return call(checkpoint=tmp_path / "run"), copies

    plan = layout.plan_layout  # with short calls, so that runs also save in the middle of a batch
    monkeypatch.setattr(layout, "plan_layout", lambda *args: dataclasses.replace(plan(*args), call_steps=24))
    monkeypatch.setattr(executor, "SYNC_SECONDS", 0)
    return run


def get_outputs(result):
    return collect_outputs(result), result.gradient_count, [each.code for each in result.diagnostics]


def select_saves(copies, count=RESUMED_SAVE_COUNT):
    indices = np.linspace(0, len(copies) - 1, count).astype(int)
    return [copies[index] for index in np.unique(indices)]


@pytest.mark.parametrize("name", slow_except(CALLS, "given sizes", "hmc", "gibbs", "promoted to float64"))
def test_a_run_resumes_from_any_save(name, every_save):
    expected = get_outputs(CALLS[name]())
    result, copies = every_save(CALLS[name])
    assert len(copies) >= RESUMED_SAVE_COUNT
    assert_same(get_outputs(result), expected)
    assert_same(get_outputs(jm.load(copies[-1])), expected)
    for copy in select_saves(copies, 6 if name == "discarded draws" else RESUMED_SAVE_COUNT):
        assert_same(get_outputs(CALLS[name](checkpoint=copy)), expected)
        assert_same(get_outputs(jm.load(copy)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["automatic sizes", "hmc", "gibbs"])
def test_a_run_resumes_from_up_to_100_saves(name, every_save):
    result, copies = every_save(CALLS[name])
    for copy in select_saves(copies, 100):
        assert_same(get_outputs(CALLS[name](checkpoint=copy)), get_outputs(result))


def test_the_comparison_detects_a_field_that_is_not_restored(every_save, monkeypatch):
    def restore_without_gradients(template, flat, path=""):
        restored = restore_tree(template, flat, path)
        return jax.tree.map(np.zeros_like, restored) if path.endswith(".gradient") else restored

    restore_tree = pytrees.restore_tree
    expected, copies = every_save(sample_with_hmc)
    monkeypatch.setattr(pytrees, "restore_tree", restore_without_gradients)
    results = (sample_with_hmc(checkpoint=copy) for copy in select_saves(copies))
    assert not all(np.array_equal(result.draws, expected.draws) for result in results)


@pytest.mark.slow
def test_the_running_sums_of_hmm_tag_are_resumed(every_save):
    corpus = hmm.Corpus([np.array([0, 1, 1, 2, 0, 0, 2, 1])], list("abc"))
    call = partial(hmm.tag, corpus, 2, num_chains=8, num_warmup=20, num_draws=20, seed=0)
    expected, copies = call(), every_save(call)[1]
    for copy in select_saves(copies, 5):
        actual = call(checkpoint=copy)
        for name in "probabilities", "in_mode", "log_joints":
            assert_same(getattr(actual, name), getattr(expected, name))
        np.testing.assert_allclose(actual.emission, expected.emission, rtol=1e-12)


def test_resuming_repeats_no_saved_step(every_save, monkeypatch):
    _, copies = every_save(walk)
    copy, starts, advance = copies[len(copies) // 2], [], Executor.advance
    unfinished = jm.load(copy)
    assert (
        0 < unfinished.num_draws < 200,
        unfinished.converged,
        has_diagnostic(unfinished, "unfinished"),
    ) == (True, False, True)

    def record_and_advance(self, chains, step_count, request):
        starts.append(step_count)
        return advance(self, chains, step_count, request)

    monkeypatch.setattr(Executor, "advance", record_and_advance)
    assert_same(walk(checkpoint=copy).draws[:, : unfinished.num_draws], unfinished.draws)
    assert min(starts) == 100 + unfinished.num_draws


@pytest.mark.parametrize(
    "call", [walk, partial(walk, num_chains=3), sample_with_hmc], ids=["many", "few", "hmc"]
)
def test_asking_for_more_draws_extends_a_finished_run(call, tmp_path):
    first = call(num_draws=50, checkpoint=tmp_path)
    for num_draws in 51, 3000:
        longer, expected = call(num_draws=num_draws, checkpoint=tmp_path), call(num_draws=num_draws)
        assert_same((longer.draws, longer.stats), (expected.draws, expected.stats))
    assert longer.converged == expected.converged
    assert_same(first.draws, longer.draws[:, :50])
    assert_same(collect_outputs(jm.load(tmp_path)), collect_outputs(longer))


def test_moments_are_extended_too(tmp_path):
    call = partial(walk, num_chains=3, keep=jm.Moments())
    call(num_draws=777, checkpoint=tmp_path)
    longer, expected = call(num_draws=50_000, checkpoint=tmp_path), call(num_draws=50_000)
    np.testing.assert_allclose([longer.mean, longer.sd], [expected.mean, expected.sd], atol=1e-6)
    assert 0.5 < longer.mcse / expected.mcse < 2


def test_a_higher_target_ess_extends_a_run_with_the_same_chains_and_seed(tmp_path):
    call = partial(jm.sample, scaled, np.zeros(3), checkpoint=tmp_path)
    first, longer = call(target_ess=500, seed=3), call(target_ess=40_000)
    assert (longer.seed, longer.num_chains, longer.ess.min() >= 40_000) == (3, first.num_chains, True)
    assert_same(longer.draws[:, : first.num_draws], first.draws)


def test_one_chain_of_given_length_is_extended_to_a_target_ess(tmp_path):
    first = walk(num_chains=1, checkpoint=tmp_path)
    longer = walk(num_chains=1, num_draws=None, checkpoint=tmp_path)
    assert (longer.converged, 4000 <= longer.ess < 16_000) == (True, True)
    assert_same(longer.draws[:, :200], first.draws)


def test_an_extension_never_discards_finished_draws(tmp_path, monkeypatch):
    first = sample_with_hmc(num_draws=8, checkpoint=tmp_path)
    monkeypatch.setattr(Divergences, "are_too_many", True)
    longer, restarted = sample_with_hmc(num_draws=16, checkpoint=tmp_path), sample_with_hmc(num_draws=16)
    assert_same(longer.draws[:, :8], first.draws)
    assert longer.num_warmup == first.num_warmup < restarted.num_warmup


def test_an_unfinished_run_can_be_asked_to_end_sooner(every_save):
    _, copies = every_save(partial(walk, num_draws=1000))
    copy = copies[len(copies) // 2]
    num_draws = jm.load(copy).num_draws + 5
    shorter = walk(num_draws=num_draws, checkpoint=copy)
    assert shorter.converged
    assert_same(shorter.draws, walk(num_draws=num_draws).draws)


def test_a_run_resumes_on_another_number_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "count_cores", lambda: 2)
    expected = walk(num_draws=300)
    walk(checkpoint=tmp_path)
    monkeypatch.setattr(devices, "count_cores", lambda: 1)
    assert_same(walk(num_draws=300, checkpoint=tmp_path).draws, expected.draws)


@pytest.mark.parametrize("seed", [None, np.int64(5), jax.random.key(5), jax.random.PRNGKey(5)], ids=str)
def test_the_seed_comes_from_the_checkpoint(seed, tmp_path):
    first, longer = walk(seed=seed, checkpoint=tmp_path), walk(seed=None, num_draws=300, checkpoint=tmp_path)
    assert_same(longer.draws[:, :200], first.draws)
    assert_same(walk(seed=jm.load(tmp_path).seed).draws, first.draws)
