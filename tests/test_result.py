import dataclasses
import pickle
import tracemalloc
import warnings
from functools import cache

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.diagnostics import arviz_compat, summary
from jaxmcmc.testing import follows, within_error
from tests.support import assert_same, has_diagnostic, slow_except, standard_normal, walk

CENTRES = {"mu": 10.0, "weights": np.arange(6.0).reshape(2, 3)}
ROWS = ["mu", *(f"weights[{i}, {j}]" for i in range(2) for j in range(3))]


def logdensity(p):
    return sum(standard_normal(p[name] - centre) for name, centre in CENTRES.items())


@cache
def get_result(num_chains=4, num_draws=2000, thin=10, **options):
    return walk(logdensity, CENTRES, 0.9, num_chains=num_chains, num_draws=num_draws, thin=thin, **options)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_the_estimates_are_those_of_the_draws_and_of_arviz():
    result = get_result()
    draws, data = result.draws["weights"].astype(float), result.to_arviz()
    np.testing.assert_allclose(result.mean["weights"], draws.mean(axis=(0, 1)), atol=1e-12)
    np.testing.assert_allclose(result.sd["weights"], draws.std(axis=(0, 1), ddof=1))
    np.testing.assert_allclose(result.ess["weights"], az.ess(data, method="mean")["weights"], rtol=1e-4)
    np.testing.assert_allclose(result.mcse["weights"], az.mcse(data)["weights"], rtol=1e-4)
    np.testing.assert_allclose(result.rhat["weights"], az.rhat(data)["weights"], rtol=1e-4)


def test_the_summary_of_long_chains_equals_that_of_arviz():
    table, expected = (
        get_result().summary(),
        az.summary(get_result().to_arviz(), round_to="none").astype(float),
    )
    assert list(table.index) == ROWS
    np.testing.assert_allclose(table, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("num_draws", [1, 8, 200])
def test_the_summary_of_many_short_chains_has_correct_errors_and_no_warning(num_draws):
    result = get_result(1024, num_draws, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table = result.summary()
    chain_means = np.column_stack(
        [leaf.mean(axis=1, dtype=float).reshape(1024, -1) for leaf in result.draws.values()]
    )
    assert list(table.index) == ROWS
    np.testing.assert_allclose(table["mean"], flatten_tree(result.mean), atol=1e-9)
    np.testing.assert_allclose(table["mcse_mean"], chain_means.std(axis=0, ddof=1) / 32)
    scores = stats.norm.ppf((stats.rankdata(result.draws["mu"]) - 0.5) / (1024 * num_draws)).reshape(1024, -1)
    expected_ess = 1024 * scores.var(ddof=1) / scores.mean(axis=1).var(ddof=1)
    np.testing.assert_allclose(table.loc["mu", "ess_bulk"], expected_ess, rtol=0.01)


def replace_draws(draws, **changes):
    result = walk()
    one_draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), draws)
    return dataclasses.replace(result, draws=draws, one_draw=one_draw, **changes)


def test_the_bulk_ess_is_invariant_under_a_monotone_map_and_nan_for_a_constant():
    x = walk().draws
    table = replace_draws({"x": x, "y": np.exp(9 * x), "z": 0 * x}).summary()
    assert table.loc["x", "ess_bulk"] == pytest.approx(table.loc["y", "ess_bulk"])
    assert table.loc["z", ["ess_bulk", "ess_tail", "r_hat", "mcse_sd"]].isna().all()


