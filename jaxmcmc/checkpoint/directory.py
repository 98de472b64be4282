"""The files of a checkpoint: their names, the lock, and atomic replacement."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from jaxmcmc.checkpoint import format_v1
from jaxmcmc.files.archives import write_archive

VERSION = 2
MARKER, STATE, LOCK, PARTIAL = "jaxmcmc.json", "state.npz", "jaxmcmc.lock", "jaxmcmc.partial"
DRAW_FILE = re.compile(r"(draws|warmup)\.\d+\.npy")


class Directory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock: IO[bytes] | None = None

    def claim(self) -> None:
        """Create it, or check that it holds only a run. Then lock it until `release`."""
        import portalocker

        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a directory, but {self.path} is a file.")
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        unknown_files = {name for name in names if not name.startswith(".")} - {LOCK, PARTIAL}
        if MARKER in names:
            if (version := self.read_version()) < VERSION:
                raise ValueError(
                    f"checkpoint {self.path} is in format version {version}, which this jaxmcmc opens with "
                    "jm.load but cannot resume. Finish the run with jaxmcmc 0.1.0, or choose an empty "
                    "directory."
                )
            unknown_files = {
                name for name in unknown_files - {MARKER, STATE} if not DRAW_FILE.fullmatch(name)
            }
        if unknown_files:
            missing_marker = "" if MARKER in names else f", and no {MARKER}"
            raise ValueError(
                f"checkpoint must be a directory of its own, but {self.path} holds other files, such as "
                f"{min(unknown_files)}{missing_marker}. Move them, or choose an empty directory."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / LOCK).open("ab")
        try:  # the OS releases the lock when the process exits or is killed
            portalocker.lock(self._lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            raise ValueError(
                f"checkpoint {self.path} is in use by another run. Wait for that one, or read what it has "
                "saved with jm.load."
            ) from None
        if MARKER not in names:
            marker = json.dumps({"format": "jaxmcmc run", "version": VERSION}) + "\n"
            self._replace_file(MARKER, lambda file: file.write(marker.encode()))

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def has_saved_state(self) -> bool:
        """False if the run ended before its first save. Raises unless this release reads the directory."""
        if not (self.path / MARKER).exists():
            raise ValueError(f"{self.path} holds no jaxmcmc run: it has no {MARKER}.")
        self.read_version()
        return bool(self._list_draw_files()) or (self.path / STATE).exists()

    def read(self) -> dict[str, Any] | None:
        return format_v1.read_state(self.path / STATE) if self.has_saved_state() else None

    def write(self, saved: dict[str, Any]) -> None:
        self._replace_file(STATE, lambda file: write_archive(file, saved))

    def _list_draw_files(self) -> list[str]:
        return [name for name in os.listdir(self.path) if DRAW_FILE.fullmatch(name)]

    def read_version(self) -> int:
        with format_v1.report_damage(self.path / MARKER, f". {format_v1.RESTORE_ADVICE}"):
            version = int(json.loads((self.path / MARKER).read_bytes())["version"])
        if version > VERSION:
            raise ValueError(
                f"{self.path} is in format version {version}, which is newer than the {VERSION} that this "
                "jaxmcmc reads. Upgrade jaxmcmc."
            )
        return version

    def _replace_file(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        """Atomic: after a crash or a full disk, the file is either the old one or the new one."""
        partial = self.path / PARTIAL
        try:
            with partial.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":  # the rename must be durable before discarded draws are overwritten
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
