"""A command's return value, and the parsers of its options."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmcmc.report.parts import Section
from jaxmcmc.result import Result


@dataclass(frozen=True)
class CommandOutput:
    """The functions are called only if their output is requested."""

    title: str
    result: Result
    data: Section  # describes the input
    sections: Sequence[Section]
    json_fields: Callable[[], dict[str, Any]]  # for --json
    tables: Callable[[], dict[str, Any]]  # for --out, by file name
    more_sections: Callable[[], Sequence[Section]] = tuple  # for the page


def parse_count(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"must be an integer of at least {minimum}, but got {text!r}")
    return int(text)


def parse_positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, but got {text!r}")
