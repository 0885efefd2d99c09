"""Each block of consecutive ids has a folder, and in it each writer has a file that only grows.

An episode is its `Text`, as zlib-compressed MessagePack, followed by its traces as in `store/blobs.py`.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from freewheel.errors import InputError
from freewheel.records import FileLocation

FOLDER = "episodes"
BLOCK_IDS = 1024
_WRITERS_FILES = "[0-9a-f]" * 16 + ".bin"
"""A user may have put other files in a folder of this name."""


class Text(msgspec.Struct):
    """All of an episode but its traces."""

    columns: str
    """As JSON, the columns of its row that say which episode it is and how it ended."""
    details: str
    images: dict[str, bytes]
    """By their digests."""

    def packed(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)


def file_of(run: Path, block: int, writer: int) -> Path:
    return run / FOLDER / f"{block:d}" / f"{writer:016x}.bin"


def read_text(run: Path, location: FileLocation) -> Text:
    def unpack(data: bytes) -> Text:
        return msgspec.msgpack.decode(zlib.decompress(data), type=Text)

    text: Text = _read(run, location, 0, location.text_bytes, unpack)
    return text


def read_traces_blob(run: Path, location: FileLocation) -> bytes:
    def check(data: bytes) -> bytes:
        if zlib.crc32(data) != location.traces_checksum:
            raise ValueError("its checksum differs")
        return data

    blob: bytes = _read(run, location, location.text_bytes, location.traces_bytes, check)
    return blob


def remove_blocks(run: Path, is_needed: Callable[[range], bool]) -> None:
    """`is_needed` is given the ids of each block that has a folder."""
    for folder in (run / FOLDER).glob("*"):
        first = int(folder.name) * BLOCK_IDS if folder.name.isdecimal() else None
        if first is not None and not is_needed(range(first, first + BLOCK_IDS)):
            with suppress(OSError):  # what a reader holds open on NFS goes next time
                for file in folder.glob(_WRITERS_FILES):
                    file.unlink()
                folder.rmdir()


def _read(run: Path, location: FileLocation, start: int, size: int, unpack: Callable[[bytes], Any]) -> Any:
    """It opens the file each time, which is when NFS looks for what another host has appended."""
    path = file_of(run, location.block, location.writer)
    advice = f"Copy a run's folder whole, with `{FOLDER}`."
    if not path.resolve().is_relative_to((run / FOLDER).resolve()):  # someone else's run may link to anywhere
        raise InputError(f"{path} is a link out of `{FOLDER}`, and is not read. {advice}")
    try:
        with path.open("rb") as file:
            file.seek(location.offset + start)
            return unpack(file.read(size))
    except FileNotFoundError:
        raise InputError(f"{path} is missing, and episodes.db refers to it. {advice}") from None
    except PermissionError:
        raise InputError(f"{path} can't be read. Ask its owner to share `{FOLDER}` too.") from None
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged at byte {location.offset}: {error}. {advice}") from None
