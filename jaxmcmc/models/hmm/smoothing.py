"""Each token's posterior state probabilities, by forward-backward smoothing of stored matrices."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import checks
from jaxmcmc.files.text import ReadingWarning
from jaxmcmc.models.hmm.corpus import describe_unseen, encode_tokens, get_vocabulary
from jaxmcmc.models.hmm.inputs import Tokens, read_tokens, require_token_states
from jaxmcmc.models.hmm.sampler import MATRICES
from jaxmcmc.models.hmm.states import Factors, filter_forward, find_sequence_ends, multiply_rows
from jaxmcmc.models.hmm.tagging import Tagging
from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.result import Result
from jaxmcmc.tracing import Traced, trace

BATCH_ELEMENTS, MAX_BATCH_SIZE = 2**25, 128


def state_probabilities(result: Result | Tagging, observations: Any, num_draws: int = 1000) -> np.ndarray:
    """Return each token's state probabilities, shaped (token, state), with the sequences concatenated.

    The forward-backward probabilities are averaged over draws of the matrices. That needs no stored states,
    and has less variance than counting them.

    Args:
        result: From `hmm.sample`; or from `hmm.tag`, whose posterior mean matrices are used. Either may have
            been saved and loaded.
        observations: As for `hmm.sample`, and they may be new. A `Corpus`, or sequences from one, are
            translated to the fit's vocabulary, and a symbol outside it is unobserved.
        num_draws: The maximum number of draws to average over.
    """
    draws, vocabulary = get_matrices(result)
    chain_count, draw_count, num_states, num_symbols = draws["emission"].shape
    tokens = _encode_for_fit(observations, vocabulary, num_symbols)
    require_token_states(len(tokens.symbols), num_states)
    stored_count = chain_count * draw_count
    used_count = min(checks.require_count("num_draws", num_draws), stored_count)
    chain, draw = np.divmod(np.arange(used_count) * stored_count // used_count, draw_count)
    total = np.zeros((len(tokens.symbols), num_states))
    batch_size = int(np.clip(BATCH_ELEMENTS // total.size, 1, min(MAX_BATCH_SIZE, stored_count)))

    with jax.enable_x64(draws["start"].dtype == np.float64):
        smooth = trace(_smooth, {name: draws[name][0, 0] for name in MATRICES}, data=tokens)
        for start in range(0, used_count, batch_size):
            members = np.arange(start, start + batch_size)  # the last batch is padded
            indices = chain.take(members, mode="clip"), draw.take(members, mode="clip")
            batch = {name: np.moveaxis(draws[name][indices], 0, -1) for name in MATRICES}
            total += np.asarray(_sum_over_draws(smooth, batch, members < used_count))
    return total / total.sum(axis=1, keepdims=True)


def get_matrices(fit: Result | Tagging) -> tuple[dict[str, np.ndarray], Any]:
    """Return the matrices, shaped (chain, draw, ...), and the vocabulary or None."""
    fit = fit.result if isinstance(fit, Tagging) else fit
    if isinstance(fit, Result) and "mean" in fit.model_data:
        return {name: fit.model_data["mean"][name][None, None] for name in MATRICES}, fit.model_data[
            "symbols"
        ]
    draws = fit.draws if isinstance(fit, Result) else None
    if not (isinstance(draws, dict) and draws.keys() >= set(MATRICES)):
        raise ValueError(
            "result must hold draws of start, transition and emission. Call hmm.sample without keep."
        )
    if not np.allclose(draws["emission"][0, 0].sum(axis=-1), 1, atol=1e-3):
        raise ValueError(
            f"result holds the emission probabilities of only {draws['emission'].shape[-1]} symbols. For "
            "hmm.tag, pass the Tagging, its result, or the file that result.save wrote, not its checkpoint."
        )
    return {name: draws[name] for name in MATRICES}, fit.coords.get("symbol")


def _encode_for_fit(observations: Any, fit_vocabulary: Any, num_symbols: int) -> Tokens:
    """Return tokens that index the fit's symbols, with `num_symbols` for an unobserved token."""
    vocabulary = get_vocabulary(observations)
    if vocabulary is None:
        return read_tokens(observations, num_symbols)
    tokens = read_tokens(observations, len(vocabulary) + 1, limit_name="len(symbols) + 1")
    if fit_vocabulary is None:
        if len(vocabulary) != num_symbols:
            raise ValueError(
                f"observations were read with {len(vocabulary):,} symbols, but result was fitted to plain "
                f"integers with num_symbols={num_symbols}. Pass its vocabulary to hmm.read as symbols."
            )
        return tokens
    indices = np.append(encode_tokens(vocabulary, fit_vocabulary), np.int32(num_symbols))[tokens.symbols]
    unseen_count = int(np.sum(indices == num_symbols))
    if unseen_count > np.sum(tokens.symbols == len(vocabulary)):  # hmm.read has reported the others
        warnings.warn(describe_unseen(unseen_count, len(indices)), ReadingWarning, stacklevel=3)
    return tokens._replace(symbols=indices)


@BoundedJit
def _sum_over_draws(smooth: Traced, batch: dict[str, jax.Array], is_counted: jax.Array) -> jax.Array:
    return jnp.sum(smooth(batch), axis=-1, where=is_counted)


def _smooth(matrices: dict[str, jax.Array], tokens: Tokens) -> jax.Array:
    # An unobserved token has the same likelihood in every state.
    emission = jnp.pad(matrices["emission"], ((0, 0), (0, 1)), constant_values=1)
    factors = Factors.from_matrices(matrices | {"emission": emission})

    def step(following: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        filtered, is_last = inputs
        ratio = following / multiply_rows(filtered, factors.given_previous[:-1])
        smoothed = jnp.where(is_last, filtered, filtered * multiply_rows(ratio, factors.given_next[:-1]))
        return smoothed, smoothed

    filtered = filter_forward(factors, tokens)
    return lax.scan(step, filtered[-1], (filtered, find_sequence_ends(tokens)), reverse=True)[1]