@pytest.mark.parametrize("num_chains", slow_except([4, 256], 256))
def test_the_summary_needs_little_memory_beside_the_draws(num_chains, monkeypatch):
    monkeypatch.setattr(summary, "BLOCK_ENTRIES", 4)  # 128 of 10,000 entries, scaled to this size
    walk().summary()  # imports
    result = replace_draws(
        np.random.default_rng(0).random((num_chains, 2**13 // num_chains, 320), np.float32)
    )
    tracemalloc.start()
    result.summary()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < result.draws.nbytes / 2


def test_no_parameter_name_is_reserved(tmp_path):
    names = ["chain", "ci_bound", "draw", "draw_", "sample", "side", "summary", "v_dim_0", "a/b", "a|b"]
    draws = {name: walk().draws + 10 * index for index, name in enumerate(names)}
    draws |= {name: np.stack([walk().draws] * 2, axis=-1) for name in ("v", "lp", "w")}
    result = replace_draws(draws, dims={"lp": ["side"], "w": ["chain"]}, coords={"side": ["l", "r"]})
    np.testing.assert_allclose(result.summary().loc[names, "mean"], 10 * np.arange(len(names)), atol=0.1)
    html = result.report(tmp_path).read_text(encoding="utf-8")
    assert all(f">{name}</th>" in html for name in names)
    saved_names = [
        "chain__",
        "ci_bound",
        "draw__",
        "draw_",
        "sample",
        "side_",
        "summary",
        "v_dim_0_",
        "a|b_",
        "a|b",
    ]
    for data in result.to_arviz(), az.from_netcdf(tmp_path / "posterior.nc"):
        assert_same(
            [data.posterior[name].to_numpy() for name in saved_names], [draws[name] for name in names]
        )
        assert list(data.posterior["lp"]["side"]) == ["l", "r"]


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-01-01", periods=2, tz="UTC"),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["x", "draw"]),
        [("a", 1), None],
    ],
    ids=["UTC", "intervals", "MultiIndex", "mixed"],
)
def test_any_labels_can_be_saved(labels, tmp_path):
    result = replace_draws(np.stack([walk().draws] * 2, axis=-1), dims={"x": ["row"]}, coords={"row": labels})
    assert list(result.summary().index) == [f"x[{label}]" for label in labels]
    result.save(tmp_path / "draws.nc")
    assert list(az.from_netcdf(tmp_path / "draws.nc").posterior["row"]) == list(map(str, labels))


def test_predictions_get_the_given_labels():
    values = np.zeros((4, 2000, 3))
    data = get_result().to_arviz(
        coords={"day": ["Mon", "Tue", "Wed"], "row": list("abcde")},
        dims={"forecast": ["day"], "rain": "day", "y": ["row"]},
        predictions={"forecast": values, "y": values},
        predictions_constant_data={"rain": np.ones(3)},
        observed_data={"y": np.ones(5)},
    )
    assert data.predictions["forecast"].sel(day="Tue").dims == ("chain", "draw")
    assert data.predictions_constant_data["rain"].sel(day="Wed") == 1
    assert (list(data.predictions["row"]), list(data.observed_data["row"])) == ([0, 1, 2], list("abcde"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"mu": ["a"]}}, r"dims gives 'mu' the dimensions \['a'\]"),
        ({"dims": {"weights": ["a", "a"]}}, "dimension 'a' of length 3"),
        ({"dims": {"weights": ["a"]}, "coords": {"a": [1, 2, 3]}}, "coords has 3 labels for 'a'"),
    ],
)
def test_to_arviz_names_labels_that_do_not_get_result(options, message):
    with pytest.raises(ValueError, match=message):
        get_result().to_arviz(**options)


def test_the_summary_of_moments_has_no_quantiles():
    result = get_result(keep=jm.Moments())
    table = result.summary()
    assert (list(table.index), list(table.columns)) == (ROWS, ["mean", "sd", "mcse_mean", "ess_mean"])
    np.testing.assert_allclose(table["mean"], flatten_tree(get_result().mean), atol=1e-5)
    for needs_draws in result.to_arviz, lambda: result.map(jnp.exp), lambda: result.rhat:
        with pytest.raises(ValueError, match="needs stored draws"):
            needs_draws()


@pytest.mark.parametrize("sizes", [(), (1024, 200, 1)], ids=["one batch", "many batches"])
def test_map_applies_a_function_to_every_draw(sizes):
    result, offsets = get_result(*sizes), np.arange(5, dtype=np.float32)
    mapped = result.map(
        lambda p, data: {"shifted": p["mu"] + data, "corner": p["weights"][1, 2]}, data=offsets
    )
    expected = {
        "shifted": result.draws["mu"][..., None] + offsets,
        "corner": result.draws["weights"][..., 1, 2],
    }
    assert_same(mapped, expected)


def test_map_gives_each_draw_its_own_key():
    result, noise = get_result(1024, 200, 1), lambda key, p: jax.random.normal(key, (3,))
    first = result.map(noise, seed=1)
    assert follows(first.ravel(), stats.norm)
    assert len(np.unique(first.reshape(-1, 3), axis=0)) == 1024 * 200
    assert_same(result.map(noise, seed=1), first)
    assert not np.array_equal(result.map(noise, seed=2), first)


