"""Rows from Parquet files and Hugging Face data sets. Each comes with its number."""

import datetime
import decimal
import json
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from freewheel.datafiles.json_rows import Rows, check_nesting
from freewheel.errors import InputError, suggest
from freewheel.extras import import_extra
from freewheel.image import Image, file_format


def read_parquet(path: Path) -> Rows:
    parquet = import_extra("pyarrow.parquet", "datasets", f"Reading {path}")
    try:
        yield from _json_rows(parquet.ParquetFile(path).iter_batches(), str(path))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Paths in a recipe are relative to the recipe.") from None
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} can't be read as Parquet: {error}") from None


def import_datasets(purpose: str) -> Any:
    """The `datasets` library, with its telemetry turned off."""
    import_extra("huggingface_hub", "datasets", purpose).constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets = import_extra("datasets", "datasets", purpose)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def read_dataset(name: str, split: str) -> Rows:
    """`name` is a folder, or a hub name with an optional `:configuration`."""
    datasets = import_datasets(f"Reading {name}")
    try:
        if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
        else:
            dataset = (
                datasets.load_dataset(name)
                if Path(name).is_dir()
                else datasets.load_dataset(*name.split(":", 1))
            )
    except Exception as error:  # the library has errors of many unrelated kinds
        first_line = str(error).partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line[:200]}"
        raise InputError(
            f"The data set {name} can't be loaded ({reason}). Check its name and your access."
        ) from None
    if isinstance(dataset, dict):
        if split == "val" and "val" not in dataset and "validation" in dataset:
            split = "validation"
        if split not in dataset:
            raise InputError(
                f"The data set {name} has no split '{split}'. Set `split`. {suggest(split, dataset)}"
            )
        dataset = dataset[split]
    return _json_rows(dataset.with_format("arrow").iter(batch_size=2**14), name)


def _json_rows(batches: Iterable[Any], name: str) -> Rows:
    types = import_extra("pyarrow", "datasets", name).types
    json_type_tests = (
        types.is_string,
        types.is_large_string,
        types.is_integer,
        types.is_float64,
        types.is_boolean,
    )

    def is_json_type(field: Any) -> bool:
        return any(test(field.type) for test in json_type_tests)

    number = 0
    for batch in batches:
        to_convert = [field.name for field in batch.schema if not is_json_type(field)]
        for row in batch.to_pylist():
            number += 1
            for column in to_convert:
                try:
                    check_nesting([row[column]])
                    row[column] = json.loads(json.dumps(_with_image_parts(row[column]), default=_as_text))
                except (TypeError, ValueError) as error:
                    raise InputError(
                        f"{name}, row {number}, column '{column}': {error}. Drop the column."
                    ) from None
            yield number, row


def _with_image_parts(value: Any) -> Any:
    """An image that the file holds becomes a message's part. One that it only names by a path stays text."""
    if isinstance(value, list):
        return [_with_image_parts(item) for item in value]
    is_image_feature = isinstance(value, dict) and value.keys() == {"bytes", "path"}
    data = value["bytes"] if is_image_feature else value
    if isinstance(data, bytes) and file_format(data):
        return Image.of(data).as_part()
    if isinstance(value, dict):
        return {key: _with_image_parts(item) for key, item in value.items()}
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"JSON can't hold its {type(value).__name__}")
