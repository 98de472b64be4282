"""Figures of the hidden Markov model experiment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxmcmc as jm
from experiments.figures.canvas import BLUE, GREY, ORANGE, create_figure

CHAINS_SHOWN, TOKENS_SHOWN = 24, 400


def plot_traces(log_joints: Mapping[str, np.ndarray]) -> Figure:
    """`log_joints` holds (chain, sweep) for each kind of sweep."""
    figure = create_figure(14, 4.5, "The log joint of observations and states, from the start")
    for axes, (sweep, values) in zip(
        figure.subplots(1, len(log_joints), sharey=True), log_joints.items(), strict=True
    ):
        steps = np.arange(1, values.shape[1] + 1)
        lines = axes.plot(steps, values[:CHAINS_SHOWN].T, color=BLUE, linewidth=0.5, alpha=0.4)
        lines[0].set_label(f"{len(lines)} chains")
        axes.plot(steps, np.median(values, axis=0), color=ORANGE, label=f"median of all {len(values)}")
        axes.set(title=sweep, xlabel="sweep")
        axes.legend(loc="lower right")
    figure.supylabel("log joint")
    return figure


def plot_matrices(matrices: Mapping[str, tuple[np.ndarray, ...]]) -> Figure:
    """`matrices` holds each matrix's true value, posterior mean and posterior sd."""
    figure = create_figure(12, 6.5, "True matrices above; posterior means ± standard deviations below")
    panels = figure.subplots(
        2, len(matrices), width_ratios=[true.shape[1] for true, _, _ in matrices.values()]
    )
    for column, (name, (true, mean, sd)) in zip(panels.T, matrices.items(), strict=True):
        for axes, values, title in zip(column, (true, mean), ("true", "inferred"), strict=True):
            axes.imshow(values, vmin=0, vmax=1, cmap="Blues", aspect="auto")
            for index, value in np.ndenumerate(values):
                text = f"{value:.2f}" + (f"\n± {sd[index]:.2f}" if values is mean else "")
                axes.text(
                    index[1],
                    index[0],
                    text,
                    ha="center",
                    va="center",
                    color="white" if value > 0.6 else "black",
                )
            axes.set(
                title=f"{title} {name}",
                ylabel="state",
                yticks=range(len(values)),
                xticks=range(values.shape[1]),
            )
            axes.set_xlabel("symbol" if name == "emission" else "next state")
    return figure


def plot_states(probabilities: np.ndarray, true: np.ndarray) -> Figure:
    probabilities, true = probabilities[:TOKENS_SHOWN], true[:TOKENS_SHOWN]
    figure = create_figure(14, 5.5, "Each state's posterior probability; shaded where it is the true state")
    for state, axes in enumerate(figure.subplots(probabilities.shape[1], sharex=True, squeeze=False).flat):
        axes.stairs(true == state, np.arange(len(true) + 1) - 0.5, fill=True, color=GREY, alpha=0.25)
        axes.plot(probabilities[:, state], color=BLUE)
        axes.set(ylabel=f"state {state}", xlim=(0, len(true) - 1), ylim=(-0.03, 1.03))
    figure.supxlabel("token")
    return figure


def plot_ranks(result: jm.Result) -> Any:
    """ArviZ's rank plot of the transition matrix. Its versions differ, but both draw through pyplot."""
    import arviz as az
    import matplotlib.pyplot as plt

    az.plot_rank(result.to_arviz(), var_names=["transition"], backend="matplotlib")
    figure = plt.gcf()
    figure.set_size_inches(14, 9)
    figure.set_layout_engine("constrained")
    figure.suptitle(f"Ranks of the transition matrix in {result.num_chains} chains, with labels matched")
    plt.close(figure)
    return figure
