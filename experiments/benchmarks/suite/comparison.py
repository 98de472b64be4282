"""Find the best peer for each posterior, then time both: once compiled, and from a cold process.

A pilot run of each peer gives its cost per effective draw, and so the exact length that it needs. So the
peer does not pay for a stopping rule. References and pilots are stored under `--out`, and reused.
"""

import argparse
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

import jaxmcmc as jm
from experiments.benchmarks import harness
from experiments.benchmarks.suite import accuracy, catalogue, native, peers
from experiments.benchmarks.suite.worker import OURS, Task
from jaxmcmc.compile_cache import DIRECTORY_VARIABLE
from jaxmcmc.models import football

WARM_ESS, FOOTBALL_ESS, COLD_ESS = 10_000, 100_000, 4000
PILOT_DRAWS, MANY_CHAIN_PILOT_DRAWS = 1000, 200  # per chain
PILOT_TIMEOUT_SECONDS, MIN_PILOT_TIMEOUT_SECONDS = 90.0, 2.0  # of a run, without compiling
CLOSE_RANK_FACTOR = 1.5  # a peer whose pilot is within this of the best one's is timed too
CHEES = "BlackJAX ChEES"
PEER_NAMES = (*native.PEERS, *peers.PEERS)
GOALS = "goals: 6× in the mean and 2× on each when compiled; 2× on each when cold"

type Row = dict[str, Any]
type Timer = Callable[[int], tuple[float, float]]  # from a seed, the seconds and the gradients per ESS


class WrongAnswerError(Exception):
    """Our run did not converge, or does not match the reference."""


class Pilot(NamedTuple):
    """A peer's costs, from a short run."""

    name: str
    dtype: str
    startup: float
    warmup: float
    seconds_per_ess: float
    draws_per_ess: float
    gradients_per_ess: float

    def estimate_seconds(self, ess: float) -> float:
        return self.warmup + ess * self.seconds_per_ess

    def plan_draws(self, ess: float, max_seconds: float) -> int:
        """The draws per chain for `ess`, or fewer if sampling would take longer than `max_seconds`."""
        affordable = max(PILOT_DRAWS, max_seconds / self.seconds_per_ess * self.draws_per_ess)
        return math.ceil(min(ess * self.draws_per_ess, affordable))


def build_comparisons(args: argparse.Namespace) -> list[Comparison]:
    available = [group for group in catalogue.GROUPS if getattr(args, group, True)]
    selected = args.models or ([catalogue.FOOTBALL] if args.quick else available)
    return [Comparison(name, args) for each in selected for name in catalogue.GROUPS.get(each, [each])]


def run_measurements(comparisons: list[Comparison]) -> Iterator[Row]:
    rows = []
    for comparison in comparisons:
        for row in comparison.measure_rows():
            rows += [row] * (row["case"] == comparison.name != catalogue.FOOTBALL)
            yield row | {"text": _format_row(row)}
    if timed := [row for row in rows if "warm" in row]:
        ratios = {
            kind: [row[kind]["ratio"] for row in timed if kind in row] for kind in ("warm", "cold", "cached")
        }
        means = {kind: geometric_mean(values) for kind, values in ratios.items() if values}
        parts = [f"{kind} {mean:.2f}× (least {min(ratios[kind]):.2f}×)" for kind, mean in means.items()]
        text = f"geometric means of {len(timed)} of {len(rows)} models: {', '.join(parts)}; {GOALS}"
        yield {"case": "suite", "geometric_means": means, "text": text}


