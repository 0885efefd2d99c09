"""The model that a run starts from: as published, or built and warm-started once and then cached."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from freewheel.cache import cache_root
from freewheel.chat.renderer import Renderer
from freewheel.config.recipe import Recipe
from freewheel.config.sections.model import TINY, TINY_MOE
from freewheel.config.sections.rollout import PlaySettings, SamplingSettings, SourceSettings
from freewheel.envs.loading import overrides
from freewheel.envs.source_files import hashes
from freewheel.errors import InputError
from freewheel.extras import check_extra
from freewheel.model.folder import (
    BASE_FOLDER,
    POLICY_FILES,
    context_length,
    copy_files,
    find_model,
    fingerprint,
    read_config,
)
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.monitoring.progress import Progress
from freewheel.rollout.context import counts_tokens
from freewheel.rollout.demonstrations import Conversation, demonstrate_all, read_conversations
from freewheel.rollout.runner import NO_PEERS, RolloutRunner
from freewheel.rollout.task_source import TaskSource
from freewheel.startup.model_images import image_processor
from freewheel.startup.warm_start import WarmStartBatches, run_warm_start
from freewheel.startup.warm_start_validation import VALIDATION_KEYS, hold_out
from freewheel.store.checkpoints import STATE_FILE
from freewheel.store.files import atomic_folder
from freewheel.store.folder import RunFolder
from freewheel.workers.api import ModelToolsApi
from freewheel.workers.manager import WorkerManager

CACHE_FORMAT = 1
TOKENIZER_CONVERSATIONS = 1000
DEMONSTRATION_KEYS = {"options", "max_turns", "max_episode_tokens", "keep_tool_results", "tool_max_output"}
"""The settings of a source that can change its demonstrations."""


@dataclass(frozen=True)
class ModelInfo:
    """What the controller knows of a model, whose weights only workers load."""

    folder: Path
    renderer: Renderer
    context: int
    """The most tokens that it can attend to."""

    @classmethod
    def read(cls, folder: Path, recipe: Recipe) -> "ModelInfo":
        renderer = Renderer.from_folder(
            folder,
            recipe.model.template_options,
            recipe.model.name,
            recipe.model.tool_format,
            is_plain=recipe.model.chat_template == "plain",
            images=image_processor(folder, recipe),
        )
        return cls(folder, renderer, context_length(read_config(folder)))

    def runner(
        self,
        task_source: TaskSource[PlaySettings],
        sampling: SamplingSettings,
        audit_share: float = 0.0,
        routes: bool = False,
        peers: Mapping[str, RolloutRunner] = NO_PEERS,
        *,
        support_logprobs: bool = False,
        candidates: int = 0,
    ) -> RolloutRunner:
        has_tools = any(played.host.tools for played in task_source.roles.values())
        if has_tools and self.renderer.template.has_unknown_format:
            raise self.renderer.template.unknown_format_error()
        return RolloutRunner(
            task_source,
            self.renderer,
            self.context,
            sampling,
            audit_share,
            routes,
            peers,
            records_support_logprobs=support_logprobs,
            candidates=candidates,
        )

    def training_runners(
        self, recipe: Recipe, sources: Sequence[TaskSource[PlaySettings]]
    ) -> dict[str, RolloutRunner]:
        """Each can propose tasks to all of them, so they share the dict that is being filled."""
        runners: dict[str, RolloutRunner] = {}
        for source in sources:
            runners[source.settings.name] = self.runner(
                source,
                recipe.rollout,
                recipe.health.audit_share,
                recipe.trainer.routing_replay,
                peers=runners,
                support_logprobs=recipe.algorithm.objective_spec.needs_candidates,
                candidates=recipe.candidates,
            )
        return runners


def keep_start(model: ModelInfo, run: RunFolder) -> None:
    """Give a run its own copy of a starting model that only the cache holds, since that may be deleted."""
    if model.folder.is_relative_to(cache_root()) and not kept_start(run):
        with atomic_folder(run.path / BASE_FOLDER) as partial:
            copy_files(POLICY_FILES, model.folder, partial)


def kept_start(run: RunFolder) -> Path | None:
    """The copy that `keep_start` made, if it made one."""
    base = run.path / BASE_FOLDER
    return base if base.is_dir() else None


def gets_warm_start(recipe: Recipe) -> bool:
    if recipe.warm_start is None:
        return False
    name = recipe.model.name
    is_trained = name not in (TINY, TINY_MOE) and _is_from_a_run(find_model(name, recipe.model.revision))
    return recipe.warm_start.on_checkpoints or not is_trained


def _is_from_a_run(folder: Path) -> bool:
    """Whether it is a checkpoint, an export, a run's copy of its start, or a cached warm start."""
    card = folder / "README.md"
    return (
        (folder / STATE_FILE).is_file()
        or (card.is_file() and b"Freewheel trained it" in card.read_bytes())
        or RunFolder(folder.parent).is_run
        or folder.is_relative_to(cache_root() / "models")
    )


