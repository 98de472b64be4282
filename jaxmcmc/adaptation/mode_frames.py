"""Separate modes under HMC: a Gaussian for each, which gives it its own coordinates and proposes jumps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.adaptation import mass_matrix
from jaxmcmc.adaptation.modes import (
    MAX_JUMP_SIZE,
    MAX_MODES,
    SD_INFLATION,
    UNIFORM_WEIGHT,
    Mixture,
    find_clusters,
)
from jaxmcmc.adaptation.samples import CenteredSamples
from jaxmcmc.metric import Metric
from jaxmcmc.protocols import Evaluate, Snapshot

CHORD_FRACTIONS = np.linspace(0, 1, 17)
MIN_VALLEY_DEPTH = 2.0  # nats below both ends of a chord; HMC crosses a shallower one by itself
INITIAL_WIDTH = 0.3  # conditional sds; a narrow first Gaussian measures the curvature inside its own mode
FIT_ITERATIONS = 4  # one is exact for a Gaussian mode
MIN_POINT_COUNT = 256  # per mode and iteration, which gives a mode's mass to within 20% at `MIN_OVERLAP`
MODE_DISTANCE = 4.0  # sds beyond the typical radius, which a Gaussian's states pass under 1 time in 10⁶
MIN_OVERLAP = 0.1  # the ESS of a mode's importance weights over their number


class ModeFrames(NamedTuple):
    """x = mean + F z, with each chain's own mode. It has the methods of a `Reparameterization`."""

    mixture: Mixture
    modes: Any  # (chain,)

    @classmethod
    def from_positions(cls, mixture: Mixture, positions: Any) -> ModeFrames:
        return cls(mixture, assign_modes(mixture, positions))

    @property
    def is_identity(self) -> bool:
        return False

    def compute_position(self, latent: Any) -> tuple[Any, Any]:
        """The log Jacobian leaves out the mode's weight, so that all modes have about the same height."""
        position = self.mixture.means[self.modes].T + self._multiply(self.mixture.factors, latent)
        return position, -_compute_log_peaks(self.mixture)[self.modes]

    def compute_latent(self, position: Any) -> Any:
        return self._multiply(self.mixture.inverses, position - self.mixture.means[self.modes].T)

    def compute_latent_gradient(self, latent: Any, gradient: Any) -> Any:
        return self._multiply(self.mixture.factors.mT, gradient)

    def _multiply(self, matrices: Any, vectors: Any) -> Any:
        where = vectors.__array_namespace__().where
        return sum(where(self.modes == mode, matrix @ vectors, 0) for mode, matrix in enumerate(matrices))


def assign_modes(mixture: Mixture, positions: Any) -> Any:
    """For each column, the component with the highest density."""
    return _compute_log_components(mixture, positions).argmax(axis=0).astype(np.int32)


def _compute_log_peaks(mixture: Mixture) -> Any:
    xp = mixture.weights.__array_namespace__()
    return xp.log(mixture.weights) + xp.log(mixture.inverses.diagonal(axis1=1, axis2=2)).sum(axis=1)


def _compute_log_components(mixture: Mixture, positions: Any) -> Any:
    whitened = mixture.inverses @ (positions - mixture.means[..., None])
    return _compute_log_peaks(mixture)[:, None] - (whitened**2).sum(axis=1) / 2


def fit_modes(snapshots: Sequence[Snapshot], evaluate: Evaluate) -> Mixture | None:
    """A Gaussian for each separate mode. None if there is one mode, or if jumps could not be trusted.

    Args:
        snapshots: Recent states of all chains, in unconstrained space.
        evaluate: Gives the log density and its gradient there.
    """
    size, num_chains = snapshots[-1].position.shape
    if size > MAX_JUMP_SIZE:
        return None
    sample = Snapshot(
        *(np.concatenate(x, -1, dtype=float) for x in zip(*(s[:3] for s in snapshots), strict=True))
    )
    columns = np.flatnonzero(np.isfinite(sample.logdensity + sample.gradient.sum(axis=0)))
    sample = sample.select_chains(columns)

    def probe(points: np.ndarray) -> Snapshot:
        return evaluate(np.zeros(points.shape[1], int), points)

    clusters = find_clusters(sample.position)
    # Where the clusters reach their limit, or several modes have one chain each, others are likely unseen.
    if not 1 < len(clusters) < MAX_MODES or len(clusters := _join_connected(sample, clusters, probe)) < 2:
        return None
    if sum(len(np.unique(columns[cluster] % num_chains)) == 1 for cluster in clusters) > 1:
        return None
    try:
        return _fit_gaussians([sample.select_chains(cluster) for cluster in clusters], probe)
    except np.linalg.LinAlgError:
        return None


