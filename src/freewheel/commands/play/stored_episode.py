"""An episode of a run or of `eval`, read back so that `play` can repeat it."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from freewheel.chat.formats.hermes import format_turn
from freewheel.chat.transcript import is_trained_turn
from freewheel.errors import InputError
from freewheel.records import Task
from freewheel.store.episodes import EpisodeReader
from freewheel.store.folder import RunFolder


@dataclass(frozen=True)
class StoredEpisode:
    """What is needed to play an episode of a run again."""

    source: str
    evaluation: str | None
    task: Task
    turns: list[str]

    @classmethod
    def read(cls, run: Path, episode_id: int, evaluation: str | None) -> "StoredEpisode":
        folder = RunFolder.existing(run, or_evaluation=True)
        with closing(EpisodeReader(folder.episodes)) as reader:
            if folder.is_evaluation and evaluation is None:
                names = reader.names("evaluation")
                if len(names) > 1:
                    raise InputError(
                        f"{run} has several evaluations. Name one with --eval: {', '.join(names)}."
                    )
                evaluation = next(iter(names), None)
            row = next(reader.rows(evaluation=evaluation or "", id=episode_id, raw=True, traces=False), None)
        if row is None:
            kind = f"episode {episode_id} of {evaluation}" if evaluation else f"training episode {episode_id}"
            raise InputError(f"{run} has no {kind}. `freewheel episodes` lists those that it has.")
        turns = [format_turn(message) for message in row["messages"] if is_trained_turn(message)]
        # One that failed in `reset` has no turn, and needs one to get that far again.
        return cls(row["source"], evaluation, Task(row["task"], row["task_id"]), turns or [""])
