"""The calls around sampling, each beside the plain way to do its job, or a lower bound on its cost."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark
from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.models import football, grid, hmm

PEER_GOAL, LOWER_BOUND_GOAL = 2, 0


def build_benchmark(
    name: str, goal: int, ours: Callable[[], Any], other: Callable[[], Any], agree: Callable[[Any, Any], Any]
) -> Benchmark:
    def check(our_output: Any, theirs: Any) -> None:
        if not np.all(agree(our_output, theirs)):
            raise AssertionError(f"the two sides differ in {name}")

    return Benchmark(
        name,
        goal,
        1,
        lambda _: ours(),
        lambda *_: other(),
        check,
        unit="call",
        try_philox=False,
    )


def build_result_benchmarks(chains: int, draws: int, directory: Path) -> Iterator[Benchmark]:
    season, size = football.premier_league_2013_14(), f"{chains} chains of {draws}"
    options = {"num_chains": chains, "num_draws": draws, "seed": 0}
    result = football.sample(season, "centred", checkpoint=directory / size, **options)
    result = replace(result, draws=jax.tree.map(np.array, result.draws), sections=None)
    data = result.to_arviz()

    def have_same_means(ours: Any, theirs: Any) -> bool:
        return np.allclose(ours["mean"], theirs["mean"].astype(float), atol=1e-3)

    def report_with_arviz() -> Path:
        names = ["home", "intercept", "tau_att", "tau_def"]
        az.summary(data).to_html(directory / "summary.html")
        for plot in az.plot_trace, az.plot_rank:
            plot(data, var_names=names)
            plt.savefig(directory / "plot.png")
            plt.close("all")
        data.to_netcdf(directory / "theirs.nc", engine="h5netcdf")
        return directory / "theirs.nc"

    def rates(p: dict[str, Any]) -> jax.Array:
        return jax.numpy.exp(p["intercept"] + p["home"] + p["att"][season.home] - p["def"][season.away])

    def predict_with_scipy() -> float:
        p = {name: leaf.astype(float) for name, leaf in result.draws.items()}
        logs = p["home"] + p["att"][..., 0] - p["def"][..., 1], p["att"][..., 1] - p["def"][..., 0]
        home, away = (
            stats.poisson.pmf(np.arange(20), np.exp(p["intercept"] + x).reshape(-1, 1)) for x in logs
        )
        return np.trace(home.T @ away) / len(home)

    def read_files() -> int:
        return sum(len(path.read_bytes()) for path in (directory / size).rglob("*") if path.is_file())

    unplayed = replace(season, fixtures=np.c_[season.home, season.away][:100])
    yield build_benchmark(
        f"simulate_season beside its Poisson draws, {size}",
        LOWER_BOUND_GOAL,
        partial(football.simulate_season, result, unplayed),
        lambda: np.random.default_rng(0).poisson(1.4, (2, 20_000, 100)),
        lambda output, goals: output.num_seasons == goals.shape[1],
    )
    groups = {"posterior": result.draws, "sample_stats": result.stats}
    yield build_benchmark(
        f"to_arviz beside az.from_dict, {size}",
        LOWER_BOUND_GOAL,
        result.to_arviz,
        partial(arviz_compat.build_data_tree, groups, result.coords, result.dims),
        lambda ours, theirs: ours.posterior["att"].equals(theirs.posterior["att"]),
    )
    map_rates = jax.jit(jax.vmap(jax.vmap(rates)))
    yield build_benchmark(
        f"summary beside az.summary, {size}",
        PEER_GOAL,
        lambda: replace(result).summary(),
        partial(az.summary, data, round_to="none"),
        have_same_means,
    )
    if chains <= 128:  # ArviZ draws every chain
        yield build_benchmark(
            f"report beside ArviZ's table, plots and file, {size}",
            PEER_GOAL,
            partial(result.report, directory),
            report_with_arviz,
            lambda *paths: all(map(Path.exists, paths)),
        )
    yield build_benchmark(
        f"map beside jit and vmap, {size}",
        LOWER_BOUND_GOAL,
        partial(result.map, rates),
        lambda: np.asarray(map_rates(result.draws)),
        partial(np.allclose, rtol=1e-4),
    )
    yield build_benchmark(
        f"predict beside SciPy, {size}",
        PEER_GOAL,
        lambda: football.predict(result, "Arsenal", "Aston Villa").draw,
        predict_with_scipy,
        partial(np.allclose, atol=1e-3),
    )
    yield build_benchmark(
        f"load beside reading the bytes, {size}",
        LOWER_BOUND_GOAL,
        partial(jm.load, directory / size),
        read_files,
        lambda run, size: size > run.draws["att"].nbytes,
    )


def build_file_benchmarks(rows: int, directory: Path) -> Iterator[Benchmark]:
    rng, results, words = np.random.default_rng(0), directory / "results.csv", directory / "words.txt"
    home, teams = rng.integers(300, size=rows), np.char.add("Club ", np.arange(300).astype(str))
    table: dict[str, Any] = {"home": teams[home], "away": teams[(home + rng.integers(1, 300, rows)) % 300]}
    table |= {name: rng.poisson(1.3, rows) for name in ("hg", "ag")}
    pd.DataFrame(table).assign(
        date=np.datetime64("1950-01-01") + rng.integers(25_000, size=rows).astype("m8[D]")
    ).to_csv(results, index=False)
    words.write_text("\n".join(" ".join(map(str, line)) for line in rng.zipf(1.3, (rows // 10, 20)) % 20_000))

    def factorize_tokens() -> Any:
        return pd.factorize(np.array(words.read_text().split(), object))[0]

    same_length = lambda ours, theirs: len(ours) == len(theirs)  # noqa: E731
    read_with_pandas = partial(pd.read_csv, results, parse_dates=["date"])
    yield build_benchmark(
        f"football.read beside pd.read_csv, {rows:,} rows",
        LOWER_BOUND_GOAL,
        partial(football.read, results),
        read_with_pandas,
        same_length,
    )
    yield build_benchmark(
        f"hmm.read beside split and factorize, {2 * rows:,} tokens",
        LOWER_BOUND_GOAL,
        partial(hmm.read, words),
        factorize_tokens,
        same_length,
    )


def build_estimator_benchmarks(quick: bool) -> Iterator[Benchmark]:
    """No peer offers these. Each is set beside the same number of plain transitions."""
    start, kernel = np.full(2, -200), jm.LatticeWalk(20, -200, 700)
    common: dict[str, Any] = {"kernel": kernel, "seed": 0}
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (100, 2))
    select = partial(
        jm.select_minimum,
        lambda x: jax.numpy.tanh(signs @ x / 100),
        grid.logdensity,
        start,
        bound=1,
        epsilon=0.5 if quick else 0.03,
        delta=0.05,
        num_steps=1500,
        **common,
    )
    sizes: dict[str, Any] = {"num_chains": select().num_samples, "num_warmup": 1499, "num_draws": 1}
    plain = partial(jm.sample, grid.logdensity, start, **sizes, **common)
    yield build_benchmark(
        "select_minimum beside its transitions alone",
        LOWER_BOUND_GOAL,
        select,
        plain,
        lambda output, run: output.num_samples == run.num_chains,
    )
    bound = partial(jm.mixing_time, grid.logdensity, start, tolerance=0.25 if quick else 0.01, **common)
    pairs = bound()
    sizes = {
        "num_chains": 2 * len(pairs.meeting_times),
        "num_warmup": pairs.lag + int(pairs.meeting_times.max()),
    }
    plain = partial(jm.sample, grid.logdensity, start, num_draws=1, **sizes, **common)
    yield build_benchmark(
        "mixing_time beside its last run's transitions",
        LOWER_BOUND_GOAL,
        bound,
        plain,
        lambda output, _: output.steps == pairs.steps,
    )

    arguments = jm.RandomWalk(1.0), lambda x: -x @ x / 2, np.random.default_rng(0).normal(size=(20_000, 5))
    yield build_benchmark(
        "check_invariance beside its transitions alone",
        LOWER_BOUND_GOAL,
        partial(jm.testing.check_invariance, *arguments),
        partial(jm.testing.step_from, arguments[2], *arguments[:2], 10),
        lambda output, _: output.passed,
    )


def build_sequence_benchmarks(length: int) -> Iterator[Benchmark]:
    simulation = hmm.simulate(length, 4, 8, seed=0)
    corpus, size = hmm.Corpus([simulation.observations], list("abcdefgh")), f"{length:,} tokens"
    sizes: dict[str, Any] = {"num_chains": 16, "num_warmup": 64, "num_draws": 16, "thin": 4, "seed": 0}
    unthinned: dict[str, Any] = sizes | {"num_warmup": 0, "thin": 1}
    sweeps = partial(hmm.sample, simulation.observations, 4, **sizes)
    yield build_benchmark(
        f"hmm.tag beside its sweeps alone, {size}",
        LOWER_BOUND_GOAL,
        partial(hmm.tag, corpus, 4, **sizes),
        sweeps,
        lambda tagging, run: tagging.log_joints.shape == run.stats["lp"].shape,
    )
    yield build_benchmark(
        f"state_probabilities beside as many sweeps, {size}",
        LOWER_BOUND_GOAL,
        partial(hmm.state_probabilities, sweeps(), simulation.observations, 256),
        partial(hmm.sample, simulation.observations, 4, **unthinned),
        lambda output, _: np.allclose(output.sum(axis=1), 1),
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        for chains, draws in [(4, 50)] if quick else [(128, 100), (1024, 500)]:
            yield from build_result_benchmarks(chains, draws, Path(name))
        for rows in [1000] if quick else [1000, 500_000]:
            yield from build_file_benchmarks(rows, Path(name))
        for length in [] if quick else [500, 50_000]:
            yield from build_sequence_benchmarks(length)
        yield from build_estimator_benchmarks(quick)
