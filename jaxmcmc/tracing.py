"""Trace users' functions on every run, and compare them by their operations.

`jax.jit` caches by function identity: a new lambda compiles again, and an old one keeps stale globals.
A `Traced` function is a pytree instead. The arrays that it reads are its leaves and its operations are its
structure, so a compiled program is reused exactly when the operations are the same.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import jax_compat
from jaxmcmc.advice import annotate_tracing_errors
from jaxmcmc.batching.interpreter import evaluate_program
from jaxmcmc.batching.values import Value, broadcast_to_chains
from jaxmcmc.callbacks import pack_callbacks
from jaxmcmc.constants import refresh_constants
from jaxmcmc.cost_model import PACKAGE_DIRECTORY, Cost, estimate_cost
from jaxmcmc.fingerprint import fingerprint_jaxpr
from jaxmcmc.jax_compat import (
    CONTROL_FLOW,
    DERIVATIVE_RULES,
    WRAPPER_FUNCTIONS,
    WRAPPER_MODULES,
    Jaxpr,
    get_source_path,
    iterate_equations,
)
from jaxmcmc.keys import SPLITMIX
from jaxmcmc.meshes import remove_shardings, unshard_array
from jaxmcmc.trees import PyTree, describe, uses_float64

JAX_DIRECTORY = os.path.join(jax.__path__[0], "_src", "")
NUMPYRO_DIRECTORY = os.path.join(os.sep, "numpyro", "distributions", "")
MAX_CACHED_TRACES = 64  # a model takes about six


@dataclass(frozen=True)
class Program:
    fingerprint: Hashable = field(repr=False)
    out_structure: Any
    jaxpr: Any = field(compare=False, repr=False)
    returns: PyTree = field(compare=False)
    cost: Cost = field(compare=False)
    may_be_stale: bool = field(compare=False)  # a body from users' code may have come from JAX's caches
    # The Python function of `jaxpr.invars`, if the derivative cannot be taken from `jaxpr` alone.
    source_function: Callable[..., PyTree] | None = field(compare=False, repr=False, default=None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function of one chain's arguments, or of many chains' arguments with the chain axis last."""

    captured: list[Any]  # arrays that the function closed over, then the leaves of the data
    program: Program = field(metadata={"static": True})

    @property
    def returns(self) -> PyTree:
        """The shapes and dtypes of one chain's result."""
        return self.program.returns

    def __call__(self, *args: PyTree) -> PyTree:
        jaxpr = self.program.jaxpr
        arrays = [*self.captured, *jax.tree.leaves(args)]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        inputs = [Value(a, np.ndim(a) > v.aval.ndim) for a, v in zip(arrays, variables, strict=True)]
        num_chains = max((value.array.shape[-1] for value in inputs if value.is_batched), default=0)
        with jax_compat.use_default_settings():
            outputs = evaluate_program(jaxpr, inputs, num_chains)
        return self.program.out_structure.unflatten(
            broadcast_to_chains(value, num_chains) if num_chains else jnp.asarray(value.array)
            for value in outputs
        )


