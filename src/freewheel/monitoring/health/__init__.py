"""Judges a run by its rows of metrics alone, so that a resume can work it all out again."""
