"""Compares an answer with the right one. Each is given the model's final text, and nothing a tool printed."""

from collections import Counter
from collections.abc import Callable
from fractions import Fraction

import regex

from freewheel.rewards.formulas import as_latex, is_prose, operators_agree, split_name, split_unit
from freewheel.rewards.markup import given_answers, true_answer, without_fonts
from freewheel.rewards.numbers import MAX_CHARACTERS, Number, read_number, same_number
from freewheel.rewards.symbolic import same_expression
from freewheel.rewards.units import symbols_agree, units_agree
from freewheel.rewards.words import normalize, spelling, with_shared_marks, words

_IN_A_BASE = regex.compile(r"(\d\w*?)_\{?(\d+)\}?")
_WHOLE_NUMBERS = regex.compile(r"-?\d{1,2}(?:, ?-?\d{1,2})+|-?\d+(?:, -?\d+)+")
_ACCOUNTANTS_NEGATIVE = regex.compile(r"\A\s*(?|\((\p{Sc}?\d[\d.,]*)\)|(\d[\d.,]*)-)\s*\Z")


def exact_match(answer: str, truth: str) -> float:
    """The same words, or the same number."""
    return _lowest_score(_exact_match, answer, truth)


def f1(answer: str, truth: str) -> float:
    """The F1 score of the words that they share."""
    return _lowest_score(_f1, answer, truth)


def same_value(answer: str, truth: str) -> float:
    """A number must round to the truth's decimals, or equal a whole one. Text must match."""
    return _lowest_score(_same_value, answer, _ACCOUNTANTS_NEGATIVE.sub(r"-\1", truth))


def same_maths(answer: str, truth: str) -> float:
    """Numbers are compared exactly, words as text, and anything else by math-verify."""
    return _lowest_score(_same_maths, answer, truth)


def _lowest_score(compare: Callable[[str, str], float], answer: str, truth: str) -> float:
    wanted = true_answer(truth)
    return min(compare(given, wanted) for given in given_answers(answer))


def _exact_match(given: str, wanted: str) -> float:
    given_number = read_number(given, decimal_comma=True)
    wanted_number = read_number(wanted, decimal_comma=True)
    # A name such as 12 Monkeys, a date such as 9/11 and a code such as 007 are more than their values.
    is_name = ("/" in given and "/" in wanted) or any(regex.match(r"0\d\d", text) for text in (given, wanted))
    if given_number and wanted_number and not (is_name or given_number.noun or wanted_number.noun):
        return float(same_number(given_number, wanted_number))
    return float(_same_text(given, wanted))


def _f1(given: str, wanted: str) -> float:
    if _exact_match(given, wanted):
        return 1.0
    texts = with_shared_marks(without_fonts(given), without_fonts(wanted))
    given_words = Counter(words(texts[0]))
    wanted_words = Counter(words(texts[1]))
    if given_words == wanted_words and not _marks_agree(*texts):
        return 0.0
    shared = (given_words & wanted_words).total()
    return 2 * shared / (given_words.total() + wanted_words.total()) if shared else 0.0


def _same_value(given: str, wanted: str) -> float:
    given_number = read_number(given, decimal_comma=True)
    wanted_number = read_number(wanted, decimal_comma=True)
    if given_number and wanted_number and not wanted_number.noun:
        return float(same_number(given_number, wanted_number, rounded=True))
    return _exact_match(given, wanted)


def _same_maths(given: str, wanted: str) -> float:
    if not given or not wanted:
        return 0.0
    if _without_spaces(given) == _without_spaces(wanted):
        return 1.0
    if max(len(given), len(wanted)) > MAX_CHARACTERS:
        return 0.0
    given_name, given_value = split_name(given)
    wanted_name, wanted_value = split_name(wanted)
    if given_name and wanted_name and given_name != wanted_name:
        return float(_same_formula(given, wanted, None, None))
    given_number = read_number(given_value, decimal_comma=False)
    wanted_number = read_number(wanted_value, decimal_comma=False)
    if given_number and wanted_number:
        return float(same_number(given_number, wanted_number))
    # The verifier works expressions out, so the question itself would pass for the number that it asks for.
    if wanted_number and not regex.search(r"10 ?\^", wanted_value) and not (wanted_name and "=" in given):
        return 0.0
    return float(_same_formula(given, wanted, given_number, wanted_number))


def _same_formula(given: str, wanted: str, given_number: Number | None, wanted_number: Number | None) -> bool:
    if regex.fullmatch(r"\p{L}", given) and regex.fullmatch(r"\p{L}", wanted):
        return _same_text(given, wanted)
    # math-verify would drop the base of 1011_2, and a root that is listed twice.
    in_bases = [_IN_A_BASE.fullmatch(text) for text in (given, wanted)]
    if in_bases[0] and in_bases[1]:
        return in_bases[0].groups() == in_bases[1].groups()
    if _WHOLE_NUMBERS.fullmatch(given) and _WHOLE_NUMBERS.fullmatch(wanted):
        return sorted(map(int, given.split(","))) == sorted(map(int, wanted.split(",")))
    given_latex, given_unit = _formula(given, given_number)
    wanted_latex, wanted_unit = _formula(wanted, wanted_number)
    if is_prose(given_latex) or is_prose(wanted_latex):
        return _same_text(given, wanted)
    number = given_number or wanted_number
    error = number.error if number else Fraction(0)
    return units_agree(given_unit, wanted_unit) and same_expression(given_latex, wanted_latex, error)


def _formula(text: str, number: Number | None) -> tuple[str, str]:
    """The answer as LaTeX, and its unit."""
    if number is None or "=" in text or number.unit == "%":
        return split_unit(text)
    return f"\\frac{{{number.value.numerator}}}{{{number.value.denominator}}}", number.unit or number.noun


def _same_text(given: str, wanted: str) -> bool:
    """A text with no words, such as `?`, is compared as it stands."""
    texts = with_shared_marks(without_fonts(given), without_fonts(wanted))
    keys = [spelling(text) or normalize(text).split() for text in texts]
    return bool(keys[0]) and keys[0] == keys[1] and _marks_agree(*texts)


def _marks_agree(given: str, wanted: str) -> bool:
    """Where punctuation and case carry meaning, which a comparison of words doesn't see."""
    return operators_agree(given, wanted) and symbols_agree(given, wanted)


def _without_spaces(text: str) -> str:
    return regex.sub(r"(?<!\d) | (?!\d)", "", as_latex(text) if len(text) <= MAX_CHARACTERS else text)
