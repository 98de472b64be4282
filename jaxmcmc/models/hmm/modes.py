"""Select the chains of one posterior mode, and diagnose the run in terms of that mode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.diagnostics.diagnostic import Diagnostic, sort_errors_first
from jaxmcmc.diagnostics.estimates import estimate_leaves
from jaxmcmc.diagnostics.mixing import SAMPLING_THRESHOLDS
from jaxmcmc.models.hmm.inputs import Prior, Tokens
from jaxmcmc.models.hmm.likelihood import compute_log_likelihood
from jaxmcmc.models.hmm.sampler import MATRICES
from jaxmcmc.result import Result

MODE_SEPARATION = 2  # standard deviations; an equal mixture of normals is bimodal beyond this
MIN_LOG_JOINT_SD = 1.0  # nats; where the states are almost certain, a chain's log joint may be constant
MIN_MODE_CHAINS = 4  # that must agree before their mode is trusted, as for R-hat
NEGLIGIBLE_LOG_WEIGHT = 10  # nats
RANGE_FACTOR = 1.5  # a new draw often leaves the range of n others in one of many entries, but not by half
# Among chains in different modes, these only repeat that fact.
MIXING_CODES = {"high_rhat", "low_ess", "drift", "target_ess_not_reached"}


def compute_log_likelihoods(positions: dict[str, Any], tokens: Tokens) -> np.ndarray:
    """Of each chain's matrices, which are shaped (chain, ...)."""
    chains = zip(*(positions[name] for name in MATRICES), strict=True)
    return np.array([compute_log_likelihood(dict(zip(MATRICES, own, strict=True)), tokens) for own in chains])


def find_chains_in_mode(best: int, result: Result, emission_sums: np.ndarray) -> np.ndarray:
    """Return a mask of the chains whose means are all within `MODE_SEPARATION` of chain `best`."""
    if result.num_draws < 2:
        return np.arange(result.num_chains) == best
    mean, square = emission_sums / result.num_draws
    moments = [(mean, np.maximum(square - mean**2, 0))]
    for leaf in result.draws["transition"], result.draws["share"], result.stats["lp"]:
        moments.append((leaf.mean(axis=1, dtype=float), leaf.var(axis=1, dtype=float)))
    is_close = [
        (mean - mean[best]) ** 2 <= MODE_SEPARATION**2 * (variance + variance[best]) / 2 + 1e-12
        for mean, variance in moments
    ]
    # A chain that changes mode during the draws has so large a variance that it passes those tests.
    mean, variance = moments[-1]
    variance = np.maximum(np.minimum(variance, variance[best]), MIN_LOG_JOINT_SD**2)
    is_close.append((mean - mean[best]) ** 2 <= MODE_SEPARATION**2 * variance)
    return np.all([each.reshape(len(each), -1).all(axis=1) for each in is_close], axis=0)


def select_mode(result: Result, in_mode: np.ndarray, tokens: Tokens, prior: Prior) -> Result:
    """The result of the chains `in_mode`."""
    if in_mode.all():
        return result
    by_chain = result.draws, result.stats, result.last_positions
    draws, stats, positions = jax.tree.map(lambda leaf: leaf[in_mode], by_chain)
    selected = replace(
        result, draws=draws, stats=stats, last_positions=positions, num_chains=int(in_mode.sum())
    )
    diagnostics = [
        _diagnose_other_chains(result, in_mode, tokens, prior),
        *_diagnose_mixing(selected),
        *(each for each in result.diagnostics if each.code not in MIXING_CODES),
    ]
    return replace(selected, diagnostics=sort_errors_first(diagnostics))


