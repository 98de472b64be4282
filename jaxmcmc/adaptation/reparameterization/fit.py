"""Fit a `Reparameterization` to recent states, and keep it only if it wins on held-out chains."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from jaxmcmc.adaptation.curvature import Probe, estimate_sd
from jaxmcmc.adaptation.reparameterization.assembly import build_map
from jaxmcmc.adaptation.reparameterization.marginals import compute_scale_quantiles
from jaxmcmc.adaptation.reparameterization.parents import MAX_LAYER_SIZE, Parents, find_parents
from jaxmcmc.adaptation.reparameterization.regression import fit_layer
from jaxmcmc.adaptation.reparameterization.scales import Scales, find_scales
from jaxmcmc.adaptation.reparameterization.skew import NORMAL_QUANTILES, fit_skew
from jaxmcmc.adaptation.reparameterization.terms import Terms, measure_terms
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization, convert_to_latent
from jaxmcmc.adaptation.reparameterization.validation import Validator
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Evaluate, Snapshot

MIN_STATES, MAX_STATES = 32, 512  # half are held out, which gives an sd to within 18% and 4%
MAX_DISTANCE = 3.0  # times the median distance from the median state, as in `samples.pool_snapshots`
MAX_SAMPLE_ELEMENTS = 2**21  # states times entries: 16 MiB of float64
PROFILE_COUNT = 5  # states; the median over them ignores up to two chains that have not converged
MAX_RECENTERINGS = 16  # each moves the scales a third of the way or more
MAX_CENTRE_ERROR = 0.05  # nats of log weight, over which a sparse basis stays nearly exact


@np.errstate(all="ignore")
def fit_reparameterization(
    snapshots: Sequence[Snapshot], evaluate: Evaluate, gradient_work: float
) -> Reparameterization | None:
    """A map in NumPy float64, or None if there is no scale or the map would not pay for itself.

    Args:
        snapshots: Recent states of all chains, in the unconstrained coordinates x. The latest is last.
        evaluate: Gives the log density and its gradient in x.
        gradient_work: Operations in one gradient of the log density.
    """
    if len(snapshots[-1].position) < 2:
        return None
    sample, chains = _pool_states(snapshots)
    if len(chains) < MIN_STATES:
        return None
    half = len(chains) // 2
    training, held_out = sample.select_chains(slice(half)), sample.select_chains(slice(half, None))

    def probe(points: np.ndarray) -> Snapshot:
        found = evaluate(np.full(points.shape[1], chains[0]), points)
        return Snapshot(*(array.astype(float) for array in found[:3]))

    validator = Validator(
        held_out, partial(evaluate, chains[half:]), gradient_work, snapshots[-1].position.dtype
    )
    first = _fit_scale_map(training, probe, np.empty(0, int))
    best = first if not first.is_identity and validator.accepts_map(first) else Reparameterization()
    if validator.is_costly(best):
        parents = find_parents(training, probe)
        is_new = np.setdiff1d(parents.strong_scales, first.scale_indices).size or parents.has_local_scales
        if is_new and parents.scales.size and validator.is_costly(best, parents.scales):
            best = _fit_remainder(best, parents, training, probe, validator)
    return None if best.is_identity else best


def _fit_remainder(
    best: Reparameterization, parents: Parents, sample: Snapshot, probe: Probe, validator: Validator
) -> Reparameterization:
    """A map that also follows hyperparameters other than plain scales, or `best` if that is better."""
    inner = best
    if parents.has_local_scales:
        inner = Reparameterization()  # a basis would mix coordinates that have different scales
    elif np.setdiff1d(parents.scales, best.scale_indices).size:
        inner = _fit_scale_map(sample, probe, parents.scales)

    def probe_latent(points: np.ndarray) -> Snapshot:
        return convert_to_latent(inner, probe(inner.compute_position(points)[0]))

    if len(sample.position) <= MAX_LAYER_SIZE and validator.may_accept_layer(inner, best, parents):
        latent = convert_to_latent(inner, sample)
        parents = parents if inner.is_identity else find_parents(latent, probe_latent, parents.scales)
        with suppress(np.linalg.LinAlgError):
            candidate = inner._replace(layer=fit_layer(latent, parents, probe_latent))
            if validator.accepts_layer(candidate, best, parents.scales):
                return candidate
    return inner if best.is_identity and not inner.is_identity and validator.accepts_map(inner) else best


def _fit_scale_map(sample: Snapshot, probe: Probe, fixed: np.ndarray) -> Reparameterization:
    """The map without a layer, or the identity if there is no scale."""
    scales = find_scales(sample, probe, fixed)
    if scales is not None and (terms := measure_terms(sample, scales, probe)) is not None:
        with suppress(np.linalg.LinAlgError):
            return _fit_marginals(sample, scales, terms, probe)
    return Reparameterization()


def _fit_marginals(sample: Snapshot, scales: Scales, terms: Terms, probe: Probe) -> Reparameterization:
    """The map of `terms`, centred on the scales' medians and with their skew."""
    # The chains may be far from the scales' medians, so the first profiles only locate those. A sparse basis
    # is exact only near its centre, so it is rebuilt until that is fixed, and the chains' z would mislead.
    offsets, is_sparse = np.zeros(len(scales.indices)), bool(terms.ordering.levels)
    states = sample.position[:, np.linspace(0, sample.position.shape[1] - 1, PROFILE_COUNT).astype(int)]
    candidate = build_map(terms, scales, offsets, offsets)
    for _ in range(MAX_RECENTERINGS if is_sparse else 1):
        latent = 0 * states[:, :1] if is_sparse else candidate.compute_latent(states)
        quantiles = compute_scale_quantiles(candidate, latent, probe)
        necks = offsets + np.where(scales.slopes > 0, quantiles[:, -1], quantiles[:, 0])
        offsets = offsets + median(quantiles)
        candidate = build_map(terms, scales, offsets, necks)
        if np.abs(scales.slopes * median(quantiles)).max() < MAX_CENTRE_ERROR:
            break
    variances = median(np.gradient(quantiles, NORMAL_QUANTILES, axis=1)) ** 2
    latent = (
        np.random.default_rng(0).normal(size=states.shape) if is_sparse else candidate.compute_latent(states)
    )
    skews = [fit_skew(row) for row in compute_scale_quantiles(candidate, latent, probe, variances)]
    return candidate._replace(skew=np.array(skews).T[..., None])


