"""Environments whose tools differ by task."""

import freewheel as fw

MARKUP = "</script><img src=x onerror=alert()>"


def schema_of(name):
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
    return {"name": name, "description": f"Opens a door.{MARKUP}", "parameters": parameters}


class Doors(fw.Env):
    """Each task has a tool of its own. Calling it adds `enter`."""

    @classmethod
    def tasks(cls, split, options):
        count = 2000 if split == "train" else 6
        return [{"door": f"open_{split}_{n}", "wing": ["east", "a/b"][n % 2]} for n in range(count)]

    def reset(self, task):
        self.add_tool(self.unlock, schema_of(task["door"]))
        self.add_tool(self.unlock, schema_of(f"{task['door']}_back"))
        return "Go in."

    def unlock(self, key):
        self.add_tool(self.enter)
        return "open"

    async def enter(self, steps: int = 1) -> str:
        """Walk in."""
        self.info["inside"] = True
        return f"{steps!r} steps"

    def demonstrate(self, task):
        yield {"name": task["door"], "arguments": {"key": "brass"}}
        yield {"name": "enter", "arguments": {"steps": 2}}
        yield "I am in."

    def reward(self, episode):
        return float("inside" in self.info)


class BrokenDoors(Doors):
    """The tool that `reset` adds crashes."""

    def unlock(self, key):
        raise KeyError(key)


class BrokenInside(Doors):
    """The tool that another tool adds crashes."""

    async def enter(self, steps: int = 1) -> str:
        raise KeyError(steps)


class CountsDoors(Doors):
    """Its reward reads the tools that the episode added."""

    def reward(self, episode):
        return {"tools": len(episode.added_tools), "east": episode.task["wing"] == "east"}
