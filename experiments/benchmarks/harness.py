"""Time jaxmcmc and a peer in turn, and check that they agree."""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jaxmcmc as jm

FALSE_ALARM_Z = 5  # standard errors; the two sides take the same steps from the same start
TOUCHED_BYTES = 2**30


@dataclass(frozen=True)
class Benchmark:
    """`ours` and `peer` take a seed, and return their draws on the host."""

    name: str
    goal: float  # 0 where the other side is a lower bound: it does only part of the work
    work: int  # in `unit`s, over all chains
    ours: Callable[[int], Any]
    peer: Callable[[int, str], Any]  # takes the seed and the PRNG implementation
    check: Callable[[Any, Any], str | None] | None = None  # it raises, or may return a note
    density_alone: Callable[[], Any] | None = None  # the peer's density evaluations alone
    unit: str = "step"
    peer_work: int | None = None  # where a slow peer is given a shorter run
    try_philox: bool = True


@dataclass(frozen=True)
class Outcome:
    """BlackJAX's stored output, with leaves (draw, chain, ...)."""

    draws: Any
    lp: np.ndarray
    acceptance_rate: np.ndarray


def time_call(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    # A virtual machine may reclaim idle memory, and whichever side touches it next would pay for both.
    np.ones(TOUCHED_BYTES, np.uint8)
    start = time.perf_counter()
    result = jax.block_until_ready(call(*args))
    return time.perf_counter() - start, result


def measure_seconds(call: Callable[..., Any], *args: Any) -> float:
    return time_call(call, *args)[0]


def require_same_mean(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Of two sets of independent values."""
    error = np.sqrt(sum(side.var(ddof=1, dtype=float) / len(side) for side in (ours, theirs)))
    means = [side.mean(dtype=float) for side in (ours, theirs)]
    if not abs(means[0] - means[1]) <= FALSE_ALARM_Z * error:
        raise AssertionError(f"{name} differs: {means[0]} and {means[1]}, with standard error {error}")


def check_agreement(ours: jm.Result | Outcome, outcome: Outcome) -> None:
    """The same kernel from the same start has the same distribution at every step, converged or not."""
    for name in "acceptance_rate", "lp":
        values = ours.stats[name].T if isinstance(ours, jm.Result) else getattr(ours, name)
        require_same_mean(
            name, *(side.mean(axis=0, dtype=float) for side in (values, getattr(outcome, name)))
        )


def repeat_measurement[T](measure: Callable[[int], T], repeats: int, time_limit: float | None) -> list[T]:
    """`measure(seed)` for up to `repeats` seeds. No repeat starts that would end after `time_limit`."""
    start, results = time.perf_counter(), []
    for seed in range(1, repeats + 1):
        results.append(measure(seed))
        if time_limit and (time.perf_counter() - start) * (seed + 1) / seed > time_limit:
            break
    return results


def run_benchmark(benchmark: Benchmark, args: argparse.Namespace) -> dict[str, Any]:
    tries_philox = benchmark.try_philox and not (args.quick or args.skip_philox)
    prng_names = ("threefry2x32", "philox4x32") if tries_philox else ("threefry2x32",)

    def time_first_calls() -> tuple[float, float, str | None]:
        ours, peer = time_call(benchmark.ours, 0), time_call(benchmark.peer, 0, prng_names[0])
        return ours[0], peer[0], (benchmark.check or check_agreement)(ours[1], peer[1])

    def time_both(seed: int) -> list[float]:
        ours = measure_seconds(benchmark.ours, seed)
        return [ours, *(measure_seconds(benchmark.peer, seed, prng_name) for prng_name in prng_names)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.SamplingWarning)  # these runs are sized for timing
        if not args.quick:
            jax.clear_caches()  # so that the first call compiles
        first = time_first_calls()
        if tries_philox:
            benchmark.peer(0, prng_names[-1])
        times = np.array(repeat_measurement(time_both, args.repeats, args.time_limit))
    ours, peer = np.median(times[:, :2], axis=0)
    peer_work = benchmark.peer_work or benchmark.work
    ratios = (times[:, 1:] / peer_work) / (times[:, :1] / benchmark.work)
    row: dict[str, Any] = {
        "case": benchmark.name,
        "goal": benchmark.goal,
        "ratio": np.median(ratios[:, 0]),
        "lowest": ratios[:, 0].min(),
        "highest": ratios[:, 0].max(),
        "repeats": len(ratios),
        "note": first[2],
        "unit": benchmark.unit,
        "ours_ns": 1e9 * ours / benchmark.work,
        "peer_ns": 1e9 * peer / peer_work,
        "ours_first_s": first[0],
        "peer_first_s": first[1],
        "ours_compile_s": first[0] - ours,
        "peer_compile_s": first[1] - peer,
    }
    if len(prng_names) > 1:
        row["philox_ratio"] = np.median(ratios[:, 1])
    if benchmark.density_alone:
        row["density_share"] = min(measure_seconds(benchmark.density_alone) for _ in range(2)) / peer
        row["goal"] = 1 if row["density_share"] > 0.5 else benchmark.goal
    return row
