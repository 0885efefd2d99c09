"""A first environment: the model answers a customer by looking a price up."""

import re

import freewheel as fw

SYSTEM = "You work in a shop. Look prices up with the price tool, then answer with the number alone."
# Small models follow an example far better than they follow a schema.
EXAMPLE_CALL = {"name": "price", "arguments": '{"item": "tin whistle"}'}
EXAMPLE = [
    {"role": "user", "content": "How much is the tin whistle?"},
    {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": EXAMPLE_CALL}]},
    {"role": "tool", "tool_call_id": "a", "content": "14"},
    {"role": "assistant", "content": "14"},
]


class Shop(fw.Env):
    """Freewheel makes one instance for each episode. Any method may be `async`."""

    def reset(self, task: fw.Task) -> list[object]:
        self.prices = {task["item"]: task["price"]}
        return [
            {"role": "system", "content": SYSTEM},
            *EXAMPLE,
            {"role": "user", "content": task["question"]},
        ]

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
