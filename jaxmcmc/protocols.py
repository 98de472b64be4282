"""The types that kernels, adaptations and the runtime exchange.

Batched arrays have the chain axis last. `chains` is `(num_chains,)` in a run and `()` under `Kernel.bind`, so
one implementation serves both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.trees import PyTree, Shape


class KernelState(NamedTuple):
    """One chain's state.

    Args:
        position: The position.
        logdensity: The log density there; -inf until the chain has found the support.
        gradient: Its gradient, if the kernel uses one.
        extra: Any other pytree that the kernel carries between transitions.
    """

    position: PyTree
    logdensity: Any
    gradient: PyTree = None
    extra: PyTree = None


class StepInfo(NamedTuple):
    """What happened in one transition.

    Args:
        acceptance_rate: The probability with which the proposal was accepted.
        is_divergent: Whether a numerical integrator diverged, or None for a kernel without one.
        gradient_count: The number of gradient evaluations, or None for a kernel without any.
        extras: A dict of further scalars, for `result.stats`. Names that begin with `_` are not stored.
        is_nan: Whether the proposal's log density or Hastings term was NaN.
        is_infinite: Whether the proposal's log density was +inf.
        by_block: Under `Gibbs`, a dict of each block's acceptance rate.
    """

    acceptance_rate: Any
    is_divergent: Any = None
    gradient_count: Any = None
    extras: Any = None
    is_nan: Any = False
    is_infinite: Any = False
    by_block: Any = None


class Snapshot(NamedTuple):
    """All chains at one step, in unconstrained space."""

    logdensity: Any  # (chain,), including the log Jacobian
    position: np.ndarray  # (entry, chain)
    gradient: Any = None  # (entry, chain)
    extra: PyTree = None  # leaves (..., chain)

    @classmethod
    def join_blocks(cls, blocks: Sequence[Snapshot]) -> Snapshot:
        """The coordinates of all adaptive blocks of a sweep, which share one log density."""
        if len(blocks) == 1:
            return blocks[0]
        _, positions, gradients, _ = zip(*blocks, strict=True)
        has_gradient = all(gradient is not None for gradient in gradients)
        return cls(blocks[0].logdensity, np.vstack(positions), np.vstack(gradients) if has_gradient else None)

    def select_chains(self, chains: Any) -> Snapshot:
        return jax.tree.map(lambda array: array[..., chains], self)


# Evaluates the density at unconstrained points (entry, point). Any other entries come from the given chains.
type Evaluate = Callable[[np.ndarray, np.ndarray], Snapshot]


class Phase(IntEnum):
    INITIAL = 0  # the chains move to the typical set; the kernel need not be exact
    WINDOW = 1  # an adaptation window, after which `Adaptation.finish_window` runs
    FINAL = 2  # only the step size adapts
    SAMPLING = 3


class Chains(NamedTuple):
    """What an `Adaptation` sees. `position` and `gradient` are shaped (entry, chain), in unconstrained space.

    Args:
        snapshots: The chains after each recent round, oldest first.
        phase: The phase of warm-up.
        round_count: The number of rounds completed in this phase or window.
        window_length: The number of transitions in this phase or window.
        search_count: The number of search chains. They come last, and may be far from the typical set.
    """

    snapshots: list[Snapshot]
    phase: Phase = Phase.INITIAL
    round_count: int = 0
    window_length: int = 0
    search_count: int = 0

    @property
    def logdensity(self) -> np.ndarray:
        return self.snapshots[-1].logdensity

    @property
    def position(self) -> np.ndarray:
        return self.snapshots[-1].position

    @property
    def gradient(self) -> Any:
        return self.snapshots[-1].gradient


class AdaptationSummary(NamedTuple):
    """What the warm-up schedule reads from an adaptation."""

    is_stationary: bool | None = None  # whether the initial phase may end; None leaves it to the schedule
    change: float = 0.0  # the largest change in a log scale at the last `finish_window`
    scales: Any = None  # (entry,): estimated standard deviations
    growth: Any = None  # (entry,): the last window's standard deviations over the first window's
    gradients_per_step: float = 0.0  # at most
    step_size: float = np.inf  # in standard deviations, if the kernel integrates along the gradient
    is_gaussian: bool = False  # whether positions and gradients show no sign of varying curvature
    # Multiplies gradients (entry, column) by the step size and the transposed factor of the metric.
    scale_by_step: Callable[[np.ndarray], np.ndarray] | None = None
    transform: Any = None  # a `Reparameterization`; `Chains` and the fields above are in its latent space
    mixture: Any = None  # a `Mixture` of separate modes, whose `ModeFrames` then replace `transform`
    replica_count: int = 0  # that a restart needs, if the present number is too small


class Adaptation(ABC):
    """Learns a kernel's parameters in warm-up. All that changes is in a state pytree, which is checkpointed.

    The methods run between compiled calls, and take NumPy arrays. Only the first three are required.
    """

    @abstractmethod
    def init_state(self, chains: Chains) -> PyTree:
        """The state before the first transition."""

    @abstractmethod
    def update_state(self, state: PyTree, chains: Chains, info: StepInfo) -> PyTree:
        """Called after each round. The arrays of `info` are shaped (step, chain), for its last steps."""

    @abstractmethod
    def get_params(self, state: PyTree) -> PyTree:
        """The `params` of `Kernel.take_step`. A leaf wrapped in `PerChain` has a scalar for each chain."""

    def finish_window(self, state: PyTree, chains: Chains) -> PyTree:
        """Called after each adaptation window, whose snapshots are the last `chains.round_count`."""
        return state

    def start_phase(self, state: PyTree, chains: Chains) -> PyTree:
        """Called before the first round of each phase or window."""
        return state

    def summarize_state(self, state: PyTree) -> AdaptationSummary:
        return AdaptationSummary()

    def limit_step_size(self, state: PyTree, factor: float) -> PyTree:
        """From now on, keep the step size at most `factor` times its present value."""
        return state

    def refit_transform(self, state: PyTree, snapshots: list[Snapshot], evaluate: Evaluate) -> PyTree | None:
        """A state with a new `AdaptationSummary.transform`, or None. The arguments are not transformed."""
        return None

    def restore_params(self, state: PyTree, params: PyTree) -> PyTree | None:
        """For `init=result`: the initial `state` with that run's `params`, or None to adapt anew."""
        return None

    def select_chains(self, state: PyTree, sources: np.ndarray) -> PyTree:
        """Called when warm-up copies chain `sources[k]` over chain k."""
        return state

    def prepare_tracing(self, state: PyTree, size: int, num_chains: int) -> PyTree | None:
        """`state` with shapes that stay fixed, to let rounds run inside the compiled loop; by default None.

        `update_state`, `get_params` and `summarize_state` then get JAX arrays, with the latest snapshot and
        transition only. The adaptation must be hashable. `update_state` gets float64 arrays in any run, and
        in a float32 run JAX cannot compile its `argmax` or `nonzero`.

        Args:
            state: The adaptation's state.
            size: The number of unconstrained coordinates.
            num_chains: The number of chains, without the search chains.
        """
        return None

    def count_round_steps(self, size: int) -> int:
        """The transitions in a round, for `size` coordinates: about the autocorrelation time."""
        return 1

    def count_window_points(self, size: int) -> int:
        """The number of states, over all chains, that the snapshots of a window should hold."""
        return max(256, 6 * size)

    def build_rung_adaptation(self) -> Adaptation:
        """The adaptation for one rung of `Tempered`, where `info` has a mean `acceptance_rate` only."""
        return self


