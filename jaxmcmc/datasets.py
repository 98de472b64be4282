"""Fit one model to many data sets, on every core or device."""

import queue
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics.diagnostic import Diagnostic, SamplingWarning
from jaxmcmc.keys import derive_key_data
from jaxmcmc.resources import count_cores
from jaxmcmc.result import Interrupted, Result
from jaxmcmc.runtime.executor import POLL_SECONDS, SHUTDOWN_TIMEOUT_SECONDS
from jaxmcmc.runtime.progress import Progress
from jaxmcmc.runtime.threads import capture_thread_settings
from jaxmcmc.trees import PyTree, flatten_with_names

DATASET_STREAM = (5,)
FITS_PER_ACCELERATOR = 4  # so that one fit's kernels run while the others wait for the host
MAX_LISTED = 10  # indices of data sets in a warning


def split_datasets(datasets: PyTree) -> list[PyTree]:
    """The slices of every leaf along its leading axis."""
    datasets = jax.tree.map(np.asarray, checks.convert_to_arrays(datasets, "datasets"))
    leaves = flatten_with_names(datasets, "datasets")
    if not leaves:
        raise ValueError(f"datasets must hold at least one array, but got {datasets!r}.")
    first_name, first = next(iter(leaves.items()))
    for name, leaf in leaves.items():
        if leaf.ndim == 0:
            raise ValueError(f"datasets needs a leading axis on every leaf, but {name} is a single number.")
        if len(leaf) != len(first):
            raise ValueError(
                f"datasets must have the same leading size in every leaf, but {name} has {len(leaf):,} and "
                f"{first_name} has {len(first):,}."
            )
    return [jax.tree.map(lambda leaf, index=index: leaf[index, ...], datasets) for index in range(len(first))]


def derive_seeds(seed: Any, count: int) -> list[int]:
    """Independent integer seeds. Each depends on `seed` and its index, but not on `count`."""
    return derive_key_data(seed, count, DATASET_STREAM).view(np.uint64)[:, 0].tolist()


def run_fits(
    fit: Callable[[int], Result], count: int, stop_event: threading.Event, shows_progress: bool | None
) -> list[Result]:
    """`fit(index)` for each index. A free worker takes the next one, so a slow fit blocks no other."""
    default = jax.default_device.value
    devices = jax.local_devices(backend=default) if isinstance(default, str | None) else [default]
    if devices[0].platform == "cpu":
        workers = [devices[index % len(devices)] for index in range(count_cores())]
    else:
        workers = devices * FITS_PER_ACCELERATOR
    indices: queue.SimpleQueue[int] = queue.SimpleQueue()
    results: list[Any] = [None] * count
    call_with_settings, progress = capture_thread_settings(), Progress(shows_progress, unit="data sets")

    def run_worker(device: Any) -> None:
        with jax.default_device(device):
            while not stop_event.is_set() and (index := indices.get()) >= 0:
                results[index] = fit(index)

    def run_indices(pending: range, workers: list[Any]) -> None:
        for index in [*pending, *[-1] * len(workers)]:
            indices.put(index)
        futures[:] = [pool.submit(call_with_settings, run_worker, device) for device in workers]
        while True:
            done, not_done = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            progress.report(count - results.count(None))
            if not not_done:
                return

    futures: list[Future[None]] = []
    pool = ThreadPoolExecutor(len(workers), thread_name_prefix="jaxmcmc")
    try:
        progress.show("fitting", 0, 0, count)
        run_indices(range(min(count, 1)), workers[:1])  # alone, so that each program compiles once
        run_indices(range(1, count), workers)
    except KeyboardInterrupt:
        raise BatchInterrupted(list(results)) from None
    finally:
        stop_event.set()
        wait(futures, SHUTDOWN_TIMEOUT_SECONDS)  # a compiled call cannot be cancelled
        pool.shutdown(wait=all(future.done() for future in futures))
        progress.close()
    _warn_of_failures(results)
    return results


class BatchInterrupted(Interrupted):
    """Ctrl-C stopped `sample_batch`. `results` has each finished fit's `Result`, and None for the others."""

    def __init__(self, results: list[Result | None]) -> None:
        super().__init__(None)
        self.args, self.results = ("Sampling was interrupted. .results holds the finished fits.",), results


def build_failed_result(error: Exception, one_draw: PyTree, seed: int) -> Result:
    """One draw of NaN, so that the estimates of a batch can still be stacked."""
    draws = jax.tree.map(
        lambda leaf: np.full((1, 1, *leaf.shape), np.nan, np.result_type(leaf.dtype, np.float32)), one_draw
    )
    return Result(
        draws=draws,
        warmup_draws=None,
        stats={},
        diagnostics=[Diagnostic("invalid_data", "error", str(error))],
        seed=seed,
        dtype="float32",
        num_chains=1,
        num_warmup=0,
        num_draws=1,
        thin=1,
        one_draw=one_draw,
        gradient_count=0,
        constant_mcse=np.nan,
    )


def _warn_of_failures(results: list[Result]) -> None:
    if failed := [index for index, result in enumerate(results) if not result.converged]:
        listed = ", ".join(map(str, failed[:MAX_LISTED])) + ", ..." * (len(failed) > MAX_LISTED)
        message = (
            f"{len(failed):,} of {len(results):,} fits did not converge (data sets {listed}). "
            f"Data set {failed[0]}: {results[failed[0]].problems[0]}"
        )
        warnings.warn(message, SamplingWarning, stacklevel=4)
