"""Environments: the class that users write, the runtime that calls it, and the built-in ones."""
