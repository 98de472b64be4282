"""The likelihood of the observations given the matrices, by the forward algorithm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.models.hmm.inputs import Tokens
from jaxmcmc.models.hmm.states import SCALE, Factors, filter_forward
from jaxmcmc.program_cache import BoundedJit


def compute_log_likelihood(matrices: dict[str, Any], tokens: Tokens) -> float:
    """Return log p(observations | matrices), summed in float64."""
    return float(np.log(np.asarray(_compute_token_likelihoods(matrices, tokens), float) / SCALE**2).sum())


@BoundedJit
def _compute_token_likelihoods(matrices: dict[str, jax.Array], tokens: Tokens) -> jax.Array:
    """Return each token's probability given the earlier ones, multiplied by `SCALE**2`."""
    factors = Factors.from_matrices(matrices)
    previous = jnp.roll(filter_forward(factors, tokens), 1, axis=0)
    predicted = jnp.matmul(
        previous, factors.given_previous[:-1], precision="highest"
    )  # TF32 has only three digits
    predicted = jnp.where(tokens.is_first[:, None], factors.given_previous[-1], predicted)
    return jnp.sum(predicted * factors.given_symbol[tokens.symbols], axis=1)
