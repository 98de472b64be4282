"""Do many chains recover a simulated hidden Markov model, and which sweep does it soonest?"""

import argparse
import itertools
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jaxmcmc as jm
from experiments import command
from experiments.figures import hmm as figures
from jaxmcmc.models import hmm

SWEEPS = ("blocked", "checkerboard", "shuffled")
NUM_CHAINS, LENGTH, TRACED_SWEEPS, TARGET_ESS = 128, 800, 400, 10_000
TRANSITION = np.array([[0.92, 0.05, 0.03], [0.08, 0.87, 0.05], [0.10, 0.05, 0.85]])
EMISSION = np.array(
    [
        [0.50, 0.30, 0.08, 0.05, 0.04, 0.03],
        [0.04, 0.08, 0.50, 0.28, 0.06, 0.04],
        [0.08, 0.03, 0.04, 0.10, 0.30, 0.45],
    ]
)


def compute_min_ess(result: jm.Result) -> float:
    """Over the matrices' entries and their squares, from the spread of the chains' means."""
    min_ess = np.inf
    for name, draws in result.draws.items():
        for values in draws.astype(float), (draws - result.mean[name]) ** 2:
            min_ess = min(min_ess, np.min(values.var(axis=(0, 1)) / values.mean(axis=1).var(axis=0, ddof=1)))
    return min_ess * result.num_chains


def match_labels(emission: np.ndarray) -> np.ndarray:
    """The sampler's label for each true state."""
    orders = np.array(list(itertools.permutations(range(len(EMISSION)))))
    return orders[np.abs(emission[orders] - EMISSION).sum(axis=(1, 2)).argmin()]


def run_experiment(args: argparse.Namespace) -> dict[str, Any]:
    size_divisor = 10 if args.quick else 1
    truth = hmm.simulate(
        LENGTH // size_divisor, *EMISSION.shape, transition=TRANSITION, emission=EMISSION, seed=args.seed
    )
    sample = partial(
        hmm.sample, truth.observations, len(EMISSION), num_symbols=EMISSION.shape[1], seed=args.seed
    )
    chains = args.chains or NUM_CHAINS
    sizes = {"num_warmup": 50, "num_draws": 50} if args.quick else {"target_ess": TARGET_ESS}
    print(f"{len(truth.states)} tokens, {len(EMISSION)} states, {EMISSION.shape[1]} symbols; {chains} chains")

    traces, results, sweeps = {}, {}, {}
    for sweep in SWEEPS:  # the traced run also compiles, so the timed one does not
        start = sample(sweep=sweep, num_chains=chains, num_warmup=0, num_draws=TRACED_SWEEPS // size_divisor)
        traces[sweep] = start.stats["lp"]
        results[sweep], seconds = command.time_call(sample, sweep=sweep, num_chains=chains, **sizes)
        ess = compute_min_ess(results[sweep])
        sweeps[sweep] = command.describe_run(results[sweep], seconds)
        sweeps[sweep] |= {"least_ess": ess, "ess_per_second": ess / seconds}
    columns = ["num_warmup", "num_draws", "converged", "seconds", "least_ess", "ess_per_second"]
    print(pd.DataFrame(sweeps).T[columns].to_string(float_format="{:,.1f}".format))

    result = results["blocked"]
    order = match_labels(result.mean["emission"])
    estimates = {
        "transition": (
            TRANSITION,
            *(x["transition"][np.ix_(order, order)] for x in (result.mean, result.sd)),
        ),
        "emission": (EMISSION, *(x["emission"][order] for x in (result.mean, result.sd))),
    }
    probabilities = hmm.state_probabilities(result, truth.observations)[:, order]
    accuracy = np.mean(probabilities.argmax(axis=1) == truth.states)
    max_error = max(np.abs((mean - true) / sd).max() for true, mean, sd in estimates.values())
    print(f"\n{result}\nThe likeliest state is the true one at {accuracy:.1%} of tokens.")
    print(f"No entry of a matrix is over {max_error:.1f} posterior standard deviations from the truth.")

    # Ranks need long chains, and only a few fit in a panel.
    long_chains = sample(
        num_chains=4, num_warmup=2000 // size_divisor, num_draws=1000 // size_divisor, thin=10
    )
    figures.plot_traces(traces).savefig(args.out / "traces.png")
    figures.plot_matrices(estimates).savefig(args.out / "matrices.png")
    figures.plot_states(probabilities, truth.states).savefig(args.out / "states.png")
    figures.plot_ranks(long_chains).savefig(args.out / "ranks.png", dpi=130, bbox_inches="tight")
    result.summary().to_csv(args.out / "diagnostics.csv")
    matrices = {
        name: dict(zip(("true", "mean", "sd"), values, strict=True)) for name, values in estimates.items()
    }
    return {"sweeps": sweeps, "accuracy": accuracy, "worst_error_in_sds": max_error, **matrices}


def main(argv: list[str] | None = None) -> None:
    command.run_command(
        command.make_parser("hmm", __doc__, f"for each sweep ({NUM_CHAINS})"), run_experiment, argv
    )


if __name__ == "__main__":
    main()
