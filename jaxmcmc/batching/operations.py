"""Batch one equation: with `jax.vmap`, except where that would move the chain axis."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import keys
from jaxmcmc.batching.sums import prepare_sum_terms
from jaxmcmc.batching.values import Value, broadcast_to_chains
from jaxmcmc.jax_compat import JaxprEqn, bind_equation
from jaxmcmc.trees import is_float

MAX_SMALL_MATRIX_SIZE = 16  # rows; larger matrices go to LAPACK
# These primitives need no change of parameters once every operand has the chain axis.
AXIS_AGNOSTIC_PRIMITIVES = {
    *("add", "add_any", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "and", "or", "xor"),
    *("eq", "ne", "lt", "le", "gt", "ge", "select_n", "clamp", "concatenate"),
}


def batch_equation(equation: JaxprEqn, inputs: list[Value], num_chains: int) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    arrays = [value.array for value in inputs]

    def is_unbatched_from(index: int) -> bool:
        return not any(value.is_batched for value in inputs[index:])

    out_shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
    if name in AXIS_AGNOSTIC_PRIMITIVES:
        arrays = [broadcast_to_chains(value, num_chains) for value in inputs]
        if name != "concatenate":
            arrays = [jnp.broadcast_to(array, (*out_shape, num_chains)) for array in arrays]
        outputs = bind_equation(equation, params, *arrays)
    elif name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(out_shape))
        outputs = [jax.lax.broadcast_in_dim(arrays[0], (*out_shape, num_chains), axes)]
    elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        outputs = [arrays[0].reshape(*out_shape, num_chains)]
    elif name == "gather" and is_unbatched_from(1):
        dimensions = params["dimension_numbers"]
        row_params = {
            "dimension_numbers": dimensions._replace(offset_dims=(*dimensions.offset_dims, len(out_shape))),
            "slice_sizes": (*params["slice_sizes"], num_chains),
        }
        outputs = bind_equation(equation, {**params, **row_params}, *arrays)
    elif name in ("scatter", "scatter-add") and not inputs[1].is_batched:
        operand, updates = (broadcast_to_chains(value, num_chains) for value in inputs[::2])
        dimensions = params["dimension_numbers"]
        dimensions = dimensions._replace(
            update_window_dims=(*dimensions.update_window_dims, updates.ndim - 1)
        )
        outputs = bind_equation(
            equation, {**params, "dimension_numbers": dimensions}, operand, arrays[1], updates
        )
    elif name == "scatter-add" and _is_histogram(equation, num_chains):
        outputs = [_add_to_histograms(*(broadcast_to_chains(value, num_chains) for value in inputs))]
    elif name == "random_bits" and _is_single_splitmix_stream(equation, arrays[0]):
        outputs = [keys.generate_batched_bits(arrays[0], params["bit_width"], params["shape"])]
    elif name == "dynamic_slice" and is_unbatched_from(1):
        sizes = {"slice_sizes": (*params["slice_sizes"], num_chains)}
        outputs = bind_equation(equation, sizes, *arrays, jnp.zeros_like(arrays[-1], shape=()))
    elif name == "dynamic_update_slice" and is_unbatched_from(2) and len(inputs) > 2:
        operands = (broadcast_to_chains(value, num_chains) for value in inputs[:2])
        outputs = bind_equation(equation, params, *operands, *arrays[2:], jnp.zeros_like(arrays[-1]))
    elif name == "cholesky" and _is_small_matrix(arrays[0]):
        outputs = [_factor_cholesky(arrays[0])]
    elif name == "bitcast_convert_type" and len(out_shape) < arrays[0].ndim - 1:
        # It merges the last axis, and JAX's batching rule does not check that this is not the batch axis.
        outputs = [jnp.moveaxis(bind_equation(equation, params, jnp.moveaxis(arrays[0], -1, 0))[0], 0, -1)]
    elif name == "reduce_sum":
        outputs = bind_equation(equation, params, prepare_sum_terms(inputs[0], params["axes"], num_chains))
    else:
        in_axes = [-1 if value.is_batched else None for value in inputs]
        outputs = jax.vmap(partial(bind_equation, equation, params), in_axes, out_axes=-1)(*arrays)
    return outputs


def _is_single_splitmix_stream(equation: JaxprEqn, key: jax.Array) -> bool:
    return len(equation.outvars) == 1 and key.ndim == 1 and jax.random.key_impl(key) == keys.SPLITMIX


def _is_small_matrix(array: jax.Array) -> bool:
    return array.ndim == 3 and is_float(array) and len(array) <= min(MAX_SMALL_MATRIX_SIZE, array.shape[-1])


def _factor_cholesky(matrix: jax.Array) -> jax.Array:
    """Factor all chains' matrices column by column. LAPACK needs a call per chain, and serializes threads."""
    index = jnp.arange(len(matrix))[:, None]

    def eliminate_column(rest: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = rest[:, step]
        column = jnp.where(index >= step, column / jnp.sqrt(column[step]), 0)
        return rest - column[:, None] * column, column

    factor = jax.lax.scan(eliminate_column, matrix, index[:, 0])[1].swapaxes(0, 1)
    return jnp.where(factor[-1, -1] > 0, factor, jnp.nan)  # a failure propagates to the last pivot


def _is_histogram(equation: Any, num_chains: int) -> bool:
    bins, indices, weights = (variable.aval for variable in equation.invars)
    drops_out_of_bounds = equation.params["mode"] != jax.lax.GatherScatterMode.CLIP
    return (
        drops_out_of_bounds
        and bins.ndim == 1
        and indices.shape == (*weights.shape, 1)
        and bins.size * num_chains < 2**30
    )


def _add_to_histograms(bins: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    """Scatter into all chains' bins as one vector, so that an index is a scalar and nothing is transposed."""
    size, num_chains = bins.shape
    indices = jnp.clip(indices.reshape(weights.shape).astype(int), -1, size)  # stays out of bounds
    indices = indices * num_chains + jnp.arange(num_chains)
    flat = bins.ravel().at[indices.ravel()].add(weights.ravel(), mode="drop", wrap_negative_indices=False)
    return flat.reshape(bins.shape)
