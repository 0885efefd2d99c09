"""Maths with a stateful Python tool, in a sandbox."""
