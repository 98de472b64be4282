"""Keep compiled programs on disk, so that the next process starts sooner.

JAX's own persistent cache is a setting of the whole process, so it cannot be a library's default.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxmcmc import jax_compat
from jaxmcmc.resources import count_cores

DIRECTORY_VARIABLE = "JAXMCMC_CACHE_DIR"
MAX_CACHE_BYTES = 2**28  # the programs of a small model take about 1 MiB
PREFIX = "jaxmcmc-program-"  # eviction deletes no file without it
CHECKSUM_BYTES = 32  # of SHA-256


def use_compilation_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Enable JAX's persistent cache for this process, for short compiles too, and return its directory.

    It replaces the default cache of this package, and also covers your own `jax.jit` functions.

    Args:
        folder: The cache directory. By default JAX's own setting, such as `JAX_COMPILATION_CACHE_DIR`, or
            else the user's cache directory.
    """
    path = Path(folder or jax.config.jax_compilation_cache_dir or _get_user_cache_directory()).expanduser()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX reads the settings only once
    return path


def load_or_compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """`lowered.compile()`, from the disk cache if possible. A failure of the cache only costs time."""
    path = None
    with suppress(Exception):
        if path := _find_entry_path(lowered):
            return jax_compat.load_program(_read_entry(path), lowered)
    compiled = lowered.compile()
    if path:
        with suppress(Exception):  # a full disk, or a program that JAX cannot serialise
            _write_entry(path, jax_compat.serialize_program(compiled))
    return compiled


def _get_user_cache_directory() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("jaxmcmc")


def _find_entry_path(lowered: jax.stages.Lowered) -> Path | None:
    """None if the cache is off, or if another user could write to it: an entry is code that will run."""
    name = os.environ.get(DIRECTORY_VARIABLE)
    if name == "" or not jax.config.jax_enable_compilation_cache or jax.config.jax_compilation_cache_dir:
        return None
    if (description := jax_compat.describe_program(lowered)) is None:
        return None
    directory = Path(name).expanduser() if name else _get_user_cache_directory() / "programs"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(directory.stat()):
        return None
    # XLA divides an operation between threads by the core count, which changes its rounding.
    key = repr((description, jax.__version__, sorted(jax.config.values.items()), count_cores()))
    return directory / f"{PREFIX}{hashlib.sha256(key.encode()).hexdigest()}"


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # on Windows, mode 0o700 sets an access control list that `stat` does not show
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read_entry(path: Path) -> bytes:
    with path.open("rb") as file:
        is_private, checksum, payload = (
            _is_private(os.fstat(file.fileno())),
            file.read(CHECKSUM_BYTES),
            file.read(),
        )
    if not is_private or checksum != hashlib.sha256(payload).digest():
        raise ValueError(f"{path} is corrupt, or writable by another user.")
    with suppress(OSError):  # a read-only cache is still read
        os.utime(path)
    return payload


def _write_entry(path: Path, payload: bytes) -> None:
    """The rename is atomic, so no lock is needed. The temporary file of a killed process is evicted later."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=PREFIX, delete_on_close=False) as file:
        file.writelines([hashlib.sha256(payload).digest(), payload])
        file.close()
        os.replace(file.name, path)
    _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`."""
    statuses = {}
    for path in directory.glob(f"{PREFIX}*"):
        with suppress(FileNotFoundError):  # another process may be evicting too
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        if (total_bytes := total_bytes + statuses[path].st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
