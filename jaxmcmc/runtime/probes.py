"""The warm-up steps that evaluate the density away from the chains: relocation, and the geometry probes."""

import math
from functools import partial

import jax
import numpy as np

from jaxmcmc.adaptation import geometry, outliers
from jaxmcmc.adaptation.latent import convert_snapshot, select_transform
from jaxmcmc.adaptation.mode_frames import assign_modes
from jaxmcmc.adaptation.reparameterization.fit import convert_to_latent
from jaxmcmc.protocols import Evaluate, Snapshot
from jaxmcmc.runtime import adapting
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.state import RunState
from jaxmcmc.trees import PyTree, flatten_with_names, is_float

PROBE_SAMPLE_SIZE, MIN_PROBE_SAMPLE_SIZE = 256, 16  # states, which give an sd to within 5% and 20%
MIN_SCALE_CORRELATION, MIN_LOG_GRADIENT_SD = 0.9, 0.5  # a Laplace prior gives about 1, and its log scale's sd
EXCHANGE_COUNT = 64
MAX_EXCHANGE_RATE = 0.01  # of acceptance; thousands of draws would have shown a state this probable
MIN_STEP_FACTOR = 0.25  # a funnel that needs a shorter step than this fails the run


@np.errstate(all="ignore")
def resolve_search_chains(run: Run, state: RunState) -> RunState:
    """Copy ordinary chains over the search chains that have not found a region of their own."""
    if count := state.schedule.search_count:
        has_failed = outliers.find_failed_searches(
            _join_history(run, state, 3), count, build_evaluator(run, state)
        )
        is_ordinary = np.arange(run.num_chains) < run.num_chains - count
        state, _ = _relocate_chains(run, state, has_failed, is_ordinary)
    return state.update_schedule(search_count=0)


@np.errstate(all="ignore")
def relocate_outside_chains(run: Run, state: RunState) -> RunState:
    """Copy chains in the support over those outside it."""
    if run.is_tempered:
        return state
    return _relocate_chains(run, state, ~np.isfinite(_join_history(run, state, 1)[0].logdensity))[0]


@np.errstate(all="ignore")
def relocate_outliers(run: Run, state: RunState) -> tuple[RunState, int]:
    """Not in a sweep, where a region's volume in the coordinates of other blocks is unknown."""
    if run.is_tempered or "" not in run.parts or adapting.summarize_adaptations(run, state)[0].mixture:
        return state, 0
    snapshots = _join_history(run, state, state.schedule.round_index)
    is_outlier = outliers.find_outliers(snapshots, build_evaluator(run, state))
    state, count = _relocate_chains(run, state, is_outlier)
    # Search chains are expected to be outliers, so the result's note does not count them.
    ordinary_count = int(is_outlier[: run.num_chains - run.job.count_search_chains(run.num_chains)].sum())
    total = state.evidence.relocated_count + min(count, ordinary_count)
    return state.update_evidence(relocated_count=total), count


@np.errstate(all="ignore")
def probe_geometry(run: Run, state: RunState) -> RunState:
    """Look for heavy tails and funnels, and shorten the step if that lets the chains into a funnel's neck."""
    if run.is_tempered or (sample := _pool_recent_states(run, state)) is None:
        return state
    evaluate, summaries = build_evaluator(run, state), adapting.summarize_adaptations(run, state)

    def evaluate_in_mode(chain: int, _: np.ndarray, points: np.ndarray) -> Snapshot:
        return evaluate(np.full(points.shape[1], chain), points)

    chains = _select_chain_per_mode(run, state)
    tails = [geometry.find_heaviest_tail(sample, partial(evaluate_in_mode, chain)) for chain in chains]
    tail_coordinate, tail_index = min(tails, key=lambda tail: tail[1])
    state = state.update_evidence(
        tail_coordinate=tail_coordinate, tail_index=tail_index, funnel=geometry.NO_FUNNEL
    )
    if not all(each.scale_by_step for each in summaries) or (
        len(summaries) == 1 and summaries[0].is_gaussian
    ):
        return state

    def scale_by_step(gradients: np.ndarray) -> np.ndarray:
        blocks = np.split(gradients, np.cumsum([part.size for part in run.parts.values()])[:-1])
        return np.vstack([each.scale_by_step(rows) for each, rows in zip(summaries, blocks, strict=True)])  # type: ignore[misc]

    tolerance = np.sqrt(2 / run.options.planned_ess)  # the relative Monte Carlo error of a variance
    funnel = geometry.find_funnel(sample, _join_history(run, state, 1)[0], evaluate, scale_by_step, tolerance)
    if MIN_STEP_FACTOR <= funnel.step_factor < np.inf:
        state = adapting.limit_step_sizes(run, state, funnel.step_factor)
    return state.update_evidence(funnel=funnel)


