"""The bijection between HMC's latent coordinates z and the unconstrained position x.

    z = layer(z)                           for the dependence that the lines below leave; see `layer`
    h = skew(z[scales])                    the log scales, minus their centre
    w = (1, exp(slopes h))                 a weight for each Gaussian term
    P = precisions w                       the conditional precision of each basis coordinate
    y = (shifts w) / P + z / √P            and y[scales] = h
    x = centre + E V y                     V is dense or of low rank, on the core; E is sparse

Arrays are (entry, chain), of JAX or NumPy.
"""

from typing import NamedTuple

import jax

from jaxmcmc.adaptation.reparameterization.layer import Layer
from jaxmcmc.adaptation.reparameterization.rows import Array, add_rows, set_rows, take_rows
from jaxmcmc.adaptation.reparameterization.skew import apply_skew, differentiate_skew, invert_skew
from jaxmcmc.protocols import Snapshot

SPARSE_PRODUCT_COST = 16  # dense multiplications, for the gather and the scatter of one nonzero


class Reparameterization(NamedTuple):
    """All fields are arrays, lists of them, or None. With every field None, the map is the identity."""

    centre: Array = None  # (entry, 1)
    selector: Array = None  # (scale, entry): one-hot rows, which replace a gather and a scatter
    slopes: Array = None  # (scale, 1): -2 for a log sd, -1 for a log variance, 1 for a log precision
    skew: Array = None  # (parameter, scale, 1)
    precisions: Array = None  # (entry, 1 + scale); a scale's own row is (1, 0, ...)
    shifts: Array = None  # (entry, 1 + scale): precision times mean; a scale's own row is 0
    log_determinant: Array = None  # (): of V
    basis: Array = None  # V = I if this is None; else V = basis if `basis_factor` is None;
    basis_factor: Array = None  # else V = I + basis_factor basis, shaped (entry, rank) and (rank, entry)
    inverse_basis: Array = None  # replaces `basis` in the same formulas, to give V⁻¹
    core: Array = None  # the indices that V acts on; None for all, and then E = I
    hubs: Array = None  # (hub,): the indices of E's dense columns
    hub_columns: Array = None  # (entry, hub): those columns of E - I
    level_indices: Array = None  # a list of (2, nonzero): the rows and columns of E's sparse factors, less I
    level_values: Array = None  # a list of (nonzero, 1)
    layer: Layer = Layer()

    @property
    def is_identity(self) -> bool:
        return self.centre is None and self.layer.coefficients is None

    @property
    def scale_indices(self) -> list[int]:
        own = [] if self.centre is None else self.selector.argmax(axis=1).tolist()
        return list(dict.fromkeys(own + self.layer.scale_indices))

    @property
    def multiplication_count(self) -> int:
        """In the matrix products of one `compute_position` and one `compute_latent_gradient`, per chain."""
        matrices = (
            self.selector,
            self.precisions,
            self.shifts,
            self.basis,
            self.basis_factor,
            self.hub_columns,
        )
        dense_count = sum(matrix.size for matrix in jax.tree.leaves((matrices, self.layer.coefficients)))
        return 2 * (dense_count + SPARSE_PRODUCT_COST * sum(map(len, self.level_values or [])))

    def compute_position(self, latent: Array) -> tuple[Array, Array]:
        """x(z), and log |dx/dz| for each chain."""
        latent, log_jacobian = self.layer.compute_position(latent)
        if self.centre is None:
            return latent, log_jacobian
        xp, latent_scales = latent.__array_namespace__(), self.selector @ latent
        scales = apply_skew(self.skew, latent_scales)
        _, mean, sd = self._compute_conditional(scales)
        coordinates = mean + sd * latent + self.selector.T @ (scales - latent_scales)
        derivative, _ = differentiate_skew(self.skew, latent_scales)
        log_jacobian += xp.log(sd).sum(axis=0) + xp.log(derivative).sum(axis=0) + self.log_determinant
        return self.centre + self._apply_basis(coordinates), log_jacobian

    def compute_latent(self, position: Array) -> Array:
        """z(x)."""
        if self.centre is None:
            return self.layer.compute_latent(position)
        coordinates = self._invert_basis(position - self.centre)
        scales = self.selector @ coordinates
        _, mean, sd = self._compute_conditional(scales)
        latent = (coordinates - mean) / sd + self.selector.T @ (invert_skew(self.skew, scales) - scales)
        return self.layer.compute_latent(latent)

    def compute_latent_gradient(self, latent: Array, gradient: Array) -> Array:
        """The gradient in z of log p(x(z)) + log |dx/dz|, from the `gradient` of log p at x(z)."""
        if self.centre is not None:
            gradient = self._compute_inner_gradient(self.layer.compute_position(latent)[0], gradient)
        return self.layer.compute_latent_gradient(latent, gradient)

    def _compute_inner_gradient(self, latent: Array, gradient: Array) -> Array:
        """The same, without the layer."""
        gradient, latent_scales = self._transpose_basis(gradient), self.selector @ latent
        weights, mean, sd = self._compute_conditional(apply_skew(self.skew, latent_scales))
        shift_gradient = gradient * sd**2
        precision_gradient = -shift_gradient * (mean + sd * latent / 2) - sd**2 / 2
        weight_gradient = (
            self.shifts[:, 1:].T @ shift_gradient + self.precisions[:, 1:].T @ precision_gradient
        )
        direct_gradient = self.selector @ gradient
        derivative, log_derivative_slope = differentiate_skew(self.skew, latent_scales)
        scale_gradient = (direct_gradient + self.slopes * weights * weight_gradient) * derivative
        return gradient * sd + self.selector.T @ (scale_gradient + log_derivative_slope - direct_gradient)

    def _compute_conditional(self, scales: Array) -> tuple[Array, Array, Array]:
        """The scales' weights, and the conditional mean and sd of y."""
        xp = scales.__array_namespace__()
        weights = xp.exp(self.slopes * scales)
        sd = 1 / xp.sqrt(self.precisions[:, :1] + self.precisions[:, 1:] @ weights)
        return weights, (self.shifts[:, :1] + self.shifts[:, 1:] @ weights) * sd**2, sd

    def _apply_basis(self, coordinates: Array) -> Array:
        """E V y."""
        offsets = self._multiply_core(self.basis_factor, self.basis, coordinates)
        for (rows, columns), values in self._list_levels()[::-1]:
            offsets = _add_sparse_product(offsets, rows, columns, values)
        return offsets if self.hubs is None else offsets + self.hub_columns @ take_rows(offsets, self.hubs)

    def _invert_basis(self, offsets: Array) -> Array:
        if self.hubs is not None:
            offsets = offsets - self.hub_columns @ take_rows(offsets, self.hubs)
        for (rows, columns), values in self._list_levels():
            offsets = _add_sparse_product(offsets, rows, columns, -values)
        return self._multiply_core(self.basis_factor, self.inverse_basis, offsets)

    def _transpose_basis(self, gradient: Array) -> Array:
        if self.hubs is not None:
            gradient = set_rows(
                gradient, self.hubs, take_rows(gradient, self.hubs) + self.hub_columns.T @ gradient
            )
        for (rows, columns), values in self._list_levels():
            gradient = _add_sparse_product(gradient, columns, rows, values)
        if self.basis_factor is not None:
            return self._multiply_core(self.basis.T, self.basis_factor.T, gradient)
        return gradient if self.basis is None else self._multiply_core(None, self.basis.T, gradient)

    def _list_levels(self) -> list[tuple[Array, Array]]:
        return list(zip(self.level_indices or [], self.level_values or [], strict=True))

    def _multiply_core(self, factor: Array, matrix: Array, vectors: Array) -> Array:
        if matrix is None:
            return vectors
        core = vectors if self.core is None else take_rows(vectors, self.core)
        product = matrix @ core if factor is None else core + factor @ (matrix @ core)
        return product if self.core is None else set_rows(vectors, self.core, product)


def convert_to_latent(transform: Reparameterization, snapshot: Snapshot) -> Snapshot:
    """The log density, position and gradient in z, from a `snapshot` in x."""
    if transform.is_identity:
        return snapshot
    latent = transform.compute_latent(snapshot.position.astype(float))
    gradient = transform.compute_latent_gradient(latent, snapshot.gradient.astype(float))
    return Snapshot(snapshot.logdensity + transform.compute_position(latent)[1], latent, gradient)


def _add_sparse_product(array: Array, rows: Array, columns: Array, values: Array) -> Array:
    """(I + M) `array`, where M[rows, columns] = values."""
    return add_rows(array, rows, values * take_rows(array, columns))
