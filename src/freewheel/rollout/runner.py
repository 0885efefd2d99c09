"""Plays one episode: the model and the environment take turns until one of them, or a limit, ends it."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from types import MappingProxyType
from typing import Any

from jinja2 import TemplateError

from freewheel.chat.oversize import as_stored
from freewheel.chat.renderer import Renderer
from freewheel.chat.transcript import Transcript
from freewheel.config.sections.rollout import PlaySettings, SamplingSettings
from freewheel.engines.protocol import Completion, Conversation, Request
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.errors import suggest
from freewheel.image import Image
from freewheel.records import Ending, Episode, Exceeded
from freewheel.rewards.solved import SolvedRule, SolvedUnclear, parts_of
from freewheel.rollout.agent_conversations import AgentConversations
from freewheel.rollout.agent_requests import serve_agent
from freewheel.rollout.recorded import Sampler
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import add_intermediate_rewards, score, step_env

GOLDEN_RATIO = (5**0.5 - 1) / 2
NO_PEERS: Mapping[str, "RolloutRunner"] = MappingProxyType({})


class PromptTooLong(Exception):
    """The task's prompt leaves no room for an answer, so the task is skipped."""


class RolloutRunner:
    """Plays the episodes of one task source, with one model's renderer and sampling settings."""

    def __init__(
        self,
        task_source: TaskSource[PlaySettings],
        renderer: Renderer,
        context: int,
        sampling: SamplingSettings,
        audit_share: float = 0.0,
        records_routes: bool = False,
        peers: Mapping[str, "RolloutRunner"] = NO_PEERS,
    ) -> None:
        """`peers` has, by name, the runners of the sources that its episodes may propose tasks to."""
        self.task_source = task_source
        self.token_limit = min(task_source.settings.max_episode_tokens, context)
        self._settings = task_source.settings
        self._solved_rule = SolvedRule(task_source.settings)
        self._peers = peers
        self._renderer = renderer
        self._sampling = sampling
        self._audit_share = audit_share
        self._records_routes = records_routes

    async def play(
        self,
        episode: Episode,
        router: Sampler,
        on_restart: Callable[[], None] = lambda: None,
        *,
        is_attempt: bool = False,
    ) -> None:
        """Fill in `episode`. If the environment goes wrong it gets an `error`, and never a reward."""
        started = time.monotonic()
        try:
            with router.episode(episode.group):
                await self.task_source.play(
                    episode, lambda session: self._play(episode, session, router, is_attempt), on_restart
                )
        except TemplateError as error:
            episode.error = f"the chat template refused the environment's messages: {error}"
        except EnvFault as fault:
            episode.error = str(fault)
            # Before its first turn the policy has done nothing.
            episode.exceeded = fault.exceeded if episode.turns else None
        finally:
            episode.seconds = time.monotonic() - started
            if self._settings.tool_schemas and not self._settings.agent:
                episode.tools = self.task_source.schemas

    def request(
        self,
        prompt: Sequence[int],
        budget: int,
        routed: int = 0,
        *,
        priority: int = 0,
        conversation: Conversation | None = None,
        images: Sequence[Image] = (),
    ) -> Request:
        """`routed` tokens of the prompt have their routes already."""
        sampling = self._sampling
        return Request(
            prompt,
            budget,
            sampling.temperature,
            self._renderer.stop_tokens,
            priority,
            sampling.support_limit,
            sampling.top_p,
            routed if self._records_routes else None,
            conversation,
            images=images,
        )

    async def _play(self, episode: Episode, session: Session, router: Sampler, is_attempt: bool) -> float:
        if self._settings.agent:
            await self._play_agent(episode, session, router)
        else:
            await self._play_env(episode, session, router)
        if _requests_attempts(episode):
            if is_attempt:
                raise EnvFault("an attempt can't request attempts of its own")
            await self._play_attempts(episode, session, router)
        reward = await score(session, episode, self._settings.reward.weights)
        if _requests_attempts(episode):
            raise EnvFault(
                "request_attempts came too late. Call it in a tool or in `respond`, before `reward`"
            )
        self._check_proposed_sources(episode)
        # Multiples of the golden ratio pick evenly from every run of ids, and so from every group.
        if not is_attempt and episode.id * GOLDEN_RATIO % 1 < self._audit_share:
            await session.audit()
        return reward

    async def _play_env(self, episode: Episode, session: Session, router: Sampler) -> None:
        prompt = await session.reset(episode)
        transcript = Transcript(
            self._renderer,
            session.schemas,
            self.token_limit,
            episode.messages,
            episode.traces,
            self._settings.keep_tool_results,
            shows_schemas=self._settings.tool_schemas,
        )
        if not transcript.observe(prompt):
            raise PromptTooLong(f"its prompt does not fit in {self.token_limit} tokens")
        with closing(Conversation()) as conversation:
            while episode.ending is None:
                episode.ending = await self._play_turn(episode, session, transcript, router, conversation)
                add_intermediate_rewards(episode, session.take_intermediate_rewards())

    async def _play_turn(
        self,
        episode: Episode,
        session: Session,
        transcript: Transcript,
        router: Sampler,
        conversation: Conversation,
    ) -> Ending | None:
        budget = min(self._settings.max_turn_tokens, transcript.room)
        # Older groups go first: they are nearest to going stale, and their earlier turns are still cached.
        request = self.request(
            transcript.context,
            budget,
            transcript.routed_tokens,
            priority=episode.group,
            conversation=conversation,
            images=transcript.images,
        )
        completion = await router.generate(episode.group, request)
        first_call = transcript.call_count
        reply = transcript.add_sampled(
            completion.tokens,
            completion.logprobs,
            completion.versions,
            completion.supports,
            completion.routes,
        )
        episode.turn_rewards.append(0.0)
        episode.final_text = reply.text
        if completion.finish == "length":
            return "max_tokens"
        response = await step_env(session, reply, episode, first_call)
        if response.ending or episode.turns >= self._settings.max_turns:
            episode.messages += as_stored(response.messages, self.token_limit)
            return response.ending or "max_turns"
        transcript.offer(session.schemas)
        return None if transcript.observe(response.messages) else "max_tokens"

    async def _play_agent(self, episode: Episode, session: Session, router: Sampler) -> None:
        was_truncated = False

        async def generate(
            context: Sequence[int], budget: int, routed: int, conversation: Conversation
        ) -> Completion:
            nonlocal was_truncated
            request = self.request(
                context,
                budget,
                routed,
                priority=episode.group,
                conversation=conversation,
                images=conversations.images,
            )
            completion = await router.generate(episode.group, request)
            was_truncated = completion.finish == "length"
            return completion

        conversations = AgentConversations(
            episode, self._renderer, self._settings, self.token_limit, generate
        )
        delivered = None
        await session.reset(episode)
        try:
            delivered = await serve_agent(session, conversations.respond)
        except EnvFault as fault:
            # An agent that raises at one of our limits has ended badly, which is no fault of its code.
            if conversations.limit_error is None:
                if was_truncated and fault.exceeded is None:
                    fault.exceeded = "max_tokens"
                raise
            if not conversations.prompt_never_fit:
                advice = "To give such an episode a reward of your own, catch that error in the agent"
                limit: Exceeded = "max_turns" if conversations.is_out_of_turns else "max_tokens"
                raise EnvFault(f"{fault}. {advice}", limit) from None
        finally:
            conversations.close()
            self.task_source.host.agent_tools |= conversations.tool_names
            conversations.fill_in_episode(delivered)
        if conversations.prompt_never_fit:
            raise PromptTooLong(f"its prompt does not fit in {self.token_limit} tokens")

    async def _play_attempts(self, episode: Episode, session: Session, router: Sampler) -> None:
        """Self-play: have other sources try the tasks that the episode has passed to `request_attempts`."""
        self._check_proposed_sources(episode)
        attempts = []
        for proposed in episode.proposed_tasks:
            for _ in range(proposed.samples):
                attempts.append(Episode(proposed.task, episode.id, proposed.source, episode.group))
        episode.proposed_tasks = [proposed for proposed in episode.proposed_tasks if not proposed.samples]

        async def play(attempt: Episode) -> None:
            try:
                await self._peers[attempt.source].play(attempt, router, is_attempt=True)
            except PromptTooLong as error:
                attempt.error = str(error)

        async with asyncio.TaskGroup() as group:
            for attempt in attempts:
                group.create_task(play(attempt))
        scored = [attempt for attempt in attempts if not attempt.error]
        if not scored:
            raise EnvFault(f"every attempt failed: {attempts[0].error}")
        described = [self._peers[attempt.source].describe_attempt(attempt) for attempt in scored]
        await session.set_attempts(described)

    def describe_attempt(self, attempt: Episode) -> dict[str, Any]:
        is_solved = None
        with suppress(SolvedUnclear):  # the train loop asks the user
            (is_solved,) = self._solved_rule.judge([parts_of(attempt)])
        return {
            "task": dict(attempt.task),
            "reward": attempt.reward,
            "solved": is_solved,
            "final_text": attempt.final_text,
        }

    def _check_proposed_sources(self, episode: Episode) -> None:
        if episode.proposed_tasks and not self._peers:
            raise EnvFault("it has a task for another source, and only a training run plays those")
        for proposed in episode.proposed_tasks:
            if proposed.source not in self._peers:
                advice = suggest(proposed.source, self._peers)
                raise EnvFault(f"it has a task for '{proposed.source}', which is no source here. {advice}")


def _requests_attempts(episode: Episode) -> bool:
    return any(proposed.samples for proposed in episode.proposed_tasks)
