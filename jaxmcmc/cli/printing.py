"""Formatting of sections for a terminal, and of values for JSON."""

import math
import os
import re
import sys
import textwrap
import unicodedata
from typing import Any

from jaxmcmc.report.page import format_size
from jaxmcmc.report.parts import Section
from jaxmcmc.result import Result

WIDTH = 110
FLAGS = {
    "num_chains": "--chains",
    "num_warmup": "--warmup",
    "num_draws": "--draws",
    "num_states": "--states",
    "thin": "--thin",
    "checkpoint=DIR": "--checkpoint DIR",
    "leave it at None": "omit it",
}
# Not inside a flag, a path or a quoted value.
OPTION_PATTERN = re.compile(rf"(?<![\w/.'-])({'|'.join(FLAGS)})(?![\w/'-]|\.\w)")
INPUT_CODES = {"disconnected_teams"}  # diagnostics that the summary of the input has already printed


def print_section(section: Section) -> None:
    lines = [section.title, "-" * len(section.title)]
    for paragraph in section.text:
        indent = "  " * paragraph.startswith("- ")
        lines += textwrap.wrap(
            escape_unprintable(paragraph), WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
    if section.table is not None:
        lines += ["", *_align_table(section)]
    print_text("\n".join([*lines, ""]))


def print_text(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`; the output files must still be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def build_convergence_section(result: Result) -> Section:
    status = "Converged" if result.converged else "NOT converged"
    messages = [f"- {each.message}" for each in result.diagnostics if each.code not in INPUT_CODES]
    return Section("Verdict", [f"{status}: {format_size(result)}, seed {result.seed}.", *messages])


def escape_unprintable(text: str) -> str:
    """Escape control characters, and characters that stdout cannot encode."""
    escaped = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def substitute_flags(message: str) -> str:
    """Replace the Python parameter names in a message with command-line flags."""
    message = re.sub(r" \(in Python, [^()]*\)", "", message).replace("target_ess=", "the target of ")
    return OPTION_PATTERN.sub(lambda match: FLAGS[match[0]], message)


def convert_to_json_types(value: Any) -> Any:
    """NumPy arrays become lists, and non-finite numbers become None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert_to_json_types, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _align_table(section: Section) -> list[str]:
    rows = [list(map(escape_unprintable, row)) for row in section.format_rows()]
    widths = [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]

    def pad_cell(cell: str, width: int, is_text: bool) -> str:
        padding = " " * (width - _measure_width(cell))
        return cell + padding if is_text else padding + cell

    is_text = section.get_text_column_flags()
    return ["  ".join(map(pad_cell, row, widths, is_text, strict=True)).rstrip() for row in rows]


def _measure_width(cell: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in cell if not unicodedata.combining(c))
