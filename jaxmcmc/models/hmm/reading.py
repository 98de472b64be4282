"""Read sequences from plain text, CoNLL-U or FASTA."""

import csv
import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.files import text
from jaxmcmc.files.text import FilePath, ReadingWarning, format_list
from jaxmcmc.models.hmm.corpus import Corpus, describe_unseen, encode_tokens

MAX_TOKENS = 10**7
FORMATS = ("text", "conllu", "fasta")
UNITS = ("words", "characters")
SUFFIXES = {".conllu": "conllu", **dict.fromkeys((".fa", ".fasta", ".fna", ".faa", ".fas"), "fasta")}
FORMAT_SAMPLE_LINES = 200
CONLLU_COLUMNS = 10
CONLLU_TOKEN = re.compile(r'\s*"?\d+([-.]\d+)?"?([\t;,| ])')
RESIDUES = re.compile(r"[A-Za-z*-]+")
REAL_NUMBERS = re.compile(r'(?=.*\d([.,]\d|[eE][-+]\d))[-+\d.,;:/|eE%"\[\]]+')  # 1.5, or a CSV row of numbers
MAX_REAL_LEVELS = 32  # distinct values; a rating scale in half points has fewer

Lines = Iterator[tuple[int, str]]  # non-blank lines, with their numbers


class TokenChunk(NamedTuple):
    tokens: Sequence[str]
    is_first: bool
    tag: str = ""


def read(
    path: FilePath,
    *,
    format: str | None = None,
    by: str | None = None,
    lowercase: bool = False,
    encoding: str | None = None,
    symbols: Sequence[str] | None = None,
) -> Corpus:
    """Read a file's lines, CoNLL-U sentences or FASTA records as sequences of symbols.

    Args:
        path: A file, which may be compressed.
        format: `"text"`, `"conllu"` or `"fasta"`. By default it is inferred from the name and contents.
        by: For text, `"words"` (the default) or `"characters"`.
        lowercase: Convert tokens to lower case. FASTA is always converted to upper case.
        encoding: The text's encoding, if it is not Unicode or Windows-1252.
        symbols: An existing vocabulary, such as another corpus's `symbols`. Tokens outside it are unobserved,
            and counted in `unseen_count`. By default the vocabulary is the file's distinct tokens, sorted.
    """
    vocabulary = None if symbols is None else _validate_symbols(symbols)
    for name, value, allowed in ("format", format, FORMATS), ("by", by, UNITS):
        if value is not None and value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)}, but got {value!r}.")
    notes: list[str] = []
    content = unicodedata.normalize("NFC", text.decode_text(text.read_bytes(path), path, encoding, notes))
    is_format_given = format is not None
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", str(path).lower())).suffix
    format = format or SUFFIXES.get(suffix) or _infer_format(content)
    unit = {"conllu": "words", "fasta": "characters"}.get(format, by or "words")
    if by and by != unit:
        raise ValueError(
            f"{path}: a {format} file cannot be read by {by}. If it is plain text, pass --format text."
        )

    skipped_lines: list[int] = []
    parse_format = {"conllu": _parse_conllu, "fasta": _parse_fasta}.get(format)
    tokens: list[str] = []
    starts, tags = [], []
    for chunk in (
        parse_format(path, _iter_lines(content), skipped_lines)
        if parse_format
        else _parse_text(_iter_lines(content), by)
    ):
        if len(tokens) + len(chunk.tokens) > MAX_TOKENS:
            raise ValueError(f"{path}: the limit is {MAX_TOKENS:,} tokens, and this file has more.")
        starts += [len(tokens)] * chunk.is_first
        tokens += chunk.tokens
        tags.append(chunk.tag)
    if not tokens:
        raise ValueError(f"{path}: found no tokens in this {format} file.")
    if lowercase and format != "fasta":
        tokens = [token.lower() for token in tokens]

    is_new_vocabulary = vocabulary is None
    vocabulary = vocabulary or sorted(set(tokens))
    indices = encode_tokens(tokens, vocabulary)
    if is_new_vocabulary and format == "text" and not is_format_given:
        _require_categorical(path, vocabulary, indices)

    notes += [f"Skipped line {format_list(skipped_lines)}, above the first sequence."] * bool(skipped_lines)
    if is_new_vocabulary and format == "text" and not by and len(starts) == len(tokens):
        notes.append("Every line is one word. To model their letters, pass --by characters (in Python, by).")
    if unseen := [tokens[index] for index in np.flatnonzero(indices == len(vocabulary))]:
        notes.append(describe_unseen(len(unseen), len(tokens)))
    for note in notes:
        warnings.warn(f"{path}: {note}", ReadingWarning, stacklevel=2)
    gold = np.array(tags, object) if any(tags) else None
    sequences = np.split(indices, starts[1:])
    return Corpus(sequences, vocabulary, gold, format, tuple(notes), unit, bool(lowercase), unseen)


