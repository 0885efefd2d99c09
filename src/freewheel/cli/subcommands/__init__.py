"""A function for each command, whose parameters are its flags and whose docstring is its help.

Each imports what it needs when it is called, so that `--help` is quick.
"""
