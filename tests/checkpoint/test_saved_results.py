"""`Result.save` and `jm.load`.

To store the file of a new format version: python -m tests.checkpoint.test_saved_results
"""

import dataclasses
import pickle
import re
import resource
import shutil
import signal
import warnings
from functools import cache

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxmcmc as jm
from jaxmcmc.files.pytrees import flatten_tree
from jaxmcmc.models import football, grid, hmm, ising
from jaxmcmc.report import result_file
from jaxmcmc.report.parts import Image, Section
from tests.checkpoint import stored_runs
from tests.checkpoint.test_loading import build_nested_tree
from tests.support import assert_same, walk

STORED = stored_runs.STORED.with_name("saved")
SECTION = Section(
    "Teams",
    ["<b>text</b>"],
    pd.DataFrame({"points": [1.5, np.nan], 7: ["x", "=1"]}, pd.Index(["a", "b"], name="team")),
    {"points": ".1f"},
    [Image("A blank picture", '<svg xmlns="http://www.w3.org/2000/svg"/>')],
)


@cache
def get_labelled_result():
    labels = {"coords": {"side": ["home", "away"]}, "dims": {"w": ["side"]}}
    model = {"sections": lambda result: [SECTION], "model_data": {"by": "words", "counts": np.arange(3)}}
    with warnings.catch_warnings(action="ignore", category=jm.SamplingWarning):
        return dataclasses.replace(stored_runs.CALLS["draws"](), **labels, **model)


def save_labelled_result(path):
    result = get_labelled_result()
    return result.save(path, log_likelihood={"y": -(result.draws["w"] ** 2)}, observed_data={"y": [1, 2]})


def flatten_saved_values(result):
    """All that a saved result must reproduce exactly, by key path."""
    names = "draws", "warmup_draws", "stats", "last_positions", "adapted_params", "model_data", "dims"
    sizes = "num_chains", "num_warmup", "num_draws", "thin", "dtype", "seed", "gradient_count"
    values = {name: getattr(result, name) for name in (*names, *sizes)}
    values["diagnostics"] = repr(result.diagnostics)
    values["rows"] = "\n".join(result.estimates().index)
    return {path: np.asarray(leaf) for path, leaf in flatten_tree(values).items()}


def assert_round_trip(result, directory):
    loaded = jm.load(result.save(directory / "fit.nc"))
    assert_same(flatten_saved_values(loaded), flatten_saved_values(result))
    pd.testing.assert_frame_equal(loaded.summary(), result.summary(), rtol=1e-9)
    if result.draws is not None:
        assert_same_groups(loaded.to_arviz(), result.to_arviz())
    return loaded


def assert_same_groups(actual, expected):
    assert actual.children.keys() - {"jaxmcmc"} == expected.children.keys()
    for name, group in expected.children.items():
        xr.testing.assert_equal(actual[name].dataset.astype(float), group.dataset.astype(float))  # bfloat16


@pytest.mark.parametrize("version", range(1, result_file.FORMAT_VERSION + 1))
def test_the_stored_file_of_each_format_loads_completely(version):
    loaded = jm.load(STORED / f"{version}.nc")
    with np.load(STORED / f"{version}.npz") as expected:
        assert_same(flatten_saved_values(loaded), dict(expected))
    assert_same(loaded.to_arviz().log_likelihood["y"].values, -(loaded.draws["w"] ** 2))
    [section] = loaded.sections(loaded)
    assert (section.format_rows(), section.pictures) == (SECTION.format_rows(), SECTION.pictures)


def test_arviz_and_load_read_the_same_groups(tmp_path):
    path = save_labelled_result(tmp_path / "new" / "fit.nc")
    loaded, opened = jm.load(str(path)), az.from_netcdf(path)
    assert_same(flatten_saved_values(loaded), flatten_saved_values(get_labelled_result()))
    assert_same_groups(opened, loaded.to_arviz())
    assert {"warmup_posterior", "log_likelihood", "observed_data"} < opened.children.keys()
    assert list(az.summary(opened).index) == ["mu", "w[home]", "w[away]"]
    assert opened.posterior.attrs["converged"] == loaded.converged
    copy = assert_round_trip(pickle.loads(pickle.dumps(loaded)), path.parent)  # over the open file
    [section] = copy.sections(copy)
    assert section.encode_fields()["text"] == SECTION.text
    assert (section.format_rows(), section.get_text_column_flags()) == (SECTION.format_rows(), [1, 0, 1])


