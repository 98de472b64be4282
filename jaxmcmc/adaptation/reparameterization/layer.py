"""A conditional Gaussian for each coordinate, whose mean and precision are learned functions of its parents.

    t0, t1, m0, m1, m2, c = coefficients (1, z[parents])
    t1 += local_slopes z[local_parents]
    P = exp(t0) + exp(t1),    share = exp(t1) / P
    y = (1 - share) m0 + share m1 + √(share (1 - share)) m2 + (z + c z[partners]) / √P

m0 and m1 are the means of two Gaussian factors; m2 is that of a non-centred effect. A parent's own map is
affine, and a partner has no partner, so the Jacobian is triangular.
"""

from typing import NamedTuple

import numpy as np

from jaxmcmc.adaptation.reparameterization.rows import Array, add_rows, take_rows


class Conditional(NamedTuple):
    """Arrays (entry, chain). `mixing` and `means` are tuples over the three means."""

    mixing: tuple[Array, Array, Array]
    means: tuple[Array, Array, Array]
    sd: Array
    coupling: Array

    @property
    def mean(self) -> Array:
        return sum(weight * mean for weight, mean in zip(self.mixing, self.means, strict=True))


class Layer(NamedTuple):
    """With every field None, the layer is the identity."""

    coefficients: Array = None  # (5 or 6, entry, 1 + parent); c is absent without partners
    parents: Array = None  # (parent,): the indices that all coordinates depend on
    local_parents: Array = None  # (entry,): the index of each coordinate's own scale; None if none has one
    local_slopes: Array = None  # (entry, 1)
    partners: Array = None  # (entry,); None if no coordinate has one

    @property
    def scale_indices(self) -> list[int]:
        """The parents that some precision depends on."""
        if self.coefficients is None:
            return []
        indices = self.parents[self.coefficients[:2, :, 1:].any(axis=(0, 1))].tolist()
        if self.local_parents is None:
            return indices
        return indices + np.unique(self.local_parents[self.local_slopes[:, 0] != 0]).tolist()

    def compute_position(self, latent: Array) -> tuple[Array, Array]:
        """y(z), and log |dy/dz| for each chain."""
        if self.coefficients is None:
            return latent, 0.0
        conditional = self.compute_conditional(latent)
        position = conditional.mean + conditional.sd * self._add_partners(latent, conditional.coupling)
        return position, latent.__array_namespace__().log(conditional.sd).sum(axis=0)

    def compute_latent(self, position: Array) -> Array:
        """z(y). The first pass is right for the parents, and the second for all."""
        if self.coefficients is None:
            return position
        latent = position.__array_namespace__().zeros_like(position)
        for _ in range(2):
            conditional = self.compute_conditional(latent)
            latent = (position - conditional.mean) / conditional.sd
        return self._add_partners(latent, -conditional.coupling)

    def compute_latent_gradient(self, latent: Array, gradient: Array) -> Array:
        """The gradient in z of log p(y(z)) + log |dy/dz|, from the `gradient` of log p at y(z)."""
        if self.coefficients is None:
            return gradient
        xp = latent.__array_namespace__()
        (rest, share, root), (m0, m1, m2), sd, coupling = self.compute_conditional(latent)
        result = scaled = gradient * sd
        precision_gradient = -(scaled * self._add_partners(latent, coupling) + 1) / 2  # in log P
        logit_gradient = gradient * root * (root * (m1 - m0) + (rest - share) * m2 / 2)
        rows = [rest * precision_gradient - logit_gradient, share * precision_gradient + logit_gradient]
        rows += [gradient * rest, gradient * share, gradient * root]
        if self.partners is not None:
            rows.append(scaled * take_rows(latent, self.partners))
            result = add_rows(result, self.partners, scaled * coupling)
        if self.local_parents is not None:
            result = add_rows(result, self.local_parents, self.local_slopes * rows[1])
        slopes = self.coefficients.reshape(-1, 1 + len(self.parents))[:, 1:]
        return add_rows(result, self.parents, slopes.T @ xp.concat(rows))

    def compute_conditional(self, latent: Array) -> Conditional:
        xp, coefficients = latent.__array_namespace__(), self.coefficients
        values = coefficients[..., :1] + coefficients[..., 1:] @ take_rows(latent, self.parents)
        first, second = values[0], values[1]
        if self.local_parents is not None:
            second = second + self.local_slopes * take_rows(latent, self.local_parents)
        # The roots of the two precisions, over the larger one, so that neither overflows.
        smaller = xp.exp(-xp.abs(first - second) / 2)
        norm = 1 / xp.sqrt(1 + smaller**2)
        rest, share = (
            norm * xp.where(is_larger, 1, smaller) for is_larger in (first > second, first <= second)
        )
        sd = norm * xp.exp(-xp.maximum(first, second) / 2)
        coupling = 0.0 if self.partners is None else values[5]
        return Conditional((rest**2, share**2, rest * share), (values[2], values[3], values[4]), sd, coupling)

    def _add_partners(self, latent: Array, coupling: Array) -> Array:
        return latent if self.partners is None else latent + coupling * take_rows(latent, self.partners)
