"""Choose the function of minimum mean from a library, with a simultaneous error bound for all estimates."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.diagnostics.diagnostic import SamplingWarning
from jaxmcmc.estimators.averaging import sum_weighted
from jaxmcmc.estimators.mixing_time import mixing_time
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.precision import use_precision
from jaxmcmc.resources import require_memory
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.job import Job
from jaxmcmc.sampling import sample_model
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced, trace
from jaxmcmc.trees import PyTree, count_bytes, count_entries, describe_one_draw

# The samples that each rule needs, in units of (bound / epsilon)^2, for so many functions and this delta.
RULES: dict[str, Callable[[int, float], float]] = {
    "hoeffding": lambda size, delta: 8 * math.log(2 * size / delta),
    "chebyshev": lambda size, delta: 16 * size / delta,
}
MAX_GROUP_CHAINS, MAX_GROUP_ELEMENTS = 2**17, 2**24  # of the chains that run together
MAX_WORK = 2**45  # for each core: about an hour
BOUND_TOLERANCE = 1e-6  # relative; a few float32 rounding errors


@dataclass(eq=False)
class Selection:
    """With probability `1 - delta`, every estimate, now or from `score`, is within `epsilon` of its mean."""

    estimates: np.ndarray
    samples: PyTree = field(repr=False)  # each chain's last state, with NumPy leaves (sample, ...)
    num_samples: int
    num_steps: int
    bound: float
    epsilon: float
    delta: float
    library_size: int
    seed: Any
    dtype: str
    _scored: Counter[float] = field(default_factory=Counter, repr=False)

    @property
    def best(self) -> int:
        """Its mean is within `2 * epsilon` of the minimum."""
        return int(self.estimates.argmin())

    @property
    def runner_up(self) -> int | None:
        return int(np.argsort(self.estimates, kind="stable")[1]) if len(self.estimates) > 1 else None

    @property
    def is_clear(self) -> bool:
        """Whether `best` leads by more than both errors, so that it has the minimum mean."""
        second = self.runner_up
        return second is None or bool(self.estimates[second] - self.estimates[self.best] > 2 * self.epsilon)

    def score(self, library: Callable[[PyTree], Any]) -> np.ndarray:
        """The estimates of further functions, on the same samples.

        Args:
            library: As for `select_minimum`. Choose it without looking at the samples.
        """
        with use_precision(self.dtype):
            traced = _trace_library(library, describe_one_draw(self.samples))
            self._require_within_library_size(traced.returns.size)
            estimates = _sum_bounded(traced, self.samples, self.bound) / self.num_samples
        # A function that is scored again does not count against library_size.
        scored = Counter(self._scored | Counter(estimates.tolist()))
        self._require_within_library_size(scored.total())
        self._scored = scored
        return estimates

    def __repr__(self) -> str:
        lead = "clear of" if self.is_clear else "too close to tell from"
        comparison = (
            "" if (second := self.runner_up) is None else f", {lead} {second} at {self.estimates[second]:.4g}"
        )
        return (
            f"Selection: function {self.best} is least at {self.estimates[self.best]:.4g}{comparison}. All "
            f"are within {self.epsilon:g} with probability {1 - self.delta:g}, by {self.num_samples:,} "
            f"chains of {self.num_steps:,} steps."
        )

    def _require_within_library_size(self, count: int) -> None:
        if count > self.library_size:
            raise ValueError(
                f"The samples were planned for library_size={self.library_size:,} functions in all, but this "
                f"makes {count:,}. Select again with a larger library_size."
            )


def select_minimum(
    library: Callable[[PyTree], Any],
    logdensity: Callable[..., Any],
    init: PyTree,
    *,
    kernel: Kernel,
    bound: float,
    epsilon: float,
    delta: float,
    rule: str = "hoeffding",
    num_steps: int | None = None,
    library_size: int | None = None,
    data: PyTree = None,
    constraints: Any = None,
    dtype: Any = None,
    seed: Any = None,
) -> Selection:
    """Average each of the values of `library(position)`, which lie within ±`bound`, over independent chains.

    Args:
        library: `f(position)`, which returns a flat array with one value for each function.
        logdensity: `f(position)`, or `f(position, data)`, for one chain.
        init: The position at which every chain starts.
        kernel: One that `mixing_time` accepts, or any kernel if `num_steps` is given.
        bound: The largest absolute value of any function.
        epsilon: The error allowed in each estimate.
        delta: The probability allowed that any error exceeds `epsilon`.
        rule: The inequality that sets the number of chains: `"hoeffding"` or `"chebyshev"`.
        num_steps: Of each chain. `None` uses `mixing_time` with a tolerance of `epsilon / (4 * bound)`.
        library_size: The number of functions to plan for, including those for `Selection.score`.
        data: A pytree of arrays.
        constraints: As for `sample`.
        dtype: `"float32"`, `"float64"`, or `None` for float32 unless its precision is insufficient.
        seed: An integer or a JAX key. `None` takes a fresh one.
    """
    bound = checks.require_number("bound", bound, above=0)
    epsilon = checks.require_number("epsilon", epsilon, above=0, below=2 * bound)
    delta = checks.require_number("delta", delta, above=0, below=1)
    if not isinstance(rule, str) or rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(map(repr, RULES))}, but got {rule!r}.")
    if isinstance(init, PerChain):
        raise TypeError(
            "init must be one position, since the rule sets the number of chains, but is PerChain."
        )
    num_steps = None if num_steps is None else checks.require_count("num_steps", num_steps)
    options = Options(
        kernel, dtype=dtype, seed=Devices.find_available().resolve_seed(seed), constraints=constraints
    )
    with use_precision(options.dtype):
        job = Job.trace(
            Target(logdensity, checks.convert_to_arrays(data, "data")), init, options, ModelInfo()
        )
        traced = _trace_library(library, job.position)
    size = traced.returns.size
    library_size = size if library_size is None else checks.require_count("library_size", library_size, size)
    needed = RULES[rule](library_size, delta) * (bound / epsilon) * (bound / epsilon)
    _require_feasible(job, traced, needed, num_steps or 1)
    if num_steps is None:
        given = {"data": data, "constraints": constraints, "dtype": dtype, "seed": options.seed}
        num_steps = max(
            1, mixing_time(logdensity, init, kernel=kernel, tolerance=epsilon / (4 * bound), **given).steps
        )
        _require_feasible(job, traced, needed, num_steps)

    count = math.ceil(needed)
    samples, total, precision = _run_chains(job, library, bound, count, num_steps, init)
    guarantee = bound, epsilon, delta, library_size
    selection = Selection(total / count, samples, count, num_steps, *guarantee, options.seed, precision)
    selection._scored.update(selection.estimates.tolist())
    return selection


def _run_chains(
    job: Job, library: Callable[[PyTree], Any], bound: float, count: int, num_steps: int, init: PyTree
) -> tuple[PyTree, np.ndarray, str]:
    """The last states, the library's sums over them, and the precision that the first group chose."""
    groups = -(-count // int(np.clip(MAX_GROUP_ELEMENTS // count_entries(job.position), 1, MAX_GROUP_CHAINS)))
    size, samples = -(-count // groups), None
    options = replace(
        job.options, num_chains=size, num_warmup=num_steps - 1, num_draws=1, target_ess=None, progress=False
    )
    for start, key_data in zip(
        range(0, count, size), keys.derive_key_data(options.seed, groups), strict=False
    ):
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):  # one draw cannot be judged
            result = sample_model(
                job.target.function, init, job.original_data, replace(options, seed=~key_data), ModelInfo()
            )
        last = jax.tree.map(lambda leaf, left=count - start: leaf[:left, 0], result.draws)
        if samples is None:
            samples = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), last)
            options = replace(options, dtype=result.dtype)
            with use_precision(result.dtype):
                traced = _trace_library(library, describe_one_draw(last))
                if groups > 1:  # so that a value beyond the bound is found before the long work
                    _sum_bounded(traced, last, bound)
        for destination, new in zip(jax.tree.leaves(samples), jax.tree.leaves(last), strict=True):
            destination[start : start + size] = new
    with use_precision(options.dtype):
        return samples, _sum_bounded(traced, samples, bound), options.dtype


