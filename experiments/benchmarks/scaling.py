"""Costs with no peer: ten times the chains or the steps, the diagnostics, and the import."""

import cProfile
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.harness import measure_seconds
from jaxmcmc.diagnostics.convergence import ConvergenceChecks
from jaxmcmc.models import football, grid

IMPORT = "import time, jax; t = time.perf_counter(); import jaxmcmc; print(time.perf_counter() - t)"


def measure_diagnostics_fraction(sample: Callable[[], jm.Result]) -> float:
    """The fraction of a compiled run's time that is spent on convergence diagnostics."""
    sample()
    with cProfile.Profile() as profile:
        total = measure_seconds(sample)
    functions = [ConvergenceChecks.diagnose.__code__, ConvergenceChecks.is_stationary.__code__]
    return sum(entry.totaltime for entry in profile.getstats() if entry.code in functions) / total


def run_measurements(quick: bool, repeats: int) -> Iterator[dict[str, Any]]:
    matches, draws = football.premier_league_2013_14(), 10 if quick else 100
    models: dict[str, Any] = {
        "grid": grid.sample,
        "football": lambda **options: football.sample(matches, **options),
    }
    for name, sample in models.items():

        def time_run(chains: int, draws: int, sample: Any = sample) -> float:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", jm.SamplingWarning)
                options = {"num_chains": chains, "num_warmup": draws * 10, "num_draws": draws, "thin": 20}
                return float(
                    np.median([measure_seconds(lambda: sample(**options)) for _ in range(repeats + 1)][1:])
                )

        base = time_run(4096, draws)
        yield {
            "case": f"{name}, time for 10× the chains",
            "value": time_run(40960, draws) / base,
            "limit": 11,
        }
        yield {
            "case": f"{name}, time for 10× the steps",
            "value": time_run(4096, 10 * draws) / base,
            "limit": 11,
        }
        fraction = measure_diagnostics_fraction(partial(sample, seed=0, target_ess=400 if quick else None))
        yield {"case": f"{name}, the diagnostics' fraction of a default run", "value": fraction, "limit": 0.1}
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(repeats)]
    yield {"case": "seconds that import jaxmcmc adds to import jax", "value": np.median(runs), "limit": 0.2}
