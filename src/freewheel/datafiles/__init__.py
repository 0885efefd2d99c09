"""Reads users' files: text, and rows from JSON, CSV, Parquet or a Hugging Face data set.

Start at `rows.py`, which picks a reader by the file's name. Every reader yields each row with its number,
so that errors can point at it. `columns.py` looks values up in a row.
"""
