"""Passages, and the two ways to find them: BM25 over a corpus, or a user's own retriever."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from freewheel.datafiles.columns import column
from freewheel.datafiles.rows import read_rows
from freewheel.datafiles.text import read_text
from freewheel.errors import InputError
from freewheel.extras import import_extra
from freewheel.rewards.words import search_terms

DOCUMENT_SUFFIXES = (".txt", ".md")
TITLE_WEIGHT = 2


@dataclass(frozen=True)
class Passage:
    """What a search finds, from a corpus or from a retriever."""

    id: str
    title: str
    text: str

    @classmethod
    def from_row(cls, row: Mapping[str, Any], default_id: object = None) -> "Passage":
        name = column(row, "id", column(row, "_id", default_id))
        text = column(row, "text", column(row, "contents"))
        if name in (None, "") or not isinstance(text, str):
            raise ValueError(f"a passage needs an 'id' and a 'text', and this has: {', '.join(row)}")
        return cls(str(name), str(column(row, "title") or ""), text)


def read_corpus(reference: str) -> dict[str, Passage]:
    """From a file of rows, or from a folder in which each text file is a passage."""
    passages: dict[str, Passage] = {}
    rows = _documents(Path(reference)) if Path(reference).is_dir() else read_rows(reference)
    for number, row in rows:
        try:
            passage = Passage.from_row(row, default_id=len(passages))
            if passages.setdefault(passage.id, passage) is not passage:
                raise ValueError(f"the id '{passage.id}' is used twice. Give each passage its own")
        except ValueError as error:
            raise InputError(f"{reference}, row at {number}: {error}") from None
    if not passages:
        raise InputError(
            f"{reference} holds no passage. Give it rows, or {' or '.join(DOCUMENT_SUFFIXES)} files"
        )
    return passages


def _documents(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    files = sorted(
        file for file in folder.rglob("*") if file.suffix.lower() in DOCUMENT_SUFFIXES and file.is_file()
    )
    for number, file in enumerate(files, start=1):
        yield number, {"id": str(file.relative_to(folder)), "title": file.stem, "text": read_text(file)}


class Bm25:
    """Searches a corpus that is held in memory."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._index = import_extra("bm25s", "search", "Searching a corpus").BM25()
        terms = [
            search_terms(passage.title, indexing=True) * TITLE_WEIGHT
            + search_terms(passage.text, indexing=True)
            for passage in passages
        ]
        self._index.index(terms, show_progress=False)

    async def find(self, query: str, count: int) -> list[Passage]:
        known = [term for term in search_terms(query, indexing=False) if term in self._index.vocab_dict]
        if not known:
            return []
        scores = self._index.get_scores(known)
        best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
        return [
            self._passages[index]
            for index in sorted(best, key=lambda i: (-scores[i], i))
            if scores[index] > 0
        ]


class Retriever:
    """Posts a `query` and `k`, and expects `results`, each with an `id`, a `title` and a `text`."""

    def __init__(self, url: str, client: httpx2.AsyncClient) -> None:
        self._url = url
        self._client = client

    async def find(self, query: str, count: int) -> list[Passage]:
        response = await self._client.post(self._url, json={"query": query, "k": count})
        rows = response.raise_for_status().json()["results"]
        return [Passage.from_row(row) for row in rows[:count]]
