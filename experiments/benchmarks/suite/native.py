"""Stan, and nutpie on Numba, each on the model in its own language. This module does not import JAX.

A peer is built for a number of draws per chain. Its `run(seed)` warms up and samples, a chain on each core.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmarks.suite.stan_programs import PROGRAMS

NUTS_WARMUP = 500  # half of the default of Stan and NumPyro, which favours them
INDEX_NAMES = {"county", "state", "region_full", "age", "edu", "host", "away"}  # Stan counts from 1


class NativeModel(NamedTuple):
    name: str  # in `stan_programs` and `pymc_models`
    data: dict[str, Any]
    variables: list[str]  # those of the position


class Draws(NamedTuple):
    get_position: Callable[[], dict]  # with leaves (chain, draw, ...); it is not timed
    gradients: int  # after warm-up
    warmup_seconds: float


type Run = Callable[[int], Draws]


def count_cores() -> int:
    return os.process_cpu_count() or 1


def _build_stan_data(data: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, array in data.items():
        if isinstance(array, np.ndarray):
            is_whole = (array == array.round()).all()
            fields[name] = (array.astype(int) if is_whole else array) + (name in INDEX_NAMES)
            fields |= dict(zip((f"{name}_rows", f"{name}_columns"), array.shape, strict=False))
    return fields


def build_stan(model: NativeModel, num_draws: int, metric: str, is_reference: bool = False) -> Run:
    import stanli

    code = PROGRAMS[model.name]
    if is_reference:
        code = code.replace("/*", "").replace("*/", "")
    compiled = stanli.Model(stan_code=code, data=_build_stan_data(model.data), fast_math=not is_reference)
    warmup, delta = (2 * NUTS_WARMUP, 0.95) if is_reference else (NUTS_WARMUP, 0.8)
    options = {"chains": count_cores(), "warmup": warmup, "samples": num_draws, "delta": delta}

    def run(seed: int) -> Draws:
        start_time = time.perf_counter()
        fit = compiled.sample(seed=seed + 1, metric=metric, save_warmup=True, refresh=0, **options)
        seconds, steps = time.perf_counter() - start_time, fit["n_leapfrog__"].reshape(fit.n_chains, -1)
        return Draws(
            lambda: {name: fit.draws(name)[:, warmup:] for name in model.variables},
            int(steps[:, warmup:].sum()),
            seconds * steps[:, :warmup].sum() / steps.sum(),
        )

    return run


def build_nutpie(model: NativeModel, num_draws: int, adaptation: str) -> Run:
    import nutpie

    from experiments.benchmarks.suite.pymc_models import build_model

    compiled = nutpie.compile_pymc_model(build_model(model.name, model.data), var_names=model.variables)
    options = {"draws": num_draws, "chains": count_cores(), "adaptation": adaptation, "progress_bar": False}

    def run(seed: int) -> Draws:
        start_time = time.perf_counter()
        trace = nutpie.sample(compiled, seed=seed + 1, **options)
        seconds = time.perf_counter() - start_time
        before, after = (
            int(trace[group]["n_steps"].sum()) for group in ("warmup_sample_stats", "sample_stats")
        )
        return Draws(
            lambda: {name: trace["posterior"][name].values for name in model.variables},
            after,
            seconds * before / (before + after),
        )

    return run


PEERS: dict[str, Callable[[NativeModel, int], Run]] = {
    "Stan diagonal": partial(build_stan, metric="diag_e"),
    "Stan dense": partial(build_stan, metric="dense_e"),
    "nutpie diagonal": partial(build_nutpie, adaptation="diag"),
    "nutpie low-rank": partial(build_nutpie, adaptation="low_rank"),
}
