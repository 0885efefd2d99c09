"""The vault: a deterministic, exactly verifiable tool-calling task."""

from freewheel.envs.builtin.vault.env import Vault

__all__ = ["Vault"]
