"""Sample the posterior of the matrices and the states."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.kernels.exact import Exact
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.model_info import ModelInfo, compute_max_sweeps
from jaxmcmc.models.hmm import labels, rows
from jaxmcmc.models.hmm.corpus import Corpus, describe_reading, get_vocabulary
from jaxmcmc.models.hmm.inputs import Prior, Tokens, read_prior, read_tokens, read_training_tokens
from jaxmcmc.models.hmm.states import SWEEPS, Factors
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.result import Result
from jaxmcmc.sampling import sample_model
from jaxmcmc.trees import PyTree

MATRICES = ("start", "transition", "emission")
DIMS = {"start": ["state"], "transition": ["state", "next_state"], "emission": ["state", "symbol"]}


def sample(
    observations: Any,
    num_states: int,
    *,
    num_symbols: int | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    sweep: str = "blocked",
    align: bool = True,
    init: Any = None,
    **options: Any,
) -> Result:
    """Sample `start`, `transition` and `emission`. A `keep` function is also given `states`.

    Args:
        observations: A sequence of integers from 0, a list of them, or a `Corpus`. `states` concatenates all
            sequences. The vocabulary of a `Corpus`, or of its sequences, becomes `result.coords["symbol"]`.
        num_states: The number of hidden states.
        num_symbols: By default the size of the vocabulary or of `beta`, or the largest symbol plus 1.
        alpha: The Dirichlet prior of `start` and of each row of `transition`: a number, or one per state.
        beta: The Dirichlet prior of each row of `emission`: a number, or one per symbol.
        sweep: `"blocked"`, `"checkerboard"` or `"shuffled"`.
        align: Match the labels of states with equal `alpha` across chains and draws.
        init: Initial states, shaped like `observations`; `PerChain` of (chain, token); or an earlier
            result for as many tokens, whose chains' last states are used.
        **options: Those of `jm.sample`, except `kernel`.
    """
    if align not in (True, False):
        raise TypeError(f"align must be True or False, but got {align!r}.")
    if "kernel" in options:
        raise TypeError("hmm.sample takes no kernel. Select the sampler with sweep.")
    if num_symbols is not None:
        num_symbols = checks.require_count("num_symbols", num_symbols)
    vocabulary = get_vocabulary(observations)
    tokens = read_training_tokens(observations, num_symbols, vocabulary)
    observed_count = int(tokens.symbols.max()) + 1 if vocabulary is None else len(vocabulary)
    num_symbols = num_symbols or max(observed_count, np.size(beta))
    prior = read_prior(alpha, beta, num_states, num_symbols)
    coords = {}
    if vocabulary is not None:
        coords["symbol"] = [*vocabulary, *(f"<unused {i}>" for i in range(observed_count, num_symbols))]
    if isinstance(init, Result):  # the position caches counts, which must be those of these observations
        init = _get_last_states(init, options.get("num_chains"))
    start = build_initial_position(init, tokens, prior)
    result = run_sweeps(tokens, prior, sweep, start, align, options, coords=coords)
    return (
        replace(result, model_data=describe_reading(observations))
        if isinstance(observations, Corpus)
        else result
    )


def run_sweeps(
    tokens: Tokens,
    prior: Prior,
    sweep: str,
    start: PyTree,
    align: bool,
    options: dict[str, Any],
    **other_info: Any,
) -> Result:
    if not isinstance(sweep, str) or sweep not in SWEEPS:
        raise ValueError(f"sweep must be one of {', '.join(map(repr, SWEEPS))}, but got {sweep!r}.")
    settings = Options(kernel=build_kernel(sweep, prior), **options)
    keep, length, num_states, num_symbols = settings.keep_function, len(tokens.symbols), *map(len, prior)

    def select_draw(position: dict[str, Any], reference: Any = None) -> PyTree:
        draw = {name: position[name] for name in (*MATRICES, "states")}
        draw = labels.relabel_draw(draw, reference, prior.alpha) if align else draw
        return draw if keep else {name: draw[name] for name in MATRICES}

    model_info = ModelInfo(
        dims={} if keep else DIMS,
        monitor=partial(labels.compute_label_invariants, tokens=tokens, prior=prior),
        kept_must_mix=align,
        min_chains=32 if (length + num_symbols) * num_states <= 2**20 else 4,
        max_steps=compute_max_sweeps(length + num_states * num_symbols),
        keep_params=np.zeros(length, np.int32) if align else None,
        fit_keep_params=partial(labels.fit_reference, alpha=prior.alpha) if align else None,
    )
    return sample_model(
        logdensity, start, (tokens, prior), settings.with_view(select_draw), replace(model_info, **other_info)
    )


def build_kernel(sweep: str, prior: Prior) -> Gibbs:
    """The position caches the states' counts, which the row draws, density and diagnostics all use."""

    def draw_rows(key: jax.Array, position: dict[str, Any], data: tuple[Tokens, Prior]) -> PyTree:
        return rows.draw_rows(key, position["counts"], data[1])

    def draw_states(key: jax.Array, position: dict[str, Any], data: tuple[Tokens, Prior]) -> PyTree:
        states = SWEEPS[sweep](key, Factors.from_matrices(position), data[0], position["states"])
        return states, rows.count_events(states, *data)

    def swap_labels(key: jax.Array, position: dict[str, Any], data: tuple[Tokens, Prior]) -> PyTree:
        return rows.swap_labels(key, position["states"], position["counts"], data[1])

    blocks: dict[Any, Any] = {("counts", "states"): Exact(swap_labels)} if np.ptp(prior.alpha) else {}
    return Gibbs(blocks | {MATRICES: Exact(draw_rows), ("states", "counts"): Exact(draw_states)})


