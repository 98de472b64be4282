"""The default disk cache: a second process compiles nothing, and no fault of the cache changes a result."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmcmc import compile_cache
from jaxmcmc.compile_cache import DIRECTORY_VARIABLE, PREFIX
from jaxmcmc.program_cache import BoundedJit
from tests.support import read_outputs, start_python

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def directory(tmp_path, monkeypatch, compilations):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    previous = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "cache"
    jax.config.update("jax_compilation_cache_dir", previous)


def call_uncached(function, *args, **jit_options):
    """A new `BoundedJit` has no programs in memory, like a new process."""
    return np.asarray(BoundedJit(function, **jit_options)(*args)).tolist()


def double(x):
    return 2 * x


def test_a_stored_program_is_private_and_is_not_compiled_again(directory, compilations):
    settings = dict(jax.config.values)
    assert [call_uncached(double, X) for _ in range(2)] == [[0, 2, 4]] * 2
    [entry] = directory.iterdir()
    assert (len(compilations), dict(jax.config.values)) == (1, settings)
    assert (directory.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


def test_an_array_in_a_closure_is_current_and_is_not_stored(directory):
    for seed in 0, 1:
        array = np.random.default_rng(seed).random(5000, np.float32)
        assert call_uncached(lambda x, array=array: x[1] * array, X) == array.tolist()
        assert not any(array[:8].tobytes() in entry.read_bytes() for entry in directory.iterdir())


def test_programs_that_differ_only_in_their_unused_arguments_are_distinct(directory):
    assert call_uncached(lambda a, b: 2 * a, X, X + 1) == [0, 2, 4]
    assert call_uncached(lambda a, b: 2 * b, X, X + 1) == [2, 4, 6]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(jax, "__version__", "99.0"),
        lambda patch: patch.setattr("jax._src.cache_key.jaxlib_version_str", "99.0"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false"),
        lambda patch: patch.setattr(compile_cache, "count_cores", lambda: 99),
    ],
    ids=["jax", "jaxlib", "XLA_FLAGS", "cores"],
)
def test_another_environment_compiles_again(change, directory, compilations, monkeypatch):
    call_uncached(double, X)
    change(monkeypatch)
    call_uncached(double, X)
    assert len(compilations) == 2


def test_other_settings_compile_again(directory, compilations):
    call_uncached(double, X)
    call_uncached(double, X, compiler_options={"xla_backend_optimization_level": 0})
    with jax.enable_x64(True):
        call_uncached(double, X)
    assert len(compilations) == 3


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-99] + b"?" + data[-98:]],
    ids=["empty", "truncated", "one byte"],
)
def test_a_corrupt_entry_is_replaced(corrupt, directory, compilations):
    call_uncached(double, X)
    [entry] = directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [call_uncached(double, X) for _ in range(2)] == [[0, 2, 4]] * 2
    assert len(compilations) == 2


def test_the_least_recently_used_entries_are_evicted(directory, compilations, monkeypatch):
    call_uncached(double, X)
    [used] = directory.iterdir()
    abandoned, unrelated = directory / f"{PREFIX}temporary", directory / "notes.txt"
    for seconds, path in enumerate([used, abandoned, unrelated]):
        path.write_bytes(used.read_bytes())
        os.utime(path, (seconds, seconds))
    monkeypatch.setattr(compile_cache, "MAX_CACHE_BYTES", 2.5 * used.stat().st_size)
    call_uncached(double, X)
    call_uncached(lambda x: 3 * x, X)
    assert [path.exists() for path in (used, abandoned, unrelated)] == [True, False, True]


def test_a_directory_that_others_can_write_is_neither_read_nor_written(directory, compilations):
    call_uncached(double, X)
    directory.chmod(0o777)
    call_uncached(double, X)
    call_uncached(jnp.sin, X)
    assert (len(compilations), len(list(directory.iterdir()))) == (3, 1)


def test_a_directory_that_cannot_be_created_is_harmless(directory, monkeypatch, recwarn):
    directory.write_text("a file")
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(directory / "below"))
    assert (call_uncached(double, X), recwarn.list) == ([0, 2, 4], [])


def test_an_empty_variable_turns_the_cache_off(directory, monkeypatch):
    monkeypatch.setattr(compile_cache, "_get_user_cache_directory", lambda: directory)
    monkeypatch.setenv(DIRECTORY_VARIABLE, "")
    call_uncached(double, X)
    assert not directory.exists()
    monkeypatch.delenv(DIRECTORY_VARIABLE)
    call_uncached(double, X)
    assert len(list((directory / "programs").iterdir())) == 1


def test_a_program_with_a_callback_is_not_stored(directory):
    for factor in np.float32([2, 3]):
        function = lambda x, factor=factor: jax.pure_callback(lambda x: factor * x, x, x)  # noqa: E731
        assert call_uncached(function, X) == (factor * X).tolist()
    assert not directory.exists()


def test_concurrent_writers_leave_one_valid_entry(directory, compilations):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call_uncached, [double] * 8, [X] * 8)) == [[0, 2, 4]] * 8
    compilations.clear()
    call_uncached(double, X)
    assert (len(list(directory.iterdir())), compilations) == (1, [])


FIT = """
import jax, jax.numpy as jnp, numpy as np, jaxmcmc as jm
names = []
def record(event, seconds, fun_name=None):
    if event.endswith("backend_compile_duration"):
        names.append(fun_name)
jax.monitoring.register_event_duration_secs_listener(record)
result = jm.sample(lambda x: -jnp.sum(x**2) / 2, np.zeros(2), seed=0)
print(len(names), result.draws.sum())
"""


def test_a_second_process_compiles_nothing_and_gives_the_same_draws(directory, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    first, second = (read_outputs(start_python("-c", FIT))[0].split() for _ in range(2))
    assert int(first[0]) > 0
    assert second == ["0", first[1]]
