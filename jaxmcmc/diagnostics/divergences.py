"""What an integrator's trajectories say about a run: where they diverged, and where gradients failed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.diagnostics.monitor import Monitor

# A region that trajectories cannot enter holds a few times their rate of divergence in mass. At this rate
# times 1 / √ESS, leaving it out moves an estimate by less than its Monte Carlo error.
MAX_DIVERGENCE_RATE = 0.02
MAX_COUNTED_PER_ESS = 5  # transitions for each effective draw; slow mixing must not dilute the rate
WHERE_ADVICE = (
    "jnp.where computes both branches, and a NaN in the unused one spoils the gradient: give that branch a "
    "safe input, as in jnp.sqrt(jnp.where(x > 0, x, 1))."
)


@dataclass(frozen=True)
class Divergences:
    monitor: Monitor
    stat_names: list[str]
    thin: int
    planned_ess: float

    @property
    def are_too_many(self) -> bool:
        return (count := self.count_events("_divergent")) > 1 and count > self._compute_limit()

    def count_events(self, stat: str) -> int:
        if stat not in self.stat_names:
            return 0
        rate = self.monitor.stats.compute_chain_means()[self.stat_names.index(stat)].mean()
        return round(rate * self._transition_count)

    def diagnose(self, get_name: Callable[[int], str]) -> Iterator[Diagnostic]:
        if count := self.count_events("_divergent"):
            opening = f"{count:,} of {self._transition_count:,} trajectories diverged"
            if self.are_too_many:
                variable, location = self._locate_divergences(get_name)
                message = (
                    f"{opening}{location}. The chains cannot enter some narrow region, such as the neck of a "
                    "funnel, so the draws are biased. Write hierarchical effects as mean + scale * z "
                    "(non-centred), and declare any bounds in constraints."
                )
                yield Diagnostic("divergences", "error", message, variable, count, self._compute_limit())
            else:
                message = f"{opening}, too few to move an estimate beyond its Monte Carlo error."
                yield Diagnostic("divergences", "note", message, None, count, self._compute_limit())
        if count := self.count_events("_non_finite_gradient"):
            message = (
                f"The gradient was NaN or infinite at {count:,} of {self._transition_count:,} states, and "
                f"was taken as 0. That keeps the draws right, but slows the chains. {WHERE_ADVICE}"
            )
            yield Diagnostic("non_finite_gradient", "note", message, value=count)

    @property
    def _transition_count(self) -> int:
        return int(self.monitor.stats.counts.sum()) * self.thin

    def _compute_limit(self) -> float:
        ess = np.fmax(self.planned_ess, np.nan_to_num(self.monitor.compute_min_ess(), posinf=0))
        counted = min(self._transition_count, MAX_COUNTED_PER_ESS * self.thin * ess)
        return float(1 + MAX_DIVERGENCE_RATE / np.sqrt(ess) * counted)

    @np.errstate(all="ignore")
    def _locate_divergences(self, get_name: Callable[[int], str]) -> tuple[str | None, str]:
        """The entry whose mean at the divergences is most unusual, and a phrase that says so."""
        count, *sums = self.monitor.divergence_sums.sum(axis=1)
        if not count:
            return None, ""
        moments, there = self.monitor.moments, np.array(sums) / count
        mean, variance = moments.compute_chain_means()[1:].mean(axis=-1), moments.compute_variance()[1:]
        worst = int(np.nan_to_num((there - mean) ** 2 / variance).argmax())
        name = get_name(1 + worst)
        return name, f", typically where {name} is {there[worst]:.3g} (its mean is {mean[worst]:.3g})"
