"""The limits of a run that sizes itself: one on its gradients, and one on the memory of its draws."""

import numpy as np

from jaxmcmc.options import DEFAULT_TARGET_ESS
from jaxmcmc.runtime import adapting
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.state import RunState
from jaxmcmc.tracing import sum_costs

WORK_BUDGET = 2**38  # array elements: a minute or two on a CPU
MIN_GRADIENTS, MAX_GRADIENTS = 2**24, 2**26  # over all chains; the first is 4000 for each effective draw
BATCH_FRACTION = 1 / 8  # for one fit of a batch, so that a hopeless data set ends soon
WARMUP_FRACTION = 1 / 2
MEMORY_BUDGET = 2**30  # bytes


def compute_gradient_budget(run: Run) -> float:
    """For warm-up and draws together. It never grows as `target_ess` falls."""
    count = np.clip(WORK_BUDGET // sum_costs(run.job.transition).work, MIN_GRADIENTS, MAX_GRADIENTS)
    factor = max(1, run.options.planned_ess / DEFAULT_TARGET_ESS, run.num_chains / 256)
    return float(count * factor * (BATCH_FRACTION if run.options.is_batched else 1))


def count_affordable_steps(run: Run, state: RunState, is_warmup: bool) -> int:
    """The transitions that the budget has left for warm-up, or the transitions of all the draws."""
    budget, rate = compute_gradient_budget(run), run.num_chains * adapting.count_step_gradients(run, state)
    if is_warmup:
        return int((WARMUP_FRACTION * budget - count_spent_gradients(run, state)) / rate)
    return int(max(budget - state.evidence.warmup_gradients, (1 - WARMUP_FRACTION) * budget) / rate)


def count_spent_gradients(run: Run, state: RunState) -> float:
    """Since the last restart. A round of a kernel without gradients counts as one."""
    spent = state.gradient_counts.sum() - state.evidence.restart_gradients
    return float(max(spent, run.num_chains * state.step_count / run.job.round_steps))
