"""The calculator as an outside agent plays it, on the official client. A task holds its prompt."""

import json

import openai

from freewheel import ToolError
from freewheel.envs.builtin.calculator import evaluate

CLIENT = openai.AsyncOpenAI(api_key="unset")


async def run(task, endpoint):
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = list(task["prompt"])
    for _ in range(2):
        response = await client.chat.completions.create(model=endpoint.model, messages=messages)
        message = response.choices[0].message
        messages.append(message.to_dict())
        if not message.tool_calls:
            return float(message.content.strip() == task["answer"])
        for call in message.tool_calls:
            try:
                result = evaluate(str(json.loads(call.function.arguments).get("expression")))
            except ToolError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
