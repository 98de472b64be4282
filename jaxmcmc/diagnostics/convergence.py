"""The convergence checks that read a `Monitor`. docs/verdict.md explains each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxmcmc.diagnostics.diagnostic import INSUFFICIENT_PRECISION, USE_FLOAT64, Diagnostic
from jaxmcmc.diagnostics.mixing import WARMUP_THRESHOLDS, Advice, Mixing
from jaxmcmc.diagnostics.monitor import Monitor
from jaxmcmc.trees import PyTree, get_entry_name, is_float, uses_float64

MAX_LISTED = 5  # names in one message


def is_too_fine(magnitude: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Whether float32's spacing at `magnitude` is over a tenth of `sd`, or may have rounded it to 0."""
    return magnitude * 2.0**-23 > np.where(sd == 0, 1e-3, sd / 10)


@dataclass(frozen=True)
class ConvergenceChecks:
    monitored: PyTree  # the shapes and dtypes of one chain's monitored values
    labels: Mapping[str, Sequence[str]]
    may_be_constant: Sequence[bool]  # for each leaf
    advice: Advice

    def get_name(self, quantity: int) -> str:
        return get_entry_name(self.monitored, quantity - 1, self.labels) if quantity else "the log density"

    def is_stationary(self, monitor: Monitor) -> bool:
        """Whether a window of warm-up looks like a sample from the target."""
        mixing = Mixing(monitor, self.get_name, self.advice, WARMUP_THRESHOLDS)
        return bool(_has_moved(monitor).any()) and not mixing.diagnose()

    def diagnose(
        self, monitor: Monitor, thin: int, midway: np.ndarray | None, nan_count: int, infinite_count: int
    ) -> Iterator[Diagnostic]:
        if infinite_count:
            message = (
                f"The log density was +inf at {infinite_count:,} proposals, which were rejected since they "
                "would trap a chain. Look for a division by zero, or a scale that can reach zero."
            )
            yield Diagnostic("infinite_density", "error", message, value=infinite_count)
        if nan_count:
            message = (
                f"The log density (or log_proposal) was NaN at {nan_count:,} proposals, which were rejected. "
                "That is right outside the support, where you can return -inf; elsewhere it is a bug."
            )
            yield Diagnostic("nan_density", "note", message, value=nan_count)
        if monitor.num_draws > 1:
            if not (is_finite := np.isfinite(monitor.moments.compute_variance())).all():
                name = self.get_name(int(is_finite.argmin()))
                message = (
                    f"{name} overflowed or was not finite. Check that the target is a proper distribution, "
                    f"and any Exact draws.{'' if uses_float64() else f' If so: {USE_FLOAT64}'}"
                )
                yield Diagnostic("overflow", "error", message, name)
            yield from self._find_stuck(monitor, monitor.num_draws * thin)
        yield from Mixing(monitor, self.get_name, self.advice, midway=midway).diagnose()

    def find_rounding(self, monitor: Monitor) -> Diagnostic | None:
        """A sign in the draws that float32 is too coarse for this target."""
        if uses_float64():
            return None
        magnitude = np.abs(monitor.moments.compute_chain_means()).mean(axis=-1)
        sd = np.sqrt(monitor.moments.compute_variance())
        if not (is_coarse := self._is_float & self._must_vary & is_too_fine(magnitude, sd)).any():
            return None
        name = self.get_name(worst := int(is_coarse.argmax()))
        message = (
            f"{name} is about {magnitude[worst]:.3g} with a standard deviation of {sd[worst]:.2g}, which is "
            f"too fine for float32 to resolve. {USE_FLOAT64}"
        )
        return Diagnostic(INSUFFICIENT_PRECISION, "error", message, name, sd[worst])

    def _find_stuck(self, monitor: Monitor, step_count: int) -> Iterator[Diagnostic]:
        acceptance, has_moved = monitor.stats.compute_chain_means()[0], _has_moved(monitor)
        if not has_moved.any():
            advice = "Make the kernel's moves smaller, and check the proposal."
            if acceptance.mean() == 1:
                advice = "Either one state holds all the probability, or the kernel cannot leave it."
            message = (
                f"Every chain is stuck: none moved in {step_count:,} transitions, with an acceptance rate of "
                f"{acceptance.mean():.2g}. {advice}"
            )
            yield Diagnostic("stuck_chain", "error", message, value=len(acceptance))
            return

        expected_moves = acceptance * step_count
        is_stuck = expected_moves < 1e-3
        if self._is_float.any():  # an integer can stay unchanged by proposing itself
            is_stuck[monitor.chains[~has_moved.any(axis=0)]] = True
        # In a short run, some of many healthy chains make no move.
        if 0 < is_stuck.sum() < len(is_stuck) and expected_moves[~is_stuck].mean() > 2 * np.log(
            1e3 * len(is_stuck)
        ):
            chains = np.flatnonzero(is_stuck)
            listed = _format_names(list(map(str, chains[:MAX_LISTED])), len(chains))
            subject = (
                f"Chain {chains[0]} is" if len(chains) == 1 else f"{len(chains)} chains (chain {listed}) are"
            )
            message = (
                f"{subject} stuck, with no move in {step_count:,} transitions, while the others accepted "
                f"{acceptance[~is_stuck].mean():.0%} of proposals. They may be in a separate, narrow mode. "
                f"Check chain {chains[0]}'s position, or make the kernel's moves smaller."
            )
            yield Diagnostic("stuck_chain", "error", message, value=len(chains))

        # An integer may be almost certain, but a continuous entry that never moves was not sampled.
        is_constant = np.append(False, ~has_moved.any(axis=1)) & self._must_vary
        for is_continuous in True, False:
            if (constant := np.flatnonzero(is_constant & (self._is_float == is_continuous))).size:
                names = list(map(self.get_name, constant[:MAX_LISTED].tolist()))
                message = (
                    f"{_format_names(names, len(constant))} never moved in any chain. Check that the kernel "
                    "can change it, or pass it as data if it is a constant."
                )
                severity = "error" if is_continuous else "note"
                yield Diagnostic("constant_variable", severity, message, names[0], len(constant))  # type: ignore[arg-type]

    @property
    def _is_float(self) -> np.ndarray:
        """For each quantity, whether it is a continuous entry."""
        return self._repeat_by_quantity(list(map(is_float, jax.tree.leaves(self.monitored))))

    @property
    def _must_vary(self) -> np.ndarray:
        return self._repeat_by_quantity([not constant for constant in self.may_be_constant])

    def _repeat_by_quantity(self, by_leaf: list[bool]) -> np.ndarray:
        return np.repeat([False, *by_leaf], [1, *(leaf.size for leaf in jax.tree.leaves(self.monitored))])


def _has_moved(monitor: Monitor) -> np.ndarray:
    """Shaped (entry, monitored chain)."""
    return monitor.moments.sums[1, 1:] > 0


def _format_names(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")
