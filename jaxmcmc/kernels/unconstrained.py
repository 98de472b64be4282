"""Run an adaptive transition on a vector of unconstrained coordinates, and show the user's position."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxmcmc import supports
from jaxmcmc.kernels.metropolis import sanitize_logdensity
from jaxmcmc.protocols import Adaptation, KernelState, Snapshot, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced, trace_cached
from jaxmcmc.trees import PyTree, Shape


@jax.tree_util.register_static
@dataclass(frozen=True)
class HostOnly:
    """A value that no compiled code reads. All instances are equal, so it never causes a recompilation."""

    value: Any = field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unconstrained(Transition):
    """The state's `extra` is the state of `inner`."""

    inner: Transition
    constrain: Traced
    unconstrain: Traced
    arrangement: supports.Arrangement
    host_adaptation: HostOnly
    names: tuple[str, ...] = field(metadata={"static": True})  # of the leaves
    uses_gradient: bool = field(metadata={"static": True})

    @property
    def size(self) -> int:
        return sum(self.arrangement.sizes)

    @property
    def adaptation(self) -> Adaptation:
        return self.host_adaptation.value

    @property
    def info_template(self) -> StepInfo:
        return self.inner.info_template

    @property
    def adaptive_parts(self) -> dict[str, Any]:
        return {"": self}

    def get_variable_name(self, coordinate: int) -> str:
        """The name of the leaf that an unconstrained coordinate belongs to."""
        return self.names[np.searchsorted(np.cumsum(self.arrangement.sizes), coordinate, side="right")]

    def displace(self, position: PyTree, offsets: jax.Array) -> PyTree:
        return self.constrain(self.unconstrain(position) + offsets)[0]

    def init(self, position: PyTree) -> KernelState:
        return self._wrap_state(self.inner.init(self.unconstrain(position)))._replace(position=position)

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        return self.inner.draw_noise(key, steps, chains)

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        inner, info = self.inner.move(noise, state.extra, params)
        return self._wrap_state(inner), info

    def take_snapshots(self, state: KernelState, params: dict | None) -> dict[str, Snapshot]:
        return {"": Snapshot(state.extra.logdensity, state.extra.position, state.extra.gradient)}

    def _wrap_state(self, inner: KernelState) -> KernelState:
        position, log_jacobian = self.constrain(inner.position)
        return KernelState(position, sanitize_logdensity(inner.logdensity - log_jacobian), extra=inner)


def describe_unconstrained(target: Target, position: PyTree) -> tuple[supports.Arrangement, list[Any], Any]:
    """The unconstrained vector's arrangement, each leaf's constraint, and the vector's shape and dtype."""
    arrangement = supports.arrange(target.supports, position)
    vector = jax.ShapeDtypeStruct((sum(arrangement.sizes),), jax.dtypes.canonicalize_dtype(float))
    if not vector.size:
        raise ValueError("constraints leave nothing to sample: every entry of init has one possible value.")
    return arrangement, supports.get_constraints(target.supports), vector


def wrap_unconstrained(
    inner: Transition, target: Target, position: PyTree, adaptation: Adaptation, uses_gradient: bool
) -> Unconstrained:
    arrangement, constraints, vector = describe_unconstrained(target, position)
    return Unconstrained(
        inner,
        trace_cached(supports.constrain, vector, data=(arrangement, constraints)),
        trace_cached(supports.unconstrain, position, data=(constraints,)),
        arrangement,
        HostOnly(adaptation),
        tuple(support.name for support in jax.tree.leaves(target.supports)),
        uses_gradient,
    )


def trace_unconstrained_density(
    target: Target, position: PyTree, *, with_gradient: bool
) -> tuple[Traced, int]:
    """The log density of the unconstrained vector, with its log Jacobian; and the vector's size."""
    arrangement, constraints, vector = describe_unconstrained(target, position)
    function = _compute_with_gradient if with_gradient else _compute_logdensity
    density = target.without_supports().trace(position)
    return trace_cached(function, vector, data=(arrangement, constraints), calls=density), vector.size


def _compute_logdensity(
    vector: jax.Array, arrangement: Any, constraints: Any, logdensity: Traced
) -> jax.Array:
    position, log_jacobian = supports.constrain(vector, arrangement, constraints)
    return logdensity(position).astype(vector.dtype) + log_jacobian


def _compute_with_gradient(vector: jax.Array, *rest: Any) -> tuple[jax.Array, jax.Array]:
    try:
        return jax.value_and_grad(lambda vector: _compute_logdensity(vector, *rest))(vector)
    except (ValueError, NotImplementedError) as error:
        raise TypeError(
            "HMC needs the gradient of logdensity, but JAX cannot take it: "
            f"{str(error).splitlines()[0]} Pass kernel=jm.RandomWalk(), which needs none."
        ) from error
