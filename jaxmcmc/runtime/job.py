"""A call to `sample`, validated and traced in JAX's current precision."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.adaptation import jitter
from jaxmcmc.jax_compat import iterate_equations
from jaxmcmc.keys import JITTER_STREAM, derive_key_data
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import DEFAULT_TARGET_ESS, Options
from jaxmcmc.population import PerChain, read_starts
from jaxmcmc.precision import Precision, can_promote
from jaxmcmc.protocols import Transition
from jaxmcmc.result import Result
from jaxmcmc.runtime import layout
from jaxmcmc.runtime.devices import Hardware
from jaxmcmc.runtime.draw_buffer import Views
from jaxmcmc.runtime.stats import Stats
from jaxmcmc.supports import read_supports
from jaxmcmc.target import Target
from jaxmcmc.trace_cache import TraceCache, replace_leaves
from jaxmcmc.tracing import Traced, sum_costs, trace
from jaxmcmc.trees import PyTree, count_entries, describe_one_chain, flatten_with_names

LADDER_EFFORT = 16  # a tempered run's search for modes is as long as a run for this many times the ESS
UNADAPTED_ROUND_STEPS = 4  # for which discrete entries are held in each round, if no kernel adapts


@dataclass(frozen=True, eq=False)
class Job:
    options: Options
    model_info: ModelInfo
    original_data: PyTree  # in the user's precision
    target: Target
    original_starts: PyTree  # NumPy leaves (..., chain), with one chain if all share a start
    starts: PyTree  # the same, in the kernel's dtypes
    shares_start: bool
    num_chains: int | None
    position: PyTree  # one chain's shapes and dtypes
    density: Traced | None
    transition: Transition
    views: Views
    float64_traces: TraceCache
    initial_params: dict[str, PyTree]  # of `init=result`, by block name

    @classmethod
    def trace(cls, original: Target, init: PyTree, options: Options, model_info: ModelInfo) -> Job:
        if isinstance(init, Result):
            return cls._trace_from_result(original, init, options, model_info)
        original_starts, num_chains = read_starts(init, options.num_chains)
        supports = read_supports(options.constraints, original_starts)
        data = checks.cast_to_working_precision(original.data, "data")
        target = Target(original.function, data, supports)
        chains = jax.tree.leaves(original_starts)[0].shape[-1:]
        starts = checks.cast_to_working_precision(
            options.kernel.convert_start(target, original_starts, chains), "init"
        )
        position = describe_one_chain(starts, chains)
        transition = options.kernel.build(target, position)
        view_data = data if model_info.views_take_data else None
        keep_data = view_data if model_info.keep_params is None else model_info.keep_params
        keep = options.keep_function and trace(options.keep_function, position, data=keep_data)
        if keep and count_entries(keep.returns) == 0:
            raise ValueError(f"keep must return the numbers to store, but returned {keep.returns!r}.")
        return cls(
            options=options,
            model_info=model_info,
            original_data=original.data,
            target=target,
            original_starts=original_starts,
            starts=starts,
            shares_start=not isinstance(init, PerChain),
            num_chains=num_chains,
            position=position,
            density=target.function and target.get_trace(position),
            transition=transition,
            views=Views(keep, model_info.monitor and trace(model_info.monitor, position, data=view_data)),
            float64_traces=TraceCache(),
            initial_params={},
        )

    @classmethod
    def _trace_from_result(
        cls, original: Target, result: Result, options: Options, model_info: ModelInfo
    ) -> Job:
        if result.last_positions is None:
            raise ValueError(
                "init is a result without its chains' last positions: a failed fit, or a format 1 checkpoint "
                "that was sampled with keep. Pass jm.PerChain of positions."
            )
        chains = np.arange(options.num_chains or result.num_chains) % result.num_chains
        positions = jax.tree.map(lambda leaf: leaf[chains], result.last_positions)
        try:
            job = cls.trace(original, PerChain(positions), options, model_info)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            leaves = flatten_with_names(positions, "init").items()
            shapes = ", ".join(f"{name} of shape {leaf.shape[1:]}" for name, leaf in leaves)
            raise ValueError(
                f"init is a result with {shapes:.400}, for which the model raised {error!r}"
            ) from error
        return replace(job, initial_params=dict(result.adapted_params))

    def replace_inputs(self, original_data: PyTree, options: Options) -> Job:
        """The same programs for other data of the same shapes, or another seed."""
        if original_data is self.original_data:
            return replace(self, options=options)
        data = checks.cast_to_working_precision(original_data, "data")
        density, transition, views = replace_leaves(
            (self.density, self.transition, self.views), self.target.data, data
        )
        programs = {"density": density, "transition": transition, "views": views}
        return replace(
            self,
            options=options,
            original_data=original_data,
            target=replace(self.target, data=data),
            **programs,
        )

    @property
    def kept(self) -> PyTree:
        kept, accumulator = (
            self.views.keep.returns if self.views.keep else self.position,
            self.model_info.accumulator,
        )
        return accumulator.select_stored(kept) if accumulator else kept

    @property
    def monitored(self) -> PyTree:
        return self.views.monitor.returns if self.views.monitor else self.position

    @property
    def kept_is_monitored(self) -> bool:
        return self.model_info.keeps_position or not (self.views.keep or self.views.monitor)

    @cached_property
    def stats(self) -> Stats:
        return Stats.from_transition(self.transition, self.target.function is not None)

    @cached_property
    def precision(self) -> Precision | None:
        """None for a kernel that never reads the log density, to which its rounding is harmless."""
        if not self.transition.reads_logdensity:
            return None
        target = replace(self.target, data=self.original_data)
        return Precision(target, self.position, self.options.kernel, self.transition, self.float64_traces)

    @property
    def can_promote(self) -> bool:
        return can_promote(self.options.dtype)

    @property
    def may_be_constant(self) -> list[bool]:
        """For each monitored leaf. A derived quantity may be, as may the diagonal of a correlation matrix."""
        if self.views.monitor:
            return [True] * len(jax.tree.leaves(self.monitored))
        pairs = zip(jax.tree.leaves(self.target.supports), jax.tree.leaves(self.position), strict=True)
        return [support.has_measure_zero(leaf.shape) and not support.is_discrete for support, leaf in pairs]

    @property
    def disk_entries(self) -> int:
        """The numbers that go to disk with each draw of each chain."""
        options = self.options
        is_on_disk = options.checkpoint is not None and (options.keep_warmup or not options.moments_only)
        return count_entries((self.kept, self.stats.describe_draw())) if is_on_disk else 0

    @property
    def step_work(self) -> int:
        return layout.compute_step_work(count_entries(self.position), sum_costs(self.transition))

    @cached_property
    def round_steps(self) -> int:
        """The transitions in one round of adaptation."""
        parts = self.transition.adaptive_parts.values()
        return max(
            (part.adaptation.count_round_steps(part.size) for part in parts), default=UNADAPTED_ROUND_STEPS
        )

    def count_search_chains(self, num_chains: int) -> int:
        """The last chains, which start far from `init`. They need a warm-up in which to find a mode."""
        num_warmup = self.options.num_warmup
        if not self.shares_start or (num_warmup is not None and num_warmup < jitter.HOLD_ROUNDS):
            return 0
        return jitter.count_search_chains(num_chains, self.transition.replica_count > 1)

    def draw_starts(self, num_chains: int) -> tuple[PyTree, jitter.Jitter]:
        size, search_count = self.transition.unconstrained_size, self.count_search_chains(num_chains)
        if not self.shares_start:
            return self.starts, jitter.Jitter.from_offsets(np.zeros((size, 1)))
        generator = np.random.default_rng(derive_key_data(self.options.seed, 1, JITTER_STREAM)[0])
        factor = jitter.RESTRICTED_SEARCH_FACTOR if size and has_unbounded_cost(self.density) else 1
        offsets = jitter.draw_offsets(generator, size, num_chains, search_count, factor)
        is_search, starts = np.arange(num_chains) >= num_chains - search_count, self.starts
        if self.model_info.search_start is not None:
            starts = np.where(is_search, self.model_info.search_start[..., None], starts)
        hold_steps = min(jitter.HOLD_ROUNDS * self.round_steps, (self.options.num_warmup or 2**30) // 4)
        # Search chains at a zero offset keep the discrete entries of `init` too.
        redraws_discrete = offsets.any(axis=0) if size else np.ones(1, bool)
        scan = jitter.Scan.create(num_chains, search_count, factor) if size and search_count >= 5 else None
        return starts, jitter.Jitter(offsets, redraws_discrete, np.int32(hold_steps) * is_search, scan)

    def plan_layout(self, hardware: Hardware) -> layout.Layout:
        options, parts, num_chains = self.options, self.transition.adaptive_parts.values(), self.num_chains
        replica_count, cost = self.transition.replica_count, sum_costs(self.transition)
        entries, cost = (
            replica_count * count_entries(self.position),
            cost._replace(work=replica_count * cost.work),
        )
        if options.is_batched:  # the other cores run other fits
            hardware = hardware._replace(num_threads=1)
        effort = LADDER_EFFORT if replica_count > 1 else 1
        if num_chains is None and parts:
            ess = effort * (options.target_ess or DEFAULT_TARGET_ESS)
            num_chains = layout.choose_adaptive_num_chains(hardware, entries, cost, ess)
        num_chains = num_chains or max(
            layout.choose_num_chains(hardware, entries, cost), self.model_info.min_chains
        )
        uses_gradient = any(part.uses_gradient for part in parts)
        planned_ess = effort * (options.target_ess or float("inf")) if uses_gradient else None
        return layout.plan_layout(
            hardware, num_chains, entries, cost, sum_costs(self.views), planned_ess, self.disk_entries
        )


def has_unbounded_cost(density: Traced | None) -> bool:
    """Whether it loops until a condition holds, as an ODE solver does, or calls back into Python."""
    names = (
        {equation.primitive.name for equation in iterate_equations(density.program.jaxpr)} if density else ()
    )
    return any(name == "while" or name.endswith("callback") for name in names)
