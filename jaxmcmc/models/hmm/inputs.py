"""Validate the observations and the prior."""

from typing import Any, NamedTuple

import numpy as np

from jaxmcmc import checks
from jaxmcmc.models.hmm.corpus import Corpus

MAX_STATES = 1024
MAX_EMISSIONS = 2**26  # states times symbols
MAX_TOKEN_STATES = 2**28  # tokens times states


class Tokens(NamedTuple):
    """All sequences concatenated, so that no work is spent on padding."""

    symbols: Any  # (token,)
    is_first: Any  # (token,): whether it begins a sequence


class Prior(NamedTuple):
    alpha: Any  # (state,)
    beta: Any  # (symbol,)


def read_tokens(
    observations: Any, limit: int | None, name: str = "observations", limit_name: str = "num_symbols"
) -> Tokens:
    """Convert one sequence of integers below `limit`, a list of them, or a `Corpus`."""
    observations = observations.sequences if isinstance(observations, Corpus) else observations
    expected = f"{name} must be a sequence of integers from 0, or a list of such sequences"
    if isinstance(observations, str | bytes | dict | set) or not np.iterable(observations):
        raise TypeError(f"{expected}, but got {observations!r:.60}.")
    items = np.asarray(observations) if hasattr(observations, "__array__") else list(observations)
    is_nested = len(items) > 0 and np.iterable(items[0]) and not isinstance(items[0], str)
    try:
        sequences = [np.asarray(sequence) for sequence in (items if is_nested else [items])]
    except ValueError:
        raise ValueError(f"{expected}, but it mixes numbers with sequences.") from None
    for sequence in sequences:
        if sequence.ndim != 1 or sequence.dtype.kind not in "biuf":
            raise TypeError(
                f"{expected}, but it holds {sequence.tolist()!r:.60}. "
                "Encode labels with np.unique(..., return_inverse=True)."
            )
    lengths = np.array([len(sequence) for sequence in sequences])
    symbols, starts = np.concatenate(sequences), np.cumsum(lengths) - lengths
    if not symbols.size:
        raise ValueError(f"{expected}, but it is empty. Pass at least one token.")

    is_valid = (symbols >= 0) & (symbols < (limit or MAX_EMISSIONS)) & (symbols == np.floor(symbols))
    if not is_valid.all():
        index = int(is_valid.argmin())
        sequence_index = np.searchsorted(starts, index, side="right") - 1
        subscript = f"[{sequence_index}]" * is_nested + f"[{index - starts[sequence_index]}]"
        bound = f"{limit_name} ({limit})" if limit else f"{MAX_EMISSIONS:,}"
        raise ValueError(
            f"{name} must be whole numbers from 0 and below {bound}, but {name}{subscript} is "
            f"{symbols[index]}. Number them 0, 1, 2 and so on."
        )
    is_first = np.zeros(len(symbols), bool)
    is_first[starts[lengths > 0]] = True
    return Tokens(symbols.astype(np.int32), is_first)


def read_training_tokens(observations: Any, num_symbols: int | None, vocabulary: Any) -> Tokens:
    """As `read_tokens`, but reject unobserved tokens, which the sweeps do not support."""
    if vocabulary is None:
        return read_tokens(observations, num_symbols)
    if num_symbols is not None and num_symbols < len(vocabulary):
        raise ValueError(f"num_symbols is {num_symbols}, but the vocabulary has {len(vocabulary)} symbols.")
    tokens = read_tokens(observations, len(vocabulary) + 1, limit_name="len(symbols) + 1")
    if unseen_count := np.sum(tokens.symbols == len(vocabulary)):
        raise ValueError(
            f"{unseen_count:,} tokens are not in the vocabulary, and a fit needs every token. Add them to "
            "symbols, or apply an existing fit with hmm.state_probabilities."
        )
    return tokens


def read_prior(alpha: Any, beta: Any, num_states: int, num_symbols: int) -> Prior:
    num_states = checks.require_count("num_states", num_states)
    num_symbols = checks.require_count("num_symbols", num_symbols)
    if num_states > MAX_STATES or num_states * num_symbols > MAX_EMISSIONS:
        raise ValueError(
            f"num_states must be at most {MAX_STATES}, and num_states * num_symbols at most "
            f"{MAX_EMISSIONS:,}, but they are {num_states:,} and {num_symbols:,}. Merge the rare symbols."
        )
    return Prior(
        _broadcast_concentration(alpha, "alpha", num_states, "state"),
        _broadcast_concentration(beta, "beta", num_symbols, "symbol"),
    )


def require_token_states(length: int, num_states: int) -> None:
    if length * num_states > MAX_TOKEN_STATES:
        raise ValueError(
            f"tokens times states must be at most {MAX_TOKEN_STATES:,}, but they are {length:,} and "
            f"{num_states:,}."
        )


def _broadcast_concentration(concentration: Any, name: str, count: int, item: str) -> np.ndarray:
    values = checks.convert_to_array(concentration, name).astype(float)
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"{name} must be a number, or have a value for each of the {count} {item}s, but has shape "
            f"{values.shape}."
        )
    in_range = lambda x: (x >= 1e-30) & (x <= 1e30)  # noqa: E731
    checks.require_each(values, in_range, name, "positive, from 1e-30 to 1e30", "Try 1.")
    return np.broadcast_to(values, count)