def trace(function: Callable[..., PyTree], *args: PyTree, data: PyTree = None) -> Traced:
    """Trace `function(*args)`, or `function(*args, data)`. Only the shapes and dtypes of `args` matter."""
    leaves = list(map(unshard_array, jax.tree.leaves(data)))
    # `data` may end with the shapes of other Gibbs blocks' values, which differ between chains.
    shared_count = sum(not isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    traced = None
    # Bypassing JAX's caches retraces every jax.numpy function, so it is done only if they may be stale.
    with suppress(Exception):  # a stale body can fail too; a real error is raised again below
        traced = _trace_function(function, args, data, shared_count)
    if traced is None or traced.program.may_be_stale:
        with jax_compat.bypass_tracing_caches():
            traced = _trace_function(function, args, data, shared_count)
    return replace(traced, captured=[*traced.captured, *leaves])


def trace_cached(
    function: Callable[..., PyTree], *args: PyTree, data: tuple[PyTree, ...], calls: Traced | None = None
) -> Traced:
    """Trace this package's `function(*args, *data)`, which reads no globals, and cache it by the shapes.

    If `calls` is given, it is passed to `function` as the last argument.
    """
    data = jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else np.asarray(leaf), data)
    data = jax.tree.map(lambda leaf: leaf.astype(describe(leaf).dtype), data)
    leaves, source_function = jax.tree.leaves(data), calls and calls.program.source_function
    if calls is not None:
        jaxpr = calls.program.jaxpr
        avals = [variable.aval for variable in [*jaxpr.constvars, *jaxpr.invars][: len(calls.captured)]]
        callee: Any = replace(calls, captured=avals)
        start = len(jaxpr.constvars) if source_function else 0
        if source_function:
            callee = jax.tree_util.Partial(source_function, *avals[start:])
        data, leaves = (*data, callee), [*leaves, *calls.captured[start:]]
    shapes, structure = jax.tree.flatten(describe((args, data)))
    # A derivative rule is not part of the fingerprint, and may close over tracers of the finished trace.
    with jax_compat.bypass_tracing_caches() if source_function else nullcontext():
        trace_shapes = _trace_shapes.__wrapped__ if source_function else _trace_shapes
        traced = trace_shapes(function, structure, tuple(shapes), uses_float64())
    return replace(traced, captured=[*traced.captured, *leaves])


def trace_random(function: Callable[..., PyTree], *args: PyTree, data: PyTree = None) -> Traced:
    """Trace `function(key, *args)`. The result takes key data of shape (2,) in place of the key."""

    def trace_with_prng(impl: Any) -> Traced:
        def call_with_key(key_data: jax.Array, *rest: PyTree) -> PyTree:
            return function(jax.random.wrap_key_data(key_data, impl=impl), *rest)

        return trace(call_with_key, np.zeros(2, np.uint32), *args, data=data)

    try:
        traced = trace_with_prng(SPLITMIX)
    except NotImplementedError:  # jax.random.poisson supports only Threefry keys
        return trace_with_prng("threefry2x32")
    # On a GPU, jax.random.gamma draws sequentially unless the key is a Threefry key.
    names = (equation.primitive.name for equation in iterate_equations(traced.program.jaxpr))
    if jax.default_backend() == "cpu" or "random_gamma" not in names:
        return traced
    threefry = trace_with_prng("threefry2x32")
    # The fingerprint stays the same, so that a checkpoint resumes on either platform.
    return replace(threefry, program=replace(threefry.program, fingerprint=traced.program.fingerprint))


