"""A directory that is not this run's is refused with the reason, and left unchanged."""

import json
import shutil
from functools import partial

import jax
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc import sampling
from jaxmcmc.checkpoint.directory import Directory
from tests.checkpoint import stored_runs
from tests.support import assert_same, standard_normal, walk

Y, OFFSETS = np.arange(3.0), np.zeros(3)


def model(x, data, scale=1.0, offsets=OFFSETS):
    return standard_normal((x - data["y"] - offsets) / scale)


def call(checkpoint, **changes):
    return walk(**{"logdensity": model, "data": {"y": Y}, "checkpoint": checkpoint, **changes})


def snapshot_files(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    call(directory := tmp_path_factory.mktemp("finished"))
    return directory


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def assert_refused(directory, message, **changes):
    before = snapshot_files(directory)
    with pytest.raises(ValueError, match=message):
        call(directory, **changes)
    assert snapshot_files(directory) == before


CHANGES = [
    ({"logdensity": partial(model, scale=1.0001)}, r"in the model \(logdensity"),
    ({"logdensity": partial(model, offsets=OFFSETS + 1e-4)}, r"in the model \(logdensity"),
    ({"data": {"y": Y + 1e-12}}, r"in data \(y\)\."),
    ({"data": {"y": Y, "unused": 1}}, r"in data \(unused\)\."),
    ({"scale": 2.1}, "in the kernel's settings"),
    ({"kernel": jm.HMC()}, r"in kernel \(RandomWalk there, HMC here\)\."),
    ({"seed": 1}, r"in seed \(0 there, 1 here\)\."),
    ({"num_chains": 65}, r"in num_chains \(64 there, 65 here\)\."),
    ({"thin": 2, "num_warmup": None}, r"num_warmup \(100 there, None here\); thin \(1 there, 2 here\)\."),
    ({"init": 0.5}, r"in init\."),
    ({"constraints": jm.constraints.interval(-9, 9)}, r"in constraints\."),
    ({"keep": abs}, r"in keep\."),
    ({"keep": jm.Moments()}, "in keep=jm.Moments"),
    ({"keep_warmup": True}, "in keep_warmup"),
    ({"dtype": "float64"}, r"in dtype \(float32 there, float64 here\)\."),
    ({"num_draws": 199}, "num_draws must be at least the 200"),
    ({"num_draws": 10**15}, "PB in .* but its disk has"),
]


@pytest.mark.parametrize(("changes", "message"), CHANGES, ids=[",".join(changes) for changes, _ in CHANGES])
def test_a_different_call_is_refused(run, changes, message):
    assert_refused(run, message, **changes)


def test_the_same_model_written_again_is_the_same_call(run):
    before = jm.load(run)
    assert_same(call(run, logdensity=lambda x, data: model(x, data), progress=False).draws, before.draws)


def test_another_python_function_behind_a_callback_is_refused(tmp_path):
    def build_callback_density(centre):
        def density(x):
            return -((np.asarray(x) - centre) ** 2)

        return lambda x: jax.pure_callback(
            density, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims"
        )

    sizes = {"num_warmup": 0, "num_draws": 4, "checkpoint": tmp_path}
    assert_same(
        walk(build_callback_density(1), **sizes).draws, walk(build_callback_density(1), **sizes).draws
    )
    with pytest.raises(ValueError, match="in the model"):
        walk(build_callback_density(2), **sizes)


@pytest.mark.parametrize("name", ["thesis.tex", "state.npz", "draws.0.npy"])
def test_a_directory_of_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("user data")
    assert_refused(tmp_path, f"holds other files, such as {name}")
    with pytest.raises(ValueError, match="holds no jaxmcmc run"):
        jm.load(tmp_path)
    for open_run, message in (call, "must be a directory"), (jm.load, "not a file that result.save wrote"):
        with pytest.raises(ValueError, match=message):
            open_run(tmp_path / name)


def test_other_files_beside_a_run_prevent_resuming_but_not_loading(run):
    (run / "plot.png").write_text("user data")
    assert_refused(run, "plot.png")
    assert jm.load(run).num_draws == 200


def test_a_newer_format_is_refused(run):
    (run / "jaxmcmc.json").write_text(json.dumps({"version": 1000}))
    (run / "jaxmcmc.lock").unlink()
    assert_refused(run, "version 1000, which is newer")
    with pytest.raises(ValueError, match="Upgrade jaxmcmc"):
        jm.load(run)


@pytest.mark.parametrize("name", stored_runs.CALLS)
def test_resuming_format_1_is_refused_and_names_its_release(name, tmp_path):
    directory = shutil.copytree(stored_runs.STORED / "1" / name, tmp_path / "run")
    before = snapshot_files(directory), directory.stat().st_mtime_ns
    with pytest.raises(ValueError, match=r"format version 1.*jm\.load.*jaxmcmc 0\.1\.0"):
        stored_runs.CALLS[name](checkpoint=directory)
    assert (snapshot_files(directory), directory.stat().st_mtime_ns) == before


def test_a_directory_in_use_is_refused(run, monkeypatch):
    iterate_states = sampling.iterate_states

    def iterate_after_second_call(*args):
        assert_refused(run, "in use by another run")
        assert jm.load(run).num_draws == 200
        return iterate_states(*args)

    monkeypatch.setattr(sampling, "iterate_states", iterate_after_second_call)
    assert call(run, num_draws=210).num_draws == 210


def test_a_saved_field_that_the_initial_state_lacks_is_refused(run):
    directory = Directory(run)
    index = directory.read()
    index["state"]["adaptation..extra.scale"] = 1.0
    directory.write(index)
    assert_refused(run, r"holds adaptation\.\.extra\.scale, which is not in this run's initial state")


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


DAMAGES = {
    "flipped": lambda path, content: path.write_bytes(flip_bit(content, len(content) - 4)),
    "truncated": lambda path, content: path.write_bytes(content[: len(content) // 2]),
    "emptied": lambda path, content: path.write_bytes(b""),
    "deleted": lambda path, content: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["draws.0.npy", "draws.2.npy", "state.npz", "jaxmcmc.json"])
def test_a_damaged_file_is_named(run, name, damage):
    DAMAGES[damage](run / name, (run / name).read_bytes())
    with pytest.raises(ValueError, match=name):
        jm.load(run)
    assert_refused(run, name, num_draws=300)


def test_no_flipped_bit_of_the_state_changes_a_result(run):
    path, expected = run / "state.npz", jm.load(run)
    content, detected_count = path.read_bytes(), 0
    for index in np.random.default_rng(0).integers(len(content), size=100):
        path.write_bytes(flip_bit(content, index))
        try:
            assert_same((jm.load(run).draws, jm.load(run).problems), (expected.draws, expected.problems))
        except ValueError as error:
            detected_count += "state.npz is damaged" in str(error)
    assert detected_count > 80  # the other flips hit metadata, such as timestamps


def test_a_call_that_fails_at_its_start_leaves_the_directory_free(tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        call(tmp_path, data={"y": Y * np.nan})
    with pytest.raises(ValueError, match="holds nothing yet"):
        jm.load(tmp_path)
    assert call(tmp_path).num_draws == 200
