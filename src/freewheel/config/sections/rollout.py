"""The sections that say which episodes are run, and under which limits."""

from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from freewheel.config.sections.base import Amount, Count, Name, Positive, PositiveAmount, Section
from freewheel.config.sections.context import ContextSettings
from freewheel.config.sections.sandbox import SandboxSettings
from freewheel.config.sections.second_models import ApiUrl, RequestSettings
from freewheel.records import POLICY, START

MAX_SUPPORT = 1024


class SamplingSettings(Section):
    """How tokens are sampled. Training and each evaluation have their own copy of these settings."""

    temperature: Amount = 0.0
    """The sampling temperature. 0 means greedy decoding."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the most likely tokens that together have this much probability."""
    top_k: Positive | None = None
    """Sample only from this many of the most likely tokens."""

    @property
    def support_limit(self) -> int | None:
        """The sampler's support is stored for each token, so top-p alone gets a top-k too."""
        return self.top_k or (MAX_SUPPORT if self.top_p < 1 else None)


class RolloutSettings(SamplingSettings):
    """How training episodes are sampled, and the [limits](environments.md#limits) that every source
    inherits."""

    top_k: Annotated[int, Field(ge=2)] | None = None  # a choice of one has no gradient
    """Sample only from this many of the most likely tokens. The trainer [renormalises over the same
    tokens](algorithms.md#top-p-and-top-k), as it does for `top_p`."""
    group_size: Positive = 8
    """The number of episodes that are sampled for each task."""
    temperature: PositiveAmount = 0.7
    """The sampling temperature. The trainer computes its probabilities at the same temperature."""
    max_turns: Positive = 24
    """The most assistant turns in an episode."""
    max_turn_tokens: Positive = 4096
    """The most tokens that are sampled in one turn."""
    max_episode_tokens: Positive = 32768
    """The most tokens that the model sees at once, including the prompt, tool results and its own turn."""
    episode_timeout: PositiveAmount = 1800.0
    """The most seconds that an episode may take."""
    keep_tool_results: Positive | None = None
    """Keep only this many of the latest tool results [in the
    context](context.md#the-last-k-results). By default all are kept."""
    continue_episodes: bool = True
    """Whether an episode [goes on from its last turn](long-episodes.md) after a lost worker or a resume, if
    its environment supports that. If false, it starts again."""
    workers: Count = 0
    """The number of [rollout workers](rollout-workers.md), which play the training episodes. With 0, the
    controller plays them."""
    worker_timeout: PositiveAmount = 60.0
    """A rollout worker that gives no sign of life for this many seconds is replaced."""


