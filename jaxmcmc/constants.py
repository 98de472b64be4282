"""Make JAX read the current values of the NumPy arrays that a function closes over.

JAX 0.12 caches its conversion of such an array by the array's identity alone. A float64 trace would
receive the float32 copy from an earlier trace, and an array changed in place would keep its old values.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxmcmc.jax_compat import evict_numpy_conversions

_LOCK = threading.RLock()  # the cache is shared by threads that may trace in different precisions


@contextmanager
def refresh_constants() -> Iterator[None]:
    """Code inside this context shares no converted array with code that runs before or after it."""
    with _LOCK:
        evict_numpy_conversions()
        try:
            yield
        finally:
            evict_numpy_conversions()
