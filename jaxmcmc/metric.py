"""The metric, a factor F of the inverse mass matrix; and the parameters of the kernels that use one."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc import checks


class Metric(NamedTuple):
    """F = diag(scale) M. Vectors are columns, (entry, chain), of JAX or NumPy."""

    scale: Any  # (entry, 1)
    dense: Any = None  # M itself; or
    basis: Any = None  # (entry, rank), orthonormal, with M = I + basis diag(stretch) basisᵀ; or M = I
    stretch: Any = None  # (rank, 1)

    @classmethod
    def from_covariance(cls, given: Any, name: str) -> Metric:
        """From a user's number, diagonal or matrix, which errors call `name`."""
        matrix = checks.convert_to_array(given, name).astype(float)
        if matrix.ndim > 2 or len(set(matrix.shape)) > 1 or not matrix.size:
            raise ValueError(
                f"{name} must be a number, a vector or a square matrix, but has shape {matrix.shape}."
            )
        diagonal = matrix.diagonal() if matrix.ndim == 2 else np.atleast_1d(matrix)
        checks.require_each(matrix, np.isfinite, name, "finite", "")
        checks.require_each(diagonal, lambda x: x > 0, name, "positive on its diagonal", "")
        scale = np.sqrt(diagonal)[:, None]
        if matrix.ndim < 2:
            return cls(scale)
        correlation = matrix / scale / scale.T
        if not np.allclose(correlation, correlation.T, atol=1e-5) or np.linalg.eigvalsh(correlation)[0] <= 0:
            raise ValueError(f"{name} must be symmetric and positive definite, but got {matrix!r:.80}.")
        return cls(scale, np.linalg.cholesky(correlation))

    def apply_factor(self, vectors: Any) -> Any:
        """F v: a whitened move, in unconstrained space."""
        if self.dense is not None:
            vectors = self.dense @ vectors
        return self.scale * self._stretch_basis(vectors, self.stretch)

    def apply_transpose(self, gradient: Any) -> Any:
        """Fᵀ g: the whitened gradient."""
        gradient = self.scale * gradient
        return self._stretch_basis(gradient, self.stretch) if self.dense is None else self.dense.T @ gradient

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        """F⁻¹ x."""
        offsets = offsets / self.scale
        if self.dense is not None:
            return np.linalg.inv(self.dense) @ offsets
        return offsets if self.basis is None else self._stretch_basis(offsets, 1 / (1 + self.stretch) - 1)

    def compute_sds(self) -> np.ndarray:
        """The square roots of the diagonal of F Fᵀ, shaped (entry, 1)."""
        xp = self.scale.__array_namespace__()
        if self.dense is not None:
            return self.scale * xp.sqrt(xp.vecdot(self.dense, self.dense))[:, None]
        if self.basis is None:
            return self.scale
        return self.scale * xp.sqrt(xp.maximum(1 + self.basis**2 @ ((1 + self.stretch) ** 2 - 1), 1e-30))

    def _stretch_basis(self, vectors: Any, stretch: Any) -> Any:
        return vectors if self.basis is None else vectors + self.basis @ (stretch * (self.basis.T @ vectors))


class WalkParams(NamedTuple):
    metric: Metric
    step_size: Any  # a scalar, or (chain,) in warm-up


class HamiltonianParams(NamedTuple):
    metric: Metric
    step_size: Any  # a scalar, or (chain,) in warm-up
    step_count: Any  # in the longest trajectory; it need not be whole
    frequency: Any  # of the whitened oscillations that matter most to the energy error
    is_initial_phase: Any
    transform: Any = None  # a `Reparameterization`, to whose latent coordinates the other fields refer
    mixture: Any = None  # a `Mixture` of separate modes, whose `ModeFrames` replace `transform`


def use_full_precision() -> Any:
    """A context for products with the metric: a GPU's default keeps three digits."""
    return jax.default_matmul_precision("highest")
