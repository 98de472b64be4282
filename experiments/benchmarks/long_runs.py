"""What long and large runs cost: memory, checkpoints, the summary, and the wait after Ctrl-C."""

import contextlib
import io
import multiprocessing
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.harness import measure_seconds
from jaxmcmc.models import football, grid


def call_in_new_process(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A process's peak memory never falls, and only its first summary pays for importing ArviZ."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **options).result()


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_memory(on_disk: bool = False, **options: Any) -> tuple[int, float]:
    """The peak of a run of the grid; and its rise over a short run's, divided by the size of the draws."""
    warnings.simplefilter("ignore", jm.SamplingWarning)
    sample: Any = partial(grid.sample, num_warmup=100, seed=0)
    sample(**options | {"num_draws": 4, "target_ess": None})
    before = get_peak_bytes()
    with tempfile.TemporaryDirectory() as directory:
        result = sample(checkpoint=directory if on_disk else None, **options)
        assert on_disk or np.isfinite(result.mcse).all()  # reading would add evictable pages to the peak
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves((result.draws, result.stats)))
    return get_peak_bytes(), (get_peak_bytes() - before) / stored


def time_summary(num_draws: int) -> float:
    result = football.sample(football.premier_league_2013_14(), num_chains=1024, num_draws=num_draws, seed=0)
    return measure_seconds(result.summary)


def measure_checkpoint_cost(
    sample: Callable[..., jm.Result], length: float, repeats: int
) -> dict[str, float]:
    """The extra time, in percent, of a run of `length` seconds with a progress bar and a checkpoint."""

    def time_with_checkpoint(num_draws: int) -> float:
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
            return measure_seconds(partial(sample, num_draws=num_draws, progress=True, checkpoint=directory))

    time_with_checkpoint(4)
    num_draws = 64
    while (elapsed := measure_seconds(partial(sample, num_draws=num_draws))) < length / 20:
        num_draws *= 2
    num_draws = int(num_draws * length / elapsed)
    plain = partial(sample, num_draws=num_draws, progress=False)
    extra = [100 * (time_with_checkpoint(num_draws) / measure_seconds(plain) - 1) for _ in range(repeats)]
    return {"value": float(np.median(extra)), "lowest": min(extra), "highest": max(extra)}


def time_interrupt(sample: Callable[..., jm.Result], after: float) -> float:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(after, signal.raise_signal, [signal.SIGINT]).start()
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.suppress(jm.Interrupted):
            sample(num_draws=10**9, keep=jm.Moments(), checkpoint=directory)
        return time.perf_counter() - start_time - after


def run_measurements(quick: bool, repeats: int) -> Iterator[dict[str, Any]]:
    def make_row(case: str, value: float, limit: float) -> dict[str, Any]:
        return {"case": case, "value": value, "limit": limit}

    size_divisor, memory = 50 if quick else 1, partial(call_in_new_process, measure_memory)
    short, long = (memory(keep=jm.Moments(), num_draws=steps // size_divisor)[0] for steps in (10**4, 10**6))
    yield make_row("peak memory under Moments, at 10⁶ steps over that at 10⁴", long / short, 1.05)
    million = {"num_chains": 10**6 // size_divisor, "thin": 100}
    yield make_row(
        "GiB for 10⁶ chains, Moments", memory(keep=jm.Moments(), num_draws=10, **million)[0] / 2**30, 1
    )
    yield make_row("GiB for 10⁶ chains, 10 draws", memory(num_draws=10, **million)[0] / 2**30, 1)
    sizes = {"num_chains": 4096, "num_draws": 30_000 // size_divisor}
    yield make_row("peak over 2 GB of draws", memory(**sizes)[1], 1.3)
    yield make_row(
        "peak over draws that grow to a target ESS", memory(target_ess=10**5 / size_divisor, **sizes)[1], 1.3
    )
    yield make_row("peak over 2 GB of draws on disk", memory(on_disk=True, **sizes)[1], 1.3)
    yield make_row(
        "seconds for summary() of 1024 × 500 × 45", call_in_new_process(time_summary, 500 // size_divisor), 5
    )

    season = partial(football.sample, football.premier_league_2013_14(), seed=0)
    samplers: dict[str, Callable[..., jm.Result]] = {
        "grid, 4096 chains, thin=500": partial(grid.sample, num_chains=4096, num_warmup=0, thin=500, seed=0),
        "football by HMC, thin=10": partial(season, num_chains=256, thin=10),
    }
    for name, sample in samplers.items():
        with warnings.catch_warnings(action="ignore", category=jm.SamplingWarning):
            cost = measure_checkpoint_cost(sample, 60 / size_divisor, min(repeats, 3))
        yield {"case": f"{name}: percent for progress and checkpoints", **cost, "limit": 5}
        waits = [time_interrupt(sample, 1 + index / 3) for index in range(repeats)]
        yield make_row(f"{name}: most seconds from Ctrl-C to Interrupted", max(waits), 1)
