"""The sections that say which episodes are run, and under which limits."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from freewheel.config.sections.base import Amount, Count, Name, Positive, PositiveAmount, Section

MAX_SUPPORT = 1024


class SamplingSettings(Section):
    temperature: Amount = 0.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this share of the probability."""
    top_k: Positive | None = None
    """Sample from only so many tokens."""

    @property
    def support_limit(self) -> int | None:
        """The sampler's support is stored for each token, so top-p alone gets a top-k too."""
        return self.top_k or (MAX_SUPPORT if self.top_p < 1 else None)


class RolloutSettings(SamplingSettings):
    top_k: Annotated[int, Field(ge=2)] | None = None  # a choice of one has no gradient
    """The trainer [replays this cut](algorithms.md#top-p-and-top-k), and that of `top_p`."""
    group_size: Positive = 8
    """Episodes for each task."""
    temperature: PositiveAmount = 0.7
    """The trainer takes probabilities at this temperature too."""
    max_turns: Positive = 24
    """Assistant turns in an episode. See [limits](environments.md#episodes)."""
    max_turn_tokens: Positive = 4096
    """Sampled tokens in a turn."""
    max_episode_tokens: Positive = 32768
    """Tokens in a context, the prompt included."""
    episode_timeout: PositiveAmount = 1800.0
    """Seconds."""
    keep_tool_results: Positive | None = None
    """How many results [stay in context](environments.md#episodes). Without it, all."""


