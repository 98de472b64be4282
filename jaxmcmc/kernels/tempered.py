"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).

A chain is a whole ladder. Rung k follows q^(1 - β) p^β, from the reference q at rung 0 to the target p.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.adaptation.ladder import MAX_RUNGS, LadderAdaptation, LadderParams
from jaxmcmc.adaptation.modes import MAX_JUMP_SIZE, build_empty_mixture
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.hmc import HMC
from jaxmcmc.kernels.jumps import Jump
from jaxmcmc.kernels.ladder import Ladder, compute_tempered_logdensity
from jaxmcmc.kernels.references import DEFAULT_SCALE, Reference
from jaxmcmc.kernels.unconstrained import HostOnly
from jaxmcmc.proposal import Proposal
from jaxmcmc.protocols import Transition
from jaxmcmc.supports import Support
from jaxmcmc.target import Block, Target
from jaxmcmc.tracing import sum_costs, trace, trace_random
from jaxmcmc.trees import PyTree, Shape, count_entries


@dataclass(frozen=True, eq=False)
class Tempered(Kernel):
    """Parallel tempering: run `kernel` on a ladder of flatter targets, so that chains cross between modes.

    Args:
        kernel: Any kernel that uses the log density. It is `HMC()` by default.
        reference: A distribution with NumPyro's `sample` and `log_prob` that covers every mode, such as the
            prior. The default is wide and heavy-tailed, or uniform on finite supports.
        num_rungs: The number of temperatures, from 2 to 256. By default warm-up chooses it.
    """

    kernel: Kernel | None = None
    reference: Any = None
    num_rungs: int | None = None
    _adapted_rung_count: int | None = field(default=None, repr=False)  # from an earlier warm-up

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel | None):
            raise TypeError(
                f"Tempered's kernel must be a kernel such as jm.HMC(), but got {self.kernel!r:.60}."
            )
        if obstacle := self._inner.tempering_obstacle:
            raise ValueError(f"Tempered needs kernels that use the log density, but got {obstacle}.")
        if self.reference is not None:
            Proposal(self.reference, "reference")
        if self.num_rungs is not None and checks.require_count("num_rungs", self.num_rungs, 2) > MAX_RUNGS:
            raise ValueError(f"num_rungs must be at most {MAX_RUNGS}, but got {self.num_rungs}.")

    @property
    def is_adaptive(self) -> bool:
        return True

    @property
    def tempering_obstacle(self) -> str:
        return "Tempered, which is tempered already"

    def with_replicas(self, count: int) -> Kernel:
        return replace(self, _adapted_rung_count=count)

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        if target.blocks:
            raise ValueError(
                "Tempered cannot be a block of Gibbs. Temper the sweep: jm.Tempered(jm.Gibbs(...))."
            )
        return self._inner.convert_start(target, position, chains)

    def build(self, target: Target, position: PyTree) -> Transition:
        logdensity, reference = (
            target.trace(position),
            Reference.create(self.reference, self._inner, target.supports, position),
        )
        dtype, scales = jax.dtypes.canonicalize_dtype(float), reference.min_scales
        vector = jax.ShapeDtypeStruct(scales.shape, dtype)
        rung_params = {"beta": jax.ShapeDtypeStruct((), dtype), "centre": vector, "scale": vector}

        def evaluate_rung(joint: dict, *data: PyTree) -> jax.Array:
            assert target.function is not None
            log_reference = reference.logdensity(joint["x"], joint["centre"], joint["scale"])
            return compute_tempered_logdensity(
                joint["beta"], target.function(joint["x"], *data), log_reference
            )

        supports = {"x": target.supports, **{name: Support(name) for name in rung_params}}
        inner = self._inner.build(
            Target(evaluate_rung, target.data, supports).condition_on_block(
                Block("x"), {"x": position, **rung_params}
            ),
            position,
        )
        can_jump = reference.is_continuous and len(scales) <= MAX_JUMP_SIZE
        betas = np.append(0, np.geomspace(1, 1e-4, self._count_rungs(position) - 1)[::-1])
        params = LadderParams(betas, np.zeros(scales.shape), scales)
        parts = inner.adaptive_parts
        adaptation = LadderAdaptation(
            initial_params=params._replace(mixture=build_empty_mixture(len(scales)) if can_jump else None),
            inner={name: part.adaptation.build_rung_adaptation() for name, part in parts.items()},
            may_grow=self.num_rungs is None,
            is_unbounded=scales == DEFAULT_SCALE,
            max_inner_size=max((part.size for part in parts.values()), default=0),
            step_work=sum_costs((inner, logdensity)).work,
        )
        return Ladder(
            inner=inner,
            logdensity=logdensity,
            log_reference=trace(reference.logdensity, position, vector, vector),
            draw_position=trace_random(reference.draw_position, vector, vector),
            unconstrain=trace(reference.unconstrain, position),
            jump=Jump(trace(reference.constrain, vector), len(scales)) if can_jump else None,
            initial_params=checks.cast_to_working_precision(params, "params"),
            host_adaptation=HostOnly(adaptation),
        )

    @property
    def _inner(self) -> Kernel:
        return self.kernel or HMC()

    def _count_rungs(self, position: PyTree) -> int:
        default = min(round(4 + 5 * math.sqrt(count_entries(position))), MAX_RUNGS)
        return self.num_rungs or self._adapted_rung_count or default
