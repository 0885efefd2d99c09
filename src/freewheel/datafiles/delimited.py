"""Rows from CSV and TSV files, as spreadsheets save them. Every value stays text, so `007` stays `007`."""

import csv
import io
from collections import Counter
from pathlib import Path

from freewheel.datafiles.json_rows import MAX_ROW_CHARACTERS, Rows
from freewheel.datafiles.summary_rows import refuse_summary_rows
from freewheel.datafiles.table_layout import NO_DELIMITER, Layout, count_common_names, find_layout
from freewheel.datafiles.text import read_text
from freewheel.errors import InputError


def read_delimited(path: Path) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    text = read_text(path)
    layout = find_layout(text)
    # In a TSV file, and in a list of one column, a quote is often only text.
    may_be_unquoted = path.suffix.lower() == ".tsv" or layout.delimiter == NO_DELIMITER
    try:
        records = _read_records(path, text, layout, quoted=True)
    except InputError:
        if not may_be_unquoted:
            raise
        records = _read_records(path, text, layout, quoted=False)
    if records:
        _refuse_title_as_header(path, records)
        rows = list(_rows_by_name(path, records, layout.delimiter))
        refuse_summary_rows(path, rows)
        yield from rows


def _read_records(path: Path, text: str, layout: Layout, *, quoted: bool) -> list[tuple[int, list[str]]]:
    """The header and the rows that aren't blank, each with the line that it starts on."""
    table = text[layout.start :]
    header_line = 1 + text.count("\n", 0, layout.start)
    reader = csv.reader(
        io.StringIO(table),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # A space after the delimiter is text, unless the header has one, as in a file typed by hand.
        skipinitialspace=layout.delimiter != "\t" and f"{layout.delimiter} " in table.partition("\n")[0],
        strict=True,
    )
    records = []
    line = header_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                records.append((line, cells))
            line = header_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: {error}. Close every quoted cell, and write a quote inside one as "".'
        ) from None
    return records


def _refuse_title_as_header(path: Path, records: list[tuple[int, list[str]]]) -> None:
    """A title with the delimiter in it, such as `Tasks, March`, has cells as a header does."""
    common = [count_common_names(cells) for _, cells in records[:2]]
    if len(common) == 2 and common[0] == 0 and common[1] > 1:
        raise InputError(
            f"{path}, line {records[0][0]}: this looks like a title above the header on line "
            f"{records[1][0]}. Delete it. If it is the header, move the row below it further down."
        )


def _rows_by_name(path: Path, records: list[tuple[int, list[str]]], delimiter: str) -> Rows:
    header_line, header = records[0]
    names = [name.strip() for name in header]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise InputError(f"{path}, line {header_line}: two columns are named '{repeated[0]}'. Rename one.")
    width = max(index + 1 for index, name in enumerate(names) if name)
    unnamed = [index for index, name in enumerate(names[1:width], start=1) if not name]
    for line, cells in records[1:]:
        has_extra_cells = any(cell.strip() for cell in cells[width:])
        if len(cells) < width or has_extra_cells or any(cells[index].strip() for index in unnamed):
            raise InputError(
                f"{path}, line {line}: its {len(cells)} cells don't match the columns named on line "
                f"{header_line}. Name each column, give each row every cell, and put quotes around text "
                f"that holds {delimiter!r}."
            )
        row = dict(zip(names[:width], cells, strict=False))
        row.pop("", None)  # a first column with no name holds row numbers
        yield line, row
