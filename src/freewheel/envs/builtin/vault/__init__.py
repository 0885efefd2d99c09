"""The vault: a deterministic, exactly verifiable tool-calling task.

Start with `env.py`. `world.py` has the rules, and `demonstrator.py` the script for a warm start.
"""

from freewheel.envs.builtin.vault.env import Vault

__all__ = ["Vault"]
