"""Add advice to the errors that new users' models most often raise during tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

ADVICE_BY_ERROR_CLASS = {
    jax.errors.TracerBoolConversionError: "Python's if cannot test a parameter. Use jnp.where(test, a, b).",
    jax.errors.TracerArrayConversionError: (
        "Only jax.numpy can work on a parameter. Write jnp for np, math and scipy, and pass a pandas column "
        "as column.to_numpy()."
    ),
}
ADVICE_BY_MESSAGE = {
    "'list'": "A list in init or data stays a list of separate numbers. Pass np.array(...) for an array.",
    "string indexing": "A DataFrame in data arrives as a matrix. For columns by name, pass dict(frame).",
}


@contextmanager
def annotate_tracing_errors() -> Iterator[None]:
    """Add a note with advice to a `TypeError` of a known class or message."""
    try:
        yield
    except TypeError as error:
        advice = [
            text for error_class, text in ADVICE_BY_ERROR_CLASS.items() if isinstance(error, error_class)
        ]
        advice += [text for phrase, text in ADVICE_BY_MESSAGE.items() if phrase in str(error)]
        if advice and (note := f"jaxmcmc: {advice[0]}") not in getattr(error, "__notes__", []):
            error.add_note(note)
        raise
