"""`jax.jit` with a bounded number of compiled programs in memory, and a cache of them on disk."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.compile_cache import load_or_compile
from jaxmcmc.jax_compat import (
    get_trace_context,
    is_under_transformation,
    register_cache,
    use_default_settings,
)

MAX_CACHED_MODELS = 10  # per function; the programs of a small model take about 9 MiB in all


class _Model(NamedTuple):
    jitted: Any
    programs: dict[Hashable, jax.stages.Compiled]  # by the signature of a call
    lock: threading.Lock  # held while compiling, so that two threads do not both compile


class BoundedJit:
    """A jitted function that keeps the compiled programs of the most recently used models only.

    A model is the pytree structure of the first argument. JAX frees a trace together with its Python
    function, so each model gets a wrapper function of its own. Keyword arguments must be static.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        @lru_cache(MAX_CACHED_MODELS)
        def create_model(structure: Any) -> _Model:
            wrapper = wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
            return _Model(jax.jit(wrapper, **jit_options), {}, threading.Lock())

        register_cache(create_model, function.__name__)  # for `jax.clear_caches`
        self._create_model, self._lock = create_model, threading.Lock()

    def __call__(self, *args: Any, **static: Any) -> Any:
        with use_default_settings():
            model_leaves, structure = jax.tree.flatten(args[0])
            model = self._get_model(structure)
            if is_under_transformation():
                return model.jitted(*args, **static)
            leaves, structure = jax.tree.flatten(args[1:])
            types = map(_describe_argument, model_leaves + leaves)
            signature = structure, get_trace_context(), *static.items(), *types
            if (program := model.programs.get(signature)) is None:
                with model.lock:
                    if signature not in model.programs:
                        model.programs[signature] = load_or_compile(model.jitted.lower(*args, **static))
                program = model.programs[signature]
            return program(*args)

    def eval_shape(self, *args: Any, **static: Any) -> Any:
        return self.trace(*args, **static).out_info

    def trace(self, *args: Any, **static: Any) -> Any:
        with use_default_settings():
            return self._get_model(jax.tree.structure(args[0])).jitted.trace(*args, **static)

    def _get_model(self, structure: Any) -> _Model:
        with self._lock:  # two threads with separate wrappers would both compile
            return self._create_model(structure)


def _describe_argument(leaf: Any) -> Hashable:
    if type(leaf) is np.ndarray:  # `jax.typeof` is slow for these
        return leaf.shape, leaf.dtype
    return jax.typeof(leaf), getattr(leaf, "committed", False) and leaf.sharding
