"""Do chains from the corner of the grid find its two modes, in the correct proportions?"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxmcmc as jm
from experiments import command
from experiments.figures import grid as figures
from jaxmcmc.models import grid

NUM_CHAINS = 4096
ONE_CHAIN_STATES, STATES_SHOWN = 10**6, 10**4
NUM_WARMUP, NUM_DRAWS, THIN = 2000, 200, 50
CHECKPOINTS = (1, 10, 50, 100, 200, 500, 1000)
X, Y = np.meshgrid(figures.VALUES, figures.VALUES, indexing="ij")


def compute_exact_probabilities() -> np.ndarray:
    """The probability of every state (x, y), in float64."""
    with jax.enable_x64(True):
        logdensity = jax.jit(jax.vmap(grid.logdensity))(np.stack([X.ravel(), Y.ravel()], axis=1))
    weights = np.exp(np.asarray(logdensity)).reshape(X.shape)
    return weights / weights.sum()


def compute_exact_acceptance(exact: np.ndarray) -> float:
    """At equilibrium, the flow from a to b is min(p(a), p(b)) times the proposal probability."""
    size, offsets = len(exact), range(-grid.RADIUS, grid.RADIUS + 1)
    wrapped = np.pad(exact, grid.RADIUS, mode="wrap")
    corners = [np.add(move, grid.RADIUS) for move in itertools.product(offsets, offsets) if move > (0, 0)]
    return float(np.mean([np.minimum(exact, wrapped[i : i + size, j : j + size]).sum() for i, j in corners]))


def compare_to_exact(result: jm.Result, exact: np.ndarray) -> dict[str, dict[str, float]]:
    """Each estimate beside the exact value. Independent chains give the error, by the jackknife."""

    def compute_monomials(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.stack([x, y, x * x, y * y, x * y, x > 200])

    formulas: dict[str, Callable[[np.ndarray], Any]] = {
        "mean of x": lambda m: m[0],
        "mean of y": lambda m: m[1],
        "sd of x": lambda m: np.sqrt(m[2] - m[0] ** 2),
        "correlation": lambda m: (m[4] - m[0] * m[1]) / np.sqrt((m[2] - m[0] ** 2) * (m[3] - m[1] ** 2)),
        "P(x > 200)": lambda m: m[5],
        "acceptance rate": lambda m: m[6],
    }
    exact_moments = np.append(
        (compute_monomials(X, Y) * exact).sum(axis=(1, 2)), compute_exact_acceptance(exact)
    )
    acceptance = result.stats["acceptance_rate"].mean(axis=1, dtype=float)
    by_chain = np.vstack([compute_monomials(*np.moveaxis(result.draws, -1, 0)).mean(axis=-1), acceptance])
    other_count = result.num_chains - 1
    leave_one_out = (by_chain.sum(axis=1, keepdims=True) - by_chain) / other_count
    rows = {}
    for name, formula in formulas.items():
        estimate, mcse = formula(by_chain.mean(axis=1)), formula(leave_one_out).std() * np.sqrt(other_count)
        error = estimate - formula(exact_moments)
        rows[name] = {"estimate": estimate, "exact": formula(exact_moments), "mcse": mcse, "z": error / mcse}
    return rows


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    size_divisor = 10 if args.quick else 1
    many_chains, many_seconds = command.time_call(
        grid.sample,
        num_chains=args.chains or NUM_CHAINS // size_divisor,
        num_warmup=NUM_WARMUP,
        num_draws=NUM_DRAWS // size_divisor,
        thin=THIN,
        keep_warmup=True,
        seed=args.seed,
    )
    one_chain, one_seconds = command.time_call(
        grid.sample, num_chains=1, num_warmup=0, num_draws=ONE_CHAIN_STATES // size_divisor, seed=args.seed
    )
    exact = compute_exact_probabilities()
    rows = compare_to_exact(many_chains, exact)
    print(f"One chain from the corner, in {one_seconds:.1f} s with compiling\n{one_chain}")
    exact_mean = rows["mean of x"]["exact"]
    print(f"mean {one_chain.mean.round(1)} ± {one_chain.mcse.round(1)}, exact {exact_mean:.1f}\n")
    print(f"Many chains from the corner, in {many_seconds:.1f} s with compiling\n{many_chains}")
    print(pd.DataFrame(rows).T.to_string(float_format="{:.5f}".format))

    figures.plot_one_chain(one_chain.draws[0, -STATES_SHOWN:], one_chain.num_draws, exact).savefig(
        args.out / "one_chain.png"
    )
    figures.plot_estimates(many_chains.draws, rows, exact).savefig(args.out / "estimates.png")
    figures.plot_approach(many_chains.warmup_draws, exact).savefig(args.out / "approach.png")
    one_chain.summary().to_csv(args.out / "diagnostics_one_chain.csv")
    many_chains.summary().to_csv(args.out / "diagnostics_many_chains.csv")

    early = {step: many_chains.warmup_draws[:, step - 1, 0] for step in CHECKPOINTS}
    approach = [
        {"steps": step, "mean": x.mean(), "mcse": x.std(ddof=1) / len(x) ** 0.5} for step, x in early.items()
    ]
    return {
        "one_chain": {
            **command.describe_run(one_chain, one_seconds),
            "mean": one_chain.mean,
            "mcse": one_chain.mcse,
        },
        "many_chains": {**command.describe_run(many_chains, many_seconds), "estimates": rows},
        "mean_of_x_from_the_corner": approach,
    }


def main(argv: list[str] | None = None) -> None:
    command.run_command(
        command.make_parser("grid", __doc__, f"for the many-chain run ({NUM_CHAINS})"), run_experiment, argv
    )


if __name__ == "__main__":
    main()