class CurriculumSettings(Section):
    enabled: bool = False
    """[Choose tasks](algorithms.md#choosing-tasks) during the run, by whether their groups have mixed
    rewards."""
    revisit: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The least chance that a task is played when its turn comes."""


class ToolSettings(Section):
    """A source overrides a key, but for `patience`, under its name with `tool_` in front."""

    timeout: PositiveAmount = 30.0
    """Seconds for a call, and for `close`. See [the tool runtime](environments.md#the-tool-runtime)."""
    workers: Count = 2
    """Processes. 0 runs the environment in the controller."""
    concurrency: Positive | None = None
    """The most calls at once."""
    rate: PositiveAmount | None = None
    """The most calls a second."""
    max_output: Positive = 20_000
    """Characters of a result."""
    retries: Count = 2
    """For `idempotent` tools."""
    retry_wait: Amount = 0.5
    """Seconds. It doubles each time."""
    patience: Amount = 3600.0
    """Seconds that a run which was working waits for [an outage](environments.md#failures) of every source to
    end."""


class JudgeSettings(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^\s/]+")]
    """Required. The base of an OpenAI-compatible API, for [the judge](rewards.md#the-judge)."""
    model: str
    """Required. Its name at that API."""
    rubric: Annotated[str, Field(min_length=1)]
    """Required. What the judge grades by."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key."""
    timeout: PositiveAmount = 120.0
    """Seconds for a request."""
    retries: Count = 4
    """For a failed connection, a reply with no verdict, or HTTP 408, 409, 425, 429 or 5xx."""
    retry_wait: Amount = 1.0
    """Seconds. It doubles each time. `Retry-After` holds back all of a worker's requests; over 120 s, the
    episode is unscored."""
    concurrency: Positive = 16
    """Requests at once, from each worker."""
    cache: bool = True
    """Each worker remembers its newest 10,000 verdicts by their text, until it ends."""


class AuditJudgeSettings(JudgeSettings):
    reference: str | None = None
    """The task's column to show this judge, which [audits](stability.md#reward-hacking) in place of the
    `audit` method."""


class RewardSettings(Section):
    weights: dict[str, float] = Field(default_factory=dict)
    """By [part of the reward](rewards.md). A part that is left out weighs 1, and 0 only logs."""
    solved: str | None = None
    """The part that says whether a task is [solved](rewards.md#what-counts-as-solved)."""
    solved_at: float | None = None
    """The least value of that part, before its weight, that means solved. Without it, 1."""
    judge: JudgeSettings | None = None
    audit_judge: AuditJudgeSettings | None = None


class McpSettings(Section):
    command: list[str] = Field(default_factory=list)
    """Starts [an MCP server](agents.md#mcp) that speaks over stdio. Either this or `url` is required."""
    url: Annotated[str, Field(pattern=r"^(https?://[^\s/]+|$)")] = ""
    """Of one that speaks streamable HTTP."""
    shared: bool = True
    """Whether a worker's episodes share one connection. If not, each has its own, and with `command` its own
    server."""
    tools: list[str] | None = None
    """Those that the model is offered. Without it, all."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables that `command` gets, beside `PATH`, `HOME` and the like."""
    api_key_env: str = ""
    """The name of the environment variable that holds the bearer token for `url`."""
    startup_timeout: PositiveAmount = 60.0
    """Seconds for connecting and listing its tools. A shared server that takes longer is given up on."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either command = ["program", ...] or url = "http://...".')
        return self


class PlaySettings(Section):
    """What a source and an evaluation share. A key left out is inherited when the recipe is loaded."""

    name: Name
    """Used in overrides, metrics and stored episodes. A source is named after its `env` by default, and an
    evaluation `"val"`."""
    env: str = ""
    """A built-in's name, `module:Class`, `file.py:Class`, or [`gem:<id>` or
    `reasoning-gym:<name>`](agents.md#public-collections). A source needs this or `agent`."""
    agent: str | list[str] = ""
    """[An agent with a loop of its own](agents.md): `file.py:function`, `module:function`, or a command as a
    list of words."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables that an `agent` command gets, beside [the basic ones](secrets.md#commands)."""
    gateway_host: str = "127.0.0.1"
    """Where the agent's endpoint listens."""
    gateway_ignores: list[str] = Field(default_factory=list)
    """Fields of the agent's requests to pass over, such as `["tool_choice"]`, where they would be
    [refused](agents.md#what-is-served)."""
    mcp: list[McpSettings] = Field(default_factory=list)
    tasks: str | None = None
    """A [file or data set](environments.md#tasks). Without it, the environment's `tasks`."""
    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """For each field that the environment reads, the [column or dotted path](environments.md#columns) of
    `tasks` that holds it."""
    split: str
    """Of a data set, or for the environment's `tasks`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The environment's `self.options`. An evaluation's are laid over its source's."""
    reward: RewardSettings = RewardSettings()
    tool_schemas: bool = True
    """Whether the prompt lists the tools."""
    max_turns: Positive
    max_turn_tokens: Positive
    max_episode_tokens: Positive
    episode_timeout: PositiveAmount
    keep_tool_results: Positive | None = None
    tool_timeout: PositiveAmount
    tool_workers: Count
    tool_concurrency: Positive | None = None
    tool_rate: PositiveAmount | None = None
    tool_max_output: Positive
    tool_retries: Count
    tool_retry_wait: Amount

    @model_validator(mode="after")
    def _has_env_or_agent(self) -> Self:
        if bool(self.env) == bool(self.agent):
            raise ValueError('set either env = "file.py:Class" or agent = "file.py:function".')
        if self.variables and not isinstance(self.agent, list):
            raise ValueError(
                'variables is only for an agent that is a command, such as ["node", "agent.js"].'
            )
        judges = self.reward.judge or self.reward.audit_judge
        if self.agent and (self.mcp or self.options or judges or self.keep_tool_results):
            raise ValueError(
                "an agent brings its own tools, context and reward, "
                "so it takes no mcp, options, judge or keep_tool_results."
            )
        return self

    @property
    def key(self) -> str:
        """Its name as an override would begin."""
        return f"{'eval' if isinstance(self, EvalSettings) else 'source'}.{self.name}"


class SourceSettings(PlaySettings):
    split: str = "train"
    weight: PositiveAmount = 1.0
    """Its share of the trained groups, however slow it is."""


class EvalSettings(PlaySettings, SamplingSettings):
    source: str | None = None
    """Where its other keys come from, but for `name`, `tasks` and `split`: by default the only source, unless
    `env` is set. With another `env`, `options` and `reward` are not inherited."""
    split: str = "val"
    every: Positive = 10
    """Steps between evaluations. Step 0 and the last step are always scored."""
    samples: Positive = 1
    """Episodes for each task."""
    max_tasks: Positive | None = None
    """Only the first so many."""
    by: list[str] = Field(default_factory=list)
    """Columns of the tasks. The score is also given for each of their values."""
