"""The hidden states of sequences: sentences, lines of text, or DNA."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxmcmc.checkpoint.loading import load
from jaxmcmc.cli.common import CommandOutput, parse_count, parse_positive
from jaxmcmc.cli.printing import substitute_flags
from jaxmcmc.models import hmm
from jaxmcmc.models.hmm import reading, sections, smoothing
from jaxmcmc.models.hmm.states import SWEEPS
from jaxmcmc.report.page import POSTERIOR
from jaxmcmc.report.parts import Section
from jaxmcmc.result import Result

TABLES = ("states.csv", "transitions.csv", "emissions.csv")
# The options that only a new fit takes, and their defaults.
FIT_OPTIONS = {"alpha": 1.0, "sweep": "blocked"} | dict.fromkeys(
    ("beta", "chains", "warmup", "draws", "thin", "checkpoint")
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="text with a sequence on each line, CoNLL-U, or FASTA")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--states", type=parse_count, metavar="T", help="fit a model with T hidden states")
    source.add_argument(
        "--model",
        type=Path,
        metavar="FIT",
        help="tag FILE with an earlier fit: its --out DIR, or a saved result",
    )
    parser.add_argument("--by", choices=reading.UNITS, help="the token unit of plain text (words)")
    parser.add_argument("--lowercase", action="store_true", help="convert tokens to lower case")
    parser.add_argument("--format", choices=reading.FORMATS, help="override the inferred file format")
    parser.add_argument(
        "--alpha",
        type=parse_positive,
        default=FIT_OPTIONS["alpha"],
        help="the prior of transitions (%(default)s)",
    )
    parser.add_argument(
        "--beta", type=parse_positive, help="the prior of emissions (100 / symbols, at most 1)"
    )
    parser.add_argument(
        "--sweep", choices=list(SWEEPS), default=FIT_OPTIONS["sweep"], help="the state sampler (%(default)s)"
    )


def run_command(
    args: argparse.Namespace, options: dict[str, Any], print_input_summary: Callable[[Section], None]
) -> CommandOutput:
    if args.model:
        return _apply_model(args, print_input_summary)
    corpus = _read_corpus(args, by=args.by, lowercase=args.lowercase)
    data = sections.build_data_section(corpus)
    print_input_summary(data)
    tagging = hmm.tag(corpus, args.states, alpha=args.alpha, beta=args.beta, sweep=args.sweep, **options)
    tokens = sections.build_token_table(corpus, tagging.probabilities)

    def build_json_fields() -> dict[str, Any]:
        return {
            "read": _describe_corpus(corpus),
            **{
                name: getattr(tagging, name)
                for name in ("alpha", "beta", "accuracy", "in_mode", "start", "transition")
            },
            "likely_symbols": sections.list_top_symbols(tagging),
            "tokens": tokens.to_dict("list"),
        }

    def build_tables() -> dict[str, Any]:
        import pandas as pd

        emissions = pd.DataFrame(tagging.emission.T, pd.Index(corpus.symbols, name="symbol"))
        return dict(
            zip(
                TABLES,
                (tokens, sections.build_transition_table(tagging), emissions),
                strict=True,
            )
        )

    model_sections = [
        sections.build_states_section(tagging),
        sections.build_transitions_section(tagging),
        sections.build_tokens_section(tokens, tagging.probabilities, _get_output_hint(args)),
    ]
    return CommandOutput(
        f"Hidden states: {Path(args.file).name}",
        tagging.result,
        data,
        model_sections,
        build_json_fields,
        build_tables,
    )


def _apply_model(args: argparse.Namespace, print_input_summary: Callable[[Section], None]) -> CommandOutput:
    if given := [name for name, default in FIT_OPTIONS.items() if getattr(args, name) != default]:
        raise ValueError(f"--{given[0]} is for a new fit with --states, but --model samples nothing.")
    fit = _load_fit(args.model)
    corpus = _read_like_fit(args, fit)
    data = sections.build_data_section(corpus)
    print_input_summary(data)
    probabilities, state_tags = hmm.state_probabilities(fit, corpus), fit.model_data.get("state_tags")
    tokens = sections.build_token_table(corpus, probabilities, state_tags)

    text = [
        f"The {probabilities.shape[1]} states are those of {args.model}, and the convergence checks are of "
        "that fit. Nothing was sampled."
    ]
    accuracy = None
    if state_tags and corpus.tags is not None:
        accuracy = float((tokens["tag"] == tokens["gold"])[corpus.tags != ""].mean())
        text.append(f"Accuracy: {accuracy:.1%}, with each state mapped to its most frequent tag in the fit.")
    return CommandOutput(
        f"Hidden states: {Path(args.file).name}",
        fit,
        data,
        [
            Section("Model", text),
            sections.build_tokens_section(tokens, probabilities, _get_output_hint(args)),
        ],
        json_fields=lambda: {
            "read": _describe_corpus(corpus) | {"unseen": corpus.unseen_count},
            "accuracy": accuracy,
            "tokens": tokens.to_dict("list"),
            "probabilities": probabilities,
        },
        tables=lambda: {TABLES[0]: tokens},
    )


def _load_fit(path: Path) -> Result:
    path = path / POSTERIOR if path.is_dir() else path
    expected = "--model must be the --out directory of jaxmcmc hmm, or the saved result of a fit to a corpus"
    if not path.is_file():
        raise ValueError(f"{expected}, but there is no file {path}.")
    fit = load(path)
    if "reading" not in fit.model_data:
        raise ValueError(f"{expected}, but {path} holds a fit of another kind.")
    return fit


def _read_like_fit(args: argparse.Namespace, fit: Result) -> hmm.Corpus:
    """With the fit's vocabulary, token unit and case."""
    fitted = fit.model_data["reading"]
    is_fasta = fitted["format"] == "fasta"
    for name in "by", "lowercase":
        if (value := getattr(args, name)) and value != fitted[name]:
            raise ValueError(f"--{name} differs from how {args.model} read its own file. Omit it.")
    by = fitted["by"] if fitted["by"] == "characters" and not is_fasta else None
    symbols = smoothing.get_matrices(fit)[1]
    corpus = _read_corpus(args, by=by, lowercase=fitted["lowercase"], symbols=symbols)
    if (corpus.format == "fasta") != is_fasta:
        raise ValueError(
            f"{args.file} is {sections.FORMAT_NAMES[corpus.format]}, but {args.model} was fitted to "
            f"{sections.FORMAT_NAMES[fitted['format']]}. If the file is of the same kind, pass "
            f"--format {fitted['format']}."
        )
    if corpus.unseen_count == len(corpus):
        raise ValueError(
            f"{args.file}: none of its {len(corpus):,} tokens is in the vocabulary of {args.model}."
        )
    return corpus


def _read_corpus(args: argparse.Namespace, **options: Any) -> hmm.Corpus:
    corpus = hmm.read(args.file, format=args.format, encoding=args.encoding, **options)
    return replace(corpus, notes=tuple(map(substitute_flags, corpus.notes)))


def _describe_corpus(corpus: hmm.Corpus) -> dict[str, Any]:
    sizes = {"sequences": len(corpus.sequences), "tokens": len(corpus), "symbols": len(corpus.symbols)}
    return {"format": corpus.format, **sizes, "notes": corpus.notes}


def _get_output_hint(args: argparse.Namespace) -> str:
    return f"All are in {TABLES[0]}." if args.out else "--out DIR writes them all, and --json prints them."
