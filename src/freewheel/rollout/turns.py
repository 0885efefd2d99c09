"""The environment's side of a conversation: its turns and its reward, for a model or a script."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from freewheel.chat.reply import Reply, call_id
from freewheel.envs.runtime.protocol import RewardParts
from freewheel.envs.runtime.session import Session
from freewheel.records import Ending, Episode, Message, total_reward


@dataclass
class EnvResponse:
    """What follows an assistant's turn, and the episode's ending if that was its last."""

    messages: list[Message]
    ending: Ending | None


async def step_env(session: Session, reply: Reply, episode: Episode, first_call: int) -> EnvResponse:
    """Run a turn's calls in order and add them to the episode's, or ask `respond` if it has none.

    `first_call` is the number that `Reply.as_message` was given, so that each result has its call's id.
    """
    if reply.calls and not session.only_responds:  # without tools, a call would be a way to skip a move
        response = await _run_calls(session, reply, episode, first_call)
    else:
        response = await _respond(session, reply.text)
    session.offer_new_tools()
    if session.finishes_after_turn:
        response.ending = response.ending or "finished"
    return response


async def _run_calls(session: Session, reply: Reply, episode: Episode, first_call: int) -> EnvResponse:
    results: list[Message] = []
    for number, call in enumerate(reply.calls, start=first_call):
        episode.tool_calls.append(call)
        content = await session.call_tool(call) if call.valid else call.result
        results.append({"role": "tool", "tool_call_id": call_id(number), "content": content})
        if session.finished:
            return EnvResponse(results, "finished")
    if session.ends_without_valid_call and not any(call.valid for call in reply.calls):
        return EnvResponse(results, "answered")
    return EnvResponse(results, None)


async def _respond(session: Session, text: str) -> EnvResponse:
    messages = as_context(await session.respond(text))
    if session.finished:
        return EnvResponse(messages, "finished")
    return EnvResponse(messages, None if messages else "answered")


def as_context(messages: Iterable[Message]) -> list[Message]:
    """Marks assistant messages that the policy did not sample, as in a worked example, as not trained on."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def add_intermediate_rewards(episode: Episode, parts: RewardParts) -> None:
    """Record intermediate rewards as earned by the latest turn."""
    episode.credits += [(episode.turns - 1, name, value) for name, value in parts]


async def score(session: Session, episode: Episode, weights: Mapping[str, float]) -> float:
    """Ask for the final reward, and return its weighted sum with the intermediate rewards."""
    _weigh(episode, [], weights)  # `reward` may read what the turns have earned
    _weigh(episode, await session.reward(), weights)
    return total_reward(episode.turn_rewards)


def _weigh(episode: Episode, final_parts: RewardParts, weights: Mapping[str, float]) -> None:
    episode.reward_parts = {}
    episode.turn_rewards = [0.0] * episode.turns
    final_rewards = [(-1, name, value) for name, value in final_parts]
    for turn, name, value in [*episode.credits, *final_rewards]:
        episode.reward_parts[name] = episode.reward_parts.get(name, 0.0) + value
        episode.turn_rewards[turn] += value * weights.get(name, 1.0)
