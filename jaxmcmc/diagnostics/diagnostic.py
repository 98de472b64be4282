"""One finding about a run, for programs and for people."""

from dataclasses import dataclass
from typing import Literal

USE_FLOAT64 = 'Pass dtype="float64", with the data as NumPy float64 arrays.'
INSUFFICIENT_PRECISION = "insufficient_precision"  # the code of an error that float64 may cure


class SamplingWarning(UserWarning):
    """A run did not converge. `result.diagnostics` says why."""


@dataclass(frozen=True)
class Diagnostic:
    """A finding about a run.

    Args:
        code: The kind of finding, such as `"divergences"`. docs/verdict.md lists them.
        severity: `"error"` makes `converged` false, and `"note"` does not.
        message: The evidence and the remedy, as text.
        variable: The name of the variable or entry concerned, if there is one.
        value: The statistic that was measured, if there is one.
        threshold: The limit that `value` was compared with, if there is one.
    """

    code: str
    severity: Literal["error", "note"]
    message: str
    variable: str | None = None
    value: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        for name in "value", "threshold":
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(number))


def sort_errors_first(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return sorted(diagnostics, key=lambda diagnostic: diagnostic.severity != "error")


def report_unfinished(code: str, draw_count: int) -> Diagnostic:
    """`code` is "interrupted" or "unfinished"."""
    event = "was interrupted" if code == "interrupted" else "is unfinished"
    message = f"The run {event} after {draw_count:,} draws per chain, and was not judged."
    return Diagnostic(code, "error", message, value=draw_count)