class CurriculumSettings(Section):
    """[Skips tasks](tasks.md#during-the-run-the-curriculum) that the model always or never solves, since they
    give no gradient."""

    enabled: bool = False
    """Turns the curriculum on."""
    revisit: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The lowest probability of sampling a task each time a pass over the tasks reaches it."""
    half_life: Amount = 0.0
    """A task's probability halves after this many groups that had mixed rewards and
    [made no progress](tasks.md#tasks-that-make-no-progress). With 0 it never does."""
    quality: str = ""
    """A [column](tasks.md#a-column-of-quality) that rates each task from 0 to 1, and scales its
    probability."""

    @model_validator(mode="after")
    def _check_weights_have_effect(self) -> Self:
        if not self.enabled and (self.half_life or self.quality):
            raise ValueError(
                "half_life and quality have no effect without enabled = true. Set that, or clear them."
            )
        return self


class ToolSettings(Section):
    """Configures [the tool runtime](failures.md#the-tool-runtime). A source can override any of these keys
    except `patience`, by putting `tool_` in front of its name."""

    timeout: PositiveAmount = 30.0
    """The most seconds that a tool call, or the `close` hook, may take."""
    workers: Count = 2
    """The number of worker processes for each environment, in the controller and in each rollout worker.
    With 0, environments run in those processes themselves."""
    concurrency: Positive | None = None
    """The most tool calls that run at once, across an environment's workers."""
    rate: PositiveAmount | None = None
    """The most tool calls per second, across an environment's workers."""
    max_output: Positive = 20_000
    """The most characters in a tool result. A longer result has its middle cut out."""
    retries: Count = 2
    """How many times a failed call is retried, if its tool is marked `idempotent`."""
    retry_wait: Amount = 0.5
    """Seconds before the first retry. The wait doubles with each further retry."""
    patience: Amount = 3600.0
    """If every source is paused by [an outage](failures.md#outages), a run that was working waits this many
    seconds before it stops."""


class JudgeSettings(RequestSettings):
    """An [LLM judge](rewards.md#the-judge), which the environment calls with `self.judge`."""

    url: ApiUrl = ""
    """The base URL of an OpenAI-compatible API. Leave it out to use a model of `[models]`."""
    model: str
    """Required. The model's name at `url`, or else its name in `[models]`."""
    rubric: Annotated[str, Field(min_length=1)]
    """Required. The instructions that the judge grades by."""
    cache: bool = True
    """Whether the latest 10,000 verdicts are kept in memory, so that the same text is judged only once."""

    @model_validator(mode="after")
    def _limits_are_the_models(self) -> Self:
        misplaced = [] if self.url else self.changed_keys(tuple(RequestSettings.model_fields))
        if misplaced:
            raise ValueError(f"it has no url, so {misplaced[0]} belongs in its table of [models].")
        return self


class ReferenceJudgeSettings(JudgeSettings):
    """A judge that Freewheel calls itself, so that no code of the user's can pass it a reference answer."""

    reference: str | None = None
    """The task column that the judge is shown as the reference answer."""


class AuditJudgeSettings(ReferenceJudgeSettings):
    """An LLM judge that does the [audit](alarms.md#reward-hacking), instead of the environment's `audit`
    method."""


class RankJudgeSettings(ReferenceJudgeSettings):
    """An LLM judge that [ranks each group's episodes](rewards.md#a-judge-that-ranks) against each other. Only
    a source has one: evaluations and sub-agents don't inherit it."""


class RewardSettings(Section):
    """How the parts of a [reward](rewards.md) are combined and interpreted."""

    weights: dict[str, float] = Field(default_factory=dict)
    """The weight of each reward part. A part that isn't listed has weight 1. A part with weight 0 is only
    logged."""
    solved: str | None = None
    """The part that decides whether an episode [solved its task](rewards.md#what-counts-as-solved)."""
    solved_at: float | None = None
    """The lowest value of that part, before weighting, that counts as solved. The default is 1."""
    judge: JudgeSettings | None = None
    audit_judge: AuditJudgeSettings | None = None
    rank_judge: RankJudgeSettings | None = None

    @property
    def judges(self) -> dict[str, JudgeSettings]:
        """Those that are set, by their keys."""
        judges = {"judge": self.judge, "audit_judge": self.audit_judge, "rank_judge": self.rank_judge}
        return {key: judge for key, judge in judges.items() if judge}


class McpSettings(Section):
    """An [MCP server](agents.md#mcp) whose tools are offered to the model."""

    command: list[str] = Field(default_factory=list)
    """The command that starts a server which uses the stdio transport. Set either this or `url`."""
    url: Annotated[str, Field(pattern=r"^(https?://[^\s/]+|$)")] = ""
    """The URL of a running server which uses the streamable HTTP transport."""
    shared: bool = True
    """Whether all episodes in a worker share one connection. If false, each episode has its own connection,
    and with `command` its own server process."""
    tools: list[str] | None = None
    """The names of the tools to offer. The default is all of the server's tools."""
    images: bool = False
    """Whether the model is shown the [images](vision.md) in results. If false, each is the text `[image]`."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables to pass to `command`, in addition to basic ones such as `PATH` and `HOME`."""
    api_key_env: str = ""
    """The name of the environment variable that holds the bearer token for `url`."""
    startup_timeout: PositiveAmount = 60.0
    """The most seconds for connecting to the server and listing its tools. Freewheel gives up on a shared
    server that takes longer."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either command = ["program", ...] or url = "http://...".')
        return self


class PlaySettings(Section):
    """The keys that sources and evaluations have in common. Loading a recipe fills in the inherited ones."""

    name: Name
    """The name in overrides, metrics and stored episodes. By default a source is named after its `env`, and
    an evaluation is named `"val"`."""
    env: str = ""
    """The environment: a built-in name, `module:Class`, `file.py:Class`, or [`gem:<id>` or
    `reasoning-gym:<name>`](agents.md#public-collections). A source must set this or `agent`. Beside
    `agent`, it names [a class](agents.md#a-class-beside-the-agent) that scores or demonstrates."""
    agent: str | list[str] = ""
    """An [external agent](agents.md#the-gateway): `file.py:function`, `module:function`, or a command as a
    list of words."""
    variables: list[str] = Field(default_factory=list)
    """Environment variables to pass to an `agent` command, in addition to [the basic
    ones](secrets.md#commands)."""
    sandbox: SandboxSettings | None = None
    gateway_host: str = "127.0.0.1"
    """The address that the gateway listens on for this source's `agent`."""
    gateway_ignores: list[str] = Field(default_factory=list)
    """Request fields that the gateway ignores instead of [rejecting](agents.md#what-is-served), such as
    `["tool_choice"]`."""
    mcp: list[McpSettings] = Field(default_factory=list)
    tasks: str | None = None
    """A [task file or data set](tasks.md#task-files). By default the environment's `tasks` method generates
    the tasks."""
    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """Maps each name that the environment reads to [a column or a dotted path](tasks.md#columns) in
    `tasks`."""
    split: str
    """The split to read from a data set, or to pass to the environment's `tasks` method."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A table that the environment reads as `self.options`. An evaluation's options are merged into its
    source's."""
    reward: RewardSettings = RewardSettings()
    tool_schemas: bool = True
    """Whether the prompt lists the tools' schemas."""
    max_turns: Positive
    max_turn_tokens: Positive
    max_episode_tokens: Positive
    episode_timeout: PositiveAmount
    keep_tool_results: Positive | None = None
    context: ContextSettings | None = None
    continue_episodes: bool = True
    tool_timeout: PositiveAmount
    tool_workers: Count
    tool_concurrency: Positive | None = None
    tool_rate: PositiveAmount | None = None
    tool_max_output: Positive
    tool_retries: Count
    tool_retry_wait: Amount

    @model_validator(mode="after")
    def _has_env_or_agent(self) -> Self:
        if not (self.env or self.agent):
            raise ValueError('set either env = "file.py:Class" or agent = "file.py:function".')
        if self.variables and not isinstance(self.agent, list):
            raise ValueError(
                'variables is only for an agent that is a command, such as ["node", "agent.js"].'
            )
        if self.sandbox and not isinstance(self.agent, list):
            raise ValueError(
                "the table sandbox is only for an agent that is a command. "
                "A built-in environment's sandbox is chosen by options.sandbox."
            )
        judges = self.reward.judge or self.reward.audit_judge
        if self.agent and (self.mcp or self.keep_tool_results):
            raise ValueError(
                "an agent brings its own tools and context, so it takes no mcp or keep_tool_results."
            )
        if self.agent and self.context and self.context.policy != "full":
            raise ValueError(
                'an agent manages its own context. Leave out context, or set its policy to "full".'
            )
        if not self.env and (self.options or judges):
            raise ValueError(
                'an agent takes no options or judge. They are for a class beside it: env = "file.py:Class".'
            )
        return self

    @property
    def key(self) -> str:
        """Its name as an override would begin."""
        return f"{'eval' if isinstance(self, EvalSettings) else 'source'}.{self.name}"


class SubAgentSettings(PlaySettings):
    """A [sub-agent](sub-agents.md), which the source's episodes start with `self.spawn`. Its limits come from
    `[rollout]` and `[tools]`, and not from the source that spawns it."""

    source: str | None = None
    """A source whose environment, options, reward and limits it takes, unless it sets its own."""
    split: str = "train"
    """Unused, like `tasks` and `columns`: a sub-agent gets its tasks from `spawn`."""
    trained: bool = True
    """Whether its episodes are trained on. If false, it is [frozen](sub-agents.md#trained-and-frozen)."""
    model: str | None = None
    """Who plays it if it isn't trained: `"start"`, `"policy"` or a name of `[models]`. The default is
    `"start"`, the weights that the run started from."""
    parent_reward: float = 0.0
    """The weight with which its parent's reward is [added to its own](sub-agents.md#rewards) in training."""
    _root_key: str = PrivateAttr("")

    @model_validator(mode="after")
    def _fits_a_sub_agent(self) -> Self:
        if self.tasks or self.columns:
            raise ValueError("a sub-agent gets its tasks from `spawn`. Leave out tasks and columns.")
        if self.trained and self.played_by != POLICY:
            raise ValueError(f"only the policy is trained, and '{self.model}' plays it. Set trained = false.")
        return self

    @property
    def played_by(self) -> str:
        return self.model or (POLICY if self.trained else START)

    @property
    def key(self) -> str:
        return f"{self._root_key}.agents.{self.name}"


class RootSettings(PlaySettings):
    """The keys of what has tasks of its own. Each of its episodes is the root of those that it spawns."""

    agents: dict[str, SubAgentSettings] = Field(default_factory=dict)
    max_sub_episodes: Positive = 256
    """The most [sub-episodes](sub-agents.md#limits) in one episode's tree."""
    max_spawn_depth: Positive = 3
    """How deeply sub-episodes may nest. At 1, a sub-agent can't spawn."""

    @model_validator(mode="after")
    def _tell_agents_their_key(self) -> Self:
        for agent in self.agents.values():
            agent._root_key = self.key
        return self

    @property
    def parent_weights(self) -> dict[str, float]:
        """Each sub-agent's `parent_reward`."""
        return {name: agent.parent_reward for name, agent in self.agents.items()}


class SourceSettings(RootSettings):
    """An environment or external agent, together with its training tasks. A recipe needs at least one."""

    split: str = "train"
    weight: PositiveAmount = 1.0
    """The source's share of the trained groups, relative to the other sources' weights. A slow source still
    gets its full share."""
    teacher: str | None = None
    """Its own [teacher](distillation.md#a-teacher-for-each-source), in place of `algorithm.teacher`. `""` is
    none."""


class EvalSettings(RootSettings, SamplingSettings):
    """An [evaluation](recipes.md#evaluations): held-out tasks that are scored during the run and never
    trained on."""

    source: str | None = None
    """The source that this evaluation is based on. It inherits that source's keys, except `name`, `tasks` and
    `split`. If it sets a different `env`, it doesn't inherit `options` or `reward` either. The default is the
    recipe's only source, if there is just one and `env` isn't set."""
    split: str = "val"
    every: Positive = 10
    """The number of steps between evaluations. Step 0 and the last step are always evaluated."""
    samples: Positive = 1
    """The number of episodes for each task."""
    max_tasks: Positive | None = None
    """The most tasks to evaluate. They are taken from the start of the list."""
    by: list[str] = Field(default_factory=list)
    """Task columns to break the score down by. Each value of such a column gets its own metrics."""
