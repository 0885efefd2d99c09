"""Rows from CSV and TSV files, as spreadsheets save them. Every value stays text, so `007` stays `007`."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from freewheel.datafiles.json_rows import MAX_ROW_CHARACTERS, Rows
from freewheel.datafiles.text import read_text
from freewheel.errors import InputError

SAMPLED_ROWS = 50
MAX_TITLE_ROWS = 8


def read_delimited(path: Path) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    text = read_text(path)
    if text[:4].lower() == "sep=" and text[5:6] == "\n":  # Excel's hint
        delimiters, text = text[4], text[5:]
    else:
        delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t|"
    # A TSV file is often written with no quoting at all, and then a quote is only text.
    dialects = [(delimiter, csv.QUOTE_MINIMAL) for delimiter in delimiters]
    dialect = max(dialects, key=lambda dialect: _fit(path, text, dialect)[0])
    if path.suffix.lower() == ".tsv" and not _is_quoted_soundly(path, text, dialect):
        dialect = "\t", csv.QUOTE_NONE
    rows = itertools.islice(_cells(path, text, dialect), _fit(path, text, dialect)[1], None)
    header_line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are named '{twice[0]}'. Rename one.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    unnamed = [index for index, name in enumerate(names[1:width], start=1) if not name]
    for line, cells in rows:
        if (
            len(cells) < width
            or any(cell.strip() for cell in cells[width:])
            or any(cells[i].strip() for i in unnamed)
        ):
            raise InputError(
                f"{path}, line {line}: its {len(cells)} cells don't match the columns named on line "
                f"{header_line}. Name each column, give each row every cell, and put quotes around text "
                f"that holds {dialect[0]!r}."
            )
        row = dict(zip(names[:width], cells, strict=False))
        row.pop("", None)  # a first column with no name holds row numbers
        yield line, row


def _cells(path: Path, text: str, dialect: tuple[str, int]) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't blank, each with the line that it starts on."""
    delimiter, quoting = dialect
    # A space after the delimiter is text, unless the file starts that way, as one typed by hand does.
    spaced = delimiter != "\t" and f"{delimiter} " in text[:4096].lstrip().partition("\n")[0]
    options = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
    reader, line = csv.reader(io.StringIO(text), strict=True, **options), 1  # type: ignore[arg-type]
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: {error}. Close every quoted cell, and write a quote inside one as "".'
        ) from None


def _fit(path: Path, text: str, dialect: tuple[str, int]) -> tuple[tuple[float, ...], int]:
    """How well a dialect explains the first rows, and how many titles of one cell stand above its header."""
    rows: list[list[str]] = []
    with suppress(InputError):
        for _, cells in itertools.islice(_cells(path, text[: 2**20], dialect), SAMPLED_ROWS):
            rows.append(cells)
    for titles, header in enumerate(rows[:MAX_TITLE_ROWS]):
        # A first column with no name counts, as in a table that pandas saved.
        if (width := 1 + sum(bool(cell.strip()) for cell in header[1:])) > 1:
            body = rows[titles + 1 :]
            share = sum(width <= len(cells) <= len(header) + (not cells[-1]) for cells in body) / max(
                1, len(body)
            )
            # Otherwise this is no header, but a value with a delimiter in a file of one column.
            if not titles or share >= 0.8:
                return (share >= 0.8, -titles, share, width), titles
            break
    return (False, -MAX_TITLE_ROWS), 0


def _is_quoted_soundly(path: Path, text: str, dialect: tuple[str, int]) -> bool:
    try:
        return all(_cells(path, text, dialect)) if '"' in text else True
    except InputError:
        return False