@np.errstate(all="ignore")
def refit_transforms(run: Run, state: RunState) -> RunState | None:
    """None unless some block has a new reparameterisation, in which case another window must follow."""

    def evaluate_block(name: str, chains: np.ndarray, points: np.ndarray) -> Snapshot:
        return _evaluate_untransformed(run, state, chains, {name: points})[name]

    refitted: dict[str, PyTree] = {}
    for name, part in run.parts.items():
        snapshots = state.untransformed_history[name][-state.schedule.round_index :]
        own = part.adaptation.refit_transform(
            state.adaptation[name], snapshots, partial(evaluate_block, name)
        )
        refitted |= {} if own is None else {name: own}
    if not refitted:
        return None
    state = adapting.replace_adaptations(run, state, refitted)
    return state.update_schedule(transform_count=state.schedule.transform_count + 1)


def get_variable_name(run: Run, coordinate: int) -> str:
    """The name of the leaf that an unconstrained coordinate belongs to, counted over all blocks."""
    for part in run.parts.values():
        if coordinate < part.size:
            return part.get_variable_name(coordinate)
        coordinate -= part.size
    raise IndexError(coordinate)


def build_evaluator(run: Run, state: RunState) -> Evaluate:
    """Over the latent coordinates of all blocks."""
    summaries = dict(zip(run.parts, adapting.summarize_adaptations(run, state), strict=True))
    ends = np.cumsum([part.size for part in run.parts.values()])

    def evaluate(chains: np.ndarray, points: np.ndarray) -> Snapshot:
        transforms = {
            name: select_transform(summary, state.untransformed_history[name][-1].position[:, chains])
            for name, summary in summaries.items()
        }
        blocks = zip(transforms.items(), np.split(points, ends[:-1]), strict=True)
        positions = {name: transform.compute_position(block)[0] for (name, transform), block in blocks}
        found = _evaluate_untransformed(run, state, chains, positions)
        return Snapshot.join_blocks([convert_to_latent(transforms[name], found[name]) for name in run.parts])

    return evaluate


def _evaluate_untransformed(
    run: Run, state: RunState, chains: np.ndarray, points: dict[str, np.ndarray]
) -> dict[str, Snapshot]:
    """At unconstrained `points` for some blocks, with all other entries as in `chains`."""
    current = {name: state.untransformed_history[name][-1].position[:, chains] for name in run.parts}
    offsets = np.vstack([points.get(name, own) - own for name, own in current.items()])
    used, columns = np.unique(chains, return_inverse=True)
    bases = jax.tree.map(lambda leaf: leaf[..., columns], run.placement.gather_positions(state.chains, used))
    state.gradient_counts[0] += len(chains) * sum(part.uses_gradient for part in run.parts.values())
    return run.placement.evaluate(bases, offsets)[1]


def _select_chain_per_mode(run: Run, state: RunState) -> np.ndarray:
    if (mixture := adapting.summarize_adaptations(run, state)[0].mixture) is None:
        return np.zeros(1, int)
    return np.unique(assign_modes(mixture, state.untransformed_history[""][-1].position), return_index=True)[
        1
    ]


def _join_history(run: Run, state: RunState, rounds: int) -> list[Snapshot]:
    blocks = (state.history[name][-rounds:][::-1] for name in run.parts)
    return list(map(Snapshot.join_blocks, zip(*blocks, strict=False)))[::-1]