class Comparison:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.args, self.directory = name, args, args.out / "suite" / name
        self.directories = {group: getattr(args, group) for group in catalogue.READERS}
        self.posterior = catalogue.load(name, self.directories)
        self.native = native.NativeModel(
            name, self.posterior.native_data or self.posterior.data, list(self.posterior.init)
        )
        self.target_ess = FOOTBALL_ESS if name == catalogue.FOOTBALL and not args.quick else WARM_ESS

    def measure_rows(self) -> Iterator[Row]:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "model.pickle").write_bytes(pickle.dumps(self.native))
        self.reference = accuracy.load_reference(
            self.posterior, self.native, self.directory / "reference.npy"
        )
        pilots = sorted(self._load_pilots(), key=lambda pilot: pilot.estimate_seconds(self.target_ess))
        if self.args.pilots_only:
            yield {"case": self.name, "pilots": [pilot._asdict() for pilot in pilots]}
            return
        for case, (sample, candidates) in self._list_cases(pilots).items():
            row: Row = {"case": case, "pilots": [pilot._asdict() for pilot in candidates]}
            try:
                row["warm"] = self._time_warm(sample, candidates)
                if case == self.name != catalogue.FOOTBALL and not self.args.skip_cold:
                    row |= self._time_cold(candidates)
            except WrongAnswerError as error:
                row["failure"] = str(error)
            yield row

    def _list_cases(self, pilots: list[Pilot]) -> dict[str, tuple[Callable[[int], jm.Result], list[Pilot]]]:
        """By name, our call for a seed, and the peers to compare it with."""
        posterior = self.posterior
        options: dict[str, Any] = {"target_ess": self.target_ess}
        cases = {self.name: (lambda seed: posterior.sample(seed=seed, **options), pilots)}
        if self.name == catalogue.FOOTBALL:
            sample = partial(football.sample, football.premier_league_2013_14(), **options)
            cases["football.sample (model-level)"] = lambda seed: sample(seed=seed), pilots
        if self.name == "eight_schools" and (chees := [pilot for pilot in pilots if pilot.name == CHEES]):
            sampler = jm.Sampler(
                posterior.logdensity,
                posterior.init,
                data=posterior.data,
                constraints=posterior.constraints,
                **options,
            )
            cases["eight_schools, jm.Sampler"] = lambda seed: sampler.sample(seed=seed), chees
        return cases

    def _load_pilots(self) -> Iterator[Pilot]:
        """Of the selected peers that match the reference, and that could be the fastest."""
        path, timeout = self.directory / "pilots.json", self.args.time_limit or PILOT_TIMEOUT_SECONDS
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        prefixes = tuple(self.args.peers or (["Stan diagonal"] if self.args.quick else [""]))
        for name in PEER_NAMES:
            if not name.startswith(prefixes) or (name in peers.PEERS and not self.posterior.logdensity):
                continue
            if name not in stored:
                stored[name] = self._run_pilot(name, max(MIN_PILOT_TIMEOUT_SECONDS, timeout))
                path.write_text(json.dumps(stored, indent=1))
            if not isinstance(stored[name], str):
                yield (pilot := Pilot(*stored[name]))
                timeout = min(timeout, 2 * pilot.estimate_seconds(self.target_ess))

    def _run_pilot(self, name: str, timeout: float) -> Pilot | str:
        """In the lowest precision that gives the right answer; or else the reason for having no pilot."""
        is_native = name in native.PEERS
        size = PILOT_DRAWS if is_native or (name != CHEES and peers.is_cpu()) else MANY_CHAIN_PILOT_DRAWS
        for dtype in ["float64"] if is_native else ["float32", "float64"]:
            if (report := self._run_worker(name, size, dtype, timeout)) is None:
                return f"no result in {timeout:.0f} s"
            if report["is_correct"] and report["ess"] > 0:
                sampling = report["finished"] - report["started"] - report["warmup"]
                costs = np.array([sampling, size, report["gradients"]]) / report["ess"]
                return Pilot(name, dtype, report["started"] - report["launched"], report["warmup"], *costs)
        return "it does not match the reference"

    def _time_warm(self, sample: Callable[[int], jm.Result], pilots: list[Pilot]) -> Row:
        """Seconds per `target_ess` effective draws, warm-up included."""
        limit = CLOSE_RANK_FACTOR * pilots[0].estimate_seconds(self.target_ess) if pilots else 0
        close = [pilot for pilot in pilots if pilot.estimate_seconds(self.target_ess) <= limit]
        timers: list[Timer] = [partial(self._time_ours, sample), *map(self._build_peer_timer, close)]
        if not close:
            timers.append(lambda _: (self.args.time_limit or PILOT_TIMEOUT_SECONDS, math.nan))
        dtype = _sample_quietly(sample, 0).dtype
        timings = self._repeat(lambda seed: [timer(seed) for timer in timers])  # (repeat, side, measure)
        best = int(np.median(timings[:, 1:, 0], axis=0).argmin())
        timings = timings[:, [0, 1 + best]]
        ours, peer = np.median(timings[..., 1], axis=0)
        details = {"dtype": dtype, "ours_gradients": ours, "peer_gradients": peer}
        return _summarize_timings(timings[..., 0], close[best] if close else None) | details

    def _time_ours(self, sample: Callable[[int], jm.Result], seed: int) -> tuple[float, float]:
        seconds, result = harness.time_call(_sample_quietly, sample, seed)
        ess, is_correct = accuracy.check_draws(self.posterior, result.draws, self.reference)
        if not (is_correct and result.converged):
            reason = "it does not match the reference" if result.converged else result.problems[0]
            raise WrongAnswerError(f"with seed {seed}, {reason}")
        return seconds * self.target_ess / ess, result.stats["n_steps"].sum() / ess

    def _build_peer_timer(self, pilot: Pilot) -> Timer:
        num_draws = pilot.plan_draws(self.target_ess, self._max_peer_seconds)
        if pilot.name in native.PEERS:
            run = native.PEERS[pilot.name](self.native, num_draws)
        else:
            run = peers.build_peer(pilot.name, self.posterior, num_draws, pilot.dtype)

        def time_peer(seed: int) -> tuple[float, float]:
            seconds, draws = harness.time_call(run, seed)
            values = accuracy.flatten_draws(self.posterior.select(draws.get_position()))
            if not (ess := accuracy.compute_estimates(values)[1]) > 0:
                return math.inf, math.inf
            sampling = (seconds - draws.warmup_seconds) * self.target_ess / ess
            return draws.warmup_seconds + sampling, draws.gradients / ess

        return time_peer

    def _time_cold(self, pilots: list[Pilot]) -> Row:
        """A process of ours with an empty program cache, a second one, and one of the peer."""
        peer = min(pilots, key=lambda pilot: pilot.startup + pilot.estimate_seconds(COLD_ESS), default=None)

        def time_ours(cache_directory: str) -> float:
            report = self._run_worker(OURS, COLD_ESS, "", cache_directory=cache_directory)
            if not (report and report["converged"]):
                raise WrongAnswerError("a cold process did not converge")
            return report["finished"] - report["launched"]

        def time_peer() -> float:
            if peer is None:
                return self.args.time_limit or PILOT_TIMEOUT_SECONDS
            num_draws = peer.plan_draws(COLD_ESS, self._max_peer_seconds)
            report = self._run_worker(peer.name, num_draws, peer.dtype)
            assert report is not None
            sampling = report["finished"] - report["started"] - report["warmup"]
            omitted = sampling * (COLD_ESS * peer.draws_per_ess / num_draws - 1)
            return report["finished"] - report["launched"] + omitted

        def time_all(seed: int) -> list[float]:
            with tempfile.TemporaryDirectory() as directory:
                return [time_ours(directory), time_ours(directory), time_peer()]

        seconds = self._repeat(time_all)
        return {
            "cold": _summarize_timings(seconds[:, ::2], peer),
            "cached": _summarize_timings(seconds[:, 1:], peer),
        }

    @property
    def _max_peer_seconds(self) -> float:
        """Of one run's sampling. A longer one is extrapolated."""
        return (self.args.time_limit or math.inf) / 3

    def _repeat(self, measure: Callable[[int], Any]) -> np.ndarray:
        return np.array(harness.repeat_measurement(measure, self.args.repeats, self.args.time_limit))

    def _run_worker(
        self, sampler: str, size: int, dtype: str, timeout: float | None = None, cache_directory: str = ""
    ) -> Row | None:
        """Its reports, or None if it failed. With a `timeout` for its run, the draws are checked too."""
        reference_path = str(self.directory / "reference.npy") if timeout else None
        native_path = str(self.directory / "model.pickle")
        task = Task(self.name, self.directories, native_path, sampler, size, dtype, reference_path)
        command = [sys.executable, "-m", "experiments.benchmarks.suite.worker", json.dumps(task)]
        environment = os.environ | {DIRECTORY_VARIABLE: cache_directory, "JAX_COMPILATION_CACHE_DIR": ""}
        report = {"launched": time.time()}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            timer = threading.Timer(timeout or 0, process.kill)
            for line in process.stdout or ():
                report |= (fields := json.loads(line))
                if timeout and "started" in fields:
                    timer.start()
                elif "finished" in fields:
                    timer.cancel()
            timer.cancel()
        return report if process.returncode == 0 else None


