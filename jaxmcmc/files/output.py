"""An output directory in which a file is overwritten only by its owner, and only if it is unmodified."""

import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

MANIFEST = ".jaxmcmc-written.json"  # each file's SHA-256 and owner
FORMULA = re.compile(r"\s*(=.|[+\-@](?![\d.]*$).*\w)", re.DOTALL)

type Writer = Callable[[Path], object]


class Output:
    """The files of one `owner`: a string that names a command or a report. A directory may have many."""

    def __init__(self, directory: Path, owner: str) -> None:
        self.directory, self.owner = directory, owner

    def require_writable(self, names: Iterable[str]) -> None:
        existing = next(
            path for path in (self.directory, *self.directory.absolute().parents) if os.path.lexists(path)
        )
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise ValueError(f"{existing} is not a writable directory.")
        for name in names:
            if owner := self.get_other_owner(name):
                cause = f"holds the results of another run ({owner})"
            elif not self.is_writable(name):
                cause = "was not written by jaxmcmc, or has been modified since"
            else:
                continue
            raise ValueError(
                f"{self.directory / name} {cause}, so it is not overwritten. Move it, or choose another "
                "directory."
            )

    def is_writable(self, name: str) -> bool:
        path, entry = self.directory / name, self._read_manifest().get(name)
        if not os.path.lexists(path):
            return True
        return bool(entry) and path.is_file() and not path.is_symlink() and entry == self._build_entry(path)

    def get_other_owner(self, name: str) -> str | None:
        owner = self._read_manifest().get(name, {}).get("owner")
        return owner if owner != self.owner and (self.directory / name).exists() else None

    def write(self, writers: Mapping[str, Writer]) -> None:
        """Replace the owner's earlier files. They are untouched until every new file is complete."""
        self.require_writable(writers)
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jaxmcmc-", dir=self.directory) as directory:
            staging = Path(directory)
            for name, write in writers.items():
                write(staging / name)
            self.require_writable(writers)
            manifest = self._read_manifest()
            for name in [name for name, entry in manifest.items() if entry["owner"] == self.owner]:
                if name not in writers and self.is_writable(name):  # it would be mistaken for a new result
                    (self.directory / name).unlink(missing_ok=True)
                del manifest[name]
            manifest |= {name: self._build_entry(staging / name) for name in writers}
            (staging / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
            for name in (*writers, MANIFEST):
                os.replace(staging / name, self.directory / name)

    def _build_entry(self, path: Path) -> dict[str, str]:
        with path.open("rb") as file:
            return {"owner": self.owner, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}

    def _read_manifest(self) -> dict[str, dict[str, str]]:
        try:
            entries = json.loads((self.directory / MANIFEST).read_bytes()).items()
            return {name: entry for name, entry in entries if Path(name).name == name and entry["owner"]}
        except OSError, ValueError, AttributeError, TypeError, KeyError:
            return {}  # then no file has an owner, and none is overwritten


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """`a.html`, `a-2.html`, `a-3.html` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def write_csv(table: Any, path: Path) -> None:
    """For spreadsheets: with a byte-order mark, and an apostrophe before text that would run as a formula."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    table = table.reset_index(drop=table.index.name is None).rename(columns=escape_formula)
    texts = table.select_dtypes(exclude=["number", "bool"])
    table[list(texts)] = texts.map(escape_formula)
    table.to_csv(path, index=False, encoding="utf-8-sig", float_format="%.6g")
