"""A tagging's tables and figures, for the HTML report and the command."""

from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.models.hmm.corpus import Corpus
from jaxmcmc.models.hmm.tagging import Tagging
from jaxmcmc.report.parts import BLUE, GREY, Plot, Section, truncate_label

TOP_SYMBOL_COUNT, PREVIEW_TOKEN_COUNT, MAX_PLOT_POINTS = 8, 30, 500
FORMAT_NAMES = {"text": "plain text", "conllu": "CoNLL-U", "fasta": "FASTA"}


def build_data_section(corpus: Corpus) -> Section:
    count, longest = len(corpus.sequences), max(map(len, corpus.sequences))
    tags = "" if corpus.tags is None else f", {len(set(corpus.tags) - {''})} gold tags"
    summary = (
        f"{count:,} sequence{'s' * (count > 1)} in {FORMAT_NAMES[corpus.format]}: {len(corpus):,} tokens, "
        f"{len(corpus.symbols):,} symbols{tags}. The longest has {longest:,} tokens."
    )
    return Section("Sequences", [summary, *corpus.notes])


def list_top_symbols(tagging: Tagging) -> list[dict[str, float]]:
    """Return each state's most probable symbols, in descending order."""
    return [
        {
            tagging.corpus.symbols[symbol]: row[symbol]
            for symbol in np.argsort(-row, kind="stable")[:TOP_SYMBOL_COUNT]
        }
        for row in tagging.emission
    ]


def build_states_section(tagging: Tagging) -> Section:
    import pandas as pd

    table = pd.DataFrame({"share": tagging.probabilities.mean(axis=0)}).rename_axis("state")
    text = [
        f"Each state's share of the tokens, and its most probable symbols. Priors: alpha "
        f"{tagging.alpha:.3g}, beta {tagging.beta:.3g}."
    ]
    if tag_table := tagging.count_tags():
        names, counts = tag_table
        table["gold tag"] = [
            f"{names[row.argmax()]} {row.max() / row.sum():.0%}" if row.any() else "" for row in counts
        ]
        text.append(
            f"Many-to-one accuracy: {tagging.accuracy:.1%}. Giving every token the most frequent tag scores "
            f"{counts.sum(axis=0).max() / counts.sum():.1%}."
        )
    table["symbols"] = [
        "  ".join(
            f"{_format_symbol(symbol)} {probability:.2f}" for symbol, probability in top_symbols.items()
        )
        for top_symbols in list_top_symbols(tagging)
    ]
    if not tagging.in_mode.all():
        text.append("The reported mode is the one with the highest likelihood of the tokens.")
    modes = Plot("The log joint density of every chain", partial(_plot_log_joints, tagging), height=2.8)
    return Section("States", text, table, pictures=[modes])


def build_transition_table(tagging: Tagging) -> Any:
    import pandas as pd

    states = list(map(str, range(len(tagging.start))))
    return pd.DataFrame(
        [tagging.start, *tagging.transition], pd.Index(["start", *states], name="from"), states
    )


def build_transitions_section(tagging: Tagging) -> Section:
    table = build_transition_table(tagging)
    picture = Plot(
        "Transition probabilities", partial(_plot_transitions, table), height=min(6, 1.5 + 0.3 * len(table))
    )
    digits = ".4f" if len(table) <= 10 else ".2f"  # a few states may each last for thousands of tokens
    return Section("Transitions", ["The probability of each next state."], table, {"": digits}, [picture])


def build_token_table(corpus: Corpus, probabilities: np.ndarray, state_tags: list[str] | None = None) -> Any:
    """Return a DataFrame with a row for each token. `state_tags` adds the tag of each token's state."""
    import pandas as pd

    lengths, indices = list(map(len, corpus.sequences)), np.asarray(np.concatenate(corpus.sequences))
    tokens, states = np.array([*corpus.symbols, ""], object)[indices], probabilities.argmax(axis=1)
    tokens[indices == len(corpus.symbols)] = list(corpus.unseen_tokens)
    columns = {
        "sequence": np.repeat(np.arange(1, len(lengths) + 1), lengths),
        "position": np.concatenate([np.arange(1, length + 1) for length in lengths]),
        "token": tokens,
        "state": states,
        "probability": probabilities.max(axis=1),
        "tag": np.array(state_tags, object)[states] if state_tags else None,
        "gold": corpus.tags,
    }
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})


def build_tokens_section(token_table: Any, probabilities: np.ndarray, output_hint: str) -> Section:
    first = token_table[:PREVIEW_TOKEN_COUNT]
    preview = " ".join(
        f"{_format_symbol(row.token)}/{row.state}({row.probability:.2f})" for row in first.itertuples()
    )
    text = [
        f"The first tokens, each with its most likely state and that state's probability. {output_hint}",
        preview,
    ]
    picture = Plot("The states' shares along the file", partial(_plot_occupancy, probabilities), height=2.8)
    return Section("Tokens", text, pictures=[picture])


def _format_symbol(symbol: str) -> str:
    return truncate_label(symbol) if symbol.strip() else repr(symbol)


def _plot_log_joints(tagging: Tagging, figure: Any) -> None:
    axes, stride = figure.subplots(), 1 + tagging.log_joints.shape[1] // MAX_PLOT_POINTS
    draws = np.arange(0, tagging.log_joints.shape[1], stride)
    for mask, colour, label in (
        (~tagging.in_mode, GREY, "other chains"),
        (tagging.in_mode, BLUE, "the mode reported"),
    ):
        if mask.any():
            lines = axes.plot(
                draws,
                tagging.log_joints[mask][:32, ::stride].T,
                color=colour,
                linewidth=1.2 if colour == BLUE else 0.5,
                alpha=0.7,
            )
            lines[0].set_label(f"{label} ({mask.sum()} of {len(mask)} chains)")
    axes.set(xlabel="draw", ylabel="log p(tokens, states)")
    figure.legend(loc="outside upper right", ncols=2)


def _plot_transitions(table: Any, figure: Any) -> None:
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(table[1:], "Blues", vmin=0, aspect="auto", interpolation="none"), label="probability"
    )
    axes.set(xlabel="next state", ylabel="state")
    axes.locator_params(integer=True, nbins=20)


def _plot_occupancy(probabilities: np.ndarray, figure: Any) -> None:
    axes = figure.subplots()
    shares = [
        part.mean(axis=0) for part in np.array_split(probabilities, min(MAX_PLOT_POINTS, len(probabilities)))
    ]
    extent = 0, len(probabilities), probabilities.shape[1] - 0.5, -0.5
    image = axes.imshow(
        np.transpose(shares), "Blues", vmin=0, aspect="auto", extent=extent, interpolation="none"
    )
    figure.colorbar(image, label="share of tokens")
    axes.set(xlabel="token, with the sequences concatenated", ylabel="state")
    axes.locator_params("y", integer=True)
