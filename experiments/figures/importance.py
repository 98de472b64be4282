"""The figure of the importance experiment."""

from typing import Any

from matplotlib.figure import Figure

from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure

GREEN = "#009e73"


def plot_dimensions(table: Any, exact: Any) -> Figure:
    figure = create_figure(
        12, 5, "Points are measured, and hollow where the weights were flagged. Lines are exact."
    )
    variance_axes, efficiency_axes = figure.subplots(1, 2)
    for axes, name, label in (
        (variance_axes, "variance", "weights"),
        (efficiency_axes, "ess_share", "importance sampling"),
    ):
        axes.semilogy(exact[name], color=BLUE, linewidth=1)
        for is_reliable, rows in table.groupby("trusted"):
            style = {"label": label} if is_reliable else {"fillstyle": "none"}
            axes.semilogy(rows["dimensions"], rows[name], "o", color=BLUE, **style)
    efficiency_axes.semilogy(exact["acceptance"], color=ORANGE, linewidth=1)
    efficiency_axes.semilogy(
        table["dimensions"], table["acceptance"], "s", color=ORANGE, label="rejection sampling"
    )
    efficiency_axes.semilogy(
        table["dimensions"], table["mcmc_share"], "^:", color=GREEN, label="HMC, warm-up included"
    )
    variance_axes.set(xlabel="dimensions", ylabel="variance of the weights")
    efficiency_axes.set(
        xlabel="dimensions", ylabel="effective draws for each evaluation or gradient", ylim=(1e-9, 3)
    )
    efficiency_axes.legend(edgecolor=GREY)
    return figure
