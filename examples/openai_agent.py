"""An agent on the official client. It imports nothing of Freewheel's, and runs as a function or a command."""

import asyncio
import json
import os
import sys
from difflib import SequenceMatcher
from types import SimpleNamespace

import openai

PRICES = {"tea": 3.5, "cake": 4.0}
PRICE = {
    "name": "price",
    "description": "Look up an item's price.",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]},
}
CLIENT = openai.AsyncOpenAI(api_key="unset")  # making one is slow, so episodes share it


async def run(task, endpoint) -> float:
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": "user", "content": task["question"]}]
    while True:
        try:
            response = await client.chat.completions.create(
                model=endpoint.model, messages=messages, tools=[{"type": "function", "function": PRICE}]
            )
        except openai.BadRequestError as error:
            if error.code in ("max_turns_exceeded", "context_length_exceeded"):
                return 0.0  # it never answered
            raise
        message = response.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return SequenceMatcher(None, message.content, task["answer"]).ratio()
        for call in message.tool_calls:
            item = str(json.loads(call.function.arguments).get("item"))
            price = PRICES.get(item, "Error: we don't sell that")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(price)})


if __name__ == "__main__":
    given = {name: os.environ[f"OPENAI_{name.upper()}"] for name in ("base_url", "api_key", "model")}
    print(asyncio.run(run(json.load(sys.stdin), SimpleNamespace(**given))))