@pytest.mark.parametrize("keep", [build_nested_tree, jm.Moments(build_nested_tree)], ids=["draws", "moments"])
def test_any_pytree_round_trips(keep, tmp_path):
    result = walk(keep=keep)
    loaded = assert_round_trip(result, tmp_path)
    assert_same(jax.tree.leaves(loaded.one_draw), jax.tree.leaves(result.one_draw))
    opened = az.from_netcdf(tmp_path / "fit.nc")
    if result.draws is None:
        assert_same(opened["estimates"]["mean"].values, result.estimates()["mean"].to_numpy())


def test_any_name_dtype_and_label_round_trips(tmp_path):
    result = walk()
    names = ["", ".", "..", "a/b", "a|b", "draw", "東京", "nul\0", "\udc80", " ", "jaxmcmc", "x" * 300]
    dtypes = [bool, np.int8, np.uint64, np.float16, jnp.bfloat16, np.float64]
    draws = {name: result.draws + index for index, name in enumerate(names)}
    draws |= {np.dtype(dtype).name: np.abs(result.draws).astype(dtype) for dtype in dtypes}
    coords = {
        "time": tuple(pd.date_range("2020-01-01", periods=2)),
        "number": (0.5, 2.0),
        "text": ["a\0b", "\udc80"],
    }
    draws |= {f"by_{dim}": np.stack([result.draws, -result.draws], axis=-1) for dim in coords}
    result = dataclasses.replace(
        result,
        draws=draws,
        one_draw=jax.tree.map(lambda leaf: leaf[0, 0], draws),
        coords=coords,
        dims={f"by_{dim}": [dim] for dim in coords},
        diagnostics=[jm.Diagnostic("example", "note", "nul\0", "東京", np.inf, np.nan)],
    )
    assert_round_trip(result, tmp_path)
    constants = {"day": np.array(["2020-01-01"], "M8[s]"), "name": np.array(["é"]), "scalar": np.float32(2)}
    loaded = jm.load(result.save(tmp_path / "fit.nc", constant_data=constants))
    assert_same(loaded.groups["constant_data"].compute(loaded), constants)


def test_a_key_seed_and_a_run_without_draws_round_trip(tmp_path):
    seed = jax.random.key(3)
    loaded = jm.load(dataclasses.replace(walk(), seed=seed).save(tmp_path / "fit.nc"))
    assert loaded.seed == seed
    warming = jm.load(stored_runs.STORED / "1/warming")
    loaded = jm.load(warming.save(tmp_path / "fit.nc"))
    assert_same((loaded.draws, loaded.last_positions), (warming.draws, warming.last_positions))
    assert (loaded.num_draws, loaded.diagnostics) == (0, warming.diagnostics)


def test_a_loaded_result_gives_the_same_warm_start_as_a_live_one(tmp_path):
    result = get_labelled_result()
    live, loaded = (
        jm.sample(stored_runs.logdensity, init, num_draws=100, seed=1)
        for init in (result, jm.load(result.save(tmp_path / "fit.nc")))
    )
    assert_same((loaded.draws, loaded.num_warmup), (live.draws, live.num_warmup))


def sample_numpyro_regression():
    import numpyro
    import numpyro.distributions as dist

    def model(y):
        sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
        numpyro.deterministic("variance", sigma**2)
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(0.0, sigma), obs=y)

    return jm.sample_numpyro(model, np.array([0.5, -1.0, 2.0]), options={"seed": 0})


def sample_pymc_regression():
    import pymc as pm

    with pm.Model(coords={"day": pd.date_range("2020-01-01", periods=3)}) as model:
        x = pm.Data("x", [1.0, 2.0, 3.0], dims="day")
        pm.Normal(
            "y", pm.Normal("level", dims="day") * x, pm.HalfNormal("sigma"), observed=[1, 2, 2], dims="day"
        )
    return jm.sample_pymc(model, options={"seed": 0})


