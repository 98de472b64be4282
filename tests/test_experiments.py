"""Each command, at its quick size."""

import json

import matplotlib.image
import numpy as np
import pytest

import jaxmcmc as jm
from experiments import grid, hmm, importance, ising, premier_league, structures
from experiments.benchmarks import __main__ as benchmarks
from jaxmcmc.testing import within_error
from tests.support import assert_same, read_outputs, slow_except, standard_normal, start_python, walk


def run_quickly(command, directory, *args):
    command.main([*args, "--quick", "--out", str(directory)])
    for figure in directory.glob("*.png"):
        assert matplotlib.image.imread(figure).std() > 0.02, f"{figure.name} is blank"
    return json.loads((directory / "summary.json").read_text()), {
        path.stem for path in directory.glob("*.png")
    }


def test_grid(tmp_path):
    summary, figures = run_quickly(grid, tmp_path, "--chains", "128", "--seed", "3")
    assert figures == {"one_chain", "estimates", "approach"}
    assert (summary["seed"], summary["many_chains"]["num_chains"]) == (3, 128)


@pytest.mark.slow
def test_hmm(tmp_path):
    summary, figures = run_quickly(hmm, tmp_path, "--chains", "8")
    assert figures == {"traces", "matrices", "states", "ranks"}
    assert summary["sweeps"].keys() == {"blocked", "checkerboard", "shuffled"}


def test_ising(tmp_path):
    summary, figures = run_quickly(ising, tmp_path)
    assert figures == {"magnetisation", "lattices"}
    coldest = summary["temperatures"][0]
    assert within_error(coldest["magnetisation"], coldest["exact"], coldest["mcse"])


@pytest.mark.slow
def test_structures(tmp_path):
    summary, figures = run_quickly(structures, tmp_path)
    assert figures == {"errors", "mixing"}
    for row in summary["selections"]:
        assert (row["largest_error"] < row["epsilon"], row["regret"] < 2 * row["epsilon"]) == (True, True)
    assert summary["brute_force_error"] < 1e-4  # against the transfer matrix


@pytest.mark.slow
def test_importance(tmp_path):
    summary, figures = run_quickly(importance, tmp_path)
    assert figures == {"dimensions"}
    first, *_, last = summary["dimensions"]
    assert abs(first["acceptance"] / first["exact_acceptance"] - 1) < 0.02
    assert (first["trusted"], last["trusted"], last["acceptance"]) == (True, False, None)


@pytest.mark.slow
def test_premier_league_on_a_file_of_its_own(tmp_path):
    pairs = np.argwhere(1 - np.eye(5))
    np.savetxt(tmp_path / "league.dat", np.c_[np.random.default_rng(0).poisson(1.3, pairs.shape), pairs])
    summary, figures = run_quickly(
        premier_league, tmp_path, "--chains", "4", "--data", str(tmp_path / "league.dat")
    )
    assert figures == {"traces", "cells", "home", "strengths"}
    assert len(summary["teams"]) == 5
    cells = [(cell["sigma"], cell["thin"]) for cell in summary["cells"]]
    assert cells == [(sigma, thin) for sigma in (0.005, 0.05, 0.5) for thin in (1, 5, 20, 50)]
    assert (summary["best"]["sigma"], summary["best"]["thin"]) in cells


@pytest.mark.parametrize(
    ("args", "expected_text"), [(["--chains", "0"], "--chains"), (["--data", "absent"], "absent")]
)
def test_bad_input_exits_with_one_line(args, expected_text, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_quickly(premier_league, tmp_path, *args)
    (line,) = capsys.readouterr().err.splitlines()
    assert (exit_info.value.code, expected_text in line) == (2, True)


def test_an_interrupted_experiment_saves_its_draws(tmp_path, capsys, monkeypatch):
    result = walk(lambda p: standard_normal(p["mu"]), {"mu": 0.0})

    def raise_interrupted(args):
        raise jm.Interrupted(result)

    monkeypatch.setattr(grid, "run_experiment", raise_interrupted)
    with pytest.raises(SystemExit) as exit_info:
        run_quickly(grid, tmp_path)
    assert (exit_info.value.code, "interrupted.npz" in capsys.readouterr().err) == (130, True)
    with np.load(tmp_path / "interrupted.npz") as saved:
        assert_same((saved["draws.mu"], saved["stats.lp"]), (result.draws["mu"], result.stats["lp"]))


SECOND_PROCESS = """
import sys, jax, jaxmcmc as jm
from experiments import command
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event.split("/")[-1]))
sample = lambda args: {"mean": jm.sample(lambda x: -x * x, 0.0, seed=args.seed).mean}
command.run_command(command.make_parser("test", None, ""), sample, sys.argv[1:])
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_an_experiment_compiles_nothing_the_second_time(tmp_path):
    counts, means, cache = [], [], {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs")}
    for _ in range(2):
        (output,) = read_outputs(start_python("-c", SECOND_PROCESS, "--out", tmp_path, **cache))
        counts.append(tuple(map(int, output.split()[-2:])))
        means.append(json.loads((tmp_path / "summary.json").read_text())["mean"])
    (_, compiled), (hit_count, compiled_again) = counts
    assert (compiled > 0, hit_count, compiled_again, means[0]) == (True, compiled, 0, means[1])
    assert len(output.strip().splitlines()) == 2, output


WITH_PEERS = [case for case in benchmarks.CASES if case not in benchmarks.WITHOUT_PEERS]


@pytest.mark.parametrize("case", slow_except(WITH_PEERS, "weighing"))
def test_each_benchmark_agrees_with_its_peer(case, tmp_path, monkeypatch):
    pytest.importorskip(benchmarks.PEERS.get(case, "jax").replace("tfp-nightly", "tensorflow_probability"))
    monkeypatch.setattr(benchmarks.harness, "TOUCHED_BYTES", 0)
    summary, _ = run_quickly(benchmarks, tmp_path, case)  # it raises if the two sides' answers differ
    assert min(row.get("warm", row)["ratio"] for row in summary["rows"]) > 0