def _pool_recent_states(run: Run, state: RunState) -> Snapshot | None:
    """The finite states of the last rounds in one snapshot, or None if they are too few."""
    snapshots = _join_history(run, state, math.ceil(PROBE_SAMPLE_SIZE / run.num_chains))
    sample = jax.tree.map(lambda *arrays: np.concatenate(arrays, -1, dtype=float), *snapshots)
    is_finite = np.isfinite(sum(np.atleast_2d(array).sum(axis=0) for array in jax.tree.leaves(sample)))
    return sample.select_chains(is_finite) if is_finite.sum() >= MIN_PROBE_SAMPLE_SIZE else None


def _relocate_chains(
    run: Run, state: RunState, is_moved: np.ndarray, may_donate: np.ndarray | bool = True
) -> tuple[RunState, int]:
    """Copy high chains over those in the mask `is_moved`, and count them."""
    if not is_moved.any():
        return state, 0
    current = _join_history(run, state, 1)[0]
    is_low = outliers.find_low_chains(
        np.where(may_donate & ~is_moved, current.logdensity, -np.inf), len(current.position)
    )
    if not (donors := np.flatnonzero(~is_low & ~is_moved)).size:
        return state, 0
    sources = np.arange(len(is_moved))
    sources[is_moved] = np.resize(donors, is_moved.sum())
    history, untransformed = jax.tree.map(
        lambda array: array[..., sources], (state.history, state.untransformed_history)
    )
    chains = run.placement.copy_chains(state.chains, sources)
    state = state._replace(chains=chains, history=history, untransformed_history=untransformed)
    state = adapting.map_adaptations(
        run, state, lambda adaptation, own, *_: adaptation.select_chains(own, sources)
    )
    return state, int(is_moved.sum())


def find_unreached_exchange(run: Run, state: RunState) -> str | None:
    """An integer leaf in which two entries, each equal in all chains, could well exchange their values.

    Moves of one entry at a time cannot reach such a state under a constraint on the entries' sum.
    """
    positions, generator = run.placement.gather_positions(state.chains), np.random.default_rng(0)
    leaves, structure = jax.tree.flatten(positions)
    chains = np.arange(EXCHANGE_COUNT) % run.num_chains
    for index, (name, leaf) in enumerate(flatten_with_names(positions).items()):
        entries = leaf.reshape(-1, run.num_chains)
        constant = np.flatnonzero((entries == entries[:, :1]).all(axis=1))
        if is_float(leaf) or len(np.unique(values := entries[constant, 0])) < 2:
            continue
        first = generator.integers(len(constant), size=EXCHANGE_COUNT)
        second = np.array([generator.choice(np.flatnonzero(values != value)) for value in values[first]])
        exchanged, columns = entries[:, chains], np.arange(EXCHANGE_COUNT)
        exchanged[constant[first], columns], exchanged[constant[second], columns] = (
            values[second],
            values[first],
        )
        moved = [own[..., chains] for own in leaves]
        moved[index] = exchanged.reshape(moved[index].shape)
        gain = (
            run.placement.evaluate(jax.tree.unflatten(structure, moved))[0]
            - run.placement.gather_logdensity(state.chains)[chains]
        )
        if np.mean(np.exp(np.fmin(np.nan_to_num(gain, nan=-np.inf), 0))) > MAX_EXCHANGE_RATE:
            return name
    return None


@np.errstate(all="ignore")
def find_gradient_scale(run: Run, state: RunState) -> str | None:
    """A variable that sets the size of the other gradients. That shows a funnel without curvature."""
    snapshots, summaries = (
        run.placement.gather_snapshots(state.chains),
        adapting.summarize_adaptations(run, state),
    )
    for (name, part), summary in zip(run.parts.items(), summaries, strict=True):
        if run.is_tempered or not part.uses_gradient or run.num_chains < MIN_PROBE_SAMPLE_SIZE:
            continue
        _, position, gradient, _ = convert_snapshot(summary, snapshots[name])
        log_sizes = np.log(outliers.compute_stiffness(gradient))
        standardized = (position - position.mean(axis=1, keepdims=True)) / position.std(axis=1, keepdims=True)
        correlations = np.nan_to_num(np.abs(standardized @ log_sizes) / len(log_sizes) / log_sizes.std())
        if correlations.max() > MIN_SCALE_CORRELATION and log_sizes.std() > MIN_LOG_GRADIENT_SD:
            return part.get_variable_name(int(correlations.argmax()))
    return None
