"""Helpers that tests share, and the environments and servers that they run."""
