"""An upper bound on the distance from the target, from lagged couplings (Biswas, Jacob and Vanetti 2019)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.estimators.couplings import Coupled, build_couplings
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.lattice_walk import LatticeJump
from jaxmcmc.kernels.metropolis import MetropolisTransition
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.precision import POINT_COUNT, InsufficientPrecisionError, run_in_sufficient_precision
from jaxmcmc.resources import require_memory
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.executor import Executor, Request
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.placement import DeviceChains, Placement
from jaxmcmc.runtime.warmup import MAX_STEPS_OUTSIDE_SUPPORT
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, count_bytes, count_entries, unstack_entries

PILOT_PAIRS, PILOT_FRACTION, INITIAL_LAG = 256, 0.9, 8  # the lag grows until this fraction meet within it
MIN_PAIRS, MIN_TOLERANCE = 2048, 1e-5
PAIRS_TIMES_TOLERANCE = 40, 200  # the minimum, and what is used if steps are cheap
STANDARD_ERRORS = 3.0
PILOT_WORK, MAX_STEPS, MIN_TIMEOUT_LAGS = 2**36, 2**21, 32
MIN_CURVE_LENGTH, MAX_BOUND_LAGS = 1024, 8
# A RandomWalk's dispersed starts reach this far from init, or this many times its scale if that is further.
DISPERSAL_DISTANCE, DISPERSAL_SCALES = 10.0, 30.0
# A chain this far below the typical log density, in nats for each entry, is in a region of negligible mass:
# to matter, the region would have to be e^10 times wider than the known mode along every axis.
NEGLIGIBLE_NATS = 10.0
NEGLIGIBLE_TIMEOUT_STEPS = 2**13  # for such a chain to climb to a mode; 100 scales take a few hundred steps


@dataclass(frozen=True, eq=False)
class MixingTime:
    steps: int  # after which the bound is within the tolerance
    curve: np.ndarray  # the bound after 0, 1, 2, ... steps; its last value holds ever after
    tolerance: float
    lag: int
    meeting_times: np.ndarray  # of each pair, counted from the follower's start
    seed: Any

    def __repr__(self) -> str:
        return (
            f"MixingTime: within {self.tolerance:g} in total variation after {self.steps:,} steps, by "
            f"{len(self.meeting_times):,} pairs of chains at a lag of {self.lag:,}"
        )


def mixing_time(
    logdensity: Callable[..., Any],
    init: PyTree,
    *,
    kernel: Kernel,
    tolerance: float,
    data: PyTree = None,
    constraints: Any = None,
    dtype: Any = None,
    seed: Any = None,
    most_steps: int | None = None,
) -> MixingTime:
    """How many transitions take a chain from `init` to within `tolerance` of the target, in total variation.

    Chains from dispersed starts must meet those from `init`, or it raises `ValueError`.

    Args:
        logdensity: `f(position)`, or `f(position, data)`, for one chain.
        init: The position from which the bound holds.
        kernel: `LatticeWalk`, `RandomWalk(scale)`, or `Enumerate` alone or in `Gibbs`.
        tolerance: The total variation to reach, from 1e-5 to below 1.
        data: A pytree of arrays.
        constraints: As for `sample`.
        dtype: `"float32"`, `"float64"`, or `None` for float32 unless its precision is insufficient.
        seed: An integer or a JAX key. `None` takes a fresh one.
        most_steps: The timeout, in steps, for pairs of chains to meet. `None` allows some seconds' work.
    """
    tolerance = checks.require_number("tolerance", tolerance, above=0, below=1)
    if tolerance < MIN_TOLERANCE:
        raise ValueError(
            f"tolerance must be at least {MIN_TOLERANCE:g}, to limit the pairs, but is {tolerance:g}."
        )
    if isinstance(init, PerChain):
        raise TypeError("init must be one position, from which the bound holds, but is PerChain.")
    if most_steps is not None:
        most_steps = min(checks.require_count("most_steps", most_steps), 2**29 // MIN_TIMEOUT_LAGS)
    couplings, target = build_couplings(kernel), Target(logdensity, checks.convert_to_arrays(data, "data"))
    options = Options(
        kernel, dtype=dtype, seed=Devices.find_available().resolve_seed(seed), constraints=constraints
    )
    return run_in_sufficient_precision(
        options.dtype,
        lambda: PairRunner(target, init, options, most_steps).compute_bound(couplings, tolerance),
    )


class PairRunner:
    def __init__(self, target: Target, init: PyTree, options: Options, most_steps: int | None) -> None:
        self._job, self._devices = Job.trace(target, init, options, ModelInfo()), Devices.find_available()
        self._step_work = 2 * self._job.step_work
        self._pilot_timeout = most_steps or int(
            np.clip(PILOT_WORK // (PILOT_PAIRS * self._step_work), 2**10, MAX_STEPS)
        )
        self._user_timeout, self._run_count = most_steps, 0
        self._logdensity = np.empty(0)  # of the leaders, at the end of the last run

    def compute_bound(self, couplings: list[Coupled], tolerance: float) -> MixingTime:
        coupling = self._choose_coupling(couplings)
        # If dispersed starts meet far later than the pilot's pairs, the lag must let leaders cross modes.
        if (slowest := self._time_dispersed_starts(coupling, tolerance)) > MIN_TIMEOUT_LAGS * coupling.lag:
            coupling = replace(coupling, lag=slowest // MAX_BOUND_LAGS)
        while (
            bound := self._compute_bound_at_lag(coupling, tolerance)
        ).steps > MAX_BOUND_LAGS * coupling.lag:
            coupling = replace(coupling, lag=bound.steps)  # a few late pairs determined that bound
        return bound

    def _compute_bound_at_lag(self, coupling: Coupled, tolerance: float) -> MixingTime:
        affordable = PILOT_WORK // (self._step_work * coupling.lag * 8)
        count = max(MIN_PAIRS, math.ceil(np.clip(affordable, *np.divide(PAIRS_TIMES_TOLERANCE, tolerance))))
        require_memory(
            count * (4 * count_bytes(self._job.position) + 64), f"{count:,} pairs", "Raise tolerance."
        )
        timeout = self._get_timeout(count, coupling.lag)
        if np.isinf(times := self._measure_meeting_times(coupling, count, 1, timeout)).any():
            self._raise_unmet(times, timeout)
        curve = compute_upper_bounds(times.astype(int), coupling.lag)
        steps = int(np.argmax(curve <= tolerance))
        return MixingTime(steps, curve, tolerance, coupling.lag, times.astype(int), self._job.options.seed)

    def _choose_coupling(self, couplings: list[Coupled]) -> Coupled:
        """The bound holds at any lag, but at a short one it depends on late meetings too rare to observe."""
        lag = INITIAL_LAG
        while True:
            timeout, quantiles = self._pilot_timeout, {}
            for coupling in couplings:
                times = self._measure_meeting_times(
                    replace(coupling, lag=lag), PILOT_PAIRS, PILOT_FRACTION, timeout
                )
                quantiles[coupling] = np.sort(times)[math.ceil(PILOT_FRACTION * PILOT_PAIRS) - 1]
                timeout = int(min(timeout, 4 * quantiles[coupling] + INITIAL_LAG))
            couplings = sorted(
                (each for each in quantiles if np.isfinite(quantiles[each])), key=quantiles.__getitem__
            )
            if not couplings:
                self._raise_unmet(times, timeout)
            if (quantile := quantiles[couplings[0]]) <= lag:
                return replace(couplings[0], lag=lag)
            lag = int(max(1.25 * quantile, 2 * lag))

    def _time_dispersed_starts(self, coupling: Coupled, tolerance: float) -> int:
        """The steps until chains from dispersed starts have all met chains from `init`."""
        job, timeout = self._job, self._get_timeout(MIN_PAIRS, coupling.lag)
        seed = np.asarray(keys.derive_key_data(job.options.seed, 1)[0]) ^ 1  # unlike that of any other run
        # Enumerate disperses its own starts, and the bound covers them all.
        starts, floor = job.starts, -np.inf
        if isinstance(job.transition, MetropolisTransition):
            starts = disperse_starts(
                job.transition.proposal, job.starts, MIN_PAIRS, np.random.default_rng(seed)
            )
            floor = (
                np.median(self._logdensity)
                + np.log(tolerance)
                - NEGLIGIBLE_NATS * count_entries(job.position)
            )
        for step, placement, chains in self._run_pairs(
            replace(coupling, lag=0), MIN_PAIRS, starts, seed, timeout
        ):
            met_at, *logdensities = placement.gather(
                chains,
                lambda tile: (
                    tile.state.extra.met_at,
                    tile.state.logdensity,
                    tile.state.extra.state.logdensity,
                ),
            )
            lower = np.where(met_at > 0, np.nan, np.minimum(*logdensities))
            unmet_count = np.sum(lower > floor)
            if not unmet_count and (step >= NEGLIGIBLE_TIMEOUT_STEPS or not np.isfinite(lower).any()):
                break
        if unmet_count:
            raise ValueError(
                f"{unmet_count:,} of {MIN_PAIRS:,} pairs of chains from dispersed starts did not meet within "
                f"{timeout:,} steps, so there is no bound. The target has separate modes that the kernel "
                "rarely or never crosses. Use a kernel with longer moves; most_steps sets the timeout."
            )
        return int(met_at.max())

    def _measure_meeting_times(
        self, coupling: Coupled, count: int, fraction: float, timeout: int
    ) -> np.ndarray:
        """Run until `fraction` of the pairs have met, or for `timeout` steps. Unmet pairs get inf."""
        self._run_count += 1  # a lag that was chosen from the same noise would bias the bound
        seed = keys.derive_key_data(self._job.options.seed, self._run_count)[-1]
        for step, placement, chains in self._run_pairs(coupling, count, self._job.starts, seed, timeout):
            met_at = placement.gather(chains, lambda tile: tile.state.extra.met_at)
            self._logdensity = placement.gather_logdensity(chains)
            is_outside_support = not np.isfinite(self._logdensity).any() and step > MAX_STEPS_OUTSIDE_SUPPORT
            if np.mean(met_at > 0) >= fraction or is_outside_support:
                break
        if count == PILOT_PAIRS:
            self._check_precision(placement, chains)
        return np.where(met_at > 0, met_at - coupling.lag, np.inf)

    def _run_pairs(
        self, coupling: Coupled, count: int, starts: PyTree, seed: Any, timeout: int
    ) -> Iterator[tuple[int, Placement, DeviceChains]]:
        """Yield the leaders' step count and the chains, at geometric intervals, until the timeout."""
        job = self._job
        pair = replace(job, transition=coupling.build(job.target, job.position), num_chains=count)
        layout = pair.plan_layout(self._devices.describe_hardware())
        devices = self._devices.limit_count(len(layout.tiles))
        placement = Placement(pair.transition, job.views, seed, layout, devices)
        with Executor(placement) as executor:
            chains = executor.start_chains(starts, placement.build_jitter(redraws_discrete=True))
            step, end_step, last_step = 0, coupling.lag, coupling.lag + timeout
            while end_step < last_step:
                end_step = min(end_step + max(INITIAL_LAG, end_step // 8), last_step)
                while step < end_step:
                    request = Request(*executor.plan_discarded_draws(end_step - step))
                    *_, (chains, _) = executor.advance(chains, step, request)
                    step += request.draw_count * request.thin
                yield step, placement, chains

    def _get_timeout(self, count: int, lag: int) -> int:
        return max(self._user_timeout or self._pilot_timeout * PILOT_PAIRS // count, MIN_TIMEOUT_LAGS * lag)

    def _check_precision(self, placement: Placement, chains: DeviceChains) -> None:
        job, points = self._job, placement.gather_positions(chains, np.arange(POINT_COUNT))
        assert job.precision is not None
        if not np.isfinite(self._logdensity).any():
            if job.can_promote and job.precision.is_finite_in_float64(points):
                raise InsufficientPrecisionError
        elif diagnostic := job.precision.find_rounding(points, placement.evaluate):
            raise InsufficientPrecisionError if job.can_promote else ValueError(diagnostic.message)

    def _raise_unmet(self, times: np.ndarray, timeout: int) -> NoReturn:
        cause = "They may be in different modes, or the kernel's moves may be too small or too large."
        if outside_count := np.sum(~np.isfinite(self._logdensity)):
            cause = (
                f"{outside_count:,} chains never found a finite log density: start init inside the support."
            )
        raise ValueError(
            f"{np.isinf(times).sum():,} of {len(times):,} coupled pairs of chains did not meet within "
            f"{timeout:,} steps, so there is no bound. {cause} most_steps sets the timeout."
        )


def disperse_starts(jump: Any, start: PyTree, count: int, rng: np.random.Generator) -> PyTree:
    """Leaves (..., count). Even chains are at `start`; odd ones are uniform in boxes of log-uniform width."""
    origin = np.concatenate([leaf.reshape(-1, 1) for leaf in jax.tree.leaves(start)])
    if is_lattice := isinstance(jump, LatticeJump):
        low, width = int(jump.low), int(jump.high) - int(jump.low) + 1
        smallest, largest = np.asarray(jump.radius, float), np.asarray(width / 2)
    else:
        smallest = np.reshape(jump.scale, (-1, 1))
        largest = np.maximum(DISPERSAL_DISTANCE, DISPERSAL_SCALES * smallest)
    exponents = np.minimum(rng.uniform(0, 2, count), 1)  # so half of the boxes have the full width
    half_widths = smallest * (largest / smallest) ** exponents * (np.arange(count) % 2)
    rows = origin + half_widths * rng.uniform(-1, 1, (len(origin), count))
    if is_lattice:
        rows = (np.rint(rows) - low) % width + low
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leaf.shape[:-1], count), leaf.dtype), start)
    return jax.tree.map(
        lambda new, old: new.astype(old.dtype), unstack_entries(rows, shapes, (count,)), start
    )


def compute_upper_bounds(times: np.ndarray, lag: int) -> np.ndarray:
    """The distance after t steps is at most the mean of J = max(0, ceil((time - t) / lag))."""
    count, length = len(times), max(MIN_CURVE_LENGTH, 2 * int(times.max()) + 2)
    rows = -(-length // lag)
    unmet = count - np.cumsum(np.bincount(times, minlength=rows * lag))  # pairs, after each step
    # J counts the steps t, t + lag, ... at which a pair is still unmet, and J(J + 1) / 2 sums that again.
    total = np.cumsum(unmet.reshape(rows, lag)[::-1], axis=0)
    squares = 2 * np.cumsum(total, axis=0) - total
    total, squares = (sums[::-1].ravel()[:length] for sums in (total, squares))
    # A score interval, with the variance in proportion to the mean: so it stays above 0 when J is always 0.
    margin = STANDARD_ERRORS**2 * np.maximum(squares / np.maximum(total, 1), 1)
    upper = (total + margin / 2 + np.sqrt(margin * (total + margin / 4))) / count
    return np.minimum.accumulate(np.minimum(upper, 1))