def _diagnose_other_chains(result: Result, in_mode: np.ndarray, tokens: Tokens, prior: Prior) -> Diagnostic:
    """It is a note if enough chains agree, and every other mode that was found has a negligible weight."""
    log_likelihoods = compute_log_likelihoods(result.last_positions, tokens)
    is_late = ~in_mode & _find_late_chains(result, in_mode)
    deficits = np.median(log_likelihoods[in_mode]) - log_likelihoods[~in_mode & ~is_late]
    matrices = {name: result.last_positions[name][in_mode.argmax()] for name in MATRICES}
    min_deficit = NEGLIGIBLE_LOG_WEIGHT - _bound_log_prior_mass(matrices, prior, len(tokens.symbols))

    count = int(in_mode.sum())
    sentences = [
        f"The estimates are from the {count} of {len(in_mode)} chains that reached one mode in warm-up."
    ]
    if is_late.any():
        sentences.append(f"{is_late.sum()} more reached it during the draws, too late to be included.")
    if deficits.size:
        least = round(deficits.min())
        comparison = (
            f"lower by {least:,} or more"
            if least > 0
            else f"up to {-least:,} higher"
            if least
            else "at best equal"
        )
        sentences.append(
            f"The other {deficits.size} ended in different modes, which assign other states to the tokens, "
            f"with a log likelihood that is {comparison}."
        )
    if count >= MIN_MODE_CHAINS and (deficits > min_deficit).all():
        if deficits.size:
            sentences.append("Those modes have a negligible weight, and can be ignored.")
        return Diagnostic("separate_modes", "note", " ".join(sentences), value=count)
    sentences.append(
        "Read the states as one plausible assignment: their probabilities omit any other mode. To look for "
        f"a better one, raise num_warmup from {result.num_warmup:,}, or compare runs with another seed. A "
        "lower num_states usually gives fewer modes."
    )
    return Diagnostic("separate_modes", "error", " ".join(sentences), value=count)


def _bound_log_prior_mass(matrices: dict[str, np.ndarray], prior: Prior, token_count: int) -> float:
    """A lower bound for the mode around `matrices`, which is at least 1 / tokens wide in each parameter.

    A mode's weight is its likelihood times its prior mass, and another mode's prior mass is at most 1.
    """
    from scipy.special import gammaln, xlogy

    log_mass = 0.0
    for name, concentration in zip(MATRICES, (prior.alpha, prior.alpha, prior.beta), strict=True):
        rows = np.maximum(np.atleast_2d(matrices[name]).astype(float), 1 / token_count)
        log_normalizer = gammaln(concentration.sum()) - gammaln(concentration).sum()
        log_densities = log_normalizer + xlogy(concentration - 1, rows).sum(axis=1)
        log_mass += np.minimum(log_densities - (len(concentration) - 1) * np.log(token_count), 0).sum()
    return log_mass


def _find_late_chains(result: Result, in_mode: np.ndarray) -> np.ndarray:
    """Those whose log joint began below that of every draw in the mode, and whose last draw is typical."""
    log_joints = result.stats["lp"]
    is_late = log_joints[:, 0] < log_joints[in_mode].min()
    for leaf in *result.draws.values(), log_joints:
        low, high = leaf[in_mode].min(axis=(0, 1)), leaf[in_mode].max(axis=(0, 1))
        is_typical = np.abs(leaf[:, -1] - (low + high) / 2) <= RANGE_FACTOR * (high - low) / 2
        is_late &= is_typical.reshape(len(leaf), -1).all(axis=1)
    return is_late


def _diagnose_mixing(result: Result) -> Iterator[Diagnostic]:
    """R-hat and ESS among the chains of one mode, whose labels are aligned."""
    names = [*result.estimates().index, "the log density"]
    leaves = [*jax.tree.leaves(result.draws), result.stats["lp"]]
    estimates = estimate_leaves(leaves)
    if not (varying := np.flatnonzero(estimates.sd > 0)).size:
        return
    ess, required = np.nan_to_num(estimates.ess[varying]), MIN_MODE_CHAINS * SAMPLING_THRESHOLDS.ess_per_chain
    advice = "Raise num_draws or thin."
    if ess.min() < required:
        name = names[varying[ess.argmin()]]
        message = (
            f"Within that mode, the effective sample size (ESS) of {name} is only {ess.min():.0f}, and "
            f"estimates need {required}. {advice}"
        )
        yield Diagnostic("low_ess", "error", message, name, ess.min(), required)
        return
    series = np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=-1)[..., varying]
    rhat = np.nan_to_num(arviz_compat.compute_rank_rhat(np.moveaxis(series, -1, 0)), nan=np.inf)
    if rhat.max() > SAMPLING_THRESHOLDS.rhat:
        name = names[varying[rhat.argmax()]]
        message = f"Within that mode, the chains disagree on {name}: R-hat is {rhat.max():.3f}. {advice}"
        yield Diagnostic("high_rhat", "error", message, name, rhat.max(), SAMPLING_THRESHOLDS.rhat)
