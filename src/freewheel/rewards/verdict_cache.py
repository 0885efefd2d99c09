"""The judge's verdicts on disk, for every worker and every run."""

import logging
import sqlite3
from typing import Any

from freewheel.cache import cache_root
from freewheel.errors import InputError

FILE = "verdicts-1.db"


class VerdictCache:
    def __init__(self) -> None:
        path = cache_root() / FILE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, isolation_level=None)
            self._db.execute("PRAGMA synchronous = OFF")
            self._db.execute(
                "CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, score REAL, reason TEXT)"
            )
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"The judge's cache {path} can't be opened ({error}). Delete it, "
                "or set reward.judge.cache = false."
            ) from None

    def get(self, key: str) -> tuple[float, str] | None:
        return self._execute("SELECT score, reason FROM verdicts WHERE key = ?", key)

    def put(self, key: str, score: float, reason: str) -> None:
        self._execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?, ?)", key, score, reason)

    def close(self) -> None:
        self._db.close()

    def _execute(self, query: str, *values: Any) -> tuple[float, str] | None:
        try:
            row: tuple[float, str] | None = self._db.execute(query, values).fetchone()
        except sqlite3.Error as error:  # a verdict is still good without its cache
            logging.getLogger("freewheel").warning(f"The judge's cache failed: {error}")
            return None
        return row