def _pool_states(snapshots: Sequence[Snapshot]) -> tuple[Snapshot, np.ndarray]:
    """The latest states in float64, ordered by chain and without outliers, and the chain index of each."""
    state_count = int(np.clip(MAX_SAMPLE_ELEMENTS // len(snapshots[-1].position), 2 * MIN_STATES, MAX_STATES))
    chain_count = min(len(snapshots[-1].logdensity), state_count)
    recent = [
        snapshot.select_chains(slice(chain_count)) for snapshot in snapshots[-(state_count // chain_count) :]
    ]
    stacked = (
        np.stack(arrays, axis=-1, dtype=float) for arrays in zip(*(each[:3] for each in recent), strict=True)
    )
    sample = Snapshot(*(array.reshape(*array.shape[:-2], -1) for array in stacked))
    offsets = sample.position - median(sample.position)[:, None]
    distances = np.linalg.norm(
        np.nan_to_num(offsets / estimate_sd(offsets)[:, None], posinf=0, neginf=0), axis=0
    )
    is_kept = np.isfinite(sample.logdensity + sample.gradient.sum(axis=0))
    is_kept &= distances < MAX_DISTANCE * median(distances)
    return sample.select_chains(is_kept), np.arange(chain_count).repeat(len(recent))[is_kept]
