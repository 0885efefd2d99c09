"""Watches a run."""
