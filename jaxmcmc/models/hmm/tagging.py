"""Estimate each token's state within one posterior mode, from running sums."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics.diagnostic import SamplingWarning
from jaxmcmc.model_info import compute_max_sweeps
from jaxmcmc.models.hmm import labels, modes, rows, sampler
from jaxmcmc.models.hmm.corpus import Corpus, describe_reading
from jaxmcmc.models.hmm.inputs import Prior, Tokens, read_prior, read_training_tokens, require_token_states
from jaxmcmc.population import PerChain
from jaxmcmc.resources import require_memory
from jaxmcmc.result import Result

OPTIONS = {
    "num_chains",
    "num_warmup",
    "num_draws",
    "thin",
    "target_ess",
    "dtype",
    "seed",
    "progress",
    "checkpoint",
}
PRIOR_TOKENS = 100  # cap on the sum of the default beta, so that the prior does not dominate the data
THIN, TARGET_ESS = 4, 1000
STORED_SYMBOLS = 8  # the most frequent, whose emission probabilities are stored as draws too
MAX_STORED_VALUES = 2**25
LONG_SEQUENCE = 500  # tokens


@dataclass(frozen=True, eq=False)
class Tagging:
    """Posterior means within one mode. `result` has that mode's draws and diagnostics."""

    corpus: Corpus
    result: Result
    start: np.ndarray
    transition: np.ndarray
    emission: np.ndarray
    probabilities: np.ndarray  # (token, state)
    in_mode: np.ndarray  # (chain,): whether the chain is included in the means
    log_joints: np.ndarray  # (chain, draw), of every chain
    alpha: Any
    beta: Any

    @property
    def states(self) -> np.ndarray:
        """Each token's most likely state."""
        return self.probabilities.argmax(axis=1)

    def count_tags(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the gold tag names and the counts shaped (state, tag), or None without gold tags."""
        if self.corpus.tags is None:
            return None
        known = self.corpus.tags != ""
        names, gold = np.unique(self.corpus.tags[known], return_inverse=True)
        shape = len(self.start), len(names)
        counts = np.bincount(self.states[known] * len(names) + gold, minlength=shape[0] * shape[1])
        return names, counts.reshape(shape)

    def list_state_tags(self) -> list[str] | None:
        """Each state's most frequent gold tag, or "" if it has no tagged token. None without gold tags."""
        table = self.count_tags()
        return table and [str(table[0][row.argmax()]) if row.any() else "" for row in table[1]]

    @property
    def accuracy(self) -> float | None:
        """Many-to-one accuracy: each state is mapped to its most frequent gold tag."""
        table = self.count_tags()
        return None if table is None else float(table[1].max(axis=1).sum() / table[1].sum())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RunningSums:
    """Per-chain sums of the values that are too large to store: emissions and state indicators."""

    states: np.ndarray  # (chain, token, state)
    emission: np.ndarray  # (power, chain, state, symbol)
    best_chain: np.ndarray  # a scalar: the chain with the highest likelihood at the end of warm-up

    def select_stored(self, kept: dict[str, Any]) -> dict[str, Any]:
        return kept["stored"]

    def add_draws(self, chains: slice, kept: dict[str, Any]) -> None:
        emission = kept["emission"].astype(float)
        self.emission[0, chains] += np.einsum("dswc->csw", emission)
        self.emission[1, chains] += np.einsum("dswc,dswc->csw", emission, emission)
        for chain, states in zip(self.states[chains], np.moveaxis(kept["states"], -1, 0), strict=True):
            cells = states + np.arange(0, chain.size, chain.shape[1])
            np.add.at(chain.reshape(-1), cells.ravel(), np.uint32(1))


def tag(
    corpus: Corpus,
    num_states: int,
    *,
    alpha: Any = 1.0,
    beta: Any = None,
    sweep: str = "blocked",
    **options: Any,
) -> Tagging:
    """Fit a hidden Markov model, and estimate each token's state. Memory does not grow with the draws.

    The chain with the highest likelihood after warm-up defines the mode. Only chains in it are averaged.

    Args:
        corpus: From `hmm.read`.
        num_states: The number of hidden states.
        alpha: The Dirichlet prior of `start` and of each row of `transition`.
        beta: The Dirichlet prior of each row of `emission`. By default min(1, 100 / number of symbols).
        sweep: `"blocked"`, `"checkerboard"` or `"shuffled"`.
        **options: `num_chains`, `num_warmup`, `num_draws`, `thin`, `target_ess`, `dtype`, `seed` and
            `progress`, `checkpoint`, as for `jm.sample`.
    """
    if not isinstance(corpus, Corpus):
        raise TypeError(f"corpus must come from hmm.read(path) or be a Corpus, but got {corpus!r:.60}.")
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"hmm.tag takes the options {sorted(OPTIONS)}, but got {sorted(unknown)}.")
    num_symbols, tokens = len(corpus.symbols), read_training_tokens(corpus, None, corpus.symbols)
    beta = min(1.0, PRIOR_TOKENS / num_symbols) if beta is None else beta
    prior, length = read_prior(alpha, beta, num_states, num_symbols), len(tokens.symbols)
    require_token_states(length, num_states)
    options = _add_default_sizes(
        {name: value for name, value in options.items() if value is not None}, length, num_states, num_symbols
    )
    num_chains = checks.require_count("num_chains", options["num_chains"])
    require_memory(
        num_chains * num_states * (16 * length + 64 * num_symbols),
        f"{num_chains:,} chains",
        "Lower num_chains.",
    )

    sums = RunningSums(
        np.zeros((num_chains, length, num_states), np.uint32),
        np.zeros((2, num_chains, num_states, num_symbols)),
        np.zeros((), int),
    )
    starts = _build_initial_positions(tokens, prior, num_chains)
    frequent = np.sort(
        np.argsort(-np.bincount(tokens.symbols, minlength=num_symbols), kind="stable")[:STORED_SYMBOLS]
    )

    def fit_reference(position: dict[str, Any], log_joints: np.ndarray) -> np.ndarray:
        # The joint density would favour a mode whose states are certain over one of higher likelihood.
        best = sums.best_chain[...] = int(np.argmax(modes.compute_log_likelihoods(position, tokens)))
        return labels.fit_reference(
            {"states": position["states"][best, None]}, log_joints[best, None], prior.alpha
        )

    def keep(draw: dict[str, Any]) -> dict[str, Any]:
        share = rows.count_pairs(draw["states"], 0, (num_states, 1))[:, 0] / length
        stored = {
            "start": draw["start"],
            "transition": draw["transition"],
            "emission": draw["emission"][:, frequent],
        }
        return {"stored": stored | {"share": share}, "emission": draw["emission"], "states": draw["states"]}

    model_info = {
        "dims": sampler.DIMS | {"share": ["state"]},
        "coords": {"symbol": [corpus.symbols[symbol] for symbol in frequent]},
        "accumulator": sums,
        "fit_keep_params": fit_reference,
        "kept_must_mix": False,
    }
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        all_chains = sampler.run_sweeps(
            tokens, prior, sweep, starts, True, options | {"keep": keep}, **model_info
        )
    in_mode = modes.find_chains_in_mode(int(sums.best_chain), all_chains, sums.emission)
    result, count = (
        modes.select_mode(all_chains, in_mode, tokens, prior),
        in_mode.sum() * all_chains.num_draws,
    )
    result.warn_unless_converged()
    emission = sums.emission[0].sum(axis=0, where=in_mode[:, None, None]) / count
    probabilities = sums.states.sum(axis=0, where=in_mode[:, None, None]) / count
    means = result.mean["start"], result.mean["transition"], emission, probabilities
    tagging = Tagging(corpus, result, *means, in_mode, all_chains.stats["lp"], alpha, beta)
    # The draws hold only a few symbols' emissions, so a saved result needs these to tag new text.
    model_data = describe_reading(corpus) | {
        "mean": {name: getattr(tagging, name) for name in sampler.MATRICES},
        "symbols": list(corpus.symbols),
        "state_tags": tagging.list_state_tags(),
    }
    return replace(tagging, result=replace(result, model_data=model_data))