def _validate_symbols(symbols: Any) -> list[str]:
    items = list(symbols) if np.iterable(symbols) and not isinstance(symbols, set) else []
    if not items or not all(isinstance(item, str) for item in items) or len(set(items)) < len(items):
        raise ValueError(f"symbols must be a list of distinct strings, but got {symbols!r:.60}.")
    return list(map(str, items))


def _require_categorical(path: FilePath, symbols: list[str], indices: np.ndarray) -> None:
    """Reject continuous measurements, in which nearly every value would be a symbol of its own."""
    reals = [index for index, symbol in enumerate(symbols) if REAL_NUMBERS.fullmatch(symbol)]
    token_count = np.bincount(indices)[reals].sum()
    # A third of the tokens, because a row may also hold a date and a time.
    if 3 * token_count >= len(indices) and len(reals) > min(MAX_REAL_LEVELS, max(token_count / 2, 4)):
        raise ValueError(
            f"{path}: the file holds real numbers, such as {symbols[reals[0]]:.40}, with {len(reals):,} "
            "distinct values, but the model takes discrete symbols. Bin the values into a few categories. If "
            "they are labels, pass --format text (in Python, format)."
        )


def _iter_lines(content: str) -> Lines:
    lines = (match[0] for match in re.finditer(r"(?m)^.*$", content))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _infer_format(content: str) -> str:
    sample = [line for _, line in itertools.islice(_iter_lines(content), FORMAT_SAMPLE_LINES)]
    rows = [_split_conllu_line(line) for line in sample if CONLLU_TOKEN.match(line)]
    if any(len(cells) == CONLLU_COLUMNS and cells[0] == "1" and "_" in cells[2:] for cells in rows):
        return "conllu"
    from_first_record = list(itertools.dropwhile(lambda line: not line.lstrip().startswith(">"), sample))
    body = [line.strip() for line in from_first_record if line.lstrip()[0] not in ">;"]
    is_fasta = len(sample) - len(from_first_record) <= 3 and 2 * sum(
        bool(RESIDUES.fullmatch(line)) for line in body
    ) > len(body)
    return "fasta" if is_fasta else "text"


def _parse_text(lines: Lines, by: str | None) -> Iterator[TokenChunk]:
    for _, line in lines:
        yield TokenChunk(
            line.strip() if by == "characters" else line.split(maxsplit=MAX_TOKENS), is_first=True
        )


def _parse_fasta(path: FilePath, lines: Lines, skipped_lines: list[int]) -> Iterator[TokenChunk]:
    header_line, is_first = 0, True  # header_line is 0 before the first record
    for number, line in itertools.chain(lines, [(0, ">")]):
        line = line.strip()
        if line.startswith(">"):
            if header_line and is_first:
                raise ValueError(f"{path}, line {header_line}: this record has no sequence.")
            header_line, is_first = number, True
        elif line.startswith((";", "#")):
            continue
        elif (
            not header_line
            and is_first
            and not (RESIDUES.fullmatch(line) and line in (line.upper(), line.lower()))
        ):
            skipped_lines.append(number)
        elif RESIDUES.fullmatch(letters := "".join(line.split())):
            yield TokenChunk(letters.upper(), is_first)
            is_first = False
        else:
            invalid = RESIDUES.sub("", letters)[0]
            raise ValueError(
                f"{path}, line {number}: a FASTA sequence holds letters, * and -, but this has {invalid!r}."
            )


def _split_conllu_line(line: str) -> list[str]:
    match = CONLLU_TOKEN.match(line)
    delimiter = match[2] if match else "\t"
    if delimiter in "\t ":  # standard CoNLL-U has no quoting
        cells = line.split("\t" if "\t" in line else None)
    else:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
    cells = [cell.strip() for cell in cells]
    return cells if any(cells[CONLLU_COLUMNS:]) else cells[:CONLLU_COLUMNS]


def _parse_conllu(path: FilePath, lines: Lines, skipped_lines: list[int]) -> Iterator[TokenChunk]:
    """A sentence begins at word 1, so blank lines are not needed."""
    last_id = 0
    for number, line in lines:
        if line.lstrip(' "').startswith("#") or not line.strip("\t;,| "):
            continue
        cells = _split_conllu_line(line)
        if not last_id and not (CONLLU_TOKEN.match(line) and re.match(r'\s*"?[01]\b', line)):
            skipped_lines.append(number)
        elif len(cells) != CONLLU_COLUMNS:
            raise ValueError(
                f"{path}, line {number}: CoNLL-U has 10 columns with tabs between, but this has {len(cells)}."
            )
        elif re.fullmatch(r"\d+[-.]\d+", cells[0]):  # a multiword token, or an empty node
            continue
        elif cells[0] not in ("1", str(last_id + 1)):
            raise ValueError(
                f"{path}, line {number}: the word's ID must be 1 or {last_id + 1}, but is {cells[0]!r:.40}."
            )
        elif not cells[1]:
            raise ValueError(f"{path}, line {number}: the word is missing.")
        else:
            last_id = int(cells[0])
            yield TokenChunk(cells[1:2], last_id == 1, cells[3].upper().strip("_"))
