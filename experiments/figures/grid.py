"""Figures of the grid experiment."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure
from jaxmcmc.models import grid

VALUES = np.arange(grid.LOW, grid.HIGH + 1)
CONTOUR_MASSES = (0.99, 0.9, 0.5)
BIN_WIDTH = 17  # 53 bins hold the 901 values exactly


def plot_one_chain(states: np.ndarray, total: int, exact: np.ndarray) -> Figure:
    figure = create_figure(7, 7, f"The last {len(states):,} of one chain's {total:,} states")
    axes = figure.subplots()
    _scatter_over_contours(axes, states, exact)
    axes.plot([], [], color="black", linewidth=1, label="exact contours, around 50%, 90% and 99% of the mass")
    axes.plot(grid.LOW, grid.LOW, "s", color=ORANGE, clip_on=False, label="start")
    axes.legend(loc="upper right")
    return figure


def plot_estimates(draws: np.ndarray, rows: Mapping[str, Mapping[str, float]], exact: np.ndarray) -> Figure:
    figure = create_figure(12, 4.5, f"Estimates from {len(draws):,} chains, beside the exact answers")
    marginal, errors = figure.subplots(1, 2)
    frequencies = np.bincount(draws[..., 0].ravel() - grid.LOW, minlength=len(VALUES)) / draws[..., 0].size
    marginal.fill_between(VALUES, frequencies, step="mid", color=BLUE, alpha=0.5, linewidth=0, label="draws")
    marginal.plot(VALUES, exact.sum(axis=1), color="black", linewidth=1, label="exact")
    marginal.set(xlabel="x", ylabel="probability", ylim=(0, None))
    marginal.legend()

    labels = [f"{name}\n{row['estimate']:.6g} (exact {row['exact']:.6g})" for name, row in rows.items()]
    errors.axvspan(-2, 2, color=GREY, alpha=0.15, linewidth=0)
    errors.axvline(0, color="black", linewidth=1)
    errors.plot([row["z"] for row in rows.values()], labels, "o", color=BLUE)
    limit = max(4, *(1.1 * abs(row["z"]) for row in rows.values() if np.isfinite(row["z"])))
    errors.set(xlabel="estimate − exact, in Monte Carlo standard errors", xlim=(-limit, limit))
    errors.invert_yaxis()
    return figure


def plot_approach(states: np.ndarray, exact: np.ndarray) -> Figure:
    """`states` is (chain, step, 2), from the first step on."""
    num_chains, num_steps = states.shape[:2]
    figure = create_figure(12, 7.5, f"{num_chains:,} chains spread from the corner to the target")
    panels = figure.subplot_mosaic("abcd;mmtt")
    for name, step in zip("abcd", (num_steps // divisor for divisor in (100, 20, 8, 1)), strict=True):
        _scatter_over_contours(panels[name], states[:, step - 1], exact)
        panels[name].set_title(f"after {step:,} steps")

    steps, x, marginal = np.arange(1, num_steps + 1), states[..., 0], exact.sum(axis=1)
    panels["m"].fill_between(
        steps, *np.quantile(x, [0.1, 0.9], axis=0), color=BLUE, alpha=0.2, label="80% of chains"
    )
    panels["m"].plot(steps, x.mean(axis=0), color=BLUE, label="mean over chains")
    panels["m"].axhline(float(marginal @ VALUES), color="black", linestyle="--", label="exact mean")
    panels["m"].set(xscale="log", xlabel="step", ylabel="x")
    panels["m"].legend()

    binned = marginal.reshape(-1, BIN_WIDTH).sum(axis=1)
    counts = np.array([np.bincount(bins, minlength=len(binned)) for bins in (x.T - grid.LOW) // BIN_WIDTH])
    exact_counts = np.random.default_rng(0).multinomial(num_chains, binned, 1000)
    distance, floor = (
        np.abs(sample / num_chains - binned).sum(axis=1) / 2 for sample in (counts, exact_counts)
    )
    panels["t"].plot(steps, distance, color=BLUE, label="the chains")
    panels["t"].axhline(floor.mean(), color="black", linestyle="--", label="as many exact draws")
    panels["t"].set(yscale="log", xlabel="step", ylabel=f"total variation of x, in {len(binned)} bins")
    panels["t"].legend()
    return figure


def _scatter_over_contours(axes: Axes, states: np.ndarray, exact: np.ndarray) -> None:
    descending = np.sort(exact, axis=None)[::-1]
    levels = descending[np.searchsorted(descending.cumsum(), CONTOUR_MASSES)]
    axes.scatter(states[:, 0], states[:, 1], s=3, color=BLUE, alpha=0.35, linewidths=0)
    axes.contour(VALUES, VALUES, exact.T, levels, colors="black", linewidths=0.8)
    axes.set(xlabel="x", ylabel="y", aspect="equal")
