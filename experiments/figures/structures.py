"""Figures of the structures experiment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure


def plot_errors(by_dimensions: Mapping[int, Any], size: int, delta: float) -> Figure:
    figure = create_figure(8, 5, f"The largest error among {size:,} means, and each rule's guarantee")
    axes = figure.subplots()
    for (dimensions, measured), color in zip(by_dimensions.items(), (BLUE, ORANGE), strict=True):
        axes.loglog(
            measured.index,
            measured,
            "o-",
            color=color,
            markersize=3,
            label=f"measured, {dimensions} dimensions",
        )
    for name, factor, style in (
        ("Chebyshev", 16 * size / delta, ":"),
        ("Hoeffding", 8 * np.log(2 * size / delta), "--"),
    ):
        axes.loglog(
            measured.index,
            np.sqrt(factor / measured.index),
            style,
            color=GREY,
            label=f"{name}, {1 - delta:.0%} confidence",
        )
    axes.set(xlabel="independent chains, N", ylabel="error, for functions within ±1")
    axes.legend()
    return figure


def plot_mixing(measured: Any, exact: Mapping[int, float]) -> Figure:
    figure = create_figure(8, 5, "How far chains from the corner are from the target")
    axes = figure.subplots()
    axes.semilogy(
        measured.curve[: measured.steps * 3 // 2],
        color=BLUE,
        label=f"coupling bound: {measured.steps:,} steps",
    )
    axes.semilogy(list(exact), list(exact.values()), "o-", color=ORANGE, markersize=4, label="exact")
    axes.axhline(measured.tolerance, color=GREY, linestyle=":", label="tolerance")
    axes.set(xlabel="steps", ylabel="total variation")
    axes.legend()
    return figure
