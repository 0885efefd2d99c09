"""Finds, checks and starts the teachers that a recipe names."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from freewheel.chat.renderer import Renderer
from freewheel.config.recipe import Recipe
from freewheel.config.sections.rollout import PlaySettings
from freewheel.config.sections.second_models import SecondModelSettings
from freewheel.errors import InputError
from freewheel.model.folder import context_length, find_model, read_config, refuse_adapters
from freewheel.records import POLICY, START
from freewheel.rollout.runner import RolloutRunner
from freewheel.rollout.task_source import TaskSource
from freewheel.runtime.protocol import OpenRuntime
from freewheel.teaching.hinted_traces import HintWriter
from freewheel.teaching.hints import Hints
from freewheel.teaching.live import LiveTeacher
from freewheel.teaching.protocol import Teacher
from freewheel.teaching.vocabulary import StudentVocabulary
from freewheel.teaching.worker import WorkerTeacher
from freewheel.workers.specs import TeacherSpec
from freewheel.workers.trainer_supervisor import TrainerSupervisor


class Teachers:
    """Making it checks what it can before there is a student. Sources with one teacher share its worker."""

    def __init__(self, recipe: Recipe, sources: Sequence[TaskSource[PlaySettings]]) -> None:
        self._recipe = recipe
        self.hints: dict[str, Hints] = {}
        """By source. Empty if the teachers get no hint."""
        self.hint_writer: HintWriter | None = None
        self._keys: dict[str, str] = {}
        """For each teacher, the setting that error messages name."""
        self._folders: dict[str, Path] = {}
        self._started: dict[str, Teacher] = {}
        self._student_context = 0
        for source in sources:
            name = recipe.teachers.get(source.settings.name)
            if name and recipe.algorithm.hint != "none":
                self.hints[source.settings.name] = Hints(recipe.algorithm, source)
            if name and name != POLICY and name not in self._keys:
                own_key = "algorithm" if name == recipe.algorithm.teacher else source.settings.key
                self._keys[name] = f"models.{name}" if name in recipe.models else f"{own_key}.teacher"
        for name, key in self._keys.items():
            settings = self._settings_of(name)
            if name != START and not settings.url:
                self._folders[name] = find_model(settings.name, settings.revision, key)
                refuse_adapters(self._folders[name], key)

    async def start(
        self,
        student: Path,
        renderer: Renderer,
        runners: dict[str, RolloutRunner],
        cleanup: AsyncExitStack,
        open_runtime: OpenRuntime,
        on_lost: Callable[[str, str], None],
    ) -> None:
        """If the starting weights teach, `student` holds them."""
        self._student_context = context_length(read_config(student))
        if self.hints:
            self.hint_writer = HintWriter(self._recipe.algorithm, renderer)
        if not self._keys:
            return
        vocabulary = await asyncio.to_thread(StudentVocabulary, student)
        for name, folder in self._folders.items():
            await asyncio.to_thread(vocabulary.check_folder, self._keys[name], folder)
        for name, key in self._keys.items():
            settings = self._settings_of(name)
            if settings.url:
                from freewheel.teaching.server import ServerTeacher  # its HTTP client is slow to import

                server = ServerTeacher(name, settings)
                cleanup.push_async_callback(server.http.close)
                await server.connect(vocabulary)
                self._check_context(name, server.context, runners)
                self._started[name] = server
                continue
            folder = self._folders.get(name, student)
            context = context_length(read_config(folder))
            self._check_context(name, context, runners)
            worker = WorkerTeacher(name, key, settings, self._recipe, on_lost)
            await cleanup.enter_async_context(worker.running(open_runtime))
            await worker.serve(folder, context)
            self._started[name] = worker

    @property
    def costs(self) -> dict[str, dict[str, float]]:
        """What the local teachers' work costs, by their workers' names."""
        local = [teacher for teacher in self._started.values() if isinstance(teacher, WorkerTeacher)]
        return {teacher.name: teacher.costs for teacher in local if teacher.costs}

    def by_source(self, trainer: TrainerSupervisor) -> dict[str, Teacher]:
        live = LiveTeacher(trainer, TeacherSpec.of(self._recipe), self._student_context)
        by_name: dict[str, Teacher] = {POLICY: live, **self._started}
        return {source: by_name[name] for source, name in self._recipe.teachers.items()}

    def _settings_of(self, name: str) -> SecondModelSettings:
        return self._recipe.models.get(name) or SecondModelSettings(name=name)

    def _check_context(self, name: str, context: int, runners: dict[str, RolloutRunner]) -> None:
        for source, teacher in self._recipe.teachers.items():
            needed = runners[source].longest_context
            if teacher == name and needed > context:
                raise InputError(
                    f"{self._keys[name]}: the teacher can read {context} tokens, and an episode of {source} "
                    f"may have {needed}. Lower max_episode_tokens, or give the teacher a longer context."
                )