def logdensity(position: dict[str, Any], data: tuple[Tokens, Prior]) -> jax.Array:
    return rows.compute_log_joint(position["counts"], data[1])


def build_initial_position(init: Any, tokens: Tokens, prior: Prior) -> PyTree:
    size, num_symbols, length = len(prior.alpha), len(prior.beta), len(tokens.symbols)
    shapes = {"start": (size,), "transition": (size, size), "emission": (size, num_symbols)}
    if init is None:
        # Small counts that are equal for all states make the first row draws differ between chains.
        frequencies = np.bincount(tokens.symbols, minlength=num_symbols)
        emissions = np.ceil(frequencies * min(num_symbols / length, 1 / size))
        counts = rows.Counts(
            np.ones((size + 1, size), np.int32), np.tile(emissions.astype(np.int32), (size, 1))
        )
        states = np.random.default_rng(0).integers(size, size=length, dtype=np.int32)
        return {
            **{name: np.zeros(shape) for name, shape in shapes.items()},
            "states": states,
            "counts": counts,
        }

    per_chain = isinstance(init, PerChain)
    initial = read_tokens(init.tree if per_chain else init, size, "init", "num_states")
    chains = int(initial.is_first.sum()) if per_chain else 1
    if len(initial.symbols) != chains * length:
        raise ValueError(
            f"init must give each chain a state for each of the {length:,} tokens, but holds "
            f"{len(initial.symbols):,} for {chains:,}."
        )
    states = initial.symbols.reshape(chains, length)
    starts = {name: np.zeros((chains, *shape)) for name, shape in shapes.items()}
    starts |= {"states": states, "counts": _count_per_chain(states, tokens, prior)}
    return PerChain(starts) if per_chain else jax.tree.map(lambda leaf: leaf[0], starts)


def _get_last_states(result: Result, num_chains: int | None) -> PerChain:
    if not isinstance(result.last_positions, dict) or "states" not in result.last_positions:
        raise ValueError("init is a result without last states. Pass one from hmm.sample or hmm.tag.")
    chains = np.arange(checks.require_count("num_chains", num_chains or result.num_chains))
    return PerChain(result.last_positions["states"][chains % result.num_chains])


_count_per_chain = BoundedJit(jax.vmap(rows.count_events, (0, None, None)))