def permute_arguments(order: list[int], program: Program) -> Program:
    """The same program with its last `len(order)` arguments permuted by `order`."""
    start = len(program.jaxpr.invars) - len(order)
    permutation = [*range(start), *(start + index for index in order)]
    jaxpr = program.jaxpr.replace(invars=[program.jaxpr.invars[index] for index in permutation])

    def call_permuted(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        leaves = jax.tree.leaves(args)
        return function(*(leaves[index] for index in np.argsort(permutation)))

    source_function = program.source_function and partial(call_permuted, program.source_function)
    fingerprint = _intern_fingerprint(fingerprint_jaxpr(jaxpr))
    return replace(program, jaxpr=jaxpr, fingerprint=fingerprint, source_function=source_function)


def sum_costs(tree: PyTree) -> Cost:
    """The cost of calling each traced function in `tree` once."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    costs = [node.program.cost for node in nodes if isinstance(node, Traced)]
    width = max((cost.width for cost in costs), default=1)
    work, _, loops, products = map(sum, zip(Cost(0, 0), *costs, strict=True))
    return Cost(work, width, loops, products)


@lru_cache(MAX_CACHED_TRACES)
def _trace_shapes(function: Callable[..., PyTree], structure: Any, shapes: tuple, x64: bool) -> Traced:
    args, data = structure.unflatten(shapes)
    return _trace_function(lambda *a: function(*a[:-1], *a[-1]), args, data, len(jax.tree.leaves(data)))


@lru_cache(MAX_CACHED_TRACES)
def _intern_fingerprint(fingerprint: Hashable) -> Hashable:
    """Every call of a compiled program compares fingerprints, which is instant for identical objects."""
    return fingerprint


def _trace_function(
    function: Callable[..., PyTree], args: tuple[PyTree, ...], data: PyTree, shared_count: int
) -> Traced:
    shapes, structure = jax.tree.flatten(describe((data, args)))

    @annotate_tracing_errors()
    def call_flat(*inputs: PyTree) -> PyTree:  # a new object in every trace, so JAX cannot cache it
        data, args = jax.tree.unflatten(structure, jax.tree.leaves(inputs))
        return function(*args) if data is None else function(*args, data)

    # A GPU's default matrix product has three significant digits, too few for an acceptance ratio.
    precision = jax.default_matmul_precision.value or "highest"
    with jax.default_matmul_precision(precision), jax_compat.use_default_promotion(), refresh_constants():
        hit_count = jax_compat.count_body_cache_hits()
        jaxpr, returns = jax.make_jaxpr(call_flat, return_shape=True)(*shapes)
        # Removing the shardings inlines the bodies, so this comes first.
        may_be_stale = _may_be_stale(jaxpr, had_cache_hit=jax_compat.count_body_cache_hits() != hit_count)
        jaxpr = _read_references(jaxpr)
        if has_mesh := jax_compat.has_ambient_mesh():
            with jax_compat.use_default_settings():
                jaxpr = remove_shardings(jaxpr)
        program = Program(
            fingerprint=_intern_fingerprint(fingerprint_jaxpr(jaxpr)),
            out_structure=jax.tree.structure(returns),
            jaxpr=pack_callbacks(jaxpr) if uses_float64() else jaxpr,
            returns=describe(returns),
            cost=estimate_cost(jaxpr, set(jaxpr.invars[shared_count:])),
            may_be_stale=may_be_stale,
            source_function=call_flat if has_mesh or _has_user_derivatives(jaxpr) else None,
        )
    return Traced(list(jaxpr.consts), program)


def _read_references(jaxpr: Any) -> Any:
    """Replace each `jax.Ref` that `jaxpr` closes over with a local one that holds its current value."""
    is_reference = [isinstance(const, jax.Ref) for const in jaxpr.consts]
    if not any(is_reference):
        return jaxpr
    values = [const[...] if flag else const for const, flag in zip(jaxpr.consts, is_reference, strict=True)]

    def evaluate_with_copies(*inputs: Any) -> Any:
        consts = [jax.new_ref(x) if flag else x for x, flag in zip(values, is_reference, strict=True)]
        return jax_compat.eval_jaxpr(jaxpr, consts, *inputs)

    return jax.make_jaxpr(evaluate_with_copies)(*jaxpr.in_avals)


def _may_be_stale(jaxpr: Jaxpr, had_cache_hit: bool) -> bool:
    """Whether a nested jaxpr from users' code may predate this trace. JAX caches by function identity."""
    for equation in jaxpr.eqns:
        # Calls such as `jit` have further caches, which count no hits.
        may_be_cached = had_cache_hit or equation.primitive.name not in CONTROL_FLOW
        for body in jax_compat.jaxprs_in_params(equation.params):
            is_user_code = equation.params.get("name") in WRAPPER_FUNCTIONS or not _is_library_code(body)
            if (is_user_code and may_be_cached) or _may_be_stale(body, may_be_cached):
                return True
    return False


def _has_user_derivatives(jaxpr: Jaxpr) -> bool:
    """Whether a derivative rule may come from users' code, and so may have changed since the last run."""
    return any(
        not (_is_library_code(equation.params[rule]) and _is_library_code(equation.params["call_jaxpr"]))
        for equation in iterate_equations(jaxpr)
        if (rule := DERIVATIVE_RULES.get(equation.primitive.name))
    )


def _is_library_code(function: Any) -> bool:
    path = get_source_path(function)
    if path.startswith(JAX_DIRECTORY):
        return not any(name in path.removeprefix(JAX_DIRECTORY) for name in WRAPPER_MODULES)
    return path.startswith(PACKAGE_DIRECTORY) or NUMPYRO_DIRECTORY in path
