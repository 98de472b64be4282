import gc
import os
import tempfile
from functools import wraps

import jax
import pytest

import jaxmcmc as jm
from jaxmcmc.compile_cache import DIRECTORY_VARIABLE

gc.set_threshold(50_000)  # JAX's caches hold millions of objects, which each full collection visits


def pytest_configure(config):
    """Workers and child processes share a program cache, which is empty at the start of each test run."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="jaxmcmc-tests-")
        config.add_cleanup(directory.cleanup)
        os.environ[DIRECTORY_VARIABLE] = directory.name


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows whenever XLA compiles a program."""
    monkeypatch.setenv(DIRECTORY_VARIABLE, "")
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def no_compilation_cache(monkeypatch):
    """The experiments turn it on for their whole process, which here is that of other tests."""
    monkeypatch.setattr(jm, "use_compilation_cache", wraps(jm.use_compilation_cache)(lambda: None))
