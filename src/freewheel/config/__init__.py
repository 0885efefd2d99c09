"""Typed settings, one module for each group of sections, and how they are read from TOML."""
