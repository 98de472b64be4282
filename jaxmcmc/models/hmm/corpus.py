"""Sequences of symbol indices that keep a reference to their vocabulary."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


class EncodedSequence(np.ndarray):
    """Indices into `symbols`, where `len(symbols)` marks an unobserved token.

    Slices, copies and concatenations keep `symbols`. Arithmetic returns a plain array.
    """

    symbols: Sequence[str] | None

    def __array_finalize__(self, source: Any) -> None:
        self.symbols = getattr(source, "symbols", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        is_join = function in (np.concatenate, np.hstack, np.stack, np.vstack)
        return attach_vocabulary(result, get_vocabulary(args[0])) if is_join else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return attach_vocabulary, (np.asarray(self), self.symbols)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


@dataclass(frozen=True, eq=False)
class Corpus:
    """Sequences of indices into `symbols`. The index `len(symbols)` marks an unobserved token.

    Args:
        sequences: An integer array for each sequence.
        symbols: The vocabulary.
        tags: The gold tag of each token, or "", with the sequences concatenated.
        format: `"text"`, `"conllu"` or `"fasta"`.
        notes: The reader's warnings.
        by: The token unit, `"words"` or `"characters"`.
        lowercase: Whether the tokens were converted to lower case.
        unseen_tokens: The text of each unobserved token, in order.
    """

    sequences: list[np.ndarray]
    symbols: list[str]
    tags: np.ndarray | None = None
    format: str = "text"
    notes: tuple[str, ...] = ()
    by: str = "words"
    lowercase: bool = False
    unseen_tokens: Sequence[str] = ()

    def __post_init__(self) -> None:
        sequences = [attach_vocabulary(sequence, self.symbols) for sequence in self.sequences]
        object.__setattr__(self, "sequences", sequences)

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def unseen_count(self) -> int:
        """The number of tokens that are not in `symbols`."""
        return int(np.sum(np.concatenate(self.sequences) == len(self.symbols)))


def describe_reading(corpus: Corpus) -> dict[str, Any]:
    """For `Result.model_data`, so that a later file is tokenised in the same way."""
    return {"reading": {"format": corpus.format, "by": corpus.by, "lowercase": corpus.lowercase}}


def attach_vocabulary(indices: Any, symbols: Sequence[str] | None) -> EncodedSequence:
    sequence = np.asarray(indices).view(EncodedSequence)
    sequence.symbols = symbols
    return sequence


def get_vocabulary(observations: Any) -> Sequence[str] | None:
    """Return the vocabulary of a `Corpus` or of sequences taken from one, and None for plain integers."""
    items = observations if isinstance(observations, list | tuple) else [observations]
    encoded = (item.symbols for item in items if isinstance(item, Corpus | EncodedSequence))
    first, *others = {id(symbols): symbols for symbols in encoded if symbols is not None}.values() or [None]
    if first is not None and any(list(other or ()) != list(first) for other in others):
        raise ValueError(
            "the sequences were read with different vocabularies. Read the later files with "
            "hmm.read(path, symbols=first.symbols)."
        )
    return first


def encode_tokens(tokens: Sequence[str], symbols: Sequence[str]) -> np.ndarray:
    """Return each token's index in `symbols`, or `len(symbols)` if it is absent."""
    index_by_symbol = {symbol: index for index, symbol in enumerate(symbols)}
    indices = map(index_by_symbol.get, tokens, itertools.repeat(len(symbols)), strict=False)
    return np.fromiter(indices, np.int32, len(tokens))


def describe_unseen(unseen_count: int, token_count: int) -> str:
    return f"{unseen_count:,} of {token_count:,} tokens are not in the vocabulary, so are unobserved."
