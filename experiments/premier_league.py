"""Which jump size σ and thinning t suit a plain random walk on a season of football, and is any enough?"""

import argparse
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxmcmc as jm
from experiments import command
from experiments.figures import premier_league as figures
from jaxmcmc.models import football

SIGMAS, THINS = (0.005, 0.05, 0.5), (1, 5, 20, 50)
BURN_IN, NUM_SAMPLES = 5000, 5000
CPU_CHAINS, ACCELERATOR_CHAINS = 64, 256
IDEAL_ACCEPTANCE = 0.234  # for a random walk in many dimensions (Roberts, Gelman and Gilks 1997)

type Run = dict[str, Any]


def flatten_free_values(values: Mapping[str, Any]) -> np.ndarray:
    """A value for each free parameter: the first team's strengths are pinned."""
    return np.concatenate([value[1:] if np.ndim(value) else [value] for value in values.values()])


def describe_cell(result: jm.Result, seconds: float) -> Run:
    ess = flatten_free_values(result.ess)
    return {
        **command.describe_run(result, seconds),
        "least_ess": ess.min(),
        "median_ess": np.median(ess),
        "median_ess_per_second": np.median(ess) / seconds,
        "worst_rhat": np.nan_to_num(flatten_free_values(result.rhat), nan=np.inf, posinf=np.inf).max(),
        **{name: getattr(result, name) for name in ("mean", "sd", "mcse", "ess", "rhat")},
    }


def choose_best(cells: Sequence[Run]) -> tuple[int, str]:
    """The cell with the least sum of ranks on four measures, and why."""
    frame = pd.DataFrame(cells)
    ranks = pd.DataFrame(
        {
            "median ESS": -frame["median_ess"],
            "ESS per second": -frame["median_ess_per_second"],
            "worst R-hat": frame["worst_rhat"],
            f"nearness of acceptance to {IDEAL_ACCEPTANCE}": (frame["acceptance"] - IDEAL_ACCEPTANCE).abs(),
        }
    ).rank(method="min", na_option="bottom")
    best = int(np.lexsort([ranks["median ESS"], ranks.sum(axis=1)])[0])
    rank_text = ", ".join(f"rank {rank:.0f} in {measure}" for measure, rank in ranks.iloc[best].items())
    name = figures.format_cell_name(cells[best])
    reason = f"{name} has the least sum of ranks among the {len(cells)} cells: {rank_text}."
    if not cells[best]["converged"]:
        reason += f" Even so it has not converged: its worst R-hat is {cells[best]['worst_rhat']:.2f}."
    return best, reason


def tabulate_cells(cells: Sequence[Run]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "σ": f"{cell['sigma']:g}" if "sigma" in cell else "HMC",
            "t": str(cell["thin"]),
            "acceptance": f"{cell['acceptance']:.2g}",
            "home ESS": f"{cell['ess']['home']:.0f}",
            "median ESS": f"{cell['median_ess']:.0f}",
            "least ESS": f"{cell['least_ess']:.0f}",
            "seconds": f"{cell['seconds']:.2f}",
            "median ESS/s": f"{cell['median_ess_per_second']:.0f}",
            "home R-hat": f"{cell['rhat']['home']:.3f}",
            "worst R-hat": f"{cell['worst_rhat']:.2f}",
            "converged": "yes" if cell["converged"] else "no",
        }
        for cell in cells
    )


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    matches = football.read(args.data) if args.data else football.premier_league_2013_14()
    chains = args.chains or (CPU_CHAINS if jax.default_backend() == "cpu" else ACCELERATOR_CHAINS)
    size_divisor = 50 if args.quick else 1
    print(f"{len(matches)} matches of {len(matches.teams)} teams; {chains} chains in each cell")

    def run_cell(
        sigma: float, thin: int, samples: int = NUM_SAMPLES // size_divisor
    ) -> tuple[jm.Result, float]:
        sizes = {
            "num_chains": chains,
            "num_warmup": BURN_IN // size_divisor,
            "num_draws": samples,
            "thin": thin,
        }
        kernel = jm.RandomWalk(sigma)
        return command.time_call(
            football.sample, matches, kernel=kernel, keep_warmup=True, seed=args.seed, **sizes
        )

    describe_cell(*run_cell(SIGMAS[0], 1, samples=10))  # excludes compiling and imports from the timings
    cells, home_traces = [], []
    for sigma, thin in itertools.product(SIGMAS, THINS):
        result, seconds = run_cell(sigma, thin)
        cells.append({"sigma": sigma, **describe_cell(result, seconds)})
        shown = slice(len(figures.CHAIN_COLOURS))
        home_traces.append(np.hstack([result.warmup_draws["home"][shown], result.draws["home"][shown]]))
        print(f"  {figures.format_cell_name(cells[-1])}: sampled in {seconds:.1f} s", flush=True)
        del result
    best, reason = choose_best(cells)
    football.sample(matches, num_chains=chains, seed=args.seed)  # compiles it
    default, seconds = command.time_call(football.sample, matches, num_chains=chains, seed=args.seed)
    tuned = describe_cell(default, seconds)
    table = tabulate_cells([*cells, tuned])
    print(f"\n{table.to_string(index=False)}\n\n{textwrap.fill(reason, 110)}")

    # The seed gives the same draws again, which avoids storing all twelve cells.
    random_walk, _ = run_cell(cells[best]["sigma"], cells[best]["thin"])
    bias = max(np.abs(random_walk.mean[name] - default.mean[name]).max() for name in ("att", "def"))
    print(f"{random_walk}\n\nWith nothing tuned by hand, in {seconds:.2f} s\n{default}")
    for name in "home", "tau_att", "tau_def":
        estimate = f"{default.mean[name]:.4f} ± {default.mcse[name]:.4f}"
        print(f"  {name}: {estimate}; in the best cell, {random_walk.mean[name]:.4f}")
    print(f"  The two runs differ by up to {bias:.3f} in a team's strength.")

    figures.plot_traces(cells, home_traces, len(THINS)).savefig(args.out / "traces.png")
    figures.plot_table(table, best, reason).savefig(args.out / "cells.png")
    figures.plot_histogram(cells[best], random_walk.draws["home"], default.draws["home"]).savefig(
        args.out / "home.png"
    )
    figures.plot_strengths(matches.teams, cells[best], tuned).savefig(args.out / "strengths.png")
    table.to_csv(args.out / "cells.csv", index=False, encoding="utf-8-sig")  # Excel needs the BOM
    random_walk.summary().to_csv(args.out / "diagnostics_best_cell.csv")
    default.summary().to_csv(args.out / "diagnostics_default.csv")
    return {
        "teams": matches.teams,
        "best": {"sigma": cells[best]["sigma"], "thin": cells[best]["thin"], "reason": reason},
        "cells": cells,
        "default": tuned,
    }


def main(argv: list[str] | None = None) -> None:
    chains = f"in each cell ({CPU_CHAINS} on a CPU, else {ACCELERATOR_CHAINS})"
    parser = command.make_parser("premier_league", __doc__, chains)
    parser.add_argument("--data", type=Path, metavar="FILE", help="football results (the 2013-14 season)")
    command.run_command(parser, run_experiment, argv)


if __name__ == "__main__":
    main()