@pytest.mark.slow
@pytest.mark.parametrize("sample", [sample_numpyro_regression, sample_pymc_regression])
def test_a_bridge_result_keeps_every_group(sample, tmp_path):
    loaded = assert_round_trip(sample(), tmp_path)
    assert {"log_likelihood", "posterior_predictive", "observed_data"} <= loaded.groups.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample",
    [
        lambda: grid.sample(seed=0),
        lambda: ising.sample(ising.lattice(3, 3), inverse_temperature=0.3, seed=0),
        lambda: hmm.sample([0, 1, 1, 0, 2] * 10, 2, seed=0),
        lambda: walk(kernel=jm.Tempered(jm.HMC()), dtype="float64"),
        lambda: walk(num_chains=1, num_draws=1),
    ],
    ids=["grid", "ising", "hmm", "tempered", "one_draw"],
)
def test_other_runs_round_trip(sample, tmp_path):
    assert_round_trip(sample(), tmp_path)


@pytest.mark.slow
def test_a_loaded_football_fit_forecasts_and_reports_the_same(tmp_path):
    result = football.sample(football.premier_league_2013_14(), "centred", seed=0)
    page = result.report(tmp_path / "first")
    loaded = jm.load(page.with_name("posterior.nc"))
    assert (
        football.predict(loaded, "Fulham", "Chelsea").draw
        == football.predict(result, "Fulham", "Chelsea").draw
    )
    first, second = (
        path.read_text(encoding="utf-8").partition("<h2>Summary")[0]
        for path in (page, loaded.report(tmp_path / "second"))
    )
    assert "Home advantage" in first
    assert first == second


def test_a_foreign_or_newer_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "empty.nc").touch()
    (tmp_path / "pickled.nc").write_bytes(pickle.dumps(walk()))
    walk().to_arviz().to_netcdf(tmp_path / "arviz.nc")
    with monkeypatch.context() as patch:
        patch.setattr(result_file, "FORMAT_VERSION", 99)
        walk().save(tmp_path / "newer.nc")
    causes = {"empty": "not netCDF", "pickled": "not netCDF", "arviz": "no group", "newer": "version 99"}
    for name, cause in (causes | {"absent": "is not"}).items():
        with pytest.raises(ValueError, match=f"{name}.nc .*{cause}"):
            jm.load(tmp_path / f"{name}.nc")


def test_a_damaged_file_is_named_or_loads_unchanged(tmp_path):
    path, content = tmp_path / "fit.nc", (STORED / "1.nc").read_bytes()
    expected, error_count = flatten_saved_values(jm.load(STORED / "1.nc")), 0
    for trial, offset in enumerate(np.random.default_rng(0).integers(len(content), size=60)):
        tail = bytes([content[offset] ^ 16]) + content[offset + 1 :]
        path.write_bytes(content[:offset] + (tail if trial % 10 else b""))
        try:
            actual = flatten_saved_values(jm.load(path))
        except ValueError as error:
            error_count += str(path) in str(error) or pytest.fail(str(error))
        else:
            assert_same(actual, expected)
    assert error_count > 20


def test_skip_damaged_loads_the_intact_variables(tmp_path):
    path, expected = shutil.copy(STORED / "1.nc", tmp_path), jm.load(STORED / "1.nc")
    with open(path, "r+b") as file:
        file.seek(file.read().index(expected.draws["w"].tobytes()))
        file.write(b"\0" * 4)
    with pytest.raises(ValueError, match=r"'w' is unreadable.*1\.nc is damaged.*skip_damaged=True"):
        jm.load(path)
    loaded = jm.load(path, skip_damaged=True)
    assert (loaded.draws["w"], loaded.diagnostics[-1].code) == (None, "damaged_file")
    assert_same(loaded.mean["mu"], expected.mean["mu"])


def test_a_failed_save_leaves_the_previous_file(tmp_path):
    result, path = walk(), tmp_path / "fit.nc"
    content, limits = result.save(path).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so that a write raises, as on a full disk
    for size in 100, len(content) // 2, len(content) - 100:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                result.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], content)


def test_invalid_arguments_of_save_are_named(tmp_path):
    with pytest.raises(TypeError, match="path must be a file"):
        walk().save(None)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path} is not a regular file")):
        walk().save(tmp_path)
    with pytest.raises(TypeError, match="save takes the groups"):
        walk().save(tmp_path / "fit.nc", likelihood=1)


if __name__ == "__main__":
    stored_path = save_labelled_result(STORED / f"{result_file.FORMAT_VERSION}.nc")
    np.savez_compressed(stored_path.with_suffix(".npz"), **flatten_saved_values(get_labelled_result()))
