"""The environment's side of a conversation, the same for a model and for a script."""

from collections.abc import Mapping
from dataclasses import dataclass

from freewheel.chat.reply import Reply, call_id
from freewheel.envs.runtime.instance import Parts
from freewheel.envs.runtime.session import Session
from freewheel.records import Ending, Episode, Message, total_reward


@dataclass
class EnvResponse:
    messages: list[Message]
    ending: Ending | None


async def react(session: Session, reply: Reply, episode: Episode) -> EnvResponse:
    """Run a turn's calls in order and add them to the episode's, or ask `respond` if it has none."""
    reaction = await _answer(session, reply, episode)
    session.offer_new_tools()
    if session.finishes_after_turn:
        reaction.ending = reaction.ending or "finished"
    return reaction


async def _answer(session: Session, reply: Reply, episode: Episode) -> EnvResponse:
    if not reply.calls or session.only_responds:  # or a call would be a way to skip a move
        messages = await session.respond(reply.text)
        return EnvResponse(messages, "finished" if session.finished else None if messages else "answered")
    results: list[Message] = []
    for call in reply.calls:
        results.append({"role": "tool", "tool_call_id": call_id(len(episode.tool_calls))})
        episode.tool_calls.append(call)
        if call.valid:
            await session.call(call)
        results[-1]["content"] = call.result
        if session.finished:
            return EnvResponse(results, "finished")
    gave_up = session.ends_without_valid_call and not any(call.valid for call in reply.calls)
    return EnvResponse(results, "answered" if gave_up else None)


def credit(episode: Episode, parts: Parts) -> None:
    """Note parts of the reward as earned by the latest turn."""
    episode.credits += [(episode.turns - 1, name, value) for name, value in parts]


async def score(session: Session, episode: Episode, weights: Mapping[str, float]) -> float:
    """Ask for the final reward, weigh it and the turns' credits, and return the total."""
    weigh(episode, [], weights)  # `reward` may read what the turns have earned
    weigh(episode, await session.reward(), weights)
    return total_reward(episode.turn_rewards)


def weigh(episode: Episode, final: Parts, weights: Mapping[str, float]) -> None:
    episode.reward_parts, episode.turn_rewards = {}, [0.0] * episode.turns
    for turn, name, value in [*episode.credits, *((-1, name, value) for name, value in final)]:
        episode.reward_parts[name] = episode.reward_parts.get(name, 0.0) + value
        episode.turn_rewards[turn] += value * weights.get(name, 1.0)
