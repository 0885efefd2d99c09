"""Rows from a file of any supported format, which its name tells."""

from pathlib import Path

from freewheel.datafiles.columnar import read_dataset, read_parquet
from freewheel.datafiles.delimited import read_delimited
from freewheel.datafiles.json_rows import Rows, read_json, read_json_lines
from freewheel.errors import InputError

HUB_PREFIX = "hf:"
READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
}


def read_rows(reference: str, split: str = "train") -> Rows:
    """Only a data set, which is a folder or `hf:` and a hub name, has splits."""
    path = Path(reference)
    tables = sorted(path.glob("*.[ct]sv")) if path.is_dir() else []
    if tables:
        # `datasets` would read them, and turn 007 into 7.
        raise InputError(f"{path} is a folder. Name one file, such as {tables[0]}.")
    if reference.startswith(HUB_PREFIX) or path.is_dir():
        return read_dataset(reference.removeprefix(HUB_PREFIX), split)
    reader = READERS.get(path.suffix.lower())
    if reader:
        return reader(path)
    problem = "is of no known format" if path.exists() else "does not exist"
    raise InputError(
        f"{path} {problem}. Name a file that ends in {', '.join(READERS)}, "
        f"or a hub data set as {HUB_PREFIX}owner/name."
    )
