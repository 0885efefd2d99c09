"""The prompt and the reward for a source whose tools all come from MCP servers."""

from difflib import SequenceMatcher

import freewheel as fw


class Shop(fw.Env):
    """It has no tool of its own. `mcp.toml` names the server that has them."""

    def reset(self, task: fw.Task) -> str:
        return task["question"]

    def reward(self, episode: fw.Episode) -> float:
        return SequenceMatcher(None, episode.final_text, episode.task["answer"]).ratio()
