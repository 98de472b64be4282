"""How a bridge samples discrete variables and angles, and the position that results.

The model's point has one entry for each latent variable, in unconstrained space. The sampler's position omits
the variables that are summed out, and holds each angle as a point in the plane.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.bridges import common
from jaxmcmc.bridges.summation import MarkovSummation, Summation
from jaxmcmc.dependence import MAX_ROW_DEPENDENCES
from jaxmcmc.factorization import Factorization
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.enumeration import Enumerate, IntegerWindows
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.kernels.hmc import HMC
from jaxmcmc.kernels.random_walk import RandomWalk
from jaxmcmc.kernels.tempered import Tempered
from jaxmcmc.kernels.tuned import TunedKernel
from jaxmcmc.partial_evaluation import evaluate_known
from jaxmcmc.population import PerChain
from jaxmcmc.random import gamma
from jaxmcmc.result import Result
from jaxmcmc.tracing import trace
from jaxmcmc.trees import flatten_with_names

type Bounds = dict[
    str, tuple[np.ndarray, np.ndarray]
]  # of each element, infinite where they are not constant

# Joint values of one component. Each gradient evaluates them all, where a Gibbs sweep does so once.
MAX_SUMMED_VALUES, MAX_MARKED_VALUES = 32, 1024
MAX_ENUMERATED_VALUES = 256  # beyond it, the 32 evaluations of `IntegerWindows` are several times cheaper
MAX_SUMMATION_TRIALS = 8  # variables that are tried one by one; each trial traces the model
# Two independent standard normal coordinates. Their bits are the key with which summed variables are drawn,
# so a draw stays a function of the position, whatever is stored and wherever a run resumes.
NOISE_NAME = "_summation_noise"
RADIUS_DEGREES = (
    24  # an angle's radius has a scaled chi distribution, near 1 with a standard deviation of 0.14
)


@dataclass(frozen=True, eq=False)
class Latents:
    """The methods take the data last, if the model's functions take any."""

    point_logdensity: Callable[..., jax.Array]
    angles: Collection[str]
    kernel: Kernel
    bounds: Bounds
    summation: Summation | None = None

    @property
    def summed_names(self) -> Collection[str]:
        return self.summation.lower.keys() if self.summation else ()

    def compute_logdensity(self, position: dict, *data: Any) -> jax.Array:
        """The auxiliary coordinates have normalised densities, so the model's evidence is unchanged."""
        function = self.summation.compute_marginal if self.summation else self.point_logdensity
        total = function(self._project_angles(position), *data)
        for name in self.angles:
            square = jnp.sum(position[name] ** 2, axis=-1)
            total += jnp.sum(
                jax.scipy.stats.gamma.logpdf(square, RADIUS_DEGREES / 2, scale=2 / RADIUS_DEGREES) + np.log(2)
            )
        return total + jax.scipy.stats.norm.logpdf(position[NOISE_NAME]).sum() if self.summation else total

    def complete_point(self, position: dict, *data: Any) -> dict:
        point = self._project_angles(position)
        if not self.summation:
            return point
        key = keys.wrap(jax.lax.bitcast_convert_type(position[NOISE_NAME].astype(np.float32), np.uint32))
        return point | self.summation.draw_values(key, point, *data)

    def compose_view(self, compute_values: Callable[..., dict]) -> Callable[..., dict]:
        """A function of the position, from one of the model's point."""
        return lambda position, *data: compute_values(self.complete_point(position, *data), *data)

    def list_monitored(self, names: list[str]) -> list[str]:
        """Summed variables mix as the others do, so they are checked only if there are no others."""
        return [name for name in names if name not in self.summed_names] or names

    def draw_position(self, key: jax.Array, point: dict) -> dict:
        """A position with the model's `point`, and new auxiliary coordinates."""
        position = self._embed_point(point, jnp, ())
        noise_key, *radius_keys = jax.random.split(key, 1 + len(self.angles))
        for name, radius_key in zip(self.angles, radius_keys, strict=True):
            square = gamma(radius_key, RADIUS_DEGREES / 2, point[name].shape) * 2 / RADIUS_DEGREES
            position[name] *= jnp.sqrt(square)[..., None]
        return position | {NOISE_NAME: jax.random.normal(noise_key, (2,))} if self.summation else position

    def convert_init(self, init: dict | PerChain | Result, start: dict) -> dict | PerChain | Result:
        """The sampler's `init`, from a point like `start`, a `PerChain` of them, or a result."""
        if isinstance(init, dict):
            return self._embed_point(self._clip_discrete(init), np, ())
        if isinstance(init, PerChain):
            chains = np.shape(next(iter(init.tree.values())))[:1]
            return PerChain(self._embed_point(self._clip_discrete(init.tree), np, chains))
        if init.last_positions is not None:
            _require_same_shapes(init.last_positions, self._embed_point(start, np, ()))
        return init

    def _clip_discrete(self, point: dict) -> dict:
        return point | {
            name: np.clip(point[name], *bounds).astype(int) for name, bounds in self.bounds.items()
        }

    def _embed_point(self, point: dict, namespace: Any, chains: tuple[int, ...]) -> dict:
        position = {name: value for name, value in point.items() if name not in self.summed_names}
        for name in self.angles:
            position[name] = namespace.stack([namespace.cos(point[name]), namespace.sin(point[name])], -1)
        return position | {NOISE_NAME: np.zeros((*chains, 2))} if self.summation else position

    def _project_angles(self, position: dict) -> dict:
        point = {name: value for name, value in position.items() if name != NOISE_NAME}
        return point | {name: jnp.arctan2(point[name][..., 1], point[name][..., 0]) for name in self.angles}


