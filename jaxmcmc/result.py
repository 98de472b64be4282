"""The result of a run, and the exception that carries a partial one."""

import itertools
import os
import pickle
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.diagnostics.diagnostic import Diagnostic, SamplingWarning
from jaxmcmc.diagnostics.estimates import Estimates
from jaxmcmc.diagnostics.summary import (
    estimate_in_blocks,
    select_variables,
    summarize_draws,
    summarize_moments,
)
from jaxmcmc.evidence import LogEvidence, PosteriorDensity, estimate_log_evidence
from jaxmcmc.mapping import map_draws
from jaxmcmc.model_info import Group
from jaxmcmc.report import page
from jaxmcmc.report.parts import Section
from jaxmcmc.report.result_file import save_result
from jaxmcmc.trees import PyTree, flatten_with_names, unstack_entries

PER_DRAW_GROUPS = {"log_likelihood", "posterior_predictive", "predictions"}
GROUPS = {
    *PER_DRAW_GROUPS,
    "observed_data",
    "constant_data",
    "predictions_constant_data",
    "prior",
    "prior_predictive",
}
MAX_DEFAULT_GROUP_ELEMENTS = 2**26  # 256 MiB in float32


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Draws, estimates and diagnostics. `mean`, `sd`, `mcse` and `ess` are pytrees like one draw."""

    draws: PyTree  # NumPy leaves (chain, draw, ...); None under Moments
    warmup_draws: PyTree
    stats: dict[str, np.ndarray]
    diagnostics: list[Diagnostic]  # errors first
    seed: Any
    dtype: str
    num_chains: int
    num_warmup: int
    num_draws: int
    thin: int
    one_draw: PyTree  # shapes and dtypes
    gradient_count: int | None = None  # over all chains, with warm-up, probes and discarded draws
    tuned_kernel: Any = None  # the kernel with its adapted parameters fixed; None after `load`
    last_positions: PyTree = None  # NumPy leaves (chain, ...): the whole position, whatever `keep` stored
    adapted_params: Mapping[str, PyTree] = field(default_factory=dict)  # by Gibbs block, or under ""
    density: PosteriorDensity | None = None  # None after `load` or pickling, and under `keep`
    # The MCSE of an entry whose draws are all equal, as one value or one per entry. NaN for a failed run.
    constant_mcse: float | list[float] = 0.0
    moments: Estimates | None = None
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    groups: Mapping[str, Group] = field(default_factory=dict)  # ArviZ groups that the model can compute
    sections: Callable[[Result], Sequence[Section]] | None = None  # that the model adds to a report
    model_data: dict[str, Any] = field(default_factory=dict)  # JSON values and arrays that `save` keeps

    @property
    def converged(self) -> bool:
        """Whether no diagnostic is an error."""
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)

    @property
    def problems(self) -> list[str]:
        """The messages of `diagnostics`."""
        return [diagnostic.message for diagnostic in self.diagnostics]

    @property
    def mean(self) -> PyTree:
        return self._unflatten_entries(self._estimates.mean)

    @property
    def sd(self) -> PyTree:
        return self._unflatten_entries(self._estimates.sd)

    @property
    def mcse(self) -> PyTree:
        """The Monte Carlo standard error of `mean`."""
        return self._unflatten_entries(self._estimates.mcse)

    @property
    def ess(self) -> PyTree:
        """The effective sample size of `mean`, over all chains."""
        return self._unflatten_entries(self._estimates.ess)

    @cached_property
    def rhat(self) -> PyTree:
        """ArviZ's rank-normalised split R-hat. Short chains raise it even at equilibrium."""
        draws = self._require_draws("rhat")
        return jax.tree.map(
            lambda leaf: arviz_compat.compute_rank_rhat(np.moveaxis(leaf, (0, 1), (-2, -1)))[()], draws
        )

    def estimates(self) -> Any:
        """The columns of `summary` that are cheap to compute: `mean`, `sd`, `mcse_mean`, and `ess_mean`."""
        return summarize_moments(self.one_draw, self._estimates, self.coords, self.dims)

    def summary(self, var_names: str | Sequence[str] | None = None) -> Any:
        """A pandas table with a row for each scalar.

        Args:
            var_names: The variables to include, in order. `"layer"` includes `"layer.weights"`, and as in
                ArviZ, `"~layer"` excludes it.
        """
        tree, estimates = self.one_draw if self.draws is None else self.draws, self._estimates
        if var_names is not None:
            names, leaves = select_variables(tree, var_names), flatten_with_names(tree)
            indices = flatten_with_names(unstack_entries(np.arange(len(estimates.mean)), self.one_draw))
            entries = np.concatenate([indices[name].ravel() for name in names])
            tree = OrderedDict((name, leaves[name]) for name in names)
            estimates = Estimates(*(values[entries] for values in estimates))
        summarize = summarize_moments if self.draws is None else summarize_draws
        return summarize(tree, estimates, self.coords, self.dims)

    def save(self, path: str | os.PathLike[str], **groups: PyTree) -> Path:
        """Write one netCDF file that `jm.load` and ArviZ open, and return its path.

        An existing file is replaced atomically.

        Args:
            path: The file, such as `"fit.nc"`.
            groups: As for `to_arviz`.
        """
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'path must be a file such as "fit.nc", but got {path!r:.60}.')
        if (path := Path(path).expanduser()).exists() and not path.is_file():
            raise ValueError(f'path must be a file such as "fit.nc", but {path} is not a regular file.')
        named = self._collect_groups("save", groups) if groups or self.draws is not None else {}
        save_result(self, named, self.sections(self) if self.sections else [], path)
        return path

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page, and `save` to `posterior.nc` beside it. Return the page's path.

        Only an unmodified report of the same model is overwritten. Beside any other report, this one is
        written to `report-2.html`, with a warning.

        Args:
            path: An `.html` file, or a directory for `report.html`.
        """
        return page.write_report(self, path)

    def map(self, f: Callable[..., PyTree], data: PyTree = None, seed: Any = None) -> PyTree:
        """Apply a function to every stored draw. The leaves of the result are shaped (chain, draw, ...).

        Args:
            f: `f(position)`. It takes `data` last and a key first, if those are given.
            data: A pytree of arrays.
            seed: An integer or a JAX key, from which each draw gets its own key.
        """
        draws = self._require_draws("map")
        with jax.enable_x64(self.dtype == "float64"):
            return map_draws(f, draws, data, seed)

    def estimate_log_evidence(self, seed: Any = None) -> LogEvidence:
        """The log of the density's normalising constant, by bridge sampling: `value`, `mcse` and `problems`.

        For a NumPyro or PyMC model it is the log marginal likelihood. A plain density must be complete,
        with its constants.

        Args:
            seed: An integer or a JAX key. `None` generates one.
        """
        return estimate_log_evidence(self, seed)

    def to_arviz(
        self,
        coords: Mapping[str, Sequence[Any]] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        *,
        num_chains: int | None = None,
        **groups: PyTree,
    ) -> Any:
        """The run as an xarray `DataTree`, for ArviZ.

        Args:
            coords: The labels of each dimension, by its name.
            dims: The names of each variable's dimensions, after `chain` and `draw`.
            num_chains: Join the chains end to end into this many, for ArviZ's plots and `az.diagnose`.
                Warm-up draws are omitted. Joining hides disagreement, so a run that did not converge warns.
            groups: Further groups, such as `log_likelihood`. A NumPyro or PyMC model computes its own;
                `False` omits one of those, and `True` includes it even if it is large.
        """
        named = self._collect_groups("to_arviz", groups)
        if num_chains is not None:
            if checks.require_count("num_chains", num_chains) > (total := self.num_chains * self.num_draws):
                raise ValueError(f"num_chains must be at most the {total:,} draws, but is {num_chains:,}.")
            self.warn_unless_converged()
            named.pop("warmup_posterior", None)
            join = partial(arviz_compat.join_chains, chain_count=int(num_chains))
            for group in named.keys() & {"posterior", "sample_stats", *PER_DRAW_GROUPS}:
                named[group] = {name: join(array) for name, array in named[group].items()}
        # The model's dimensions describe the fitted rows, so predictions get only the caller's.
        all_coords, all_dims = {**self.coords, **(coords or {})}, {**self.dims, **(dims or {})}
        return arviz_compat.build_data_tree(named, all_coords, all_dims, prediction_dims=dims)

    def warn_unless_converged(self) -> None:
        if not self.converged:
            message = "\n- ".join(["The run did not converge.", *self.problems])
            warnings.warn(message, SamplingWarning, stacklevel=_count_package_frames())

    def __getstate__(self) -> dict[str, Any]:
        """A lambda or a local class cannot be pickled, and must not keep the draws from being pickled."""
        state = dict(vars(self))
        for name, default in ("tuned_kernel", None), ("last_positions", None), ("adapted_params", {}):
            try:
                pickle.dumps(state[name])
            except pickle.PicklingError, AttributeError, TypeError:
                state[name] = default
        return state

    def __repr__(self) -> str:
        status = "converged" if self.converged else "NOT converged"
        return "\n- ".join([f"Result: {page.format_size(self)}, {status}", *self.problems])

    def _repr_html_(self) -> str:
        return page.render_notebook_html(self)

    @cached_property
    def _estimates(self) -> Estimates:
        if not self.num_draws:
            raise ValueError("This run has no draws yet. Repeat its jm.sample call to resume it.")
        estimates = self.moments or estimate_in_blocks(self.draws)
        is_constant = estimates.sd == 0
        ess = np.where(is_constant & np.isnan(self.constant_mcse), np.nan, estimates.ess)
        return estimates._replace(mcse=np.where(is_constant, self.constant_mcse, estimates.mcse), ess=ess)

    def _collect_groups(self, caller: str, groups: dict[str, PyTree]) -> dict[str, dict[str, np.ndarray]]:
        """The arrays of each ArviZ group, by name."""
        if unknown := groups.keys() - GROUPS:
            raise TypeError(f"{caller} takes the groups {sorted(GROUPS)}, but got {sorted(unknown)}.")
        self._require_draws(caller)
        groups = {name: self._resolve_group(name, groups.get(name)) for name in {**self.groups, **groups}}
        named = {
            name: flatten_with_names(
                jax.tree.map(np.asarray, tree, is_leaf=lambda x: isinstance(x, list)), "y"
            )
            for name, tree in groups.items()
            if tree is not None
        }
        for group in named.keys() & PER_DRAW_GROUPS:
            for name, leaf in named[group].items():
                if leaf.shape[:2] != (self.num_chains, self.num_draws):
                    raise ValueError(
                        f"{group} must be shaped ({self.num_chains}, {self.num_draws}, ...), by chain and "
                        f"draw, but {name} has shape {leaf.shape}. Compute it with result.map."
                    )
        named |= {"posterior": flatten_with_names(self.draws), "sample_stats": self.stats}
        if self.warmup_draws is not None and self.num_warmup:
            named["warmup_posterior"] = flatten_with_names(self.warmup_draws)
        return named

    def _resolve_group(self, name: str, requested: PyTree) -> PyTree:
        if requested is False or not (requested is None or requested is True):
            return None if requested is False else requested
        if name not in self.groups:
            if requested:
                raise ValueError(
                    f"This result has no model to compute {name} from. Compute it with result.map."
                )
            return None
        if requested:
            return self.groups[name].compute(self)
        if (
            count := self.groups[name].entries_per_draw * self.num_chains * self.num_draws
        ) > MAX_DEFAULT_GROUP_ELEMENTS:
            warnings.warn(
                f"{name} would hold {count:,} numbers, and is left out. Pass {name}=True.",
                stacklevel=_count_package_frames(),
            )
            return None
        try:
            return self.groups[name].compute(self)
        except NotImplementedError:  # a distribution with `log_prob` but no `sample`
            return None

    def _unflatten_entries(self, values: np.ndarray) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[()], unstack_entries(values.copy(), self.one_draw))

    def _require_draws(self, caller: str) -> PyTree:
        if self.draws is None:
            raise ValueError(
                f"{caller} needs stored draws, but this run kept only jm.Moments. "
                "Read mean, sd, mcse and ess, or sample again with thin in place of Moments."
            )
        return self.draws


def _count_package_frames() -> int:
    """The `stacklevel` that points a warning at the user's code."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + len(
        list(itertools.takewhile(lambda file: Path(file).is_relative_to(Path(__file__).parent), files))
    )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run.

    Attributes:
        result: A `Result` with the draws so far, or None if there were none.
    """

    def __init__(self, result: Result | None) -> None:
        super().__init__("Sampling was interrupted. This exception's .result holds the draws so far.")
        self.result = result