def test_to_arviz_names_dimensions_and_supports_loo():
    result, y = get_result(keep_warmup=True), np.linspace(9.5, 10.5, 5)
    pointwise = result.map(lambda p, y: jax.scipy.stats.norm.logpdf(y, p["mu"], 3.0), data=y)
    data = result.to_arviz(
        coords={"side": ["left", "right"]},
        dims={"weights": ["side", "feature"], "y": ["case"]},
        log_likelihood={"y": pointwise},
        observed_data={"y": y},
    )
    assert data.posterior["weights"].dims == ("chain", "draw", "side", "feature")
    assert_same(data.posterior["weights"].sel(side="right").to_numpy(), result.draws["weights"][:, :, 1])
    assert_same(data.sample_stats["lp"].to_numpy(), result.stats["lp"])
    assert data.warmup_posterior["mu"].shape == (4, 100)
    assert az.loo(data).n_data_points == 5


def test_to_arviz_rejects_unknown_groups_and_wrong_shapes():
    with pytest.raises(TypeError, match="log_liklihood"):
        get_result().to_arviz(log_liklihood={})
    with pytest.raises(ValueError, match=r"log_likelihood must be shaped \(4, 2000, \.\.\.\)"):
        get_result().to_arviz(log_likelihood={"y": np.zeros((2000, 4))})


def test_a_pickled_result_keeps_its_estimates_and_tuned_kernel():
    result = jm.sample(standard_normal, 0.0, seed=0)
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.mean, copy.mcse, copy.gradient_count) == (result.mean, result.mcse, result.gradient_count)
    assert_same(*(walk(kernel=each.tuned_kernel).draws for each in (copy, result)))


def test_a_kernel_with_a_lambda_is_omitted_from_a_pickle():
    result = walk(kernel=jm.Metropolis(lambda key, x: x + 2 * jax.random.normal(key)))
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.tuned_kernel, type(result.tuned_kernel)) == (None, jm.Metropolis)
    assert_same(copy.draws, result.draws)


def test_diagnostics_have_fields_list_errors_first_and_are_checkpointed(tmp_path):
    def compute_logdensity(p):  # a NaN gives a note, and the small step an error
        return jnp.where(p["x"] < -0.01, jnp.nan, standard_normal(p["x"]))

    result = walk(compute_logdensity, {"x": 0.0}, scale=0.01, checkpoint=tmp_path)
    severities = [each.severity for each in result.diagnostics]
    assert (severities[0], severities[-1], severities) == ("error", "note", sorted(severities))
    assert has_diagnostic(result, "nan_density", severity="note")
    error = next(each for each in result.diagnostics if each.variable == "x")
    assert (type(error.value), type(error.threshold)) == (float, float)
    assert (result.converged, result.problems) == (False, [each.message for each in result.diagnostics])
    assert jm.load(tmp_path).diagnostics == result.diagnostics
    assert dataclasses.replace(result, diagnostics=result.diagnostics[-1:]).converged


def test_gradient_count_equals_the_number_of_evaluations():
    counts = []

    def count_gradients(x):
        counts.append(x.size)
        return -x

    @jax.custom_gradient
    def compute_logdensity(x):
        return -(x**2) / 2, lambda g: g * jax.pure_callback(count_gradients, x, x, vmap_method="expand_dims")

    result = jm.sample(compute_logdensity, 0.0, num_chains=64, num_warmup=100, num_draws=20, thin=2, seed=0)
    assert result.stats["n_steps"].sum() < result.gradient_count
    assert result.gradient_count == pytest.approx(sum(counts), rel=0.02)
    assert walk().gradient_count == 0


def compute_events(x):
    return {"bool": x > 5, "float": (x > 5) * 1.0, "large": 0.1 + 1e4 * (x < -5), "small": 1e-4 * (x > 5)}


@pytest.mark.parametrize(
    "keep",
    [compute_events, pytest.param(jm.Moments(compute_events), marks=pytest.mark.slow)],
    ids=["draws", "moments"],
)
def test_an_event_that_was_not_seen_has_an_error_in_proportion_to_its_size(keep, tmp_path):
    result = walk(keep=keep, checkpoint=tmp_path)
    assert result.converged
    assert not any(jax.tree.leaves(result.sd))
    assert 1 / (64 * 200) <= result.mcse["bool"] == result.mcse["float"] < 1e-3
    for name, size in ("large", 1e4), ("small", 1e-4):
        assert result.mcse[name] == pytest.approx(size * result.mcse["bool"], rel=1e-3)
    assert within_error(result.mean["large"], 0.1 + 1e4 * stats.norm.sf(5), result.mcse["large"])
    assert_same(jm.load(tmp_path).mcse, result.mcse)


