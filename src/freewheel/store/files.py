"""Writing files and folders so that a crash leaves the old one or the new one, never half."""

import fcntl
import json
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from freewheel.errors import InputError

LOCK_FILE = ".lock"
OWNER_ONLY = 0o600


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """A `private` file is at no moment readable by anyone but its owner."""
    partial = path.with_suffix(".partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(OWNER_ONLY if private else 0o666)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fsync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):  # some mounts have one mode for all their files
        path.chmod(OWNER_ONLY)


def is_private(path: Path) -> bool:
    return not path.stat().st_mode & 0o077


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, _as_lines(rows))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a log, without any that a crash or a full disk cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                continue
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row


def append_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        data = _as_lines(rows).encode()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(end)  # or the next row would be glued to half of this one
            raise


def _as_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def drop_torn_line(path: Path) -> None:
    """Remove an unfinished last line."""
    with path.open("a+b") as file:
        end = file.tell()
        while end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            end -= 1
        file.truncate(end)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers out of a folder. The lock is freed when its process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK_FILE).open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"{folder} can't be written: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = (folder / LOCK_FILE).read_text(errors="replace") or "another process"
            raise InputError(f"{folder} is in use by {owner}. Stop that one first.") from None
        except OSError as error:
            raise InputError(
                f"{folder} can't be locked: {error.strerror}. Use a file system with locks."
            ) from None
        with suppress(OSError):  # a full disk is reported by the next write, which matters more
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def is_locked(folder: Path) -> bool | None:
    """None if that can't be told, as when the lock was last taken on another machine.

    It looks at the owner's open files, since trying the lock could block a resume that starts just then.
    """
    lock = (folder / LOCK_FILE).resolve()
    try:
        owner = re.fullmatch(r"process (\d{1,9}) on (.*)", lock.read_text(errors="replace"))
        if owner and owner[2] != socket.gethostname():
            return None
        if not owner:
            return False
        return any(file.path == str(lock) for file in psutil.Process(int(owner[1])).open_files())
    except psutil.AccessDenied:  # another user's process
        return None
    except (OSError, psutil.NoSuchProcess):
        return False


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """Build a folder atomically: it is filled under a temporary name, and renamed once it is complete."""
    partial = destination.with_name(f".{destination.name}.partial-{os.urandom(4).hex()}")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        # If another process has just built the same folder, keep theirs.
        try:
            partial.rename(destination)
        except OSError:
            if not (destination.is_dir() and any(destination.iterdir())):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