def _add_default_sizes(
    options: dict[str, Any], length: int, num_states: int, num_symbols: int
) -> dict[str, Any]:
    """A large corpus mixes slowly, so it gets fewer, longer chains."""
    size = (length + num_symbols) * num_states
    defaults = {"num_chains": 64 if size <= 2**17 else 16 if size <= 2**23 else 4, "thin": THIN}
    if not options.keys() & {"num_draws", "target_ess"}:
        storable_draws = max(
            64, MAX_STORED_VALUES // (defaults["num_chains"] * num_states * (num_states + STORED_SYMBOLS))
        )
        max_draws = min(compute_max_sweeps(length + num_states * num_symbols) // (2 * THIN), storable_draws)
        defaults |= {"num_draws": max_draws, "target_ess": TARGET_ESS}
    return defaults | options


def _build_initial_positions(tokens: Tokens, prior: Prior, num_chains: int) -> Any:
    """Start half of the chains with long segments, which sweeps reach slowly from random states."""
    random_start, length = sampler.build_initial_position(None, tokens, prior), len(tokens.symbols)
    if length < LONG_SEQUENCE * tokens.is_first.sum() or num_chains == 1:
        return random_start
    rng = np.random.default_rng(0)
    segment_lengths = np.geomspace(length**0.4, length**0.75, num_chains // 2).astype(int)
    states = [rng.permutation(length // n + 1).repeat(n)[:length] % len(prior.alpha) for n in segment_lengths]
    segmented_starts = sampler.build_initial_position(PerChain(np.array(states)), tokens, prior).tree
    remaining_count = num_chains - len(segment_lengths)
    return PerChain(
        jax.tree.map(
            lambda many, one: np.concatenate([many, [one] * remaining_count]), segmented_starts, random_start
        )
    )
