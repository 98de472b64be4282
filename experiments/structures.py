"""Which of a thousand structures costs least on the grid target, and is sampling the way to find out?"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmcmc as jm
from experiments import command
from experiments.figures import structures as figures
from experiments.grid import X, Y, compute_exact_probabilities
from jaxmcmc.models import grid

SIZE, EPSILON, DELTA, TOLERANCE = 1000, 0.05, 0.05, 0.01
KERNEL, VALUES = jm.LatticeWalk(grid.RADIUS, grid.LOW, grid.HIGH), np.arange(grid.LOW, grid.HIGH + 1)
# Steps from the corner, and the total variation there, from powers of the kernel's exact matrix.
EXACT_DISTANCES = {0: 1, 100: 0.866123, 200: 0.444993, 301: 0.25, 489: 0.1, 500: 0.094982, 643: 0.05}
EXACT_DISTANCES |= {1000: 0.010454, 1011: 0.01, 1540: 0.001}


@dataclass(frozen=True, eq=False)
class Library:
    """Each structure suits one velocity: its cost is -1 there, and rises to 1 far away."""

    centres: np.ndarray  # (dimension, structure), in hundreds
    widths: np.ndarray  # (structure,)

    @classmethod
    def random(cls, dimensions: int, seed: int) -> Library:
        random = np.random.default_rng(seed)
        return cls(random.uniform(-1, 5, (dimensions, SIZE)), random.uniform(0.4, 1, SIZE) * dimensions**0.5)

    def __call__(self, position: jax.Array) -> jax.Array:
        squares = sum((x / 100 - centres) ** 2 for x, centres in zip(position, self.centres, strict=True))
        return 1 - 2 * jnp.exp(-squares / (2 * self.widths**2))

    def compute_exact_means(self) -> np.ndarray:
        """Each Gaussian factorises over dimensions, so the target's transfer matrix gives its mean."""
        u = VALUES[:, None] / 100
        site, bond = np.exp(-u * (u - 8) / 2), np.exp(-((u * u.T) ** 2) / 2)
        message: Any = None
        for centres in self.centres:
            message = (
                site
                * np.exp(-((u - centres) ** 2) / (2 * self.widths**2))
                * (1 if message is None else bond @ message)
            )
        return 1 - 2 * message.sum(axis=0) / np.exp(grid.exact_marginals(len(self.centres)).log_normalizer)


