"""Keeps text from models, tasks and tools from sending control codes to a terminal, or showing a secret."""

import json
import re

from freewheel.redaction import KNOWN

# Control characters other than tab and newline, overrides of text direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], KNOWN.hide(text))


def printable_json(report: object) -> str:
    """The report as JSON, with secrets hidden, since a report may quote error messages."""
    return KNOWN.hide_in_json(json.dumps(report, indent=2))