class Transition(ABC):
    """A kernel traced for a target. It is a pytree with array leaves, so new values compile nothing."""

    @property
    def reads_logdensity(self) -> bool:
        """If not, the runtime evaluates it only for the draws, and its rounding is harmless."""
        return True

    @property
    def replica_count(self) -> int:
        """The number of positions that each chain carries."""
        return 1

    @property
    def info_template(self) -> StepInfo:
        """A `StepInfo` with the structure of `move`'s, and Python scalars for leaves."""
        return StepInfo(1.0)

    @property
    def adaptive_parts(self) -> dict[str, Any]:
        """By block name, or "" for the whole. Each has `adaptation`, `size` and `uses_gradient`."""
        return {}

    @property
    def unconstrained_size(self) -> int:
        return sum(part.size for part in self.adaptive_parts.values())

    def take_snapshots(self, state: KernelState, params: dict[str, PyTree] | None) -> dict[str, Snapshot]:
        """For each adaptive part. `params` is None before the adaptations exist."""
        return {}

    def draw_discrete(self, key: jax.Array, position: PyTree, chains: Shape) -> PyTree:
        """Draw discrete entries uniformly, for chains that share a start."""
        return position

    def displace(self, position: PyTree, offsets: jax.Array) -> PyTree:
        """Add `offsets`, shaped (entry, chain), to the unconstrained coordinates of the adaptive parts."""
        return position

    def hold_discrete(self, state: KernelState, steps: jax.Array) -> KernelState:
        """Keep the entries of `draw_discrete` unchanged for each chain's next `steps` transitions."""
        return state

    @abstractmethod
    def init(self, position: PyTree) -> KernelState: ...

    @abstractmethod
    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        """All random inputs of `steps` transitions, from a stream key, with leaves (step, ..., *chains)."""

    @abstractmethod
    def move(
        self, noise: PyTree, state: KernelState, params: dict[str, PyTree]
    ) -> tuple[KernelState, StepInfo]:
        """One transition, given one step of the noise. `params` has the keys of `adaptive_parts`."""
