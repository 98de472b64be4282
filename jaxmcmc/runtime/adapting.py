"""Apply the adaptations of all blocks to a `RunState`."""

from collections.abc import Callable
from operator import itemgetter

import jax
import numpy as np

from jaxmcmc.adaptation.latent import convert_snapshot
from jaxmcmc.adaptation.reparameterization.fit import MAX_STATES
from jaxmcmc.adaptation.samples import count_history_points, median
from jaxmcmc.files.pytrees import match_structure
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, AdaptationSummary, Chains, Phase, Snapshot
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.executor import EPOCH_STEPS
from jaxmcmc.runtime.recording import Chunk
from jaxmcmc.runtime.rounds import MAX_CHUNK_BATCHES, MAX_CHUNK_ROUNDS, Rounds, pad_steps
from jaxmcmc.runtime.state import RunState, Schedule
from jaxmcmc.trees import PyTree, is_float

MAX_HISTORY_ROUNDS = 1024
MAX_MAGNITUDE = 1e15  # of a coordinate or its sd; squares of larger ones approach float32's range


def init_adaptations(run: Run, snapshots: dict[str, Snapshot]) -> dict[str, PyTree]:
    with np.errstate(all="ignore"):
        return {
            name: part.adaptation.init_state(Chains([snapshots[name]])) for name, part in run.parts.items()
        }


def map_adaptations(
    run: Run, state: RunState, update: Callable[[Adaptation, PyTree, Chains, str], PyTree]
) -> RunState:
    """Replace each block's adaptation state with `update(adaptation, its state, its chains, its name)`."""
    schedule = state.schedule
    progress = Phase(schedule.phase), schedule.round_index, schedule.length, schedule.search_count
    with np.errstate(all="ignore"):
        adaptation = {
            name: update(
                part.adaptation, state.adaptation[name], Chains(state.history[name], *progress), name
            )
            for name, part in run.parts.items()
        }
    return state._replace(adaptation=adaptation)


def finish_round(run: Run, state: RunState, stats: np.ndarray) -> RunState:
    """Append the chains to the history, and update the adaptations from `stats` (step, row, chain)."""
    return map_adaptations(
        run,
        _append_history(run, state, run.placement.gather_snapshots(state.chains)),
        lambda adaptation, own, chains, name: adaptation.update_state(
            own, chains, run.job.stats.get_block_info(stats, name)
        ),
    )


def build_params(
    run: Run, adaptation: dict[str, PyTree], schedule: Schedule, chunk: Chunk
) -> dict[str, PyTree] | Rounds:
    """What the compiled loop needs for `chunk`: the adaptations themselves if it can run them."""
    if (states := _prepare_tracing(run, adaptation)) is None:
        return get_params(run, adaptation)
    shape, dtype = (MAX_CHUNK_ROUNDS, run.num_chains), jax.dtypes.canonicalize_dtype(float)
    vectors = {name: np.zeros((shape[0], part.size, shape[1]), dtype) for name, part in run.parts.items()}
    return Rounds(
        states,
        {
            name: Snapshot(
                np.zeros(shape, dtype), vectors[name], vectors[name] if part.uses_gradient else None
            )
            for name, part in run.parts.items()
        },
        pad_steps(chunk.round_ends, MAX_CHUNK_ROUNDS),
        pad_steps(chunk.batch_ends, MAX_CHUNK_BATCHES - 1),
        np.array([schedule.phase, schedule.round_index, schedule.length], np.int32),
        tuple((name, part.adaptation) for name, part in run.parts.items()),
        run.job.count_search_chains(run.num_chains),
    )


def has_compiled_rounds(run: Run, state: RunState) -> bool:
    """The compiled loop counts steps in 32 bits, so it adapts only early in a run."""
    return state.step_count < EPOCH_STEPS // 2 and _prepare_tracing(run, state.adaptation) is not None


def _prepare_tracing(run: Run, adaptation: dict[str, PyTree]) -> dict[str, PyTree] | None:
    if not run.may_compile_rounds:
        return None
    count = run.num_chains - run.job.count_search_chains(run.num_chains)
    parts = run.parts.items()
    states = {
        name: part.adaptation.prepare_tracing(adaptation[name], part.size, count) for name, part in parts
    }
    return None if any(own is None for own in states.values()) else states


def predict_params(run: Run, snapshots: dict[str, Snapshot]) -> dict[str, PyTree] | Rounds:
    """Params of the shapes that the first chunk will have, from placeholders."""
    states = init_adaptations(run, snapshots)
    for name, part in run.parts.items():
        states[name] = part.adaptation.start_phase(states[name], Chains([snapshots[name]]))
    return build_params(run, states, Schedule(), Chunk(0))


