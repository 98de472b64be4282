"""A report's sections and figures, and the figures' style."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# Distinguishable by colour-blind readers.
BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666"
STYLE: Any = {
    "text.parse_math": False,  # a name such as $x$ is text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",  # so the browser sets the text, in fonts that have every script
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Image(NamedTuple):
    description: str
    svg: str

    def render_image(self) -> Image:
        return self

    def build_data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()


@dataclass(frozen=True)
class Plot:
    """`draw` is called with a matplotlib figure of this size in inches, only when a file is written."""

    description: str
    draw: Callable[[Any], object]
    width: float = 10
    height: float = 3.5

    def render_image(self) -> Image:
        import matplotlib
        from matplotlib.figure import Figure

        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure, image = Figure((self.width, self.height), layout="constrained"), io.BytesIO()
            self.draw(figure)
            figure.savefig(image, format="svg", metadata={"Date": None})
        valid = re.sub(rb"[\x00-\x08\x0b-\x1f]", b"", image.getvalue())  # XML allows no control characters
        return Image(self.description, valid.decode())


@dataclass(frozen=True)
class Section:
    """The commands print the title, text and table. A page also shows the pictures."""

    title: str
    text: Sequence[str] = ()
    table: Any = None  # a DataFrame, whose index is its first column
    formats: Mapping[str, str] = field(default_factory=dict)  # of numbers, by column; "" for the rest
    pictures: Sequence[Plot | Image] = ()

    def render_pictures(self) -> Section:
        return replace(self, pictures=[picture.render_image() for picture in self.pictures])

    def encode_fields(self) -> dict[str, Any]:
        """JSON data and arrays, for `decode_fields`."""
        table = None
        if self.table is not None:
            header, *body = self.format_rows()
            columns = [
                [row[index] for row in body] if is_text else self.table.iloc[:, index - 1].to_numpy()
                for index, is_text in enumerate(self.get_text_column_flags())
            ]
            table = {"header": header, "columns": columns}
        return {
            "title": self.title,
            "text": list(self.text),
            "table": table,
            "formats": {str(name): format_spec for name, format_spec in self.formats.items()},
            "pictures": [picture.render_image()._asdict() for picture in self.pictures],
        }

    @classmethod
    def decode_fields(cls, fields: dict[str, Any]) -> Section:
        import pandas as pd

        table = None
        if fields["table"]:
            (index_name, *names), (labels, *columns) = fields["table"]["header"], fields["table"]["columns"]
            table = pd.DataFrame(dict(enumerate(columns)), pd.Index(labels, name=index_name or None))
            table.columns = names
        pictures = [Image(**picture) for picture in fields["pictures"]]
        return cls(fields["title"], fields["text"], table, fields["formats"], pictures)

    def format_rows(self) -> list[list[str]]:
        """The table as text, the header first."""
        formats = [self.formats.get(name, self.formats.get("", ".3f")) for name in self.table]
        body = [
            [
                str(label),
                *(
                    cell if isinstance(cell, str) else _format_number(cell, format_spec)
                    for cell, format_spec in zip(cells, formats, strict=True)
                ),
            ]
            for label, *cells in self.table.itertuples(name=None)
        ]
        return [[str(self.table.index.name or ""), *map(str, self.table)], *body]

    def get_text_column_flags(self) -> list[bool]:
        return [True, *(dtype.kind not in "biuf" for dtype in self.table.dtypes)]


def truncate_label(label: object, max_length: int = 28) -> str:
    return text if len(text := str(label)) <= max_length else text[: max_length - 1] + "…"


def _format_number(value: float, format_spec: str) -> str:
    return format(value, format_spec).removesuffix(".") if value == value else ""
