"""A multimodal target on an integer grid, and its exact marginals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks
from jaxmcmc.kernels.lattice_walk import LatticeWalk
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.result import Result
from jaxmcmc.sampling import sample_model

LOW, HIGH, RADIUS = -200, 700, 20


def logdensity(position: jax.Array) -> jax.Array:
    """Return -(sum of u[i]^2 u[i+1]^2 + sum of (u[i]^2 - 8 u[i])) / 2.

    Args:
        position: An integer vector, equal to 100 u.
    """
    u = jnp.asarray(position) / 100
    return -(jnp.sum((u[:-1] * u[1:]) ** 2) + jnp.sum(u * (u - 8))) / 2


def sample(dimensions: int = 2, *, init: Any = None, **options: Any) -> Result:
    """Sample with `LatticeWalk(20, -200, 700)` from the lowest corner, unless `kernel` or `init` is given.

    Args:
        dimensions: The length of the position vector.
        init: An integer vector, `PerChain` of (chain, dimension), or a `Result`.
        **options: Those of `jm.sample`.
    """
    dimensions = checks.require_count("dimensions", dimensions)
    if init is None:
        init = np.full(dimensions, LOW)
    if isinstance(init, Result):
        init = PerChain(init.last_positions)
    per_chain = isinstance(init, PerChain)
    starts = np.asarray(init.tree if per_chain else init)
    if starts.shape[per_chain:] != (dimensions,):
        raise ValueError(
            f"init must have shape ({dimensions},) for each chain, but has {starts.shape[per_chain:]}. "
            "Set dimensions to match."
        )
    if options.get("kernel") is None:
        options["kernel"] = LatticeWalk(RADIUS, LOW, HIGH)
    return sample_model(
        logdensity, PerChain(starts) if per_chain else starts, None, Options(**options), ModelInfo()
    )


class Marginals(NamedTuple):
    values: np.ndarray  # (value,): -200 to 700
    probabilities: np.ndarray  # (dimension, value)
    log_normalizer: float

    @property
    def mean(self) -> np.ndarray:
        return self.probabilities @ self.values

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.probabilities @ self.values**2 - self.mean**2)


def exact_marginals(dimensions: int = 2) -> Marginals:
    """Return each coordinate's exact distribution, computed by a transfer matrix in float64.

    Args:
        dimensions: The length of the position vector.
    """
    values = np.arange(LOW, HIGH + 1)
    u = values / 100
    site, bond = np.exp(-u * (u - 8) / 2), np.exp(-(np.outer(u, u) ** 2) / 2)
    # messages[i] sums out the i coordinates to one side; the density is symmetric under reversal.
    messages, log_scale = [np.ones(len(values))], 0.0
    for _ in range(checks.require_count("dimensions", dimensions) - 1):
        message = bond @ (site * messages[-1])
        messages.append(message / message.sum())
        log_scale += np.log(message.sum())
    weights = site * np.array(messages) * np.array(messages[::-1])
    log_normalizer = float(log_scale + np.log(weights[-1].sum()))
    return Marginals(values, weights / weights.sum(axis=1, keepdims=True), log_normalizer)