def _join_connected(sample: Snapshot, clusters: list[np.ndarray], probe: Any) -> list[np.ndarray]:
    """Join the clusters whose highest points have no valley between them."""
    tops = sample.position[:, [cluster[sample.logdensity[cluster].argmax()] for cluster in clusters]]
    first, second = np.triu_indices(len(clusters), 1)
    chords = tops[:, first, None] + CHORD_FRACTIONS * (tops[:, second] - tops[:, first])[..., None]
    heights = probe(chords.reshape(len(tops), -1)).logdensity.reshape(len(first), -1)
    is_connected = heights.min(axis=1) > heights[:, [0, -1]].min(axis=1) - MIN_VALLEY_DEPTH
    labels = np.arange(len(clusters))
    for one, other in zip(first[is_connected], second[is_connected], strict=True):
        labels[labels == labels[other]] = labels[one]
    return [
        np.concatenate([cluster for cluster, own in zip(clusters, labels, strict=True) if own == label])
        for label in np.unique(labels)
    ]


def _fit_gaussians(clusters: list[Snapshot], probe: Any) -> Mixture | None:
    """Refit each Gaussian to the gradients at its own draws, since a mode may hold only one chain."""
    count, size = len(clusters), len(clusters[0].position)
    means = np.array([each.position[:, each.logdensity.argmax()] for each in clusters])
    sds = [
        INITIAL_WIDTH * np.fmin(np.mean(each.gradient**2, axis=1) ** -0.5, 3 * each.position.std(axis=1))
        for each in clusters
    ]
    factors, point_count = np.array(list(map(np.diag, sds))), max(MIN_POINT_COUNT, 8 * size)
    generator, owners = np.random.default_rng(0), np.arange(count).repeat(point_count)
    for iteration in range(FIT_ITERATIONS + 1):
        mixture = Mixture(np.int32(count), np.full(count, 1 / count), means, factors, np.linalg.inv(factors))
        points = ModeFrames(mixture, owners).compute_position(generator.normal(size=(size, len(owners))))[0]
        found = probe(points)
        is_used = (assign_modes(mixture, points) == owners) & np.isfinite(
            found.logdensity + found.gradient.sum(0)
        )
        if (np.bincount(owners[is_used], minlength=count) < point_count / 2).any():
            return None
        if iteration < FIT_ITERATIONS:
            masks = [is_used & (owners == mode) for mode in range(count)]
            fits = [_fit_gaussian(points[:, mask], found.gradient[:, mask].astype(float)) for mask in masks]
            means, factors = map(np.array, zip(*fits, strict=True))

    # A chain leaves a mode whose Gaussian misses most of its mass, and rarely returns, so that must not pass.
    log_proposal = _compute_log_components(mixture, points)[owners, np.arange(len(owners))]
    log_weights = np.where(is_used, found.logdensity - log_proposal, -np.inf).reshape(count, -1)
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    # Pieces of a curved ridge also have valleys between them, but their chains lie outside their Gaussians.
    radii = (
        np.linalg.norm(inverse @ (each.position - mean[:, None]), axis=0)
        for each, mean, inverse in zip(clusters, means, mixture.inverses, strict=True)
    )
    is_covered = all(np.mean(own < np.sqrt(size) + MODE_DISTANCE) > 0.9 for own in radii)
    if not (is_covered and (weights.mean(axis=1) ** 2 / (weights**2).mean(axis=1) > MIN_OVERLAP).all()):
        return None
    masses = np.exp(log_weights - log_weights.max()).sum(axis=1)
    return mixture._replace(weights=(1 - UNIFORM_WEIGHT) * masses / masses.sum() + UNIFORM_WEIGHT / count)


def _fit_gaussian(points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the triangular factor of the Gaussian with the least Fisher divergence."""
    centre, slope = points.mean(axis=1, keepdims=True), gradients.mean(axis=1, keepdims=True)
    old = Metric(points.std(axis=1, keepdims=True), np.eye(len(points)))
    metric = mass_matrix.refit(old, CenteredSamples(points - centre, gradients - slope))
    factor = metric.apply_factor(np.eye(len(points)))
    mean = centre + factor @ (factor.T @ slope)
    return mean[:, 0], SD_INFLATION * np.linalg.cholesky(factor @ factor.T)
