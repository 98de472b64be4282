"""Read, decompress and decode a file."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from compression import zstd
from typing import Any

MAX_BYTES = 100 * 10**6  # before and after decompression; parsing takes about ten times as much memory
DECOMPRESSORS: dict[bytes, Any] = {  # by magic number
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}
# Almost any bytes decode as Windows-1252. These do not occur in Western European text.
NOT_WINDOWS_1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # undefined
    rb"|[\x82\x83\x88\x89\x98][A-Za-z\x80-\xff]"  # lead bytes of Shift-JIS
    rb"|([\x80-\x9f\xa1-\xff])(?!\1\1)[\x80-\x9f\xa1-\xff]{3}"  # a word in another script
    # a line of UTF-8
    rb"|(?m:^)[^\n\x80-\xff]*+(?:(?:[\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]++[^\n\x80-\xff]*+)++(?m:$)"
)
# Dashes and quotation marks are the same in every Windows encoding.
ENCODING_DEPENDENT = re.compile(r"[^\x00-\x7f\u2010-\u2026]")

type FilePath = str | os.PathLike[str]


class ReadingWarning(UserWarning):
    """A file was read, but some of its contents were skipped or need checking."""


def read_bytes(path: FilePath) -> bytes:
    """Return the file's contents, decompressed if it is gzip, bzip2, xz, Zstandard or a one-file ZIP."""
    with open(path, "rb") as file:
        content = _read_limited(file, path, "")
    try:
        for magic_number, open_compressed in DECOMPRESSORS.items():
            if re.match(magic_number, content):
                with open_compressed(io.BytesIO(content)) as file:
                    return _read_limited(file, path, " when decompressed")
        if content.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(content)):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
                if len(members) == 1:  # a workbook has several
                    with archive.open(members[0]) as member:
                        return _read_limited(member, path, " when decompressed")
    except (
        OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile
    ) as error:  # fmt: skip
        raise ValueError(f"{path}: the file cannot be decompressed ({error}).") from None
    return content


def decode_text(content: bytes, path: FilePath, encoding: str | None, notes: list[str] | None = None) -> str:
    """Decode strictly by `encoding`, or else by a byte-order mark, as UTF-8 or as Windows-1252.

    Line endings become LF. Any Latin encoding decodes as Windows-1252, so `notes` gains one with the words
    that depend on that assumption.
    """
    from bs4.dammit import UnicodeDammit

    def format_location(offset: int) -> str:
        return f"{path}, line {len(content[: offset + 1].splitlines())}"

    invalid = None
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except LookupError:
            raise ValueError(f"encoding must be a name such as cp1250, but got {encoding!r}.") from None
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{format_location(error.start)}: byte {error.object[error.start]:#x} is not valid in "
                f"{encoding}, the value of --encoding (in Python, encoding)."
            ) from None
    else:
        # Latin-1 never fails, so the library neither guesses nor inserts replacement characters.
        # The space stops it from logging a decoding failure for an empty file.
        decoded = UnicodeDammit(
            content.removeprefix(codecs.BOM_UTF8) or b" ", user_encodings=["utf-8", "windows-1252", "latin-1"]
        )
        text = decoded.unicode_markup or ""
        if not str(decoded.original_encoding).startswith("utf"):
            invalid = NOT_WINDOWS_1252.search(content)
            words = list(filter(ENCODING_DEPENDENT.search, dict.fromkeys(re.split(r'[\s,;|"]+', text))))
            if words and notes is not None:
                notes.append(
                    f"The file is not UTF-8, and was read as Windows-1252: {format_list(words)}. If that is "
                    "misspelt, pass --encoding, such as cp1250 (in Python, encoding)."
                )
    if "\0" in text:
        raise ValueError(f"{path}: this is not a text file. Save it as text in UTF-8.")
    if invalid:
        raise ValueError(
            f"{format_location(invalid.start())}: the file is not UTF-8 throughout, and this line is not "
            "Windows-1252. Save it in one encoding, or pass --encoding (in Python, encoding)."
        )
    if not text.strip():
        raise ValueError(f"{path}: the file is empty.")
    return io.StringIO(text, newline=None).read()


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join up to `max_count` items for a one-line message."""
    joined = ", ".join(f"{item!s:.60}" for item in items[:max_count])
    return joined + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def _read_limited(file: Any, path: FilePath, qualifier: str) -> bytes:
    if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise ValueError(f"{path}: the limit is {MAX_BYTES // 10**6} MB, and this file is larger{qualifier}.")
    return content
