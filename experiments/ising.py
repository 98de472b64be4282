"""Does a square lattice of spins lose its magnetisation where the exact theory says?"""

import argparse
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmcmc as jm
from experiments import command
from experiments.figures import ising as figures
from jaxmcmc.models import ising

SIDE, NUM_CHAINS = 64, 64
NUM_WARMUP, NUM_DRAWS, THIN = 1500, 50, 30
TEMPERATURES = (1.5, 1.75, 2.0, 2.1, 2.2, 2.27, 2.35, 2.5, 2.8, 3.5)
PLOTTED_TEMPERATURES = (2.0, 2.27, 2.5, 3.5)
CRITICAL = 2 / np.log(1 + np.sqrt(2))


def compute_exact_magnetisation(temperature: Any) -> Any:
    """Of the infinite lattice (Yang 1952)."""
    return np.maximum(1 - np.sinh(2 / temperature) ** -4.0, 0) ** (1 / 8)


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    side, size_divisor = (16, 10) if args.quick else (SIDE, 1)
    sizes = {"num_chains": args.chains or NUM_CHAINS, "num_warmup": NUM_WARMUP // size_divisor}
    sizes |= {"num_draws": NUM_DRAWS, "thin": THIN // size_divisor}
    print(f"A {side} × {side} torus; {sizes['num_chains']} chains, each starting with all spins up")
    rows, pictures = [], {}
    for index, temperature in enumerate(TEMPERATURES):
        result, seconds = command.time_call(
            ising.sample,
            ising.lattice(side, side),
            inverse_temperature=1 / temperature,
            # From a random start, a cold lattice can freeze into stripes.
            init=jm.PerChain(np.ones((sizes["num_chains"], side * side))),
            keep=lambda spins: {"magnetisation": jnp.abs(spins.mean()), "up": spins > 0},
            seed=args.seed * len(TEMPERATURES) + index,
            **sizes,
        )
        by_chain = result.draws["magnetisation"].mean(axis=1, dtype=float)
        estimate = {"magnetisation": by_chain.mean(), "mcse": by_chain.std(ddof=1) / len(by_chain) ** 0.5}
        exact = {"exact": compute_exact_magnetisation(temperature)}
        rows.append(
            {"temperature": temperature, **estimate, **exact, **command.describe_run(result, seconds)}
        )
        if temperature in PLOTTED_TEMPERATURES:
            pictures[temperature] = result.draws["up"][0, -1].reshape(side, side).copy()
    table = pd.DataFrame(rows)[["temperature", "magnetisation", "mcse", "exact", "converged"]]
    print(table.to_string(index=False, float_format="{:.5f}".format))

    curve = np.union1d(np.linspace(TEMPERATURES[0], TEMPERATURES[-1], 1000), CRITICAL)
    figures.plot_magnetisation(table, curve, compute_exact_magnetisation(curve), side).savefig(
        args.out / "magnetisation.png"
    )
    figures.plot_lattices(pictures, CRITICAL).savefig(args.out / "lattices.png")
    table.to_csv(args.out / "magnetisation.csv", index=False)
    return {"side": side, "temperatures": rows}


def main(argv: list[str] | None = None) -> None:
    command.run_command(
        command.make_parser("ising", __doc__, f"at each temperature ({NUM_CHAINS})"), run_experiment, argv
    )


if __name__ == "__main__":
    main()
