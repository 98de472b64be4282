"""`jm.load`, on new runs and on those of every format version."""

import dataclasses
import pickle
import re
import shutil
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.checkpoint import format_v1, format_v2, identity
from jaxmcmc.checkpoint.directory import VERSION
from jaxmcmc.files.pytrees import match_structure
from jaxmcmc.models import football
from jaxmcmc.runtime import layout
from jaxmcmc.testing import within_error
from tests.checkpoint.stored_runs import CALLS, CENTRES, STORED, flatten_result
from tests.support import assert_same, has_moments, walk


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_run_loads_completely(version, name):
    actual = flatten_result(jm.load(STORED / str(version) / name), version)
    with np.load(STORED / str(version) / f"{name}.npz") as expected:
        assert actual.keys() == expected.keys()
        for key, value in actual.items():
            if "mean" in key or "sd" in key:  # recomputed, so the last digits depend on NumPy
                np.testing.assert_allclose(value, expected[key], rtol=1e-12)
            else:
                assert_same(np.asarray(value), expected[key])


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_run_of_the_current_format_resumes(name, tmp_path, monkeypatch):
    """If this fails after a release, the key paths of `RunState` have changed: raise the version."""
    monkeypatch.setattr(identity, "list_differences", lambda *args: [])  # traces depend on JAX's version
    result = CALLS[name](
        num_draws=200, checkpoint=shutil.copytree(STORED / str(VERSION) / name, tmp_path / "run")
    )
    assert (result.num_draws, result.converged) == (200, True)
    if result.draws is None:
        assert all(within_error(result.mean[name], CENTRES[name], result.mcse[name]) for name in CENTRES)
    else:
        assert has_moments(result, CENTRES, {"mu": 1, "w": 1})


def test_labels_and_tables_round_trip(tmp_path):
    result = football.sample(football.premier_league_2013_14(), num_draws=8, seed=0, checkpoint=tmp_path)
    loaded = jm.load(str(tmp_path))
    assert "att[Arsenal]" in loaded.summary().index
    assert loaded.summary().equals(result.summary())
    assert_same(
        loaded.to_arviz().posterior["def"].sel(team="Everton").values,
        result.to_arviz().posterior["def"].sel(team="Everton").values,
    )
    assert_same(loaded.map(lambda p: p["home"]), np.array(result.draws["home"]))


class Pair(NamedTuple):
    b: jax.Array
    a: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class UserNode:
    z: jax.Array
    y: jax.Array


def build_nested_tree(x):
    edge_cases = {"$array": x > 0, "../up": x.astype(jnp.bfloat16), "none": None, "empty": jnp.zeros(0)}
    return [Pair(x, x + 1), UserNode(x + 2, x + 3), {10: x + 4, 9: (x + 5,)}, edge_cases]


@pytest.mark.parametrize("keep", [build_nested_tree, jm.Moments(build_nested_tree)], ids=["draws", "moments"])
def test_any_pytree_round_trips(keep, tmp_path):
    result, loaded = walk(keep=keep, checkpoint=tmp_path), jm.load(tmp_path)
    assert_same(jax.tree.leaves((loaded.draws, loaded.mean)), jax.tree.leaves((result.draws, result.mean)))
    pair, node, numbered, edge_cases = loaded.mean
    np.testing.assert_allclose(np.array([pair.a, node["y"], numbered[9][0]]) - pair.b, [1, 3, 5], atol=1e-5)
    assert edge_cases.keys() == {"$array", "../up", "none", "empty"}
    assert_same(pickle.loads(pickle.dumps(loaded)).mean, loaded.mean)


def test_numpy_alone_reads_the_draws(tmp_path):
    result = walk(init=np.zeros(2), checkpoint=tmp_path)
    assert_same(np.moveaxis(np.load(tmp_path / "draws.0.npy"), -1, 0), result.draws)


