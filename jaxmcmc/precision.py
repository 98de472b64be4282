"""Measure the rounding error of the log density at positions that the chains have visited."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics.diagnostic import INSUFFICIENT_PRECISION, USE_FLOAT64, Diagnostic
from jaxmcmc.jax_compat import iterate_equations
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.protocols import Snapshot, Transition
from jaxmcmc.supports import get_constraints
from jaxmcmc.target import Target
from jaxmcmc.trace_cache import TraceCache
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import (
    PyTree,
    concatenate_chains,
    count_entries,
    describe_one_chain,
    flatten_with_names,
    is_float,
    uses_float64,
)

POINT_COUNT = 32  # positions at which the error is measured
TRIAL_COUNT = 3  # random perturbations of each float32 input
MAX_BATCH_ELEMENTS = 2**22  # in the largest intermediate array: 32 MiB of float64
MAX_FLOAT32_LOGDENSITY = 2.0**17  # beyond it, neighbouring float32 values differ by over 0.01
MAX_NOISE = 0.03  # a standard deviation, in the log density
MAX_SHIFT = 0.1  # the same; it is about the posterior's shift, in its own standard deviations
MAX_GRADIENT_ERROR = 0.3  # an error in the gradient, times the posterior standard deviation

type Evaluate = Callable[[PyTree], tuple[np.ndarray, dict[str, Snapshot]]]  # as `Placement.evaluate`


class InsufficientPrecisionError(Exception):
    """An estimator must start again in float64. A run signals that by its status."""


def can_promote(dtype: str | None) -> bool:
    """Whether a run with this `dtype` option can restart in float64."""
    return dtype is None and not uses_float64()


def use_precision(dtype: str | None) -> Any:
    """A context manager that sets `jax_enable_x64`. `None` keeps the current setting."""
    return jax.enable_x64(dtype == "float64" if dtype else uses_float64())


def run_in_sufficient_precision[T](dtype: str | None, function: Callable[[], T]) -> T:
    with suppress(InsufficientPrecisionError), use_precision(dtype):
        return function()
    with use_precision("float64"):
        return function()


def is_too_large(logdensity: np.ndarray) -> bool:
    """Whether the median log density is too large in magnitude for float32."""
    return bool(MAX_FLOAT32_LOGDENSITY < np.median(np.abs(logdensity)) < np.inf)


@dataclass
class Precision:
    target: Target  # with the data as the user passed them
    position: PyTree
    kernel: Kernel
    transition: Transition
    float64_traces: TraceCache

    @np.errstate(all="ignore")
    def find_rounding(
        self, visited: PyTree, evaluate: Evaluate, checks_gradient: bool = False
    ) -> Diagnostic | None:
        """`visited` has leaves (..., point). Checking the gradient takes a long compilation."""
        rng, points = np.random.default_rng(0), _take_points(visited)
        if uses_float64():
            message = self._check_float64(points, evaluate, rng)
            return Diagnostic("float64_rounding", "error", message) if message else None
        message = self._check_float32(points, evaluate, rng)
        if not message and checks_gradient:
            message = self._check_gradient(points, evaluate)
        return Diagnostic(INSUFFICIENT_PRECISION, "error", message) if message else None

    @np.errstate(all="ignore")
    def find_rounded_inputs(self, visited: PyTree) -> Diagnostic | None:
        """An input that was already float32, which a restart cannot fix."""
        return self._check_rounded_inputs(_take_points(visited), np.random.default_rng(0))

    def is_finite_in_float64(self, starts: PyTree) -> bool:
        return bool(self._float64_trace and np.isfinite(self._evaluate_float64(_take_points(starts))).any())

    def get_float64_density(self) -> Traced | None:
        return self._float64_trace

    def _check_float32(self, points: PyTree, evaluate: Evaluate, rng: np.random.Generator) -> str | None:
        entry_count = count_entries(self.position)
        dispersed = _overdisperse(points, entry_count, rng)
        # Each point represents all the real numbers that round to it. One wait covers both evaluations.
        perturbed = jax.tree.map(lambda leaf: _perturb(leaf, rng, 0.5), points)
        batches = self._dispatch_float64(perturbed) if self._float64_trace else None
        rounded, rounded_dispersed = evaluate(concatenate_chains(points, dispersed))[0].reshape(2, -1)
        consequence = f"corrupts the acceptance ratio. {USE_FLOAT64}"
        if is_too_large(rounded):
            return f"The log density is about {np.median(rounded):.3g}, where float32 rounding {consequence}"
        if batches is None:
            return None
        exact = np.concatenate(batches, dtype=float)
        if (noise := _compute_finite_sd(exact - rounded)) > MAX_NOISE:
            return f"float32 rounding moves the log density by about {noise:.2g}, which {consequence}"
        non_finite = ~np.isfinite(rounded_dispersed)
        if not non_finite.any() or not (non_finite := non_finite & self._is_in_support(dispersed)).any():
            return None
        min_logdensity = np.median(rounded) - 10 - 3 * np.sqrt(entry_count)
        if (self._evaluate_float64(dispersed)[non_finite] > min_logdensity).any():
            return f"At some likely points the log density is not finite in float32 alone. {USE_FLOAT64}"
        return None

    def _is_in_support(self, points: PyTree) -> np.ndarray:
        pairs = zip(get_constraints(self.target.supports), jax.tree.leaves(points), strict=True)
        found = [check(np.moveaxis(leaf, -1, 0)) for check, leaf in pairs if check is not None]
        return np.all([np.reshape(inside, (POINT_COUNT, -1)).all(axis=1) for inside in found], axis=0)

    def _check_gradient(self, points: PyTree, evaluate: Evaluate) -> str | None:
        if not self._float64_trace or self.transition.replica_count > 1:
            return None
        with jax.enable_x64(True):
            target = self._promote_inputs()[0]
            promoted = jax.tree.map(
                lambda x: x.astype(np.int64) if x.dtype == np.int32 else _to_float64(x), points
            )

            def trace_transition() -> PyTree:
                try:  # the kernel chooses the integer types, as it would after a restart in float64
                    position = describe_one_chain(
                        self.kernel.convert_start(target, promoted, (POINT_COUNT,)), (POINT_COUNT,)
                    )
                    return self.kernel.build(target, position), position
                except TypeError, ValueError:  # a user's kernel may support 32-bit types only
                    return None

            if not (traced := self.float64_traces.get_or_trace("transition", target.data, trace_transition)):
                return None
            exact = _take_snapshots(
                traced[0], jax.tree.map(lambda x, like: x.astype(like.dtype), promoted, traced[1])
            )
        for name, rounded in evaluate(points)[1].items():
            reference = jax.device_get(exact[name])
            if reference.gradient is None:
                continue
            errors = (rounded.gradient - reference.gradient) * reference.position.std(axis=1, keepdims=True)
            if (
                not np.sum(errors[np.isfinite(reference.gradient)] ** 2)
                <= POINT_COUNT * MAX_GRADIENT_ERROR**2
            ):
                return f"float32 rounding corrupts the gradient of the log density. {USE_FLOAT64}"
        return None

    def _check_float64(self, points: PyTree, evaluate: Evaluate, rng: np.random.Generator) -> str | None:
        both = concatenate_chains(points, jax.tree.map(lambda leaf: _perturb(leaf, rng, 2), points))
        if (noise := _compute_finite_sd(np.subtract(*np.split(evaluate(both)[0], 2)))) > 4 * MAX_NOISE:
            return (
                f"Even float64 rounding moves the log density by about {noise:.2g}. Check that the target "
                "is a proper distribution, and rescale any parameter that is very large or very near a bound."
            )
        return None

    def _check_rounded_inputs(self, points: PyTree, rng: np.random.Generator) -> Diagnostic | None:
        """Perturb each float32 input by its rounding error, and measure the shift of the posterior."""
        if not self._has_float32_input or not self._float64_trace:
            return None
        data = flatten_with_names(self.target.data, "data")
        closed_over = self._float64_trace.captured[: len(self._float64_trace.captured) - len(data)]
        names = [f"an array of shape {np.shape(array)} that logdensity reads" for array in closed_over]
        names += [name if name.startswith("data") else f"data.{name}" for name in data]
        inputs = enumerate([*closed_over, *data.values()])
        errors = {
            index: _compute_rounding_errors(np.asarray(array))
            for index, array in inputs
            if _is_float32(array)
        }
        if not (errors := {index: gaps for index, gaps in errors.items() if gaps.any()}):
            return None
        exact, original = self._evaluate_float64(points), self._float64_trace.captured

        def measure_shift(indices: Iterable[int], trials: int) -> float:
            captured, trial_shifts = list(original), []
            for _ in range(trials):
                for index in indices:
                    perturbed = np.asarray(original[index]) + errors[index] * rng.normal(
                        size=errors[index].shape
                    )
                    captured[index] = perturbed.astype(original[index].dtype)
                trial_shifts.append(_compute_finite_sd(self._evaluate_float64(points, captured) - exact))
            return np.sqrt(np.mean(np.square(trial_shifts)) / 12)  # the variance of a rounding

        if measure_shift(errors, trials=1) < MAX_SHIFT / 1000:  # the usual case; each trial is expensive
            return None
        shifts = {names[index]: measure_shift([index], TRIAL_COUNT) for index in errors}
        if shifts[name := max(shifts, key=shifts.__getitem__)] <= MAX_SHIFT:
            return None
        message = (
            f"{name} was rounded to float32 before it reached jaxmcmc, and the lost digits matter to the "
            "posterior. Pass it in data as a NumPy float64 array that has never been through jax.numpy."
        )
        variable = name if name.startswith("data") else None
        return Diagnostic("rounded_input", "error", message, variable, shifts[name], MAX_SHIFT)

    @property
    def _has_float32_input(self) -> bool:
        return not uses_float64() or any(
            map(_is_float32, jax.tree.leaves((self.target.data, self.transition)))
        )

    @cached_property
    def _float64_trace(self) -> Traced | None:
        """The log density in float64, or None if it is written for float32 alone, as a callback may be."""

        def trace_density() -> Traced | None:
            try:
                traced = target.without_supports().trace(
                    position
                )  # a rounded point is not exactly on a simplex
            except Exception:  # the same function was traced in the run's own precision
                return None
            return None if _has_callback(traced.program.jaxpr) else traced

        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            target, position = self._promote_inputs()
            return self.float64_traces.get_or_trace("density", target.data, trace_density)

    def _promote_inputs(self) -> tuple[Target, PyTree]:
        position = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, np.float64) if is_float(x) else x, self.position
        )
        return replace(
            self.target, data=checks.cast_to_working_precision(self.target.data, "data"), traces={}
        ), position

    def _evaluate_float64(self, points: PyTree, captured: list[Any] | None = None) -> np.ndarray:
        return np.concatenate(self._dispatch_float64(points, captured), dtype=float)

    def _dispatch_float64(self, points: PyTree, captured: list[Any] | None = None) -> list[jax.Array]:
        """The log density at batches of `points`, without waiting for the device."""
        assert self._float64_trace is not None
        logdensity = replace(self._float64_trace, captured=captured or self._float64_trace.captured)
        batch_count = next(
            (n for n in (1, 4) if POINT_COUNT // n * logdensity.program.cost.width <= MAX_BATCH_ELEMENTS),
            POINT_COUNT,
        )
        with jax.enable_x64(True):
            return jax.copy_to_host_async(
                [
                    evaluate_traced(
                        logdensity, jax.tree.map(lambda leaf, c=columns: _to_float64(leaf[..., c]), points)
                    )
                    for columns in np.arange(POINT_COUNT).reshape(batch_count, -1)
                ]
            )


@BoundedJit
def evaluate_traced(traced: Traced, *args: PyTree) -> PyTree:
    return traced(*args)


@BoundedJit
def _take_snapshots(transition: Transition, points: PyTree) -> dict[str, Snapshot]:
    return transition.take_snapshots(transition.init(points), None)


def _has_callback(jaxpr: Any) -> bool:
    return any(equation.primitive.name.endswith("callback") for equation in iterate_equations(jaxpr))


def _take_points(visited: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.take(np.arange(POINT_COUNT), axis=-1, mode="wrap"), visited)


def _is_float32(array: Any) -> bool:
    return bool(array.dtype == np.float32)


def _to_float64(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(np.float64) if is_float(leaf) else leaf


def _compute_finite_sd(differences: np.ndarray) -> float:
    finite = differences[np.isfinite(differences)]
    return float(finite.std()) if finite.size else 0.0


def _perturb(leaf: np.ndarray, rng: np.random.Generator, ulps: float) -> np.ndarray:
    if not is_float(leaf):
        return leaf
    return leaf.astype(np.float64) + np.spacing(leaf) * rng.uniform(-ulps, ulps, leaf.shape)


def _overdisperse(points: PyTree, entry_count: int, rng: np.random.Generator) -> PyTree:
    """Points with a larger variance, which reach regions where rounding may have rejected every proposal."""
    first, second = rng.permutation(POINT_COUNT), rng.permutation(POINT_COUNT)
    scale = min(1, 2 / np.sqrt(entry_count))
    return jax.tree.map(
        lambda x: (x + scale * (x[..., first] - x[..., second])).astype(x.dtype) if is_float(x) else x, points
    )


def _compute_rounding_errors(array: np.ndarray) -> np.ndarray:
    """The gaps to the neighbouring values. Small multiples of 1/4, such as counts, are treated as exact."""
    inexact = np.isfinite(array) & ((array * 4 != np.round(array * 4)) | (np.abs(array) >= 2**20))
    return np.where(inexact, np.spacing(array), 0)
