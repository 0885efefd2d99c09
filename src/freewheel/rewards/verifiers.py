"""Compares an answer with the right one. Each is given the model's final text, and nothing a tool printed."""

import re
import threading
from collections import Counter
from decimal import Decimal

from freewheel.extras import need

# A number with its sign and decimals, or a word with the marks that tell C++ from C.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+[+#]*")
_INNER_MARKS = re.compile(r"(?<=[^\W\d])[.'\u2019](?=[^\W\d])|(?<=\d),(?=\d{3}(?!\d))")
_BOX = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_DRESSING = re.compile(r"\\text\{[^\d{}]*\}|\^\{?\\circ\}?|\\[%$,! ]|\{,\}|[\s$%]")
_LITERAL = re.compile(r"[-+]?(\d[\d,]*(\.\d*)?|\.\d+|\d+/\d+|\d*\\[dt]?frac(\{-?\d+\}|\d)(\{\d+\}|\d))")
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d{1,30})(\.\d{1,30})?")
MATH_SECONDS = 2
MAX_MATH_CHARACTERS = 1000


def words(text: str) -> list[str]:
    """Without case, punctuation or articles."""
    found = _WORD.findall(_INNER_MARKS.sub("", text.casefold()))
    return [word for word in found if word not in ("a", "an", "the")]


def exact_match(answer: str, truth: str) -> float:
    return float(
        bool(answer.strip()) and (words(answer) or answer.split()) == (words(truth) or truth.split())
    )


def f1(answer: str, truth: str) -> float:
    given, wanted = Counter(words(answer)), Counter(words(truth))
    if not wanted:
        return exact_match(answer, truth)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def holds(passage: str, truth: str) -> bool:
    return f" {' '.join(words(truth))} " in f" {' '.join(words(passage))} "


def same_value(answer: str, truth: str) -> float:
    """A number must round to the truth's decimals, or equal a whole one. Text must match."""
    answer, truth = answer.strip().removesuffix("."), truth.strip()
    if not _NUMBER.fullmatch(truth):
        return exact_match(answer, truth)
    if not _NUMBER.fullmatch(answer):
        return 0.0
    given, wanted = (Decimal(text.replace(",", "")) for text in (answer, truth))
    decimals = len(truth.partition(".")[2])
    return float(abs(given - wanted) <= (Decimal(5).scaleb(-decimals - 1) if decimals else 0))


def same_maths(answer: str, truth: str) -> float:
    """The answer is the one `\\boxed{}`, or else the whole text. A choice of several would pay guessing."""
    verifier = need("math_verify", "python", "Grading maths")
    boxes = {box.strip() for box in _BOX.findall(answer)} or {answer.strip().removesuffix(".").strip("$")}
    candidate, truth = (re.sub(r"^[a-zA-Z]\s*=", "", each.strip(" $")) for each in (boxes.pop(), truth))
    if boxes or not candidate or len(candidate) > MAX_MATH_CHARACTERS:
        return 0.0
    # The verifier works expressions out, so the question itself would pass for the number that it asks for.
    if _LITERAL.fullmatch(_DRESSING.sub("", truth)) and not _LITERAL.fullmatch(_DRESSING.sub("", candidate)):
        return 0.0
    # Its time limits use signals, which only the main thread can have.
    seconds = MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
    latex_only = [verifier.LatexExtractionConfig(boxed_match_priority=0)]
    wanted, given = (
        verifier.parse(
            f"\\boxed{{{text}}}", latex_only, extraction_mode="first_match", parsing_timeout=seconds
        )
        for text in (truth, candidate)
    )
    return float(verifier.verify(wanted, given, timeout_seconds=seconds))