def collect_rounds(run: Run, state: RunState, round_count: int) -> RunState:
    """Read the adaptations and the history of the rounds that the compiled loop has run."""
    rounds = run.executor.get_rounds()
    states, snapshots = run.placement.devices.collect((rounds.states, rounds.snapshots))[0]
    for index in range(round_count):
        state = _append_history(run, state, jax.tree.map(itemgetter(index), snapshots))
    return state._replace(
        adaptation=jax.tree.map(lambda x: (x.astype(float) if is_float(x) else x)[()], states)
    )


def _append_history(run: Run, state: RunState, snapshots: dict[str, Snapshot]) -> RunState:
    history, untransformed = {}, {}
    for name, summary in zip(run.parts, summarize_adaptations(run, state), strict=True):
        snapshot = snapshots[name]
        length = min(max(count_history_points(run.parts[name].size) // run.num_chains, 4), MAX_HISTORY_ROUNDS)
        with np.errstate(all="ignore"):
            history[name] = [
                *state.history[name][1 - length :],
                convert_snapshot(summary, snapshot),
            ]
        length = max(1, MAX_STATES // run.num_chains)
        untransformed[name] = [*state.untransformed_history[name], snapshot][-length:]
    return state._replace(history=history, untransformed_history=untransformed)


def limit_step_sizes(run: Run, state: RunState, factor: float) -> RunState:
    return map_adaptations(run, state, lambda adaptation, own, *_: adaptation.limit_step_size(own, factor))


@np.errstate(all="ignore")
def get_params(run: Run, adaptation: dict[str, PyTree]) -> dict[str, PyTree]:
    return {name: part.adaptation.get_params(adaptation[name]) for name, part in run.parts.items()}


def get_shared_params(run: Run, state: RunState) -> dict[str, PyTree]:
    """The parameters as arrays, with the median over chains in place of each chain's own."""
    params = get_params(run, state.adaptation)
    return jax.tree.map(lambda x: np.asarray(np.median(x.tree) if isinstance(x, PerChain) else x), params)


def summarize_adaptations(run: Run, state: RunState) -> list[AdaptationSummary]:
    if not run.summary_cache or run.summary_cache[0] is not state.adaptation:
        with np.errstate(all="ignore"):
            summaries = [
                run.parts[name].adaptation.summarize_state(state.adaptation[name]) for name in run.parts
            ]
        run.summary_cache[:] = state.adaptation, summaries
    return run.summary_cache[1]


@np.errstate(all="ignore")
def replace_adaptations(run: Run, state: RunState, changed: dict[str, PyTree]) -> RunState:
    """With states that may have other latent coordinates, so that their blocks' history starts again."""
    state = state._replace(adaptation=state.adaptation | changed)
    summaries = dict(zip(run.parts, summarize_adaptations(run, state), strict=True))
    latest = {
        name: [convert_snapshot(summaries[name], state.untransformed_history[name][-1])] for name in changed
    }
    return state._replace(history=state.history | latest)


def restore_params(run: Run, state: RunState) -> RunState | None:
    """With the adapted parameters of `init=result`, if they suit every block."""
    restored = {}
    for name, template in get_params(run, state.adaptation).items():
        try:
            params = match_structure(template, run.job.initial_params[name], "params")
        except KeyError, ValueError:  # they are another kernel's
            return None
        if (own := run.parts[name].adaptation.restore_params(state.adaptation[name], params)) is None:
            return None
        restored[name] = own
    return replace_adaptations(run, state, restored)


def count_step_gradients(run: Run, state: RunState) -> float:
    """The cost of one transition in gradients. A round of a kernel without gradients counts as one."""
    return max(
        1 / run.job.round_steps, *(each.gradients_per_step for each in summarize_adaptations(run, state))
    )


def find_unbounded_variable(run: Run, state: RunState, max_growth: float = np.inf) -> str | None:
    """A variable that is extremely large, or whose sd has grown by `max_growth` since the first window."""
    for (name, part), summary in zip(run.parts.items(), summarize_adaptations(run, state), strict=True):
        if summary.scales is None:
            continue
        position = np.abs(state.history[name][-1].position)
        excess = np.fmax(summary.scales, median(position)) / MAX_MAGNITUDE
        if summary.growth is not None:
            excess = np.fmax(excess, summary.growth / max_growth)
        if excess.max() > 1:
            return part.get_variable_name(int(excess.argmax()))
    return None
