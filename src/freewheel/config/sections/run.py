"""The sections about the run as a whole and what it keeps."""

from typing import Annotated, Literal

from pydantic import Field

from freewheel.config.sections.base import Count, Positive, PositiveAmount, Section

Seed = Annotated[int, Field(ge=0, lt=2**32)]
FindingKind = Literal[
    "fault",
    "timeout",
    "leak",
    "shared_state",
    "nondeterminism",
    "lazy_answer",
    "demonstration",
    "truth",
    "eval_differs",
    "overlap",
    "design",
]


class RunSettings(Section):
    dir: str | None = None
    """The [run folder](runs.md), by default `runs/<recipe>-<time>-<id>`. One in use is refused."""
    steps: Positive = 150
    """Batches to train on."""
    seed: Seed = 0
    """Seeds the task order, sampling and the tiny model. Timing still makes two runs differ."""
    patience: Positive = 50
    """The run fails if the reward has told no episodes apart by this step. It warns at step 3."""


class CheckSettings(Section):
    enabled: bool = True
    """Before any model loads, `reset` must succeed on one of the first three tasks, and the [short
    check](checking.md#before-training) must pass."""
    seconds: PositiveAmount = 3.0
    """The short check is then cancelled."""
    allow: list[FindingKind] = Field(default_factory=list)
    """Kinds of finding that only warn."""


class CheckpointSettings(Section):
    every: Positive = 10
    """Steps. Step 0, the last step, a rollback, a stop and the best evaluated step are always saved."""
    keep: Positive = 3
    """The newest so many are kept, [and a few more](stability.md#checkpoints)."""
    best: Annotated[str, Field(pattern=r"^(train|eval|source)/\S+$")] | None = None
    """The [metric](runs.md#metrics) that ranks checkpoints. Without it, the first evaluation's reward."""


class StoreSettings(Section):
    keep_steps: Count | None = None
    """Delete episodes, step records and spans older than this, except what a replay from the newest
    `checkpoint.keep` checkpoints needs. Metrics and events stay."""
