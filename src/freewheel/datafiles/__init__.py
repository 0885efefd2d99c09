"""Reads users' files: text, and rows in any of the usual formats."""
