"""Run functions on worker threads with the caller's JAX and NumPy settings, which are thread-local."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc.jax_compat import use_default_settings
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.trees import uses_float64


def capture_thread_settings() -> Callable[..., Any]:
    """Return `call(function, *args)`, which applies the current thread's settings on any thread."""
    x64, device = uses_float64(), jax.default_device.value

    def call[T](function: Callable[..., T], *args: Any) -> T:
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            use_default_settings(),
            np.errstate(all="ignore"),
        ):
            return function(*args)

    return call


def map_in_parallel[T](function: Callable[[int], T], items: Iterable[int]) -> Iterator[T]:
    """A parallel `map` that keeps the order and buffers at most one result per core."""
    thread_count = Devices(tuple(jax.local_devices()[:1])).describe_hardware().num_threads
    with ThreadPoolExecutor(thread_count + 1, thread_name_prefix="jaxmcmc") as pool:
        yield from pool.map(partial(capture_thread_settings(), function), items, buffersize=thread_count)
