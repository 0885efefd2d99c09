"""The `data` environment."""

import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import Field

from freewheel.config.call_limits import CALL_SECONDS
from freewheel.datafiles.columns import column
from freewheel.envs.builtin.data import shop
from freewheel.envs.builtin.data.database import Database, find_files
from freewheel.envs.builtin.question import QuestionOptions, final_answer, prompt, split_of, truths
from freewheel.envs.builtin.worked_example import worked_example
from freewheel.envs.env import Env, ToolError, tool
from freewheel.errors import InputError, suggest
from freewheel.records import Episode, Message, Task
from freewheel.rewards.markup import true_answer
from freewheel.rewards.verifiers import same_value

SYSTEM = (
    "Answer from the user's data files. list_files names their tables, describe shows a table's columns, "
    "and sql runs a DuckDB query. End with the answer alone."
)
EXAMPLE_QUERY = "SELECT count(*) FROM orders JOIN products USING (product_id) WHERE name = 'tin whistle'"
EXAMPLE = worked_example(
    "How many orders are for the tin whistle?", [("sql", {"query": EXAMPLE_QUERY}, "count_star()\n14")], "14"
)
SAMPLE_ROWS = 3
MAX_COLUMNS = 1000


class DataOptions(QuestionOptions):
    """A source's `options`: its files, and the limits on a query."""

    files: str | None = None
    show_tables: bool = False
    """Whether the prompt lists the tables and their columns, which saves the model two calls."""
    rows: int = Field(default=20, ge=1)
    seconds: float = Field(default=CALL_SECONDS, gt=0)
    memory_mb: int = Field(default=1024, ge=64)


class Data(Env):
    """Answers a question from tables, which a worker's episodes share and can only read."""

    shared: Database

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> Sequence[dict[str, str]]:
        if options.get("files"):
            raise InputError(
                "the built-in questions are about the built-in files. Set `tasks` to a file of yours"
            )
        return split_of(shop.questions(), split)

    @classmethod
    def resources(cls, options: dict[str, Any]) -> list[str]:
        files = DataOptions.model_validate(options).files
        return list(find_files(files) if files else shop.FILES)

    @classmethod
    def setup(cls, options: dict[str, Any]) -> Iterator[Database]:
        settings = DataOptions.model_validate(options)
        with tempfile.TemporaryDirectory(prefix="freewheel-") as scratch:
            if not settings.files:
                shop.write_files(Path(scratch))
            database = Database(find_files(settings.files or scratch), settings.memory_mb)
        with closing(database):
            yield database

    async def reset(self, task: Task) -> list[Message]:
        self._settings = DataOptions.model_validate(self.options)
        system = SYSTEM
        if self._settings.show_tables:
            tables = [f"{table}({', '.join(columns)})" for table, columns in self.shared.columns.items()]
            system = "\n".join([f"{SYSTEM} The tables are:", *tables])
        return prompt(system, EXAMPLE, task, self._settings)

    @tool(idempotent=True)
    async def list_files(self) -> str:
        """List the data files, each with the name of its table."""
        return "\n".join(f"{file}: table {table}" for table, file in self.shared.tables.items())

    @tool(idempotent=True)
    def describe(self, table: str) -> str:
        """Show a table's columns and first rows.

        Args:
            table: Its name, or its file's.
        """
        names = {name: own for own, file in self.shared.tables.items() for name in (own, file)}
        if table not in names:
            raise ToolError(f"there is no table '{table}'. {suggest(table, self.shared.tables)}")
        name = names[table]
        seconds = self._settings.seconds
        self.touch(self.shared.tables[name])
        describing = f'SELECT column_name, column_type FROM (DESCRIBE "{name}")'
        columns = self.shared.query(describing, MAX_COLUMNS, seconds)
        rows = self.shared.query(f'FROM "{name}" LIMIT {SAMPLE_ROWS}', SAMPLE_ROWS, seconds)
        return f"{columns}\n\n{rows}"

    @tool(idempotent=True)
    def sql(self, query: str) -> str:
        """Run one read-only DuckDB query.

        Args:
            query: A SELECT statement over the tables.
        """
        result = self.shared.query(query, self._settings.rows, self._settings.seconds)
        without_strings = re.sub(r"'[^']*'", "", query)
        words = set(re.findall(r"\w+", without_strings.lower()))
        for table, file in self.shared.tables.items():
            if table in words:
                self.touch(file)
        return result

    async def reward(self, episode: Episode) -> dict[str, float]:
        return {"correct": max(same_value(final_answer(episode), truth) for truth in truths(episode.task))}

    def demonstrate(self, task: Task) -> Generator[dict[str, Any] | str, str, None]:
        """Looks at the files, and then runs the task's `sql`. A task with none is answered outright."""
        yield {"name": "list_files", "arguments": {}}
        query = str(column(task, "sql") or "")
        table = next((table for table in self.shared.tables if table in query), None)
        if table is not None:
            yield {"name": "describe", "arguments": {"table": table}}
        if query:
            result = yield {"name": "sql", "arguments": {"query": query}}
            yield result.splitlines()[-1]
        else:
            yield true_answer(truths(task)[0])
