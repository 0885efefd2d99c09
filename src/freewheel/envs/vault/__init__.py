"""The vault: a deterministic, exactly verifiable tool-calling task."""

from freewheel.envs.vault.env import Vault

__all__ = ["Vault"]
