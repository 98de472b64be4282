"""Trace, rank and density plots that are legible for any number of chains."""

from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.report.parts import BLUE, GREEN, GREY, ORANGE, PURPLE, Plot

MAX_CHAINS, MAX_DRAWS = 4096, 400  # larger runs are subsampled
TRACED_COLOURS = (BLUE, GREEN, ORANGE)
RANKED_CHAINS, RANK_BINS, DENSITY_BINS = 24, 10, 50

GUIDE = (
    "Trace: the bands hold the middle 50% and 90% of the chains, and should be level. The lines are the "
    "chains with the lowest, middle and highest means. Rank: each row is one chain, from the lowest mean to "
    "the highest, and shows where its draws fall among those of all chains. Rows should be pale, or speckled "
    "if chains are short; a dark diagonal means that chains disagree. Density: the run's two halves should "
    "match."
)


def build_plot(name: str, series: np.ndarray) -> Plot:
    """`series` is shaped (chain, draw)."""
    return Plot(f"Trace, rank and density plots of {name}", partial(_plot_entry, name, series), 11, 2.3)


def _plot_entry(name: str, series: np.ndarray, figure: Any) -> None:
    stride = -(-series.shape[1] // MAX_DRAWS) | 1  # odd, since some chains alternate
    values = np.array(series[:: -(-len(series) // MAX_CHAINS), ::stride], float)
    figure.set_layout_engine("none")  # measuring every label would take most of the page's time
    margins = {"left": 0.07, "right": 0.99, "bottom": 0.2, "top": 0.86, "wspace": 0.16}
    trace, rank, density = figure.subplots(1, 3, width_ratios=(2, 1, 1.2), gridspec_kw=margins)
    trace.set_title(f"{name:.120}", loc="left", fontweight="bold")
    if not (np.abs(values) < 1e150).all():
        trace.text(
            0.5,
            0.5,
            "Some draws are too large to plot, or not finite.",
            ha="center",
            transform=trace.transAxes,
        )
        return
    by_mean = values[np.argsort(values.mean(axis=1), kind="stable")]
    _plot_trace(trace, by_mean, stride)
    _plot_ranks(rank, by_mean)
    _plot_density(density, values)


def _select_evenly(chains: np.ndarray, count: int) -> np.ndarray:
    return chains[np.unique(np.linspace(0, len(chains) - 1, count).round().astype(int))]


def _plot_trace(axes: Any, chains: np.ndarray, stride: int) -> None:
    draws = stride * np.arange(chains.shape[1])
    if len(chains) > len(TRACED_COLOURS):
        for low, high in np.quantile(chains, [[0.05, 0.95], [0.25, 0.75]], axis=0):
            axes.fill_between(draws, low, high, color=GREY, alpha=0.22, linewidth=0)
    for chain, colour in zip(_select_evenly(chains, len(TRACED_COLOURS)), TRACED_COLOURS, strict=False):
        axes.plot(draws, chain, color=colour, linewidth=0.7, marker="." if len(draws) < 10 else None)
    axes.set_xlabel("draw")
    axes.margins(x=0)


def _plot_ranks(axes: Any, chains: np.ndarray) -> None:
    label = "chains"
    if len(chains) == 1:  # compare its segments instead
        count = min(4, chains.size)
        chains, label = chains[0, chains.size % count :].reshape(count, -1), "parts of the chain"
    pooled, plotted = np.sort(chains, axis=None), _select_evenly(chains, RANKED_CHAINS)
    # Ties share their ranks at random, so that integers look uniform too.
    ranks = np.random.default_rng(0).uniform(
        *(pooled.searchsorted(plotted, side) for side in ("left", "right"))
    )
    fractions = [np.histogram(row, RANK_BINS, (0, pooled.size))[0] / len(row) for row in ranks]
    extent = 0, 100, 0, len(plotted)
    axes.imshow(
        fractions,
        "Purples",
        vmin=0,
        vmax=5 / RANK_BINS,
        aspect="auto",
        origin="lower",
        extent=extent,
        interpolation="none",
    )
    axes.set(xlabel="rank, %", ylabel=f"{len(plotted)} {label}", yticks=[])


def _plot_density(axes: Any, values: np.ndarray) -> None:
    low, high = np.quantile(values, [0.001, 0.999], method="nearest")
    if (values == values.round()).all() and abs(high) + abs(low) < 1e15:
        step = 1 + (high - low) // DENSITY_BINS
        edges = np.arange(low, high + step + 1, step) - 0.5
    else:
        pad = 1e-9 * (abs(low) + abs(high)) + 1e-300
        edges = np.linspace(low - pad, high + pad, min(DENSITY_BINS, 2 + int(values.size**0.5)))
    axes.stairs(np.histogram(values, edges)[0] / values.size, edges, fill=True, color=GREY, alpha=0.25)
    halves = np.array_split(values, 2, axis=1) if values.shape[1] > 1 else []
    for half, label, colour in zip(halves, ("first half", "second half"), (BLUE, PURPLE), strict=False):
        axes.stairs(np.histogram(half, edges)[0] / half.size, edges, color=colour, label=label)
    if halves:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, handlelength=1)
    axes.set(xlabel="density", yticks=[])
    axes.locator_params("x", nbins=4)
    axes.spines["left"].set_visible(False)
