"""Check that a kernel leaves its target unchanged. These are the checks that jaxmcmc's own tests use.

Every threshold comes from theory: a correct sampler fails a check with probability `ALPHA`.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmcmc import calibration, checks
from jaxmcmc.diagnostics.diagnostic import SamplingWarning
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.population import PerChain
from jaxmcmc.sampler import Sampler, sample
from jaxmcmc.trees import PyTree, describe_one_draw, flatten_with_names, get_entry_name

ALPHA = 1e-5  # so that a hundred checks of correct samplers fail once in a thousand runs
LEVELS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
MIN_DRAWS, MAX_ENTRIES, MAX_PAIRED_ENTRIES = 1000, 256, 12


@dataclass(frozen=True)
class Invariance:
    """It is true if the kernel passed, so it can be asserted."""

    passed: bool
    p_value: float  # the smallest, with a Bonferroni correction
    evidence: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {'passed' if self.passed else 'FAILED'}. {self.evidence}"


@dataclass(frozen=True, repr=False)
class Calibration(Invariance):
    """It is true if the ranks passed as uniform, so it can be asserted."""

    ranks: dict[str, np.ndarray]  # by entry: each true value's rank among its draws, between 0 and 1


def step_from(
    starts: PyTree, kernel: Kernel, logdensity: Callable[..., Any] | None, steps: int = 1, **options: Any
) -> PyTree:
    """The positions of chains from `starts` after `steps` transitions.

    Args:
        starts: A pytree with leaves (chain, ...).
        kernel: The kernel.
        logdensity: As for `jm.sample`.
        steps: The number of transitions.
        options: Further options of `jm.sample`.
    """
    defaults: dict[str, Any] = {"num_warmup": 0, "num_draws": 1, "thin": steps, "seed": 1}
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):  # one draw never converges
        result = sample(logdensity, PerChain(starts), kernel=kernel, **defaults | options)
    return jax.tree.map(lambda leaf: leaf[:, 0], result.draws)


def check_invariance(
    kernel: Kernel, logdensity: Callable[..., Any] | None, draws: PyTree, *, steps: int = 10, **options: Any
) -> Invariance:
    """Start a chain on each of many exact, independent `draws`, and test whether the population changes.

    If the kernel is correct, as many chains cross any boundary one way as the other. The boundaries tried are
    quantiles of each entry, of products of pairs, and of the distance from the centre. A kernel that never
    moves fails too. An adaptive kernel is warmed up first.

    Args:
        kernel: The kernel to test.
        logdensity: As for `jm.sample`.
        draws: A pytree with leaves (draw, ...). About 20,000 detect a shift of 2% of the mass.
        steps: The number of transitions of each chain.
        options: Those of `jm.sample`, such as `data`, `constraints` and `seed`.
    """
    from scipy import stats

    draws, steps = checks.convert_to_arrays(draws, "draws"), checks.require_count("steps", steps)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(draws)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] < (MIN_DRAWS,):
        raise ValueError(
            f"draws must hold {MIN_DRAWS:,} or more along each leaf's first axis, but has shapes {shapes}."
        )
    warmup_options = {"num_warmup": None} if isinstance(kernel, Kernel) and kernel.is_adaptive else {}
    moved = step_from(draws, kernel, logdensity, steps, **warmup_options | options)
    initial = jax.tree.map(lambda old, new: np.asarray(old).astype(new.dtype), draws, moved)
    values = np.stack([_stack_columns(tree) for tree in (initial, moved)])
    if not np.isfinite(values).all():
        return Invariance(False, 0.0, "Some chains ended on values that are not finite.")
    if (values[0] == values[1]).all():
        return Invariance(False, 1.0, f"No chain moved in {steps} steps, so the test has no power.")

    tests = []
    for name, (before, after) in _iterate_quantities(values, describe_one_draw(moved)):
        for level in np.unique(np.quantile([before, after], LEVELS, method="lower")):
            up, down = (
                int(np.sum((a <= level) & (b > level))) for a, b in ((before, after), (after, before))
            )
            tests.append(
                (2 * stats.binom.cdf(min(up, down), up + down, 0.5), -abs(up - down), name, level, up, down)
            )
    min_p_value, _, name, level, up, down = min(tests)
    p_value = min(1.0, float(min_p_value) * len(tests))
    evidence = (
        f"The least balanced of {len(tests)} boundaries is {name} = {level:.3g}: {up:,} chains rose past it "
        f"and {down:,} fell (p = {p_value:.2g})."
    )
    return Invariance(p_value > ALPHA, p_value, evidence)


def check_calibration(
    sampler: Sampler,
    simulate: Callable[[jax.Array], tuple[PyTree, PyTree]],
    num_datasets: int = 400,
    *,
    quantities: Callable[[PyTree, PyTree], PyTree] | None = None,
    seed: Any = 0,
) -> Calibration:
    """Simulation-based calibration: fit simulated data sets, and test the ranks of the true parameters.

    It fails if the sampler is biased, or if its density is not the model that `simulate` draws from.

    Args:
        sampler: A `jm.Sampler`.
        simulate: `simulate(key)` returns `(parameters, data)`: a draw from the prior, and data given it. The
            parameters are shaped like one stored draw, or are a dict of some of its entries.
        num_datasets: The number of simulations. 400 detect a bias of a third of a standard deviation.
        quantities: `quantities(parameters, data)` in JAX, to rank in place of the parameters. Only one that
            reads the data, such as the log likelihood, detects a posterior that ignores them.
        seed: An integer or a JAX key.
    """
    count = checks.require_count("num_datasets", num_datasets, 20)
    truths, datasets = calibration.simulate_datasets(simulate, count, seed)
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        results = sampler.sample_batch(datasets, seed=seed)
    generator, fractions = np.random.default_rng(0), []
    compute = quantities and jax.jit(jax.vmap(quantities, (0, None)))
    for index, (truth, result) in enumerate(zip(truths, results, strict=True)):
        if result.diagnostics and result.diagnostics[0].code == "invalid_data":
            return Calibration(False, 0.0, f"Data set {index} is invalid: {result.problems[0]}", {})
        draws = calibration.select_independent_draws(result)
        if isinstance(truth, dict) and isinstance(draws, dict):
            draws = {name: draws[name] for name in truth if name in draws}
        shapes, expected = (
            {name: np.shape(leaf)[rank:] for name, leaf in flatten_with_names(tree).items()}
            for tree, rank in ((truth, 0), (draws, 1))
        )
        if shapes != expected:
            raise ValueError(f"simulate must return parameters of shapes {expected}, but returned {shapes}.")
        values = jax.tree.map(lambda own, others: np.concatenate([[own], others]), truth, draws)
        if compute:
            values = compute(values, jax.tree.map(lambda leaf, index=index: leaf[index], datasets))
        columns = _stack_columns(values)
        fractions.append(calibration.compute_rank_fractions(columns[0], columns[1:], generator))
    one_draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), values)
    ranks = {get_entry_name(one_draw, entry, {}): row for entry, row in enumerate(np.transpose(fractions))}
    tests = [
        (float(p_value), name, fault)
        for fault, p_values in calibration.compute_p_values(np.array(fractions)).items()
        for name, p_value in zip(ranks, p_values, strict=True)
    ]
    min_p_value, name, fault = min(tests)
    p_value, failed_count = min(1.0, min_p_value * len(tests)), sum(not each.converged for each in results)
    evidence = (
        f"Over {count:,} data sets, the strongest sign is that the posterior of {name} is {fault} "
        f"(p = {p_value:.2g}). {failed_count:,} fits did not converge."
    )
    return Calibration(p_value > ALPHA, p_value, evidence, ranks)


def within_error(estimate: Any, exact: Any, error: Any) -> bool:
    """Whether every estimate passes a z-test against its exact value.

    Args:
        estimate: A number or an array.
        exact: The exact values.
        error: The standard errors of `estimate`.
    """
    from scipy import stats

    z = (np.asarray(estimate) - exact) / error
    return bool(np.all(np.abs(z) < stats.norm.isf(ALPHA / 2 / z.size)))


def mean_is(samples: Any, exact: Any) -> bool:
    """Whether the sample mean passes a z-test against the exact mean.

    Args:
        samples: An array that is independent along its first axis.
        exact: The exact mean of one sample.
    """
    samples = np.asarray(samples, float)
    return within_error(samples.mean(axis=0), exact, samples.std(axis=0, ddof=1) / np.sqrt(len(samples)))


def follows(samples: Any, distribution: Any) -> bool:
    """Whether samples pass a Kolmogorov-Smirnov test.

    Args:
        samples: A vector of independent samples.
        distribution: A SciPy distribution, or any object with a `cdf` method.
    """
    from scipy import stats

    return bool(stats.kstest(np.asarray(samples, float), distribution.cdf).pvalue > ALPHA)


def counts_follow(counts: Any, probabilities: Any) -> bool:
    """Whether counts pass a chi-squared test.

    Args:
        counts: A vector, or a matrix with one multinomial sample in each row.
        probabilities: The exact probabilities, with the same shape.
    """
    from scipy import stats

    counts, probabilities = np.atleast_2d(counts, probabilities)
    expected = counts.sum(axis=1, keepdims=True) * probabilities
    is_possible = expected > 1e-6
    if expected[is_possible].min() < 5:
        raise ValueError("counts are too few for the test to hold: each possible cell must expect 5 or more.")
    statistic = ((counts - expected)[is_possible] ** 2 / expected[is_possible]).sum()
    return not counts[~is_possible].any() and bool(
        stats.chi2.sf(statistic, is_possible.sum() - len(counts)) > ALPHA
    )


def _stack_columns(draws: PyTree) -> np.ndarray:
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(draws)], dtype=float)


def _iterate_quantities(values: np.ndarray, one_draw: PyTree) -> Iterator[tuple[str, np.ndarray]]:
    """From values (side, chain, entry). Products show wrong dependence, even if every marginal is correct."""

    def select_entries(max_count: int) -> dict[int, str]:
        entries = np.linspace(0, values.shape[-1] - 1, max_count).astype(int)
        return {entry: get_entry_name(one_draw, entry, {}) for entry in entries.tolist()}

    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9], axis=(0, 1))
    scaled = (values - middle) / np.where(high > low, high - low, 1)
    yield from ((name, values[..., entry]) for entry, name in select_entries(MAX_ENTRIES).items())
    for (first, name), (second, other) in itertools.combinations(
        select_entries(MAX_PAIRED_ENTRIES).items(), 2
    ):
        yield f"the scaled product of {name} and {other}", scaled[..., first] * scaled[..., second]
    yield "the scaled distance from the centre", np.linalg.norm(scaled, axis=-1)
