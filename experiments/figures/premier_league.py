"""Figures of the Premier League experiment."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure, label_points

CHAIN_COLOURS = (BLUE, ORANGE, "#009e73")
MAX_LABELS = 100  # more would cover each other
CONVERGED_RUN = "jm.HMC(), which tunes itself"


def format_cell_name(cell: Mapping[str, Any]) -> str:
    return f"σ = {cell['sigma']:g}, t = {cell['thin']}"


def plot_traces(
    cells: Sequence[Mapping[str, Any]], home_traces: Sequence[np.ndarray], columns: int
) -> Figure:
    """`home_traces` holds, for each cell, (chain, sample): every burn-in state and then the kept ones."""
    figure = create_figure(
        16, 9, f"Traces of home in {len(home_traces[0])} chains of each cell; burn-in is shaded"
    )
    panels = figure.subplots(len(cells) // columns, columns, sharex=True, sharey="row").ravel()
    for axes, cell, home in zip(panels, cells, home_traces, strict=True):
        axes.axvspan(0, cell["num_warmup"], color=GREY, alpha=0.15, linewidth=0)
        axes.axvline(cell["num_warmup"], color="black", linestyle="--", linewidth=1)
        for chain, colour in zip(home, CHAIN_COLOURS, strict=False):
            axes.plot(chain, color=colour, linewidth=0.6, alpha=0.8)
        measures = f"acceptance {cell['acceptance']:.2g}, R-hat of home {cell['rhat']['home']:.2f}"
        axes.set_title(f"{format_cell_name(cell)}\n{measures}", fontsize=10)
        axes.set_xlim(0, home.shape[1])
    figure.supxlabel("each step of burn-in, then one sample every t steps")
    figure.supylabel("home")
    return figure


def plot_table(rows: Any, best: int, reason: str) -> Figure:
    """`rows` is a pandas table of text."""
    figure = create_figure(
        12, 5.8, "The twelve cells, with the best one marked, and the default sampler last"
    )
    axes = figure.subplots()
    axes.axis("off")
    table = axes.table(rows.to_numpy(), colLabels=list(rows.columns), bbox=axes.dataLim.unit())
    table.auto_set_font_size(False)
    table.set_fontsize(9)
    for column in range(rows.shape[1]):
        table[0, column].set_text_props(weight="bold")
        table[best + 1, column].set_facecolor("#fde3cf")
    figure.supxlabel(textwrap.fill(reason, 130), fontsize=10)
    return figure


def plot_histogram(cell: Mapping[str, Any], home: np.ndarray, converged_home: np.ndarray) -> Figure:
    figure = create_figure(8, 5, f"The home advantage in the best cell, {format_cell_name(cell)}")
    axes = figure.subplots()
    label = f"{home.size:,} samples: mean {home.mean():.3f}, sd {home.std():.3f}"
    axes.hist(home.ravel(), 80, density=True, color=ORANGE, alpha=0.6, label=label)
    label = f"{CONVERGED_RUN}: mean {converged_home.mean():.3f}, sd {converged_home.std():.3f}"
    axes.hist(converged_home.ravel(), 80, density=True, histtype="step", color=BLUE, label=label)
    axes.set(xlabel="home (the log of the factor by which a home side's goals rise)", ylabel="density")
    axes.margins(y=0.25)
    axes.legend(loc="upper right")
    return figure


def plot_strengths(teams: Sequence[str], cell: Mapping[str, Any], tuned: Mapping[str, Any]) -> Figure:
    figure = create_figure(12, 9, "Posterior means of attack and defence, relative to team 0")
    axes = figure.subplots()
    plain, scaled = (np.stack([run["mean"]["att"], run["mean"]["def"]], axis=1) for run in (cell, tuned))
    axes.plot(*np.stack([plain, scaled]).transpose(2, 0, 1), color=GREY, linewidth=0.6, zorder=1)
    axes.scatter(
        *plain.T,
        facecolors="white",
        edgecolors=ORANGE,
        label=f"{format_cell_name(cell)}: {_describe_convergence(cell)}",
    )
    axes.scatter(*scaled.T, color=BLUE, label=f"{CONVERGED_RUN}: {_describe_convergence(tuned)}")
    axes.set(xlabel="attack (higher scores more)", ylabel="defence (higher concedes less)")
    axes.margins(0.12, 0.06)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2)
    labelled = np.argsort(-np.hypot(*(scaled - scaled.mean(axis=0)).T))[:MAX_LABELS][
        ::-1
    ]  # the crowded first
    label_points(axes, scaled[labelled], [f"{index} {teams[index]}" for index in labelled], plain)
    return figure


def _describe_convergence(run: Mapping[str, Any]) -> str:
    return "converged" if run["converged"] else "not converged"