def plan_latents(
    logdensity: Callable[..., jax.Array],
    start: dict,
    data: dict | None,
    kernel: Kernel,
    angles: Collection[str],
    compute_bounds: Callable[..., dict] | None,
    marked: Collection[str] = (),
) -> Latents:
    """Extend a kernel for real numbers to the discrete variables. Any other kernel must sample them itself.

    `compute_bounds(point, data)` gives each discrete variable's (lower, upper). It is None without any.
    """
    inner = (kernel.kernel or HMC()) if isinstance(kernel, Tempered) else kernel
    was_summed = isinstance(kernel, TunedKernel) and NOISE_NAME in kernel.position
    if compute_bounds is None or not (was_summed or isinstance(inner, HMC | RandomWalk)):
        return Latents(logdensity, angles, kernel, {})
    data = checks.cast_to_working_precision(data, "data")
    bounds = _find_constant_bounds(compute_bounds, start, data)
    # A reference distribution has no term for the auxiliary coordinates.
    may_sum = not (isinstance(kernel, Tempered) and kernel.reference is not None)
    summation = _choose_summation(logdensity, start, data, bounds, marked) if may_sum else None
    latents = Latents(logdensity, angles, kernel, bounds, summation)
    if was_summed or not (sampled := [name for name in bounds if name not in latents.summed_names]):
        return latents
    # The discrete blocks come first, so that the start is in the support when HMC first moves.
    blocks: dict[Any, Kernel] = {name: _choose_kernel(*bounds[name]) for name in sampled}
    if continuous := tuple(
        sorted((start.keys() | {NOISE_NAME} if summation else start.keys()) - bounds.keys())
    ):
        blocks[continuous] = inner
    sweep = Gibbs(blocks)
    return replace(latents, kernel=replace(kernel, kernel=sweep) if isinstance(kernel, Tempered) else sweep)


def freeze_coupling_inputs(
    build_logdensity: Callable[[dict | None], Callable[..., jax.Array]],
    start: dict,
    names: Collection[str],
    data: dict | None,
) -> dict | None:
    """`data` without the inputs whose values prove elements independent, such as `group` in `z[group]`."""
    names = [name for name in names if np.size(start[name]) > MAX_ROW_DEPENDENCES]

    def count_coupled(data: dict | None) -> int:
        logdensity = build_logdensity(data)
        return sum(_inspect_traced(partial(_is_coupled, logdensity, name), start, data) for name in names)

    def require_independence(data: dict) -> None:
        if count_coupled(data or None) > baseline:
            raise ValueError(f"replacing {list(data)} would couple the elements of {names}.")

    if not (names and data and (count := count_coupled(data))) or count == (baseline := count_coupled(None)):
        return data
    return common.select_replaceable(data, require_independence)


