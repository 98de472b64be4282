"""A result's HTML report, its files, and its notebook display. `result` is always a `Result`."""

import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmcmc.diagnostics.estimates import move_chain_axis_last
from jaxmcmc.files.output import Output, Writer, generate_numbered_paths
from jaxmcmc.report import chains
from jaxmcmc.report.parts import Section
from jaxmcmc.trees import count_entries
from jaxmcmc.version import VERSION

PAGE, POSTERIOR = "report.html", "posterior.nc"
MAX_ROWS, NOTEBOOK_ROWS, MAX_PLOTTED_ENTRIES = 2000, 20, 10
MAX_NOTEBOOK_ELEMENTS = 2**27
FORMATS = {
    "": "#.4g",
    "ess_bulk": ",.0f",
    "ess_tail": ",.0f",
    "ess_mean": ",.0f",
    "r_hat": ".3f",
    "mcse_mean": "#.2g",
    "mcse_sd": "#.2g",
}


def write_report(result: Any, path: str | os.PathLike[str]) -> Path:
    """A report replaces only that of the same model. Beside another model's, its name gains a number."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'path must be a file such as "report.html", or a directory, but got {path!r:.60}.')
    requested = Path(path).expanduser()
    if requested.suffix.lower() not in (".html", ".htm") or requested.is_dir():
        requested /= PAGE
    row_names = "\n".join(result.estimates().index).encode(errors="replace")
    model = f"{'moments' if result.draws is None else 'draws'} of model {zlib.crc32(row_names):08x}"
    for page in generate_numbered_paths(requested):
        output = Output(page.parent, f"{page.name} from Result.report, with {model}")
        posterior = f"{page.name}.nc" if output.get_other_owner(POSTERIOR) else POSTERIOR
        if not (output.get_other_owner(page.name) or output.get_other_owner(posterior)):
            break
    output.write(build_writers(result, "Sampling report", None, page.name, posterior))
    if page != requested:
        warnings.warn(f"{requested} belongs to another run, so this report is in {page}.", stacklevel=3)
    return page


def build_writers(
    result: Any, title: str, sections: Sequence[Section] | None, page: str = PAGE, posterior: str = POSTERIOR
) -> Mapping[str, Writer]:
    """A writer for each file name. `sections` replace `result.sections`."""

    sections = (result.sections(result) if result.sections else []) if sections is None else sections
    rendered = [section.render_pictures() for section in sections]  # once, for both files

    def write_page(path: Path) -> None:
        own = _build_summary_section(result, MAX_ROWS, all_columns=True), _build_chains_section(result)
        html = _load_template().module.page(title, result, format_size(result), [*rendered, *own], VERSION)
        path.write_text(html, encoding="utf-8", errors="replace")

    return {page: write_page, posterior: replace(result, sections=lambda _: rendered).save}


def render_notebook_html(result: Any) -> str:
    """A very large run shows no table, so that displaying it stays fast."""
    size = max(count_entries(result.draws), 2**10 * count_entries(result.one_draw))
    is_small = result.num_draws and size <= MAX_NOTEBOOK_ELEMENTS
    section = _build_summary_section(result, NOTEBOOK_ROWS, all_columns=False) if is_small else None
    return str(_load_template().module.notebook_display(result, format_size(result), section))


def format_size(result: Any) -> str:
    counts = (result.num_chains, "chain"), (result.num_draws, "draw")
    return " of ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts)


def _build_summary_section(result: Any, max_rows: int, all_columns: bool) -> Section:
    """`result.summary()` if `all_columns` is set and it has at most `max_rows`; otherwise the estimates."""
    table, text = result.estimates(), []
    if len(table) > max_rows:
        text = [
            f"These are the {max_rows:,} of {len(table):,} entries with the lowest ESS. "
            "result.summary() has all."
        ]
        table = table.iloc[np.sort(_sort_by_ess(table)[:max_rows])]
    elif all_columns:
        table = result.summary()
        if result.draws is not None and result.num_chains >= 16:
            text = ["Short chains raise r_hat even at equilibrium. The convergence checks allow for that."]
    return Section("Summary", text, table, FORMATS)


def _build_chains_section(result: Any) -> Section:
    if result.draws is None:
        return Section("Chains", ["This run kept only running moments, so there are no draws to plot."])
    table = result.estimates()
    leaves = [move_chain_axis_last(leaf) for leaf in jax.tree.leaves(result.draws)]
    starts = np.cumsum([0, *(leaf.shape[1] for leaf in leaves)])
    leaf_index = np.repeat(np.arange(len(leaves)), np.diff(starts))
    # Every parameter's entry of lowest ESS comes before any parameter's second.
    order = _sort_by_ess(table)
    is_first_of_leaf = np.zeros(len(order), bool)
    is_first_of_leaf[np.unique(leaf_index[order], return_index=True)[1]] = True
    rows = np.sort(np.r_[order[is_first_of_leaf], order[~is_first_of_leaf]][:MAX_PLOTTED_ENTRIES])
    plots = [
        chains.build_plot(table.index[row], leaves[leaf_index[row]][:, row - starts[leaf_index[row]]].T)
        for row in rows
    ]
    if "lp" in result.stats:
        plots.append(chains.build_plot("log density", result.stats["lp"]))
    selection_note = (
        f"Of {len(table):,} entries, these {len(rows)} have the lowest ESS, with each parameter's lowest "
        "chosen first."
    )
    return Section("Chains", [chains.GUIDE, *[selection_note] * (len(rows) < len(table))], pictures=plots)


def _sort_by_ess(table: Any) -> np.ndarray:
    """Row indices by increasing ESS. NaN comes first, but constants come last."""
    ess = np.where(table["sd"] == 0, np.inf, np.nan_to_num(table["ess_mean"], nan=0))
    return np.argsort(ess, kind="stable")


@cache
def _load_template() -> Any:
    import jinja2

    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