def _command_contents(agent: str | list[str]) -> list[str]:
    """An agent's program writes the prompts of its demonstrations, so its arguments' files count too."""
    words = agent if isinstance(agent, list) else []
    files = {word: Path(word).read_bytes() for word in words[1:] if os.path.isfile(word)}
    return [*words, *hashes(files)]


class StartingModel:
    """Making one checks everything that it needs, with no worker. `prepare` then does the work."""

    def __init__(self, recipe: Recipe, sources: Sequence[TaskSource[SourceSettings]]) -> None:
        self._recipe = recipe
        name = recipe.model.name
        settings = recipe.warm_start
        self._seed = recipe.run.seed if settings is None or settings.seed is None else settings.seed
        if recipe.lora:
            check_extra("peft", "lora", "[lora]")
        is_built = name in (TINY, TINY_MOE)
        self._published = (
            None if is_built else ModelInfo.read(find_model(name, recipe.model.revision), recipe)
        )
        if not gets_warm_start(recipe):
            settings = None
        self._settings = settings
        self._conversations = read_conversations(Path(settings.data)) if settings and settings.data else []
        self._validation: list[Conversation] = []
        if settings and settings.validation_data:
            rows = read_conversations(Path(settings.validation_data))
            self._validation = rows[: settings.validation_episodes]
        self._demonstrators = [
            source for source in sources if settings and source.settings.name in settings.sources
        ]
        for source in self._demonstrators:
            env = source.host.env
            if not overrides(env, "demonstrate"):
                where = "" if source.settings.env else ' to a class beside the agent (env = "file.py:Class")'
                raise InputError(
                    f"warm_start.source: {env.__name__} has no demonstrations. "
                    f"Add `def demonstrate(self, task)`{where}, or use warm_start.data."
                )

    async def prepare(self, manager: WorkerManager, progress: Progress) -> ModelInfo:
        if self._published and not self._settings:
            if self._recipe.warm_start:
                progress.say(
                    f"{self._recipe.model.name} comes from a run, so it gets no warm start. "
                    "To give it one, set warm_start.on_checkpoints = true."
                )
            return self._published
        folder = cache_root() / "models" / self._cache_key()
        if not folder.is_dir():
            with atomic_folder(folder) as partial:
                await self._build(partial, manager, progress)
        elif self._settings:
            progress.say(f"Using the cached warm start in {folder}")
        return ModelInfo.read(folder, self._recipe)

    async def _build(self, destination: Path, manager: WorkerManager, progress: Progress) -> None:
        if self._settings is None:
            await self._build_tiny(destination, [], manager)
            return
        count = self._settings.episodes
        with tempfile.TemporaryDirectory(dir=destination) as scratch:
            try:
                origin = self._published
                # A tiny model's tokenizer is learned from demonstrations, which may depend on its counts.
                is_first_draft = origin is None and any(
                    counts_tokens(source.host.env, source.settings) for source in self._demonstrators
                )
                first_count = (
                    min(count or TOKENIZER_CONVERSATIONS, TOKENIZER_CONVERSATIONS)
                    if is_first_draft
                    else count
                )
                conversations, held_out = await self._gather(first_count, origin)
                origin = origin or await self._build_tiny(Path(scratch), conversations, manager)
                if is_first_draft:
                    conversations, held_out = await self._gather(count, origin)
                limits = [source.settings.max_episode_tokens for source in self._demonstrating_roles]
                limit = min(origin.context, max(limits, default=self._recipe.rollout.max_episode_tokens))
                batches = WarmStartBatches(
                    self._settings,
                    conversations,
                    origin.renderer,
                    limit,
                    self._seed,
                    held_out or self._validation,
                )
                await run_warm_start(manager, self._recipe, batches, origin.folder, destination, progress)
            except TemplateError as error:
                raise InputError(f"warm_start: the chat template refused a conversation: {error}") from None

    async def _gather(
        self, count: int | None, model: ModelInfo | None
    ) -> tuple[Sequence[Conversation], Sequence[Conversation]]:
        """The conversations to train on, and those that are held out."""
        assert self._settings is not None
        conversations = self._conversations[:count]
        for source in self._demonstrators:
            if model:
                conversations += await demonstrate_all(source, count, model.renderer, model.context)
            else:
                conversations += await demonstrate_all(source, count)
        return hold_out(conversations, self._settings, self._seed)

    async def _build_tiny(
        self, folder: Path, conversations: Sequence[Conversation], manager: WorkerManager
    ) -> ModelInfo:
        shape = self._recipe.model.tiny
        save_tiny_tokenizer(folder)
        if conversations:
            template = Renderer.from_folder(folder, {}, TINY).template
            sample = conversations[:: max(1, len(conversations) // TOKENIZER_CONVERSATIONS)]
            texts = (
                template.render(conversation.messages, conversation.all_schemas, prompt=False)
                + conversation.context_text
                for conversation in sample
            )
            save_tiny_tokenizer(folder, texts, shape.vocabulary)
        await manager.call_model_tools(
            ModelToolsApi.build_tiny, folder, shape, self._seed, self._recipe.model.name == TINY_MOE
        )
        return ModelInfo.read(folder, self._recipe)

    @property
    def _demonstrating_roles(self) -> list[TaskSource[PlaySettings]]:
        return [played for source in self._demonstrators for played in source.roles.values()]

    def _cache_key(self) -> str:
        """A hash of all that decides the result, so that an edited file or setting never hits a stale one."""
        recipe = self._recipe
        model = recipe.model.model_dump(exclude={"revision", "chat_template"})
        parts: list[Any] = [CACHE_FORMAT, self._seed, model]
        if self._published:
            parts.append(fingerprint(self._published.folder))
            # What "auto" stands for changes when a release learns another format.
            template = self._published.renderer.template
            parts += [recipe.model.chat_template, template.tool_format, template.uses_built_in_format]
            if self._published.renderer.takes_images:
                parts.append(recipe.vision.model_dump(exclude={"cache_gb"}))
        if self._settings:
            parts += [self._settings.model_dump(exclude={"data", "seed", "on_checkpoints", *VALIDATION_KEYS})]
            parts.append(recipe.trainer.dtype)
            parts += [
                recipe.rollout.max_episode_tokens,
                [vars(conversation) for conversation in self._conversations],
            ]
            if self._settings.validation_share or self._validation:
                parts += [self._settings.validation_share, self._settings.validation_episodes]
                parts.append([vars(conversation) for conversation in self._validation])
        for source in self._demonstrating_roles:
            parts += [
                source.settings.model_dump(include=DEMONSTRATION_KEYS),
                source.schemas,
                [dict(task) for task in source.tasks],
                source.host.env.__name__,
                hashes(source.host.sources),
            ]
            if source.models.identities:
                parts.append(source.models.identities)
            if source.settings.context:
                parts += [source.settings.context.model_dump(), source.settings.tool_schemas]
            if source.settings.agent:
                parts += [source.settings.tool_schemas, _command_contents(source.settings.agent)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]
