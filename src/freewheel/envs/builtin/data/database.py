"""A user's files as the tables of a DuckDB database that can be read, and can itself read nothing else."""

import re
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from freewheel.envs.env import ToolError
from freewheel.errors import InputError
from freewheel.extras import import_extra

READERS = {
    ".csv": "read_csv(?, sample_size = -1)",
    ".tsv": "read_csv(?, sample_size = -1)",
    ".parquet": "read_parquet(?)",
}
NO_DOWNLOADS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
MAX_CELL_CHARACTERS = 200


def find_files(reference: str) -> dict[str, Path]:
    """The files by their paths within the folder."""
    root = Path(reference)
    found = [root] if root.is_file() else sorted(root.rglob("*"))
    files = {
        file.name if file == root else str(file.relative_to(root)): file
        for file in found
        if file.suffix.lower() in READERS and file.is_file()
    }
    if not files:
        problem = f"holds no file that ends in {', '.join(READERS)}" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}. Name a folder of such files")
    return files


class Database:
    """Loaded once in each worker. Each query gets a cursor of its own, so episodes can share it."""

    def __init__(self, files: dict[str, Path], memory_mb: int) -> None:
        duckdb = import_extra("duckdb", "data", "The data environment")
        self._duckdb = duckdb
        self.tables: dict[str, str] = {}
        """Each table's file."""
        self.columns: dict[str, list[str]] = {}
        with tempfile.TemporaryDirectory(prefix="freewheel-") as scratch:
            # The open database outlives its file, so a worker that is killed leaves nothing behind.
            database = f"{scratch}/tables.db"
            with closing(duckdb.connect(database, config=NO_DOWNLOADS)) as loader:
                for name, file in files.items():
                    self._load(loader, name, file)
            restrictions = {
                "enable_external_access": False,
                "memory_limit": f"{memory_mb}MB",
                "threads": 1,
                "temp_directory": "",
            }
            self._db = duckdb.connect(database, read_only=True, config=NO_DOWNLOADS | restrictions)
        self._db.execute("SET lock_configuration = true")

    def close(self) -> None:
        self._db.close()

    def query(self, sql: str, rows: int, seconds: float) -> str:
        """The result as a table of text. Whatever is wrong with the query goes to the model."""
        with self._cursor(seconds) as cursor:
            statements = cursor.extract_statements(sql)
            if len(statements) != 1 or statements[0].type != self._duckdb.StatementType.SELECT:
                raise ToolError("give exactly one SELECT statement")
            # As text, so that no type needs a library on this side and no cell can be huge.
            result = cursor.sql(sql)
            shown = result.limit(rows + 1).project(f"left(COLUMNS(*)::VARCHAR, {MAX_CELL_CHARACTERS})")
            found = shown.fetchall()
            lines = [_format_row(row) for row in [result.columns, *found[:rows]]]
        if len(found) > rows:
            lines.append(f"[only the first {rows} rows are shown]")
        return "\n".join(lines)

    @contextmanager
    def _cursor(self, seconds: float) -> Iterator[Any]:
        with closing(self._db.cursor()) as cursor:
            timer = threading.Timer(seconds, cursor.interrupt)
            timer.start()
            try:
                yield cursor
            except self._duckdb.InterruptException:
                raise ToolError(f"the query ran for over {seconds:g} s") from None
            except (
                self._duckdb.FatalException,
                self._duckdb.InternalException,
                self._duckdb.ConnectionException,
            ):
                raise
            except self._duckdb.Error as error:
                raise ToolError(str(error).partition("\n\nLINE")[0]) from None
            finally:
                timer.cancel()
                timer.join()

    def _load(self, loader: Any, name: str, file: Path) -> None:
        table = _table_name(name)
        if table in self.tables:
            raise InputError(f"{self.tables[table]} and {name} would both be the table {table}. Rename one")
        pattern = re.sub(r"[*?\[]", r"[\g<0>]", str(file))  # DuckDB reads a path as a glob
        try:
            loader.execute(f'CREATE TABLE "{table}" AS FROM {READERS[file.suffix.lower()]}', [pattern])
        except self._duckdb.Error as error:
            raise InputError(f"{file} can't be read: {' '.join(str(error).split())[:300]}") from None
        self.tables[table] = name
        self.columns[table] = loader.sql(f'FROM "{table}"').columns


def _table_name(file_name: str) -> str:
    """An SQL identifier, which can't begin with a digit."""
    stem = re.sub(r"^(?=\d)", "t", file_name.rpartition(".")[0])
    return re.sub(r"\W", "_", stem).lower()


def _format_row(cells: Iterable[str | None]) -> str:
    return " | ".join("NULL" if cell is None else cell for cell in cells)
