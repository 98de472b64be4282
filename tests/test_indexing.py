"""An index that is out of bounds is an error, unless the model asks for clipping or discards the value."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmcmc as jm
from tests.support import slow_except, standard_normal

GROUPS = np.arange(1, 9)
sum_valid_segments = partial(jax.ops.segment_sum, num_segments=8, mode="drop")

INVALID = {
    "gather": lambda x, i: x[i],
    "static": lambda x, i: x[8],
    "closed_over": lambda x, i: x[GROUPS],
    "nested": lambda x, i: x[i[i - 1]],
    "from_floats": lambda x, i: x[(i / 1.0).astype(int)],
    "second_axis": lambda x, i: jnp.outer(x[:3], x)[i % 3, i],
    "zero_coefficient_at_init": lambda x, i: x[0] * x[i],
    "take": lambda x, i: jnp.take(x, i),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, i, axis=0),
    "scatter": lambda x, i: jnp.zeros(8).at[i].add(x),
    "segment_sum": lambda x, i: jax.ops.segment_sum(x, i, num_segments=8),
    "dynamic_update": lambda x, i: lax.dynamic_update_index_in_dim(x, 1.0, i[-1], 0),
    "jit": lambda x, i: jax.jit(lambda i: x[i])(i),
    "checkpoint": lambda x, i: jax.checkpoint(lambda x, i: x[i])(x, i),
    "vmap": lambda x, i: jax.vmap(lambda j: x[j])(i),
    "scan": lambda x, i: lax.scan(lambda total, j: (total + x[j], None), 0.0, i)[0],
    "fori_loop": lambda x, i: lax.fori_loop(0, 8, lambda t, total: total + x[i[t]], 0.0),
    "cond": lambda x, i: lax.cond(x[0] < 9, lambda: x[i], lambda: x),
    "beside_explicit_mode": lambda x, i: x.at[i].add(1, mode="drop") + x.at[i].add(2),
}
VALID = {
    "negative": lambda x, i: x[-i],
    "clip": lambda x, i: x.at[i].get(mode="clip") + x.at[i[-1]].get(mode="clip") + x.take(i, mode="wrap"),
    "fill": lambda x, i: x.at[i].get(mode="fill", fill_value=0) + jnp.take(x, i, fill_value=0),
    "drop": lambda x, i: x.at[i].add(1, mode="drop") + jax.ops.segment_sum(x, i, 8, mode="drop"),
    "partial": lambda x, i: sum_valid_segments(x, i) + partial(x.at[i].add, mode="drop")(1),
    "where": lambda x, i: jnp.where(i < 8, x[i], 0),
    "multiplied_mask": lambda x, i: (i < 8) * x[i],
    "last_carry_unused": lambda x, i: lax.fori_loop(0, 8, lambda t, c: (c[0] + c[1], x[t + 1]), (0.0, x[0]))[
        0
    ],
    "guarded": lambda x, i: lax.map(lambda j: lax.cond(j < 8, lambda: x[j], lambda: 0.0), i),
    "jax_algorithms": lambda x, i: jnp.bincount(i, x, length=8) + jnp.repeat(x, i, total_repeat_length=8),
}


def sample_with(select, groups=GROUPS):
    def logdensity(x, groups):
        return standard_normal(x) + standard_normal(select(x, groups) / 10)

    sizes = {"num_chains": 64, "num_warmup": 50, "num_draws": 50}
    return jm.sample(logdensity, np.zeros(8), data=groups, kernel=jm.RandomWalk(0.8), seed=0, **sizes)


@pytest.mark.parametrize("name", slow_except(INVALID, "gather", "segment_sum", "fori_loop"))
def test_index_out_of_bounds_is_reported_with_its_length_and_line(name):
    with pytest.raises(IndexError, match=r"index 8 is out of bounds .* length 8 .*test_indexing.py, line"):
        sample_with(INVALID[name])


@pytest.mark.slow
def test_negative_index_and_slice_size_are_reported():
    with pytest.raises(IndexError, match=r"index -9 .* length 8"):
        sample_with(INVALID["gather"], -1 - GROUPS)
    with pytest.raises(IndexError, match="index 7 with a slice size of 2"):
        sample_with(lambda x, i: lax.dynamic_slice(x, (i[6],), (2,)))


@pytest.mark.slow
def test_enumerated_value_out_of_bounds_is_reported():
    with pytest.raises(IndexError, match=r"index 8 .* length 8"):
        jm.sample(lambda z: jnp.zeros(8)[z], 1, kernel=jm.Enumerate(GROUPS), seed=0)


@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
@pytest.mark.parametrize("name", slow_except(VALID, "drop", "partial", "where"))
def test_explicit_mode_and_discarded_values_are_accepted(name):
    assert sample_with(VALID[name]).draws.shape == (64, 50, 8)
