"""All diagnostics of a finished run. Causes come before their symptoms."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxmcmc.adaptation.geometry import Funnel
from jaxmcmc.adaptation.ladder import MIN_ROUND_TRIPS
from jaxmcmc.diagnostics.diagnostic import INSUFFICIENT_PRECISION, Diagnostic, sort_errors_first
from jaxmcmc.options import MIN_ESS
from jaxmcmc.protocols import AdaptationSummary
from jaxmcmc.runtime import adapting, probes, rounding, stopping
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.state import RunState
from jaxmcmc.trees import flatten_with_names, is_float

IMPROPER_GROWTH = 8  # of an sd between the first window and the last


def diagnose_run(run: Run, state: RunState) -> list[Diagnostic] | None:
    """None if the run must start again in float64."""
    rounding_error = rounding.diagnose_rounding(run, state)
    if rounding_error and rounding_error.code == INSUFFICIENT_PRECISION and run.can_promote:
        return None
    evidence = state.evidence
    # Whichever reaches further back, this or the first quarter of the draws, shows autocorrelation better.
    midway = evidence.midway if 2 * state.warmup_steps >= state.step_count else None
    non_finite = run.count_non_finite(state) - (evidence.warmup_nan_count, evidence.warmup_infinite_count)
    found = [
        *filter(None, [rounding_error]),
        *_diagnose_geometry(run, state),
        *run.get_divergences(state).diagnose(run.checks.get_name),
        *run.checks.diagnose(state.monitor, run.options.thin, midway, *non_finite),
        *_diagnose_shortfall(run, state),
        *_diagnose_round_trips(run, state),
        *_list_notes(run, state),
    ]
    has_constant = any(each.code == "constant_variable" for each in found) and run.job.precision
    if has_constant and (name := probes.find_unreached_exchange(run, state)):
        message = (
            f"Two entries of {name} never moved, yet the state with their values exchanged is probable. A "
            "constraint, as on their sum, blocks moves of one entry. Use a kernel that moves both together."
        )
        found.append(Diagnostic("constant_variable", "error", message, name))
    # Chains also spread on their way to a wide posterior, so growth alone only explains another error.
    has_error = any(diagnostic.severity == "error" for diagnostic in found)
    if name := adapting.find_unbounded_variable(run, state, IMPROPER_GROWTH if has_error else np.inf):
        message = (
            f"{name} kept spreading during warm-up. The posterior may be improper, with a density that does "
            "not fall off in some direction: give it a proper prior, or drop a redundant parameter."
        )
        found.insert(0, Diagnostic("improper_posterior", "error", message, name))
    return sort_errors_first(found)


def _diagnose_geometry(run: Run, state: RunState) -> Iterator[Diagnostic]:
    funnel, tail_index = state.evidence.funnel, state.evidence.tail_index
    if funnel.step_factor < probes.MIN_STEP_FACTOR:
        name = probes.get_variable_name(run, funnel.coordinate)
        message = (
            f"The posterior narrows to a funnel along {name}, and HMC's step is too long to enter it, so the "
            f"draws of {name} are biased. {_advise_non_centring(run, funnel)}"
        )
        yield Diagnostic("funnel", "error", message, name, funnel.step_factor, probes.MIN_STEP_FACTOR)
    elif (required := stopping.get_funnel_ess(run, state)) and (
        ess := state.monitor.compute_min_ess()
    ) < required:
        name = probes.get_variable_name(run, funnel.coordinate)
        message = (
            f"The posterior is a funnel along {name}. The chains need an ESS of {required:,} to reach both "
            f"of its ends, and have {ess:,.0f}. {_advise_non_centring(run, funnel)}"
        )
        yield Diagnostic("funnel", "error", message, name, ess, required)
    if tail_index < stopping.MIN_TAIL_INDEX:
        name = probes.get_variable_name(run, state.evidence.tail_coordinate)
        message = (
            f"{name} has a heavy tail, with index {tail_index:.1f}. The chains reach it too rarely for means "
            "and their errors to hold. Give it a lighter-tailed prior, or sample its inverse hyperbolic sine "
            "and transform back."
        )
        yield Diagnostic("heavy_tail", "error", message, name, tail_index, stopping.MIN_TAIL_INDEX)


def _advise_non_centring(run: Run, funnel: Funnel) -> str:
    names = dict.fromkeys(probes.get_variable_name(run, child) for child in funnel.children)
    return (
        f"It sets the scale of {', '.join(names)}. Write each as mean + scale * z, with a standard normal z "
        "(non-centred). If they are written so already, write them centred."
    )


def _diagnose_shortfall(run: Run, state: RunState) -> Iterator[Diagnostic]:
    options, draw_count = run.options, run.count_draws(state)
    if options.target_ess is None or draw_count < state.draw_plan.max_draws:
        return
    if (ess := stopping.compute_min_ess(run, state)) >= options.target_ess:
        return
    if name := probes.find_gradient_scale(run, state):
        message = (
            f"The posterior is a funnel along {name}, which sets the size of the other gradients. The chains "
            "mix too slowly to reach its neck. Write the effects that it scales as mean + scale * z."
        )
        yield Diagnostic("funnel", "error", message, name)
    reason = stopping.compute_draw_limit(run, state)[1]
    goal = (
        f"{'the default target of ' if options.has_default_target else 'target_ess='}{options.target_ess:g}"
    )
    message = (
        f"The run stopped at its cap of {draw_count:,} draws per chain ({reason}) "
        f"with a least ESS of {ess:,.0f}, short of {goal}. "
        + ("For a longer run, pass num_draws." if options.num_draws is None else "Raise num_draws or thin.")
    )
    is_enough = options.has_default_target and ess >= MIN_ESS
    yield Diagnostic(
        "target_ess_not_reached", "note" if is_enough else "error", message, None, ess, options.target_ess
    )


def _diagnose_round_trips(run: Run, state: RunState) -> Iterator[Diagnostic]:
    if run.job.stats.find_row("round_trips") is None:
        return
    counts = run.placement.gather(state.chains, lambda tile: tile.state.extra[1].round_trips)
    if (count := counts.mean()) < MIN_ROUND_TRIPS:
        message = (
            f"The ladders made {count:.2g} round trips each between the reference and the target, and need "
            f"{MIN_ROUND_TRIPS} before the modes' weights can be trusted. Run longer, use more rungs, or "
            "use a reference that is nearer the target, such as the prior."
        )
        yield Diagnostic("few_round_trips", "error", message, None, count, MIN_ROUND_TRIPS)


def _list_notes(run: Run, state: RunState) -> Iterator[Diagnostic]:
    if count := state.evidence.relocated_count:
        message = (
            f"Warm-up moved {count:,} outlier chains to where the others were. By their height and volume, "
            "the regions that they left hold a negligible mass."
        )
        yield Diagnostic("relocated_chains", "note", message, value=count)
    summaries = dict(zip(run.parts, adapting.summarize_adaptations(run, state), strict=True))
    if mixture := summaries.get("", AdaptationSummary()).mixture:
        message = (
            f"Warm-up found {mixture.count} separate modes, and the chains jump between them. A mean over "
            "several modes may lie in none."
        )
        yield Diagnostic("multimodal", "note", message, value=mixture.count)
    if count := state.schedule.retry_count:
        message = (
            f"Divergences made the run discard its draws {count} times for a shorter step, at a cost of "
            f"{state.evidence.discarded_gradients:,.0f} gradients."
        )
        yield Diagnostic("discarded_draws", "note", message, value=state.evidence.discarded_gradients)
    found = (
        run.parts[block].get_variable_name(index)
        for block, summary in summaries.items()
        for index in (summary.transform.scale_indices if summary.transform else ())
    )
    if scales := list(dict.fromkeys(found)):
        message = f"Warm-up reparameterised the effects of the hierarchical scales in {', '.join(scales)}."
        yield Diagnostic("reparameterized", "note", message, scales[0], len(scales))
    # Integers beside floats may be meant as discrete, though the density does only arithmetic with them.
    original = flatten_with_names(run.job.original_starts)
    pairs = zip(original.items(), jax.tree.leaves(run.job.position), strict=True)
    names = [name for (name, old), new in pairs if is_float(new) and not is_float(old)]
    if run.parts and names and any(map(is_float, original.values())):
        message = (
            f"{', '.join(names)} started from integers, and was sampled over the real numbers. If that is "
            "meant, start from floats. If not, give it a block of its own with jm.Gibbs and jm.Enumerate."
        )
        yield Diagnostic("integer_start", "note", message, names[0])
