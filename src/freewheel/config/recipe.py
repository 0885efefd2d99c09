"""A whole recipe, and the rules that span its sections."""

import re
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from freewheel.config.sections.algorithm import AlgorithmSettings, is_plugin
from freewheel.config.sections.base import Section
from freewheel.config.sections.cluster import ClusterSettings
from freewheel.config.sections.health import HealthSettings
from freewheel.config.sections.model import LoraSettings, ModelSettings
from freewheel.config.sections.rollout import (
    CurriculumSettings,
    EvalSettings,
    PlaySettings,
    RolloutSettings,
    SourceSettings,
    SubAgentSettings,
    ToolSettings,
)
from freewheel.config.sections.run import CheckpointSettings, CheckSettings, RunSettings, StoreSettings
from freewheel.config.sections.schedule import ScheduleSettings
from freewheel.config.sections.second_models import ANSWER_KEYS, SecondModelSettings
from freewheel.config.sections.trackers import TrackerSettings
from freewheel.config.sections.vision import DEFAULT_VISION, VisionSettings
from freewheel.config.sections.warm_start import SHARE_WHEN_ALONE, WarmStartSettings
from freewheel.config.sections.workers import EngineSettings, EvaluatorSettings, TrainerSettings
from freewheel.config.teachers import check_teachers, teacher_names
from freewheel.errors import suggest
from freewheel.records import POLICY, START

NOT_FOR_START = (*sorted(ANSWER_KEYS - {"name"}), "context", "timeout")
"""The starting weights are prompted and sampled as the policy is."""
SGLANG_MAX_SUPPORT = 4096


