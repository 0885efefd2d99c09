"""Checks that a server builds the prompts that training did, token for token."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer

from freewheel.commands.compare.sides import Side
from freewheel.common_prefix import common_prefix_length
from freewheel.errors import InputError
from freewheel.image import FIRST_IMAGE_TOKEN
from freewheel.records import Trace
from freewheel.redaction import HIDDEN, Secrets
from freewheel.rollout.recorded import turn_spans
from freewheel.store.blobs import unpack_traces
from freewheel.store.episodes import ROWS_AT_ONCE

SHOWN_TOKENS = 12


@dataclass(frozen=True)
class PromptDifference:
    """Where two prompts part."""

    task: str
    turn: int
    """It counts from 1."""
    position: int
    """How many first tokens they share."""
    before: str
    a: str
    b: str
    a_token: int | None
    b_token: int | None
    """None if that prompt ends there."""


@dataclass
class PromptCheck:
    """Each task's first episodes are followed until their prompts or their sampled turns differ."""

    episodes: int = 0
    same_episodes: int = 0
    """Those in which every prompt and every sampled token is the same."""
    prompts: int = 0
    same_prompts: int = 0
    first_difference: PromptDifference | None = None


class _Turn(NamedTuple):
    prompt: "array[int]"
    sampled: "array[int]"


def check_prompts(a: Side, b: Side, task_ids: Sequence[str], secrets: Secrets) -> PromptCheck | None:
    """None if a side has no tokens, as when its server doesn't return them."""
    check = PromptCheck()
    episodes = zip(task_ids, _first_episodes(a, task_ids), _first_episodes(b, task_ids), strict=True)
    for task_id, traces_a, traces_b in episodes:
        turns_a = list(_turns(traces_a))
        turns_b = list(_turns(traces_b))
        if not (turns_a and turns_b):
            continue
        if _has_image(turns_a) != _has_image(turns_b):
            continue  # Freewheel's ids for an image are its own, so vLLM's always differ
        check.episodes += 1
        check.same_episodes += turns_a == turns_b
        for number, (turn_a, turn_b) in enumerate(zip(turns_a, turns_b, strict=False), start=1):
            check.prompts += 1
            check.same_prompts += turn_a.prompt == turn_b.prompt
            if turn_a.prompt != turn_b.prompt and check.first_difference is None:
                decoder = _Decoder(_tokenizer(a) or _tokenizer(b), secrets)
                check.first_difference = _difference(task_id, number, turn_a, turn_b, decoder)
            if turn_a != turn_b:
                break
    return check if check.episodes else None


def _first_episodes(side: Side, task_ids: Sequence[str]) -> Iterator[list[Trace]]:
    """The traces of each task's. There are none if a run has just deleted that episode."""
    query = "SELECT traces FROM episodes WHERE evaluation = ? AND id = ?"
    for start in range(0, len(task_ids), ROWS_AT_ONCE):
        ids = [side.tasks[task_id].samples[0].id for task_id in task_ids[start : start + ROWS_AT_ONCE]]
        with side.reader.database() as db:
            rows = [db.execute(query, (side.evaluation, id)).fetchone() for id in ids]
            some = [unpack_traces(row[0]) if row else [] for row in rows]
        yield from some


def _turns(traces: Sequence[Trace]) -> Iterator[_Turn]:
    for trace in traces:
        for start, end in turn_spans(trace):
            yield _Turn(trace.tokens_between(0, start), trace.tokens_between(start, end))


def _has_image(turns: Sequence[_Turn]) -> bool:
    return any(max(turn.prompt, default=0) >= FIRST_IMAGE_TOKEN for turn in turns)


def _tokenizer(side: Side) -> Tokenizer | None:
    file = side.reader.folder.find_tokenizer()
    if file is None:
        return None
    side.reader.check_inside(file)
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} can't be read: {error}.") from None


@dataclass(frozen=True)
class _Decoder:
    tokenizer: Tokenizer | None
    secrets: Secrets

    def excerpt(self, tokens: "array[int]", start: int, end: int) -> str:
        """It is hidden whole if it touches a secret, since it may hold only a part of that."""
        if self.tokenizer is None:
            return " ".join(map(str, tokens[start:end]))
        first = len(self._decode(tokens[:start]))
        last = len(self._decode(tokens[:end]))
        spans = self.secrets.spans(self._decode(tokens))
        is_secret = any(secret_start < last and first < secret_end for secret_start, secret_end in spans)
        return HIDDEN if is_secret else self._decode(tokens[start:end])

    def _decode(self, tokens: "array[int]") -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(tokens.tolist(), skip_special_tokens=False))


def _difference(task_id: str, number: int, a: _Turn, b: _Turn, decoder: _Decoder) -> PromptDifference:
    position = common_prefix_length(a.prompt, b.prompt)
    return PromptDifference(
        decoder.secrets.hide(task_id),
        number,
        position,
        before=decoder.excerpt(a.prompt, max(0, position - SHOWN_TOKENS), position),
        a=decoder.excerpt(a.prompt, position, position + SHOWN_TOKENS),
        b=decoder.excerpt(b.prompt, position, position + SHOWN_TOKENS),
        a_token=next(iter(a.prompt[position:]), None),
        b_token=next(iter(b.prompt[position:]), None),
    )