def time_call(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compute_means_by_brute_force(library: Library) -> np.ndarray:
    """Every function at every one of the 811,801 states, with no use of its form."""
    rows = np.stack([X, Y], axis=-1), compute_exact_probabilities()
    by_row = jax.jit(lambda rows: jax.lax.map(lambda row: row[1] @ jax.vmap(library)(row[0]), rows))(rows)
    return np.sum(by_row, axis=0, dtype=float)


def select_structure(dimensions: int, epsilon: float, seed: int) -> tuple[dict[str, Any], pd.Series]:
    """The summary row, and the largest error over the library against the number of chains."""
    library, corner = Library.random(dimensions, seed), np.full(dimensions, grid.LOW)
    guarantee: Any = {"bound": 1, "epsilon": epsilon, "delta": DELTA, "seed": seed}
    selection, seconds = time_call(
        lambda: jm.select_minimum(library, grid.logdensity, corner, kernel=KERNEL, **guarantee)
    )
    exact, samples = library.compute_exact_means(), selection.samples
    values = np.asarray(jax.jit(jax.vmap(library))(samples))
    counts = np.unique(np.geomspace(10, len(samples), 30).astype(int))
    errors = [np.abs(values[:count].mean(axis=0, dtype=float) - exact).max() for count in counts]
    z = (
        (samples.mean(axis=0) - grid.exact_marginals(dimensions).mean)
        / samples.std(axis=0)
        * len(samples) ** 0.5
    )
    print(f"{dimensions} dimensions, in {seconds:.1f} s with compiling\n{selection}")
    print(
        f"The exact minimum is function {exact.argmin()} at {exact.min():.4f}. z of each mean: {z.round(1)}\n"
    )
    row = {
        "dimensions": dimensions,
        "epsilon": epsilon,
        "chains": selection.num_samples,
        "steps": selection.num_steps,
    }
    row |= {
        "best": selection.best,
        "exact_best": exact.argmin(),
        "is_clear": selection.is_clear,
        "seconds": seconds,
    }
    row |= {
        "regret": exact[selection.best] - exact.min(),
        "largest_error": np.abs(selection.estimates - exact).max(),
    }
    return row | {"z_of_means": z}, pd.Series(errors, counts)


def measure_step_costs(chains: int, size_divisor: int) -> pd.DataFrame:
    """Seconds for one chain's step, or one draw. In six dimensions they follow the terms to be evaluated."""

    def time_step(kernel: Any, steps: int) -> float:
        sizes: Any = {
            "num_chains": chains,
            "num_warmup": 0,
            "num_draws": 1,
            "thin": steps,
            "kernel": kernel,
            "seed": 0,
        }
        grid.sample(**sizes)
        return time_call(lambda: grid.sample(**sizes))[1] / chains / steps

    compute_exact_probabilities()
    table, build_seconds = time_call(lambda: np.cumsum(compute_exact_probabilities()))
    uniforms = np.random.default_rng(0).random(10**6 // size_divisor)
    draw_seconds = time_call(lambda: np.searchsorted(table, uniforms))[1] / len(uniforms)
    terms = 11 / 3  # six sites and five bonds, for two and one
    costs = {
        "Metropolis step": (time_step(KERNEL, 10**5 // size_divisor), terms),
        "Gibbs sweep": (time_step(jm.Enumerate(VALUES), 100 // size_divisor), 3 * terms),
        "inverse CDF, its table": (build_seconds, len(VALUES) ** 4 * terms),
        "inverse CDF, a draw from it": (draw_seconds, 3),
    }
    return pd.DataFrame(
        {
            name: {"2, measured": cost, "6, extrapolated": cost * factor}
            for name, (cost, factor) in costs.items()
        }
    ).T


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    size_divisor = 10 if args.quick else 1
    epsilon = EPSILON * (4 if args.quick else 1)
    if args.chains:  # the epsilon that this many chains guarantee
        epsilon = min(np.sqrt(8 * np.log(2 * SIZE / DELTA) / (args.chains - 0.5)), 1.99)
    rows, errors = zip(
        *(select_structure(dimensions, epsilon, args.seed) for dimensions in (2, 6)), strict=True
    )
    library = Library.random(2, args.seed)
    means, seconds = time_call(lambda: compute_means_by_brute_force(library))
    comparison = (
        "cheaper than sampling, and exact"
        if seconds < rows[0]["seconds"]
        else "more expensive than sampling, but exact"
    )
    print(
        f"Brute force in 2 dimensions picks {means.argmin()} in {seconds:.1f} s with compiling: {comparison}."
    )
    factor = len(VALUES) ** 4
    print(f"In 6 it has {factor:.1e} times the states, or {seconds * factor / 3.156e7:,.0f} years.\n")
    mixing = jm.mixing_time(
        grid.logdensity,
        np.full(2, grid.LOW),
        kernel=KERNEL,
        tolerance=TOLERANCE * size_divisor,
        seed=args.seed,
    )
    costs = measure_step_costs(1024, size_divisor)
    print(f"{mixing}\n\nSeconds, by dimensions:\n{costs.to_string(float_format='{:.2g}'.format)}")

    figures.plot_errors(dict(zip((2, 6), errors, strict=True)), SIZE, DELTA).savefig(args.out / "errors.png")
    figures.plot_mixing(mixing, EXACT_DISTANCES).savefig(args.out / "mixing.png")
    costs.to_csv(args.out / "costs.csv")
    return {
        "selections": rows,
        "brute_force_seconds": seconds,
        "brute_force_error": np.abs(means - library.compute_exact_means()).max(),
        "mixing_time": {"tolerance": mixing.tolerance, "steps": mixing.steps, "lag": mixing.lag},
        "seconds": costs.to_dict(),
    }


def main(argv: list[str] | None = None) -> None:
    chains = f"for each choice (as many as make every error under {EPSILON})"
    command.run_command(command.make_parser("structures", __doc__, chains), run_experiment, argv)


if __name__ == "__main__":
    main()
