"""A user's distribution with NumPyro's `sample(key, sample_shape)` and `log_prob(x)`, for one point."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.trees import PyTree


@dataclass(frozen=True, eq=False)
class Proposal:
    distribution: Any
    name: str = "proposal"

    def __post_init__(self) -> None:
        if isinstance(self.distribution, type) or not all(
            callable(getattr(self.distribution, method, None)) for method in ("sample", "log_prob")
        ):
            raise TypeError(
                f"{self.name} must have sample(key, sample_shape) and log_prob(x), as "
                f"numpyro.distributions.Normal(0, 1) does, but got {self.distribution!r:.60}."
            )

    def draw(self, key: jax.Array) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], self.distribution.sample(key, (1,)))

    def logdensity(self, position: PyTree) -> jax.Array:
        """A batch of distributions counts as their product."""
        return jnp.sum(self.distribution.log_prob(jax.tree.map(lambda leaf: leaf[None], position)))
