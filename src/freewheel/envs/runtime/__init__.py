"""Calls users' environments."""