def _trace_library(library: Callable[[PyTree], Any], position: PyTree) -> Traced:
    checks.require_function(
        "library", library, "f(position), which returns a value for each of its functions"
    )
    checks.require_arguments("library", library, "position")
    traced = trace(lambda position: jnp.atleast_1d(jnp.asarray(library(position))), position)
    if len(traced.returns.shape) != 1 or not traced.returns.size:
        raise ValueError(
            f"library must return a flat array of values, but returned shape {traced.returns.shape}."
        )
    return traced


def _sum_bounded(library: Traced, samples: PyTree, bound: float) -> np.ndarray:
    total, max_abs = sum_weighted(library, samples)
    if max_abs[worst := int(max_abs.argmax())] > bound * (1 + BOUND_TOLERANCE):
        value = (
            f"reached {max_abs[worst]:.6g} in size" if np.isfinite(max_abs[worst]) else "was NaN or infinite"
        )
        raise ValueError(
            f"library must stay within ±bound ({bound:g}), but function {worst} {value}, so the guarantee "
            "would not hold. Raise bound, or clip the function."
        )
    return total


def _require_feasible(job: Job, library: Traced, count: float, num_steps: int) -> None:
    hardware = Devices.find_available().describe_hardware()
    advice = 'Raise epsilon or delta, or use rule="hoeffding".'
    max_work = MAX_WORK * hardware.worker_count * (1 if hardware.on_cpu else 256)
    if count * (num_steps * job.step_work + library.program.cost.work) > max_work:
        steps = f" of {num_steps:,} steps" if num_steps > 1 else ""
        raise ValueError(
            f"bound, epsilon and delta require {np.ceil(count):,.0f} chains{steps}, too many to finish in an "
            f"hour. {advice}"
        )
    require_memory(int(count) * count_bytes(job.position), f"The {np.ceil(count):,.0f} samples", advice)