@pytest.mark.parametrize("keep", [None, jm.Moments()], ids=["draws", "moments"])
def test_the_constant_draws_of_a_stuck_run_have_no_ess_or_error(keep):
    result = walk(scale=1e9, keep=keep)
    assert has_diagnostic(result, "stuck_chain")
    assert result.sd == 0
    assert np.isnan([result.ess, result.mcse]).all()
    assert result.summary().filter(regex="ess|mcse").isna().all(axis=None)


@pytest.mark.parametrize(
    "sizes",
    [(256, 400, 20), pytest.param((4, 20_000, 10), marks=pytest.mark.slow)],
    ids=["some chains", "some draws"],
)
def test_a_summary_from_part_of_a_run_is_near_the_whole_ones(sizes, monkeypatch):
    result, ranked_sizes, compute_rhat = get_result(*sizes), [], arviz_compat.compute_rhat
    whole = result.summary()
    for name in "RANK_BUDGET", "SORT_BUDGET":
        monkeypatch.setattr(summary, name, 0)
    monkeypatch.setattr(
        arviz_compat,
        "compute_rhat",
        lambda draws: ranked_sizes.append(draws.size) or compute_rhat(draws),
    )
    part = result.summary()
    assert (max(ranked_sizes) <= 2**16, list(part), list(part.index)) == (True, list(whole), ROWS)
    assert_same(part[["mean", "sd"]].to_numpy(), whole[["mean", "sd"]].to_numpy())
    np.testing.assert_allclose(
        part.iloc[:, 2:4], whole.iloc[:, 2:4], atol=0.15
    )  # a shortest interval is noisy
    np.testing.assert_allclose(part.iloc[:, 4:], whole.iloc[:, 4:], rtol=0.25)


@pytest.mark.parametrize("keep", [None, jm.Moments()], ids=["draws", "moments"])
def test_var_names_selects_and_orders_the_rows_of_the_summary(keep):
    result = get_result(keep=keep) if keep else get_result()
    table = result.summary()
    for var_names, rows in (["weights", "mu"], [*ROWS[1:], "mu"]), ("mu", ["mu"]), (["~mu"], ROWS[1:]):
        pd.testing.assert_frame_equal(result.summary(var_names=var_names), table.loc[rows])


def test_var_names_selects_subtrees_and_rejects_unknown_names():
    result = walk()
    draws = {"layer": {"b": result.draws + 1, "w": result.draws + 2}, "layers": result.draws}
    result = dataclasses.replace(result, draws=draws, one_draw=jax.tree.map(lambda x: x[0, 0], draws))
    assert result.summary("layer")["mean"].round().to_dict() == {"layer.b": 1, "layer.w": 2}
    assert list(result.summary(["layer", "~layer.b"]).index) == ["layer.w"]
    for var_names, message in (
        ("lay", "has 'lay', but the variables are"),
        (["~layer", "~layers"], "must leave"),
    ):
        with pytest.raises(ValueError, match=f"var_names {message}"):
            result.summary(var_names)
    for var_names in [], 3, [0]:
        with pytest.raises(TypeError, match="var_names must be a name"):
            result.summary(var_names)


def test_num_chains_joins_every_per_draw_group_end_to_end():
    result = walk(init=np.zeros(2), keep_warmup=True)
    groups = {"log_likelihood": {"y": -result.draws}, "observed_data": {"y": np.ones(2)}}
    data = result.to_arviz(num_chains=4, **groups)
    assert_same(data.posterior["x"].values[1], np.concatenate(result.draws[16:32]))
    assert_same(data.sample_stats["lp"].values[3], np.concatenate(result.stats["lp"][48:]))
    assert_same(data.log_likelihood["y"].values, -data.posterior["x"].values)
    assert ("warmup_posterior" in data, data.observed_data["y"].shape) == (False, (2,))
    assert result.to_arviz(num_chains=3).posterior["x"].shape == (3, 64 * 200 // 3, 2)
    for num_chains in 0, 64 * 200 + 1:
        with pytest.raises(ValueError, match="num_chains must be"):
            result.to_arviz(num_chains=num_chains)


def test_joining_the_chains_of_a_failed_run_warns():
    result = dataclasses.replace(walk(), diagnostics=[jm.Diagnostic("high_rhat", "error", "They disagree.")])
    with pytest.warns(jm.SamplingWarning, match="They disagree"):
        result.to_arviz(num_chains=4)


def test_arviz_diagnoses_no_problem_in_the_joined_chains_of_a_default_run():
    result = jm.sample(logdensity, CENTRES, seed=0)
    assert result.converged
    assert az.diagnose(result.to_arviz(), show_diagnostics=False)  # the chains are too short for it
    assert not az.diagnose(result.to_arviz(num_chains=4), show_diagnostics=False)