def _sample_quietly(sample: Callable[[int], jm.Result], seed: int) -> jm.Result:
    with warnings.catch_warnings(action="ignore", category=jm.SamplingWarning):
        return sample(seed)


def _summarize_timings(seconds: np.ndarray, peer: Pilot | None) -> Row:
    """`seconds` is (repeat, side). With no peer, the ratio is a lower bound."""
    ratios = seconds[:, 1] / seconds[:, 0]
    times = dict(zip(("ours_s", "peer_s"), np.median(seconds, axis=0), strict=True))
    spread = {"lowest": ratios.min(), "highest": ratios.max(), "repeats": len(ratios)}
    return {
        "peer": peer.name if peer else "no right peer in time",
        "ratio": median(ratios),
        **spread,
        **times,
    }


def _format_row(row: Row) -> str:
    lines = [row["case"] + (f" ({row['warm']['dtype']})" if "warm" in row else "")]
    for kind in "warm", "cold", "cached":
        if timing := row.get(kind):
            lines.append(
                f"    {kind}: {timing['ratio']:.2f}× ({timing['lowest']:.2f} to {timing['highest']:.2f}, "
                f"n={timing['repeats']}) over {timing['peer']}; "
                f"{timing['ours_s']:.3f}, {timing['peer_s']:.3f} s"
            )
    if warm := row.get("warm"):
        lines[1] += f"; {warm['ours_gradients']:.1f}, {warm['peer_gradients']:.1f} gradients per ESS"
    if "failure" in row:
        lines.append(f"    FAILED: {row['failure']}")
    elif not warm:
        seconds = (f"{each['name']} {Pilot(**each).estimate_seconds(WARM_ESS):.2f}" for each in row["pilots"])
        lines.append(f"    estimated seconds to {WARM_ESS:,} effective draws: {', '.join(seconds)}")
    return "\n".join(lines)
