"""Figures of the Ising experiment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure


def plot_magnetisation(table: Any, temperatures: np.ndarray, exact: np.ndarray, side: int) -> Figure:
    figure = create_figure(8, 5, f"Magnetisation of a {side} × {side} torus, with 95% intervals")
    axes = figure.subplots()
    axes.plot(temperatures, exact, color=GREY, label="exact, for an infinite lattice")
    for converged, rows in table.groupby("converged"):
        style: Any = (
            {"fmt": "o", "color": BLUE} if converged else {"fmt": "s", "color": ORANGE, "fillstyle": "none"}
        )
        label = "converged" if converged else "not converged"
        axes.errorbar(rows["temperature"], rows["magnetisation"], 1.96 * rows["mcse"], label=label, **style)
    axes.set(xlabel="temperature, 1 / β", ylabel="absolute magnetisation per site")
    axes.legend()
    return figure


def plot_lattices(pictures: Mapping[float, np.ndarray], critical: float) -> Figure:
    figure = create_figure(
        14, 4.2, f"One draw, with spins up in white. The critical temperature is {critical:.3f}"
    )
    for axes, (temperature, up) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(up, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(title=f"temperature {temperature:g}", xticks=[], yticks=[])
    return figure
