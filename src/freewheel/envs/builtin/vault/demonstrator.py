"""A scripted player with two bad habits, so that a model which imitates it has something left to learn.

Random slips would vanish under greedy decoding. A habit survives it, because it is the *usual* choice in
a situation that the model can recognise:

- where the only branch leads north, the player tends to pass the switch;
- where the only branch leads south, it tends to ignore the terminal.

Either one loses the episode. There are two so that a policy which merely drifts is unlikely to lose both.
"""

import json
import random
from collections.abc import Generator
from typing import Any, TypeAlias

from freewheel.envs.builtin.vault.world import DOOR_OPENS, SIDES

Script: TypeAlias = Generator[dict[str, Any], str, None]
UNKNOWN = "unknown"


def play(seed: int, habits: float) -> Script:
    """Walk east, acting only on what the tools return. `habits` is the chance of giving in to one."""
    rng = random.Random(f"habits {seed}")
    key = code = vault = UNKNOWN
    while vault == UNKNOWN:
        room = yield _call("move", direction="east")
        view = json.loads(room)
        objects = {name.partition("_")[0]: name for name in view["objects"]}
        branches = [side for side in SIDES if side in view["exits"]]
        if "switch" in objects and not (branches == ["north"] and rng.random() < habits):
            yield _call("use", item=objects["switch"])
        if "key" in objects:
            key = objects["key"]
            yield _call("pickup", item=key)
        if view["terminal"]:
            door = yield _call("use", item=key)
            if door != DOOR_OPENS:
                # Going back for the switch would make the habit harmless.
                break
            # Last, so that the code is close to the call that copies it.
            if not (branches == ["south"] and rng.random() < habits):
                terminal = yield _call("query")
                code = json.loads(terminal)["code"]
        vault = objects.get("vault", UNKNOWN)
    yield _call("submit", vault_id=vault, code=code)


def _call(name: str, **arguments: str) -> dict[str, Any]:
    return {"name": name, "arguments": arguments}
