"""Tables of text cells from delimited text, a workbook or a DataFrame, with source row numbers."""

import contextlib
import csv
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

ALIGNED = "  "  # two or more spaces, so that a cell may contain a single space
SEPARATORS = (";", "\t", "|", ",", ALIGNED, " ")
MAX_HEADER_ROW = 100  # non-empty rows searched for a header
MAX_COLUMNS, MAX_CELLS = 2000, 10**8
MAX_WORKBOOK_BYTES = 500 * 10**6  # uncompressed; XML takes several times the bytes of CSV
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
SPREADSHEET_ERROR = re.compile(r"#[A-Z][A-Z_/0]*[!?]")  # not #N/A, which marks a missing value


class CandidateRow(NamedTuple):
    """A possible header row, split by one of `SEPARATORS`."""

    number: int
    cells: list[str]
    separator: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    unit: str  # of the row numbers: "line", "row" or "match"
    frame: Any  # of text, with columns numbered from 0 and each row's number as its index
    roles: Mapping[str, int] = field(default_factory=dict)  # the column index for each role
    headings: Sequence[str] = ()
    is_sheet: bool = False

    def __len__(self) -> int:
        return len(self.frame)

    def select_rows(self, mask: np.ndarray) -> Table:
        return replace(self, frame=self.frame[mask])

    def get_column(self, role: str) -> np.ndarray:
        return self.parse_column(role, str, object)

    def parse_column(self, role: str, parse: Callable[[str], Any], dtype: Any) -> np.ndarray:
        """Parse each distinct cell once. A `ValueError` is raised again with the cell's first row."""
        column = self.roles[role]
        codes, cells = self.frame[column].factorize()
        values = []
        for code, cell in enumerate(cells):
            try:
                if SPREADSHEET_ERROR.fullmatch(cell):
                    location = self._format_cell(column, self.frame.index[codes == code][0])
                    raise ValueError(f"{location} holds the spreadsheet error {cell}.")
                values.append(parse(cell.strip()))
            except ValueError as error:
                raise self.build_error(codes == code, str(error)) from None
        return np.array(values, dtype)[codes]

    def build_error(self, is_invalid: np.ndarray, cause: str) -> ValueError:
        return ValueError(f"{self.source}, {self.unit} {self.frame.index[is_invalid.argmax()]}: {cause}")

    def require(self, is_valid: np.ndarray, cause: Callable[[int], str]) -> None:
        if not is_valid.all():
            raise self.build_error(~is_valid, cause(int(is_valid.argmin())))

    def _format_cell(self, column: int, row: Any) -> str:
        letters, number = "", column + 1
        while number:
            number, remainder = divmod(number - 1, 26)
            letters = chr(ord("A") + remainder) + letters
        return f"cell {letters}{row}" if self.is_sheet else f"column {column + 1}"


def iter_text_candidates(text: str) -> Iterator[CandidateRow]:
    lines = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip(",;\t| \n"))
    for number, line in itertools.islice(lines, MAX_HEADER_ROW):
        for separator in SEPARATORS if len(line) < csv.field_size_limit() else ():
            normalized, delimiter = _normalize_separator(line.rstrip("\n"), separator)
            cells = next(csv.reader([normalized], delimiter=delimiter, skipinitialspace=True))
            yield CandidateRow(number, [cell.strip() for cell in cells], separator)


def iter_sheet_candidates(sheet: Table) -> Iterator[CandidateRow]:
    for number, *cells in sheet.frame.head(MAX_HEADER_ROW).itertuples():
        yield CandidateRow(number, [cell.strip() for cell in cells])


def read_delimited(source: str, text: str, first_row: CandidateRow) -> Table:
    """Parse `text` from the line of `first_row` on. Rows may differ in length."""
    import pandas as pd

    text, delimiter = _normalize_separator(
        text.split("\n", first_row.number - 1)[-1].removesuffix("\n") + "\n", first_row.separator
    )
    lines = text.split("\n")[:-1]
    width = 1 + max(line.count(delimiter) for line in lines)
    if width > MAX_COLUMNS or width * len(lines) > MAX_CELLS:
        raise ValueError(
            f"{source}: the limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells, but this file has "
            f"{len(lines):,} lines of up to {width:,} columns."
        )
    verbatim_options = {
        "dtype": object,
        "na_filter": False,
        "skip_blank_lines": False,
        "skipinitialspace": True,
    }
    try:
        # Prepend a row of full width, because pandas infers the column count from the first row.
        padded = io.StringIO(delimiter.join("x" * width) + "\n" + text)
        frame = pd.read_csv(padded, sep=delimiter, header=None, low_memory=False, **verbatim_options)[1:]
    except pd.errors.ParserError:
        frame = None
    if frame is None or len(frame) != len(lines):
        _require_closed_quotes(source, lines, first_row, delimiter, has_parser_error=frame is None)
    assert frame is not None
    frame.index += first_row.number - 1
    return Table(source, "line" if len(frame) == len(lines) else "row", frame)


def convert_frame(source: str, frame: Any, unit: str = "row") -> Table:
    """Convert every cell to text, and a missing value to ""."""
    import pandas as pd

    cells = {
        number: [
            str(cell) if is_present else "" for cell, is_present in zip(column, column.notna(), strict=True)
        ]
        for number, (_, column) in enumerate(frame.items())
    }
    return Table(source, unit, pd.DataFrame(cells, index=frame.index, dtype=object))


def read_workbook(source: str, content: bytes) -> dict[str, Table]:
    import pandas as pd
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ValueError(
                f"{source}: the limit is {MAX_WORKBOOK_BYTES // 10**6} MB unpacked. Save it as CSV."
            )
    sheets = {}
    try:  # not pandas.read_excel, which reads an error value such as #REF! as an empty cell
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in (
            sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ):
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            cells = [list(map(_format_sheet_value, row)) for row in rows]
            frame = pd.DataFrame(cells, range(1, len(cells) + 1), dtype=object)
            sheets[name] = Table(f"{source}, sheet {name!r}", "row", frame, is_sheet=True)
    except CalamineError as error:
        raise ValueError(f"{source}: this is not a workbook that can be opened ({error}).") from None
    return sheets


def _format_sheet_value(value: Any) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(getattr(value, "value", value))  # a CellError's `value` is its text


def _normalize_separator(text: str, separator: str) -> tuple[str, str]:
    """Return the text with a single-character delimiter, and that delimiter."""
    if separator != ALIGNED:
        return text, separator
    return re.sub(r" {2,}", "\t", re.sub(r"(?m)^ +", "", text)), "\t"


def _require_closed_quotes(
    source: str, lines: list[str], first_row: CandidateRow, delimiter: str, has_parser_error: bool
) -> None:
    """Allow a line break in a cell, but reject an unmatched quotation mark that merges rows."""
    reader, start = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True), 0
    separator_count = max(len(list(filter(None, first_row.cells))) - 1, 1)
    try:
        for cells in reader:
            spans_rows = any("\n" in cell and cell.count(delimiter) >= separator_count for cell in cells)
            if spans_rows or (has_parser_error and reader.line_num == len(lines)):
                break
            start = reader.line_num
        else:
            return
    except csv.Error:  # the cell exceeds csv.field_size_limit()
        pass
    raise ValueError(
        f'{source}, line {first_row.number + start}: a quotation mark (") opens and is not closed.'
    )
