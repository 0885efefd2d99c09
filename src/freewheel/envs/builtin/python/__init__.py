"""Maths with a stateful Python tool, in a sandbox.

Start with `env.py`. `problems.py` generates the built-in tasks.
"""
