"""The density of the spins, and a Gibbs sweep over them, one independent set of sites at a time."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc import keys
from jaxmcmc.models.ising.graph import Stages
from jaxmcmc.random import inverse_cdf

MAX_UNROLLED_NEIGHBOURS = 16


class Model(NamedTuple):
    """The weights and the field include the inverse temperature."""

    edges: Any  # (edge, 2)
    weights: Any  # (edge,)
    field: Any  # (site,) for Ising, (site, value) for Potts
    plans: list[Stages]


def logdensity(spins: jax.Array, model: Model) -> jax.Array:
    first, second = _gather_spins(spins, model.edges[:, 0]), _gather_spins(spins, model.edges[:, 1])
    if model.field.ndim == 1:
        return jnp.sum(model.weights * (first * second)) + jnp.sum(model.field * spins)
    one_hot = spins[:, None] == jnp.arange(model.field.shape[1])
    return jnp.sum(model.weights * (first == second)) + jnp.sum(model.field * one_hot)


def sweep(key: jax.Array, spins: jax.Array, model: Model) -> jax.Array:
    def update_stage(spins: jax.Array, inputs: tuple[jax.Array, Stages]) -> tuple[jax.Array, None]:
        key, stage = inputs
        uniform = keys.uniform(key, stage.sites.shape, float)
        if stage.field.ndim == 1:
            local_field = _compute_local_field(
                stage, lambda weights, sites: weights * _gather_spins(spins, sites)
            )
            new = jnp.where(uniform * (1 + jnp.exp(-2 * local_field)) < 1, 1, -1)
        else:
            values = jnp.arange(stage.field.shape[1])
            logits = _compute_local_field(
                stage,
                lambda weights, sites: (
                    weights[..., None] * (_gather_spins(spins, sites)[..., None] == values)
                ),
            )
            new = inverse_cdf(uniform, jnp.exp(logits - logits.max(axis=1, keepdims=True)))
        new = new.astype(spins.dtype)
        return spins.at[stage.sites].set(new, mode="drop", wrap_negative_indices=False), None

    for plan_index, stages in enumerate(model.plans):
        stage_keys = jax.random.split(jax.random.fold_in(key, plan_index), len(stages.sites))
        spins, _ = lax.scan(update_stage, spins, (stage_keys, stages))
    return spins


def _compute_local_field(stage: Stages, term: Any) -> jax.Array:
    if len(stage.weights) > MAX_UNROLLED_NEIGHBOURS:
        return stage.field + term(stage.weights, stage.neighbours).sum(axis=0)
    return reduce(jnp.add, map(term, stage.weights, stage.neighbours, strict=True), stage.field)


def _gather_spins(spins: jax.Array, sites: jax.Array) -> jax.Array:
    return spins.at[sites].get(mode="promise_in_bounds", wrap_negative_indices=False)
