"""A first environment: the model answers a customer by looking a price up."""

import json
import re
from collections.abc import Generator

import freewheel as fw

SYSTEM = "You work in a shop. Look prices up with the price tool, then answer with the number alone."


def worked_example(question: str, item: str, price: str) -> list[object]:
    call = {"name": "price", "arguments": json.dumps({"item": item})}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": price},
        {"role": "assistant", "content": price},
    ]


# Small models follow examples far better than they follow a schema.
PROMPT = [
    {"role": "system", "content": SYSTEM},
    *worked_example("How much is the tin whistle?", "tin whistle", "14"),
    *worked_example("What does the wool scarf cost?", "wool scarf", "230"),
]


class Shop(fw.Env):
    """Freewheel makes one instance for each episode. Any method may be `async`."""

    def reset(self, task: fw.Task) -> list[object]:
        self.prices = {task["item"]: task["price"]}
        return [*PROMPT, {"role": "user", "content": task["question"]}]

    @fw.tool
    def price(self, item: str) -> int:
        """Look up an item's price.

        Args:
            item: The item's name, as the customer said it.
        """
        if item not in self.prices:
            raise fw.ToolError(f"we don't sell '{item}'")
        return int(self.prices[item])

    def reward(self, episode: fw.Episode) -> dict[str, float]:
        """The recipe weighs these parts, and each is logged."""
        looked_up = any(not call.error for call in episode.tool_calls)
        numbers = re.findall(r"\d+", episode.final_text)
        return {"correct": numbers == [str(episode.task["price"])], "looked_up": looked_up}

    def demonstrate(self, task: fw.Task) -> Generator[object, str, None]:
        price = yield {"name": "price", "arguments": {"item": task["item"]}}
        yield price