class Recipe(Section):
    """Every setting of a run, validated as a whole. It is frozen, so any part of a run can share it."""

    run: RunSettings = RunSettings()
    model: ModelSettings
    models: dict[str, SecondModelSettings] = Field(default_factory=dict)
    lora: LoraSettings | None = None
    vision: VisionSettings = DEFAULT_VISION
    rollout: RolloutSettings = RolloutSettings()
    tools: ToolSettings = ToolSettings()
    source: Annotated[list[SourceSettings], Field(min_length=1)]
    curriculum: CurriculumSettings = CurriculumSettings()
    eval: list[EvalSettings] = Field(default_factory=list)
    check: CheckSettings = CheckSettings()
    warm_start: WarmStartSettings | None = None
    algorithm: AlgorithmSettings = AlgorithmSettings()
    trainer: TrainerSettings = TrainerSettings()
    engine: EngineSettings = EngineSettings()
    evaluator: EvaluatorSettings = EvaluatorSettings()
    cluster: ClusterSettings = ClusterSettings()
    schedule: ScheduleSettings = Field(default=ScheduleSettings(), validate_default=True)
    checkpoint: CheckpointSettings = CheckpointSettings()
    store: StoreSettings = StoreSettings()
    health: HealthSettings = HealthSettings()
    trackers: TrackerSettings = TrackerSettings()
    _variables: dict[tuple[str | int, ...], str] = PrivateAttr(default_factory=dict)
    """For each setting that was given as `"$NAME"`, that name."""

    @field_validator("warm_start")
    @classmethod
    def _validates_when_alone(
        cls, settings: WarmStartSettings | None, info: ValidationInfo
    ) -> WarmStartSettings | None:
        """The share is then stored, so a resume with more steps still describes the same starting model."""
        is_alone = "run" in info.data and info.data["run"].steps == 0
        if settings and is_alone and settings.validation_share is None and settings.validation_data is None:
            return settings.model_copy(update={"validation_share": SHARE_WHEN_ALONE})
        return settings

    @field_validator("schedule")
    @classmethod
    def _lends_only_where_it_fits(cls, settings: ScheduleSettings, info: ValidationInfo) -> ScheduleSettings:
        """A server or a sharded trainer would need room for another copy of the model in `hybrid` mode."""
        if "mode" in settings.model_fields_set or not {"engine", "trainer"} <= info.data.keys():
            return settings
        if info.data["engine"].is_server or info.data["trainer"].ranks > 1 or settings.force_staleness:
            return settings.model_copy(update={"mode": "async"})
        return settings

    @model_validator(mode="after")
    def _batch_holds_whole_groups(self) -> Self:
        batch = self.trainer.batch_size
        group = self.rollout.group_size
        if batch % group:
            nearest = max(1, round(batch / group)) * group
            raise ValueError(
                f"trainer.batch_size ({batch}) must be a multiple of rollout.group_size ({group}). "
                f"Try trainer.batch_size={nearest}."
            )
        if self.trainer.minibatches > self.groups_per_batch:
            raise ValueError(
                f"trainer.minibatches ({self.trainer.minibatches}) is more than the "
                f"{self.groups_per_batch} groups of a batch. Lower it, or raise trainer.batch_size."
            )
        compares = self.algorithm.compares_within_groups and not is_plugin(self.algorithm.advantage)
        if group == 1 and (compares or self.algorithm.filter_groups or self.curriculum.enabled):
            raise ValueError(
                "this algorithm or curriculum compares the episodes of a group, "
                "so rollout.group_size must be at least 2."
            )
        return self

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        for section, entries in (("source", self.source), ("eval", self.eval)):
            for name, count in Counter(entry.name for entry in entries).items():
                if count > 1:
                    raise ValueError(f"{count} [[{section}]] tables are named '{name}'. Give each its own.")
        names = [source.name for source in self.source]
        for wanted in self.warm_start.sources if self.warm_start else ():
            if wanted not in names:
                raise ValueError(
                    f"warm_start.source: no source is named '{wanted}'. {suggest(wanted, names)}"
                )
        parts = (self.checkpoint.best or "train/").split("/")
        known = {"eval": [evaluation.name for evaluation in self.eval], "source": names}.get(parts[0])
        if known is not None and parts[1] not in known:
            raise ValueError(
                f"checkpoint.best: no {parts[0]} is named '{parts[1]}'. {suggest(parts[1], known)}"
            )
        return self

    @field_validator("models", mode="before")
    @classmethod
    def _start_needs_no_name(cls, models: Any) -> Any:
        if isinstance(models, dict) and isinstance(models.get(START), dict):
            return models | {START: {"name": START} | models[START]}
        return models

    @model_validator(mode="after")
    def _rollout_workers_can_import(self) -> Self:
        for settings in self.played if self.rollout.workers else ():
            if any(str(name).startswith("__main__:") for name in (settings.env, settings.agent)):
                raise ValueError(
                    f"{settings.key}: a rollout worker can't import __main__. "
                    "Name the file, or set rollout.workers = 0."
                )
        return self

    @model_validator(mode="after")
    def _sub_agents_have_models(self) -> Self:
        start = self.models.get(START)
        if start and (start.name != START or start.changed_keys(NOT_FOR_START)):
            raise ValueError(
                "[models.start] only places the starting weights, as teacher or frozen sub-agent. It takes "
                "device, dtype, threads, memory_share, cache_gb, concurrency and retries."
            )
        known = [POLICY, START, *self.models]
        for agent in self.played:
            if isinstance(agent, SubAgentSettings) and agent.played_by not in known:
                advice = suggest(agent.played_by, known)
                raise ValueError(f"{agent.key}.model: there is no [models.{agent.played_by}]. {advice}")
        return self

    @model_validator(mode="after")
    def _model_names_resolve(self) -> Self:
        for name in self.models:
            if name == POLICY:
                raise ValueError(f"models.{name}: that name is for the model in training. Choose another.")
            if not re.fullmatch(r"[A-Za-z_][\w-]*", name):
                raise ValueError("a name in [models] has only letters, digits, '_' and '-'. Rename it.")
        for settings in self.played:
            for key, judge in settings.reward.judges.items():
                if not judge.url and judge.model not in self.models.keys() - {START}:
                    raise ValueError(
                        f"{settings.key}.reward.{key} has no url, so its model must be a name of [models]. "
                        f"{suggest(judge.model, self.models)}"
                    )
        return self

    @model_validator(mode="after")
    def _teachers_can_teach(self) -> Self:
        check_teachers(self.algorithm, self.rollout, self.source, self.models)
        return self

    @model_validator(mode="after")
    def _weight_sync_is_possible(self) -> Self:
        engine = self.engine
        if engine.weights == "memory" and (engine.is_server or self.cluster.address):
            raise ValueError(
                'engine.weights = "memory" reaches only embedded engines on this machine. Leave the key out.'
            )
        if engine.weights == "broadcast" and engine.is_server and self.lora:
            raise ValueError('a server takes LoRA adapters only from disk. Set engine.weights = "disk".')
        if engine.keep_cache_syncs and engine.is_server:
            raise ValueError("engine.keep_cache_syncs is only for embedded engines. Leave it out.")
        urls = Counter(url.rstrip("/") for url in engine.urls + self.evaluator.urls)
        for url, count in urls.items():
            if count > 1:
                raise ValueError(
                    f"{url} is named twice in engine.urls and evaluator.urls, but a server holds one version "
                    "at a time. Give each worker its own."
                )
        return self

    @model_validator(mode="after")
    def _sglang_lists_the_support(self) -> Self:
        """It would start, and then refuse every request."""
        if self.engine.kind == "sglang" and (self.rollout.top_k or 0) > SGLANG_MAX_SUPPORT:
            raise ValueError(
                f"rollout.top_k is {self.rollout.top_k}, but SGLang lists at most {SGLANG_MAX_SUPPORT} "
                "tokens that it sampled from. Lower it, or use another kind of engine."
            )
        return self

    @model_validator(mode="after")
    def _sampler_records_candidates(self) -> Self:
        algorithm = self.algorithm
        if algorithm.candidates and not self.candidates:
            raise ValueError(
                "algorithm.candidates would have no effect: under rollout.top_k or top_p, the candidates are "
                "all the tokens that may be sampled. Leave it out."
            )
        if self.engine.is_server and algorithm.objective_spec.needs_candidates:
            raise ValueError(
                f'objective "{algorithm.objective}" needs the probabilities of tokens that were not sampled, '
                "which only the embedded engine records. Use that, or another objective."
            )
        if self.engine.is_server and self.candidates:
            raise ValueError(
                f'algorithm.distill_loss "{algorithm.distill_loss}" needs the likeliest tokens, which a '
                "server lists only if it samples from those alone. Set rollout.top_k, for example to 16."
            )
        return self

    @model_validator(mode="after")
    def _tower_can_be_trained(self) -> Self:
        if self.vision.train_tower and self.lora:
            raise ValueError("vision.train_tower can't be combined with [lora]. Leave one of them out.")
        return self

    @property
    def played(self) -> list[PlaySettings]:
        """Every source and evaluation, and their sub-agents."""
        roots = (*self.source, *self.eval)
        return [*roots, *(agent for root in roots for agent in root.agents.values())]

    @property
    def teachers(self) -> dict[str, str]:
        """For each source that has a teacher, that teacher's name."""
        return teacher_names(self.algorithm, self.source)

    @property
    def candidates(self) -> int:
        """How many of the likeliest tokens an engine must list for each token that it draws from all."""
        return 0 if self.rollout.support_limit else self.algorithm.candidates_needed

    @property
    def has_frozen_agents(self) -> bool:
        """Whether the weights that the run starts from play a sub-agent."""
        return any(isinstance(agent, SubAgentSettings) and agent.played_by == START for agent in self.played)

    @property
    def colocates(self) -> bool:
        """Whether the trainer's device generates while it waits. With no engine, it has to."""
        return self.schedule.mode != "async" or self.engine.workers == 0

    @property
    def needs_starting_model(self) -> bool:
        """Whether a resume needs the starting model too: to adapt it, or as a reference, teacher or agent."""
        is_reference = self.algorithm.kl_weight > 0 and self.algorithm.reference is None
        is_teacher = START in self.teachers.values()
        return self.lora is not None or is_reference or is_teacher or self.has_frozen_agents

    @property
    def main_reward(self) -> str:
        return f"eval/{self.eval[0].name}/reward" if self.eval else "train/reward"

    @property
    def best_metric(self) -> str:
        return self.checkpoint.best or self.main_reward

    @property
    def groups_per_batch(self) -> int:
        return self.trainer.batch_size // self.rollout.group_size