@pytest.mark.slow
def test_draws_on_disk_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SYNC_ELEMENTS", (2**18, 2**18))
    options = {"init": np.zeros(100), "scale": 0.2, "num_warmup": 0}
    expected = walk(num_draws=10, **options).draws
    tracemalloc.start()
    result = walk(num_draws=8000, checkpoint=tmp_path, **options)
    loaded = jm.load(tmp_path)
    assert_same((loaded.mean, loaded.draws[:, :10]), (result.mean, expected))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.draws.nbytes / 2


def test_the_format_1_reader_imports_nothing_from_the_package():
    source = Path(format_v1.__file__).read_text(encoding="utf-8")
    assert not re.search(r"^\s*(from|import) (jaxmcmc|\.)", source, re.MULTILINE)


def test_the_format_2_reader_imports_only_the_format_1_reader():
    source = Path(format_v2.__file__).read_text(encoding="utf-8")
    imports = re.findall(r"^ *(?:from|import) (?:jaxmcmc|\.).*", source, re.MULTILINE)
    assert imports == ["from jaxmcmc.checkpoint import format_v1"]


def test_batched_moments_of_few_chains_load_with_the_same_errors(tmp_path):
    result = walk(num_chains=4, num_draws=1003, keep=jm.Moments(), checkpoint=tmp_path)
    np.testing.assert_allclose(jm.load(tmp_path).estimates(), result.estimates(), rtol=1e-12)


@pytest.mark.parametrize(
    ("file_name", "array_name"),
    [("draws.2.npy", "acceptance_rate"), ("draws.1.npy", "w"), ("warmup.0.npy", "mu")],
)
def test_skip_damaged_loads_the_intact_arrays(file_name, array_name, tmp_path):
    expected = jm.load(STORED / "1/draws")
    directory = shutil.copytree(STORED / "1/draws", tmp_path / "run")
    content = bytearray((directory / file_name).read_bytes())
    content[-4] ^= 1
    (directory / file_name).write_bytes(content)
    with pytest.raises(ValueError, match=f"'{array_name}'.*{file_name} is damaged.*skip_damaged=True"):
        jm.load(directory)
    loaded = jm.load(directory, skip_damaged=True)
    assert (loaded.diagnostics[-1].code, file_name in loaded.problems[-1]) == ("damaged_file", True)
    assert_same((loaded.draws["mu"], loaded.mean["mu"]), (expected.draws["mu"], expected.mean["mu"]))
    assert (loaded.draws | loaded.stats | {"mu": loaded.warmup_draws["mu"]}).get(array_name) is None
    assert_same(loaded.stats["lp"], expected.stats["lp"])


def test_last_positions_are_whole_whatever_is_kept(tmp_path):
    expected = walk(init=np.zeros(2)).draws[:, -1]
    result = walk(init=np.zeros(2), keep=jm.Moments(jnp.sum), checkpoint=tmp_path)
    for each in result, jm.load(tmp_path), pickle.loads(pickle.dumps(result)):
        assert_same(each.last_positions, expected)


def test_a_checkpoint_holds_the_adapted_parameters(tmp_path):
    result = CALLS["draws"](checkpoint=tmp_path)
    params, loaded = result.tuned_kernel.params, jm.load(tmp_path)
    assert_same(result.adapted_params, params)
    assert_same(match_structure(params, loaded.adapted_params, "params"), params)
    assert_same(loaded.last_positions, jax.tree.map(lambda leaf: leaf[:, -1], result.draws))
    with pytest.raises(ValueError, match=r"unexpected leaf params\.step_size"):
        match_structure(params[""].metric, {"step_size": 1}, "params")


@pytest.mark.parametrize("name", CALLS)
def test_format_1_has_last_positions_and_no_adapted_parameters(name):
    loaded = jm.load(STORED / "1" / name)
    assert (jax.tree.map(np.shape, loaded.last_positions), loaded.adapted_params) == (
        {"mu": (64,), "w": (64, 2)},
        {},
    )
    if name == "draws":
        assert_same(loaded.last_positions, jax.tree.map(lambda leaf: leaf[:, -1], loaded.draws))
