"""The errors that users see. Each carries a message that is complete without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

SHOWN_NAMES = 3


class InputError(Exception):
    """A recipe, file, model or environment class is wrong. The command exits with status 2."""


class RunError(Exception):
    """A run that had started could not go on. The command exits with status 1."""


class Unscored(Exception):
    """Raise it when no score can be given. The episode is left out of training; it does not score 0."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right ones."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def some_names(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(names[:SHOWN_NAMES])
    return f"{shown} and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else shown
