"""How soon do rejection and importance sampling fail as dimensions are added, and does MCMC?"""

import argparse
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro import distributions

import jaxmcmc as jm
from experiments import command
from experiments.figures import importance as figures

WIDTH = 1.5  # the proposal's standard deviation; the target's is 1
DIMENSIONS, QUICK_DIMENSIONS = (1, 2, 5, 10, 20, 50, 100), (1, 100)
PROPOSALS, ACCEPTED = 10**6, 10**3


def logdensity(x: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(x).sum()


def compute_exact_values(dimensions: Any) -> dict[str, Any]:
    second_moment = (WIDTH**2 / np.sqrt(2 * WIDTH**2 - 1)) ** dimensions
    return {"variance": second_moment - 1, "ess_share": 1 / second_moment, "acceptance": WIDTH**-dimensions}


def measure_efficiency(dimensions: int, proposals: int, args: argparse.Namespace) -> dict[str, Any]:
    proposal = distributions.Normal(np.zeros(dimensions), WIDTH)
    weighted = jm.importance_sample(logdensity, proposal, num_draws=proposals, seed=args.seed)
    try:
        bound = dimensions * np.log(WIDTH)
        acceptance = jm.rejection_sample(
            logdensity, proposal, bound, num_draws=ACCEPTED, seed=args.seed
        ).acceptance_rate
    except ValueError as error:
        print(f"{dimensions} dimensions: {error}")
        acceptance = np.nan
    chains = jm.sample(logdensity, np.zeros(dimensions), num_chains=args.chains, seed=args.seed)
    squares = chains.map(lambda x: x**2).mean(
        axis=1, dtype=float
    )  # HMC's antithetic draws overstate a mean's ESS
    ess = min(chains.ess.mean(), 2 * chains.num_chains / squares.var(axis=0, ddof=1).mean())
    gradients = chains.stats["n_steps"].sum() * (1 + chains.num_warmup / chains.num_draws)
    return {
        "dimensions": dimensions,
        "variance": np.exp(weighted.log_weights, dtype=float).var(),
        "ess_share": weighted.ess / proposals,
        "acceptance": acceptance,
        **{f"exact_{name}": value for name, value in compute_exact_values(dimensions).items()},
        "pareto_k": weighted.pareto_k,
        "trusted": not weighted.problems,
        "mcmc_share": ess / gradients,
    }


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    sizes, proposals = (QUICK_DIMENSIONS, PROPOSALS // 10) if args.quick else (DIMENSIONS, PROPOSALS)
    print(f"A standard normal, from {proposals:,} proposals with a standard deviation of {WIDTH}")
    rows = [measure_efficiency(dimensions, proposals, args) for dimensions in sizes]
    table, all_dimensions = pd.DataFrame(rows), np.arange(1, sizes[-1] + 1)
    print(table.to_string(index=False, float_format="{:.3g}".format))
    figures.plot_dimensions(
        table, pd.DataFrame(compute_exact_values(all_dimensions), all_dimensions)
    ).savefig(args.out / "dimensions.png")
    table.to_csv(args.out / "dimensions.csv", index=False)
    return {"width": WIDTH, "proposals": proposals, "dimensions": rows}


def main(argv: list[str] | None = None) -> None:
    command.run_command(
        command.make_parser("importance", __doc__, "for MCMC (automatic)"), run_experiment, argv
    )


if __name__ == "__main__":
    main()
