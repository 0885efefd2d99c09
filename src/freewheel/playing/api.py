"""What the controller asks of a rollout worker, and what a worker tells or asks it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from freewheel.assistants.protocol import AssistantTurn
from freewheel.assistants.usage import Usage
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import JudgeSettings
from freewheel.engines.protocol import Completion, Request
from freewheel.envs.continuation import Rebuilding
from freewheel.envs.queries import Query, QueryResult
from freewheel.envs.runtime.faults import EnvFault
from freewheel.gateway.request import ChatRequest
from freewheel.network import Address
from freewheel.records import Episode, Task
from freewheel.redaction import Secrets
from freewheel.rewards.judge import JudgeRequest
from freewheel.runtime.service import Callback, ServiceType
from freewheel.store.continuation.turn_logs import LogEntry

GROUP_REWARD_FIELDS = ("reward", "reward_parts", "group_parts", "turn_rewards", "info")
"""Those of an episode that scoring its group changes."""


class RoleSpec(NamedTuple):
    """What the controller has found out about a source or a sub-agent."""

    reward_version: str
    rebuilding: Rebuilding | None
    sources: dict[str, bytes]


@dataclass(frozen=True)
class RolloutSpec:
    """All that a rollout worker starts with."""

    recipe: Recipe
    model: Path
    run: Path
    roles: dict[str, RoleSpec]
    import_path: list[str]
    secrets: Secrets
    """So that it can mark the episodes which quote one."""
    peer_key: bytes
    """It opens the engines' ports."""


class Assignment(NamedTuple):
    """An episode to play."""

    id: int
    source: str
    group: int
    task: Task
    restarts: int
    log: LogEntry | None
    """The turns that it goes on from."""


class Totals(NamedTuple):
    """For the metrics, since the worker started. They are also a notice, for while no episode ends."""

    sampled: int = 0
    prompt: int = 0
    prefilled: int = 0
    request_seconds: float = 0.0
    policy_usage: Usage | None = None


class Played(NamedTuple):
    """An episode that has ended, however it did. It lacks its task, which the controller has."""

    fields: dict[str, Any]
    spawned: list[Episode]
    """All its sub-episodes in the order of their `Spawned`, also those that a restart took from its tree."""
    is_too_long: bool
    agent_tools: dict[str, list[str]]
    """By role, the names of the tools that external agents have offered so far."""
    totals: Totals


class GroupScored(NamedTuple):
    """Each episode's `GROUP_REWARD_FIELDS`."""

    fields: list[dict[str, Any]]
    fault: EnvFault | None


class EngineAddress(NamedTuple):
    """An engine as the router has it. A rank gets a new `number` each time that it starts to generate."""

    number: int
    name: str
    address: Address


class RolloutApi(Protocol):
    """The calls to a rollout worker. They run side by side."""

    async def play(self, assignment: Assignment) -> Played: ...

    async def cancel(self, episode: int, *, keeps_log: bool) -> None:
        """Its `play` returns once its environment has closed."""

    async def score_group(self, episodes: list[Episode]) -> GroupScored: ...

    async def assign_engine(self, group: int, engine: EngineAddress) -> None:
        """The answer to `EngineWanted`. That engine has the newest weights."""

    async def forget_assignments(self) -> None: ...

    async def remove_engine(self, number: int) -> None: ...

    async def answer(self, result: QueryResult) -> None: ...

    async def stacks(self) -> dict[str, str]:
        """Those of its environments' workers."""

    async def shut_down(self) -> None:
        """Leave the environments' `setup`, and close the turn logs."""


# Queries: what only the controller can do, since it holds the limits and the caches of the whole run.


class AskSecondModel(Query[AssistantTurn]):
    name: str
    request: ChatRequest


class AskAttachedJudge(Query[Any]):
    settings: JudgeSettings
    request: JudgeRequest[Any]


class SampleFromStart(Query[Completion]):
    """A turn of a frozen sub-agent."""

    request: Request


class TakeToolSlot(Query[None]):
    """It is held until `ToolSlotFreed`, or until the worker is lost."""

    role: str


class KeepToToolRate(Query[None]):
    role: str


# Notices


class Asked(NamedTuple):
    """A query, or None if the one with that number is withdrawn."""

    number: int
    query: Query[Any] | None


class ToolSlotFreed(NamedTuple):
    role: str


class EngineWanted(NamedTuple):
    group: int


class Spawned(NamedTuple):
    """A sub-episode has started, at any depth under the episode `root`."""

    root: int
    agent: str


class Restarted(NamedTuple):
    """An episode has lost its environment's worker, and has begun again."""

    episode: int


class NotesUsed(NamedTuple):
    """Notes that episodes are about to refer to."""

    notes: dict[str, str]


class Printed(NamedTuple):
    """Output of one of its environments' workers."""

    name: str
    process: str
    text: str


class TracebackKept(NamedTuple):
    label: str
    traceback: str


class EnvWorkerLost(NamedTuple):
    name: str
    cause: str


class Event(NamedTuple):
    kind: str
    message: str


class WriteFailed(NamedTuple):
    """A full disk must stop the run, where a crash would only restart the worker."""

    error: Exception


Notice: TypeAlias = (
    Asked
    | ToolSlotFreed
    | EngineWanted
    | Spawned
    | Restarted
    | Totals
    | NotesUsed
    | Printed
    | TracebackKept
    | EnvWorkerLost
    | Event
    | WriteFailed
)

ROLLOUT_WORKER: ServiceType[[RolloutSpec, int, Callback[[Notice]]], RolloutApi] = ServiceType(
    "freewheel.playing.worker.service:RolloutService"
)
"""Its second argument numbers its files."""
