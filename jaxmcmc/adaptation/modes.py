"""Find the well-separated clusters in a sample, and fit a Gaussian to each."""

from typing import Any, NamedTuple

import numpy as np

MAX_MODES = 8
MAX_JUMP_SIZE = 64  # dimensions; beyond it a jump's acceptance rate is too low
MIN_GAP = 0.5  # between two large clusters, over the sum of their standard deviations
UNIFORM_WEIGHT = 0.25  # of the mixture is uniform over modes, so that a new mode gets proposals
SD_INFLATION = 1.05  # an independence proposal should be wider than its target


class Mixture(NamedTuple):
    """In unconstrained coordinates. Only the first `count` modes are used, so a new one compiles nothing."""

    count: Any = None
    weights: Any = None  # (mode,)
    means: Any = None  # (mode, entry)
    factors: Any = None  # (mode, entry, entry): triangular, with F Fᵀ the covariance
    inverses: Any = None


def build_empty_mixture(size: int) -> Mixture:
    matrices = np.tile(np.eye(size), (MAX_MODES, 1, 1))
    return Mixture(np.int32(0), np.zeros(MAX_MODES), np.zeros((MAX_MODES, size)), matrices, matrices.copy())


def fit_mixture(points: np.ndarray) -> Mixture:
    """`points` is (entry, point). A small cluster's covariance is shrunk to the pooled one."""
    size, points = len(points), points[:, np.isfinite(points).all(axis=0)]
    mixture = build_empty_mixture(size)
    if points.shape[1] < 2 * size + 8:
        return mixture
    clusters = [points[:, columns] for columns in find_clusters(points)]
    offsets = [cluster - cluster.mean(axis=1, keepdims=True) for cluster in clusters]
    pooled = sum(own @ own.T for own in offsets) / points.shape[1]
    prior = pooled + np.diag(np.diag(pooled)) * size / points.shape[1]
    try:
        for mode, (cluster, own) in enumerate(zip(clusters, offsets, strict=True)):
            count = np.unique(cluster, axis=1).shape[1]  # rejections repeat a point
            covariance = own @ own.T / cluster.shape[1]
            ratio = np.mean(np.diag(covariance) / np.diag(pooled)) if count > 2 else 1
            mixture.factors[mode] = SD_INFLATION * np.linalg.cholesky(
                (count * covariance + size * ratio * prior) / (count + size)
            )
            mixture.inverses[mode], mixture.means[mode] = (
                np.linalg.inv(mixture.factors[mode]),
                cluster.mean(axis=1),
            )
            share = cluster.shape[1] / points.shape[1]
            mixture.weights[mode] = (1 - UNIFORM_WEIGHT) * share + UNIFORM_WEIGHT / len(clusters)
    except np.linalg.LinAlgError:
        return build_empty_mixture(size)
    return (
        mixture._replace(count=np.int32(len(clusters)))
        if np.isfinite(mixture.inverses).all()
        else build_empty_mixture(size)
    )


def find_clusters(points: np.ndarray) -> list[np.ndarray]:
    """The column indices of each."""
    finished: list[np.ndarray] = []
    queue = [np.arange(points.shape[1])]
    while queue:
        cluster = queue.pop(0)
        if (
            len(finished) + len(queue) + 2 <= MAX_MODES
            and (side := _split_cluster(points[:, cluster])) is not None
        ):
            queue += [cluster[side], cluster[~side]]
        else:
            finished.append(cluster)
    return finished


def _split_cluster(points: np.ndarray) -> np.ndarray | None:
    """One side of the clearest gap: along an axis, the widest direction, or that of the farthest point."""
    if (count := points.shape[1]) < 16:
        return None
    offsets = points - points.mean(axis=1, keepdims=True)
    scaled = np.nan_to_num(offsets / offsets.std(axis=1, keepdims=True))
    along = [np.linalg.eigh(each @ each.T)[1][:, -1] @ each for each in (offsets, scaled)]
    projections = np.vstack([scaled, *along, scaled[:, np.square(scaled).sum(axis=0).argmax()] @ scaled])
    ordered, sizes = np.sort(projections, axis=1), np.arange(1, count)

    def compute_prefix_sds(values: np.ndarray) -> np.ndarray:
        first, second = (np.cumsum(values**power, axis=1)[:, :-1] / sizes for power in (1, 2))
        return np.sqrt(np.maximum(second - first**2, 0))

    # A few points in a tail can be separated by chance, so a small cluster needs a wider gap.
    reliability = (
        np.minimum(np.sqrt(np.minimum(sizes, count - sizes)) / 8, 1) * count / (count + 2 * len(points))
    )
    scores = (
        reliability
        * np.diff(ordered, axis=1)
        / (compute_prefix_sds(ordered) + compute_prefix_sds(ordered[:, ::-1])[:, ::-1])
    )
    row, index = np.unravel_index(np.nan_to_num(scores).argmax(), scores.shape)
    return projections[row] <= ordered[row, index] if scores[row, index] > MIN_GAP else None
