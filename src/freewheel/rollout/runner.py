"""Plays one episode: the model and the environment take turns until one of them, or a limit, ends it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

from jinja2 import TemplateError

from freewheel.assistants.sampled import SampledAssistant
from freewheel.assistants.stop_texts import sample_to_stop_text
from freewheel.chat.oversize import as_stored
from freewheel.chat.renderer import Renderer
from freewheel.chat.transcript import Transcript
from freewheel.config.sections.rollout import PlaySettings, SamplingSettings
from freewheel.engines.protocol import Completion, Conversation, Request
from freewheel.envs.runtime.faults import EnvFault
from freewheel.envs.runtime.session import Session
from freewheel.errors import suggest
from freewheel.image import Image
from freewheel.records import POLICY, START, Ending, Episode, Exceeded
from freewheel.rollout.assistant import play_by_second_model
from freewheel.rollout.context import EpisodeContext
from freewheel.rollout.continuation.log import TurnLog
from freewheel.rollout.continuation.recorder import TurnRecorder
from freewheel.rollout.external_agents.conversations import AgentConversations
from freewheel.rollout.external_agents.requests import serve_agent
from freewheel.rollout.recorded import Sampler
from freewheel.rollout.spawning import PromptTooLong, Spawner
from freewheel.rollout.task_source import TaskSource
from freewheel.rollout.turns import add_intermediate_rewards

GOLDEN_RATIO = (5**0.5 - 1) / 2
NO_PEERS: Mapping[str, "RolloutRunner"] = MappingProxyType({})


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
        *,
        records_support_logprobs: bool = False,
        candidates: int = 0,
    ) -> None:
        """`peers` has, by name, the runners of the sources that its episodes may propose tasks to."""
        self.task_source = task_source
        self.token_limit = min(task_source.settings.max_episode_tokens, context)
        self.on_spawn: Callable[[Episode], None] = lambda sub_episode: None
        """Called as each sub-episode of its episodes starts, at any depth."""
        self._settings = task_source.settings
        self._peers = peers
        self._renderer = renderer
        self._sampling = sampling
        self._audit_share = audit_share
        self._records_routes = records_routes
        self._records_support_logprobs = records_support_logprobs
        self._candidates = candidates
        self._agents = {
            name: RolloutRunner(
                agent,
                renderer,
                context,
                sampling,
                records_routes=records_routes and agent.settings.trained,
                records_support_logprobs=records_support_logprobs and agent.settings.trained,
                candidates=candidates if agent.settings.trained else 0,
            )
            for name, agent in task_source.agents.items()
        }

    @property
    def longest_context(self) -> int:
        """The most tokens in one of its episodes, or in a sub-episode."""
        return max(runner.token_limit for runner in (self, *self._agents.values()))

    @property
    def listed_tools(self) -> list[dict[str, Any]] | None:
        """What its episodes have as their `tools`."""
        return self.task_source.schemas if self._settings.tool_schemas and not self._settings.agent else None

    async def play(
        self,
        episode: Episode,
        router: Sampler,
        on_restart: Callable[[], None] = lambda: None,
        *,
        spawner: Spawner | None = None,
        log: TurnLog | None = None,
    ) -> None:
        """Fill in `episode`. If the environment goes wrong it gets an `error`, and never a reward.

        The episode goes on from the turns that `log` has, and adds its own to it.
        """
        if log is None and self._settings.tool_workers and self.task_source.continues_episodes:
            log = TurnLog()  # in memory, against a lost worker
        started = time.monotonic() - (log.turn(-1).seconds if log and log.turns else 0.0)
        spawner = spawner or self.spawner(episode, router)
        try:
            # A sub-episode's time is part of its root's.
            with nullcontext() if episode.agent else router.episode(episode.group):
                await self.task_source.play(
                    episode,
                    lambda session: self._play(episode, session, router, spawner, log),
                    on_restart,
                    log,
                )
        except TemplateError as error:
            episode.error = f"the chat template refused the environment's messages: {error}"
        except EnvFault as fault:
            episode.error = str(fault)
            # Before its first turn the policy has done nothing.
            episode.exceeded = fault.exceeded if episode.turns else None
        finally:
            episode.seconds = time.monotonic() - started
            episode.tools = self.listed_tools

    def can_continue(self, log: TurnLog) -> bool:
        """Whether a log from before a resume still fits the source's code and settings."""
        source = self.task_source
        is_whole = source.continues_episodes and log.can_continue(source.host.rebuilding)
        return is_whole and log.turn(-1).conditions == self._conditions

    @property
    def _conditions(self) -> str:
        """What a log's turns depend on, beside their prompts, which are compared one by one."""
        supports = f"{self._sampling.top_p} {self._sampling.top_k} {self._records_support_logprobs}"
        return f"{self.task_source.reward_version} {supports} {self._candidates}"

    def spawner(self, root: Episode, router: Sampler) -> Spawner:
        async def play(agent: TaskSource[PlaySettings], episode: Episode, spawner: Spawner) -> None:
            runner = self._agents.get(episode.agent) or self._peers[episode.agent]
            if episode.model == POLICY:
                await runner.play(episode, router, spawner=spawner)
            elif episode.model == START:
                assert agent.models.start is not None
                await runner.play(episode, agent.models.start, spawner=spawner)
            else:
                await play_by_second_model(agent, episode, spawner)

        peers = {name: runner.task_source for name, runner in self._peers.items()}
        return Spawner(self.task_source, root, play, peers, self.on_spawn)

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
            wants_support_logprobs=self._records_support_logprobs,
            candidates=self._candidates,
        )

    async def _play(
        self, episode: Episode, session: Session, router: Sampler, spawner: Spawner, log: TurnLog | None
    ) -> float:
        spawner.attach(session, episode)
        self.task_source.models.offer_policy(
            session, self._as_assistant(episode, router), self._settings.max_turn_tokens
        )
        if self._settings.agent:
            await self._play_agent(episode, session, router)
        else:
            recorder = self.task_source.recorder(log, session, episode, self._conditions)
            with recorder.recording() if recorder else nullcontext():
                await self._play_env(episode, session, router, recorder)
        reward = await spawner.score(session, episode, self._settings.reward.weights)
        self._check_offers(episode)
        # Multiples of the golden ratio pick evenly from every run of ids, and so from every group.
        if not episode.agent and episode.id * GOLDEN_RATIO % 1 < self._audit_share:
            await session.audit()
        return reward

    def _as_assistant(self, episode: Episode, router: Sampler) -> SampledAssistant:
        """The policy, for turns that are not trained on."""

        async def generate(prompt: Sequence[int], budget: int, images: Sequence[Image]) -> Completion:
            request = self.request(prompt, budget, priority=episode.group, images=images)
            return await router.generate(episode.group, request)

        return SampledAssistant(self._renderer, self.token_limit, self._settings.max_turn_tokens, generate)

    async def _play_env(
        self, episode: Episode, session: Session, router: Sampler, recorder: TurnRecorder | None
    ) -> None:
        prompt = await session.reset(episode)
        transcript = Transcript(
            self._renderer,
            session.schemas,
            self.token_limit,
            episode.messages,
            episode.traces,
            shows_schemas=self._settings.tool_schemas,
        )
        context = EpisodeContext(session, episode, self._settings, self.token_limit)
        if not await context.observe(prompt, transcript):
            raise PromptTooLong(f"its prompt does not fit in {self.token_limit} tokens")
        with closing(Conversation()) as conversation:
            while episode.ending is None:
                episode.ending = await self._play_turn(
                    episode, session, transcript, context, router, conversation, recorder
                )
                add_intermediate_rewards(episode, session.take_intermediate_rewards())

    async def _play_turn(
        self,
        episode: Episode,
        session: Session,
        transcript: Transcript,
        context: EpisodeContext,
        router: Sampler,
        conversation: Conversation,
        recorder: TurnRecorder | None,
    ) -> Ending | None:
        completion = recorder.logged_completion() if recorder else None
        if completion is None:
            completion = await self._sample_turn(episode, transcript, context, router, conversation)
            if recorder:
                recorder.add_completion(completion)
        first_call = transcript.call_count
        reply = transcript.add_sampled(
            completion.tokens,
            completion.logprobs,
            completion.versions,
            completion.supports,
            completion.routes,
            completion.support_logprobs,
            may_call=not context.summary_request,
        )
        context.count_turn(reply)
        if completion.finish == "length":
            return "max_tokens"
        response = await context.step_env(reply, first_call)
        if response.ending or episode.turns >= self._settings.max_turns:
            episode.messages += as_stored(response.messages, self.token_limit)
            return response.ending or "max_turns"
        if recorder:
            await recorder.end_turn()
        transcript.offer(session.schemas)
        return None if await context.observe(response.messages, transcript) else "max_tokens"

    async def _sample_turn(
        self,
        episode: Episode,
        transcript: Transcript,
        context: EpisodeContext,
        router: Sampler,
        conversation: Conversation,
    ) -> Completion:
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
        generate = partial(router.generate, episode.group)
        return await sample_to_stop_text(generate, request, self._renderer, context.stop_texts)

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

    def _check_offers(self, episode: Episode) -> None:
        """Outside a training run there are no peers, and nothing takes what is offered."""
        for proposed in episode.proposed_tasks if self._peers else ():
            if proposed.source not in self._peers:
                advice = suggest(proposed.source, self._peers)
                raise EnvFault(f"it has a task for '{proposed.source}', which is no source here. {advice}")
