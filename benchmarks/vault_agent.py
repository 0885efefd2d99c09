"""The vault as an outside agent plays it, on the official client. `world` is a copy of its rules."""

import json

import openai
from world import InvalidAction, World

TOOLS = {
    "inspect": ("look", ()),
    "move": ("move", ("direction",)),
    "pickup": ("pickup", ("item",)),
    "use": ("use", ("item",)),
    "query": ("query", ()),
    "submit": ("opens_vault", ("vault_id", "code")),
}


def schema(name, keys):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


SCHEMAS = [schema(name, keys) for name, (_, keys) in TOOLS.items()]
CLIENT = openai.AsyncOpenAI(api_key="unset")


async def run(task, endpoint):
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    world = World(task["seed"], task["depth"], task["distractors"], task["recovery_cost"], task["verbosity"])
    messages = [{"role": "user", "content": f"Open the vault.\n{json.dumps(world.look())}"}]
    while True:
        try:
            response = await client.chat.completions.create(
                model=endpoint.model, messages=messages, tools=SCHEMAS
            )
        except openai.BadRequestError as error:
            if error.code in ("max_turns_exceeded", "context_length_exceeded"):
                return 0.0
            raise
        message = response.choices[0].message
        messages.append(message.to_dict())
        if not message.tool_calls:
            return 0.0
        for call in message.tool_calls:
            method, keys = TOOLS.get(call.function.name, ("", ()))
            arguments = json.loads(call.function.arguments)
            if not method or arguments.keys() != set(keys):
                return 0.0
            try:
                result = getattr(world, method)(*(str(arguments[key]) for key in keys))
            except InvalidAction as error:
                result = f"Error: {error}"
            if isinstance(result, bool):
                return float(result)
            content = result if isinstance(result, str) else json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