def _is_coupled(logdensity: Callable[..., jax.Array], name: str, point: dict, *data: Any) -> bool:
    return Factorization(
        lambda flat: logdensity(point | {name: flat.reshape(point[name].shape)}, *data), point[name].ravel()
    ).is_fully_coupled


def _require_same_shapes(positions: Any, position: dict) -> None:
    given = {name: leaf.shape[1:] for name, leaf in flatten_with_names(positions).items()}
    expected = {name: np.shape(leaf) for name, leaf in position.items()}
    for name in [*sorted((given.keys() | expected.keys()) - {NOISE_NAME}), NOISE_NAME]:
        if given.get(name) != expected.get(name):
            raise ValueError(
                "init must be a result of the same model and kernel, but the unconstrained shape of "
                f"{name!r} is {given.get(name, 'absent')} in the result and "
                f"{expected.get(name, 'absent')} in this run."
            )


def _inspect_traced[T](function: Callable[..., T], point: dict, data: dict | None) -> T:
    """The Python value of `function(point, data)`, when its arguments are tracers."""
    values: list[T] = []
    trace(lambda *args: values.append(function(*args)), point, data=data)
    return values[-1]


def _find_constant_bounds(compute_bounds: Callable[..., dict], start: dict, data: dict | None) -> Bounds:
    """A bound that depends on another latent variable, or on replaceable data, is left to the density."""
    traced = trace(lambda *args: jax.tree.map(jnp.asarray, compute_bounds(*args)), start, data=data)
    jaxpr = traced.program.jaxpr
    values = iter(
        evaluate_known(jaxpr, [*traced.captured[: len(jaxpr.constvars)], *[None] * len(jaxpr.invars)])
    )

    def broadcast_bound(name: str, value: Any, default: float) -> np.ndarray:
        return np.broadcast_to(default if value is None else value.astype(float), np.shape(start[name]))

    return {
        name: (
            np.ceil(broadcast_bound(name, next(values), -np.inf)),
            np.floor(broadcast_bound(name, next(values), np.inf)),
        )
        for name in sorted(traced.returns)
    }


def _choose_summation(
    logdensity: Callable[..., jax.Array],
    start: dict,
    data: dict | None,
    bounds: Bounds,
    marked: Collection[str],
) -> Summation | None:
    """Sum out all candidates if their components stay small. If not, add marked and large ones first."""

    def get_limit(names: list[str]) -> int:
        return MAX_MARKED_VALUES if set(names) <= set(marked) else MAX_SUMMED_VALUES

    def try_summation(names: list[str]) -> Summation | None:
        lower, upper = ({name: bounds[name][side] for name in names} for side in (0, 1))
        for method in Summation, MarkovSummation:
            summation = method(logdensity, lower, upper)
            if _inspect_traced(summation.compute_log_size, start, data) < np.log(get_limit(names) + 0.5):
                return summation
        return None

    candidates = [
        name
        for name, (lower, upper) in bounds.items()
        if lower.size
        and (upper - lower < get_limit([name])).all()
        and (upper >= lower).all()
        and np.abs(upper).max() < 2**31
    ]
    if not candidates or (chosen := try_summation(candidates)) or len(candidates) == 1:
        return chosen if candidates else None
    candidates.sort(key=lambda name: (name not in marked, -np.size(start[name])))
    for name in candidates[:MAX_SUMMATION_TRIALS]:
        chosen = try_summation([*(chosen.lower if chosen else ()), name]) or chosen
    return chosen


def _choose_kernel(lower: np.ndarray, upper: np.ndarray) -> Kernel:
    low, high = float(lower.min()), float(upper.max())
    if 0 <= high - low < MAX_ENUMERATED_VALUES:
        return Enumerate(range(int(low), int(high) + 1))
    return IntegerWindows(low, high)


def raise_unsupported(name: str, support: Any) -> NoReturn:
    raise ValueError(
        f"The discrete latent {name!r} has the support {support}, whose elements cannot be updated one at a "
        "time. Write it as independent categorical or Poisson variables, or pass "
        f'options={{"kernel": jm.Gibbs({{{name!r}: jm.Metropolis(propose), ...}})}}.'
    )
