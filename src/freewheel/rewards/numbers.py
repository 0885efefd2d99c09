"""Reads a number in any usual notation as an exact fraction, so that no magnitude is lost to a tolerance."""

import struct
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

import regex

from freewheel.rewards.markup import strip_markup, without_fonts
from freewheel.rewards.spelled import small_number, with_scales
from freewheel.rewards.units import UNITS, counted_noun, known_unit, units_agree
from freewheel.rewards.words import normalize

MAX_CHARACTERS = 1000
APPROXIMATION_DIGITS = 5
"""A decimal with so many significant digits may stand for a number that has no short decimal form."""
SHORT_DIGITS = 10
FLOAT_DIGITS = 15

_LATEX = {
    r"\\(?=[$%])|\\left|\\right": "",
    r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree|\\textdegree": "°",
    r"\^\{? ?(st|nd|rd|th)\}?": r"\1",
    r"(?i)^(?:\u2248|\\approx|approximately |about ) ?": "",
    r"\\times|\\cdot|[\u00d7\u00b7\u22c5]": "*",
    r"\*\*": "^",
    r"\\[dtc]frac": r"\\frac",
}
_START = regex.compile(r"(?<sign>[-+])? ?(?:(?<currency>\p{Sc}|US\$|USD|EUR|GBP|Rs\.?) ?(?<sign>-)?)?")
_WHOLE = (
    r"\d{1,3}(?<gap>[,_' ])\d{3}(?:\g<gap>\d{3})*(?!\d)|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)"
    r"|[1-9]\d{0,2}(?:\.\d{3}){2,}(?!\.?\d)|\d+"  # one point alone is a decimal point
)
_POWER = r"10 ?\^ ?(?:\{ ?(?<power>[-+]?\d{1,3}) ?\}|\((?<power>[-+]?\d{1,3})\)|(?<power>[-+]?\d{1,3}))"
_EXPONENT = rf"(?:[eE](?<power>[-+]?\d{{1,3}})| ?[*x] ?{_POWER})?"
_DECIMAL = regex.compile(
    rf"{_POWER}|(?=\.?\d)(?<whole>(?!0\D\d{{3}}){_WHOLE})?"
    rf"(?:\.(?<decimals>\d*)(?:\\overline ?\{{(?<repeated>\d+)\}})?)?{_EXPONENT}"
)
_DECIMAL_COMMA = regex.compile(
    rf"(?<whole>\d{{1,3}}(?:[. ]\d{{3}})+|0|\d+(?!,\d{{3}}(?!\d))),(?<decimals>\d+)(?![,\d]){_EXPONENT}"
)
_PART = r"-?\d[\d,]*"
_FRACTION = regex.compile(
    rf"(?:(?<whole>\d+) )?(?<above>{_PART}) ?/ ?(?<below>{_PART})|(?<whole>\d+)? ?\\frac ?"
    rf"(?:\{{ ?(?<above>{_PART}) ?\}}|(?<above>\d)) ?(?:\{{ ?(?<below>{_PART}) ?\}}|(?<below>\d))"
)


@dataclass(frozen=True)
class Number:
    """An exact value with the precision and the unit that it was written in, which decide what equals it."""

    value: Fraction
    step: Fraction = Fraction(0)
    """The value of its last decimal place. It is 0 for a whole number or a fraction, which are exact."""
    unit: str = ""
    noun: str = ""
    """What it counts, if that is no known unit."""

    @property
    def digits(self) -> int:
        """The significant digits of a decimal, without zeros at its end."""
        return len(str(abs(self.value / self.step)).rstrip("0")) if self.step else 0

    @property
    def error(self) -> Fraction:
        """How far it may be from a number that has no short decimal form."""
        return self.step / 2 if self.digits >= APPROXIMATION_DIGITS else Fraction(0)


def read_number(text: str, *, decimal_comma: bool) -> Number | None:
    """The whole text must be one number, perhaps with a unit. In maths `2,5` is a list, so no decimal."""
    if len(text) > MAX_CHARACTERS:
        return None
    decimal_comma = decimal_comma or regex.search(r"\{,\}(?!\d{3}(?!\d))", text) is not None
    text = _without_latex(text)
    start = _START.match(text)
    assert start is not None  # it matches the empty text
    read = _magnitude(text[start.end() :], decimal_comma)
    if read is None or len(start.captures("sign")) > 1:
        return None
    number, rest = read
    scaled = with_scales(number.value, rest)
    if scaled is None:
        return None
    scaled_value, after_scales = scaled
    if after_scales != rest:
        number = Number(scaled_value)
        rest = after_scales
    if start["sign"] == "-":
        number = replace(number, value=-number.value)
    currency = start["currency"]
    if currency:
        number = replace(number, unit=UNITS.get(currency.casefold().strip(".").replace("us$", "$"), currency))
    return _with_unit(number, rest)


def same_number(given: Number, wanted: Number, *, rounded: bool = False) -> bool:
    """With `rounded`, `wanted` has been rounded to its decimals, and `given` may have more."""
    if not units_agree(given.unit or given.noun, wanted.unit or wanted.noun):
        return False
    pairs = [(given, wanted)]
    if (given.unit == "%") != (wanted.unit == "%"):  # 50% is 0.5, and is also 50 with its unit
        pairs.append((_as_share(given), _as_share(wanted)))
    return any(
        _approximates(one, other) or _approximates(other, one) or (rounded and _rounds_to(one, other))
        for one, other in pairs
    )


def _without_latex(text: str) -> str:
    text = strip_markup(without_fonts(normalize(text)))
    text = text.replace("{,}", ",")
    for pattern, replacement in _LATEX.items():
        text = regex.sub(pattern, replacement, text)
    return regex.sub(r"^(\*\*|\^|\$)([^$^]+)\1(?= \p{L})", r"\2", text)


def _magnitude(text: str, decimal_comma: bool) -> tuple[Number, str] | None:
    """The number that the text starts with, and the rest."""
    match = _FRACTION.match(text)
    if match:
        numerator = int(match["above"].replace(",", ""))
        denominator = int(match["below"].replace(",", ""))
        if not denominator:
            return None
        return Number(int(match["whole"] or 0) + Fraction(numerator, denominator)), text[match.end() :]
    match = (decimal_comma and _DECIMAL_COMMA.match(text)) or _DECIMAL.match(text)
    if match:
        return _decimal(match.groupdict()), text[match.end() :]
    spelled = small_number(text)
    if spelled:
        return Number(Fraction(spelled[0])), spelled[1]
    return None


def _decimal(parts: dict[str, str | None]) -> Number:
    decimals = parts["decimals"] or ""
    digits = regex.sub(r"\D", "", parts["whole"] or "") + decimals
    step = Fraction(10) ** (int(parts["power"] or 0) - len(decimals))
    value = int(digits or 1) * step  # a bare power of ten has no digits
    repeated = parts.get("repeated")
    if repeated:
        value = (int(digits or 0) + Fraction(int(repeated), 10 ** len(repeated) - 1)) * step
        return Number(value)
    return Number(value, step if step < 1 else Fraction(0))


def _with_unit(number: Number, rest: str) -> Number | None:
    name = rest.strip()
    if not name:
        return number
    is_spaced = rest.startswith(" ") or not name.isascii()
    # 5m may be five million, 1990s a decade, and 2h a product.
    may_be_unit = is_spaced or not regex.fullmatch(r"[a-zA-Z](\^.*)?", name)
    unit = known_unit(name) if may_be_unit else None
    if unit:
        return replace(number, unit=unit) if number.unit in ("", unit) else None
    noun = counted_noun(name) if is_spaced and not number.unit else None
    return replace(number, noun=noun) if noun else None


def _as_share(number: Number) -> Number:
    return Number(number.value / 100, number.step / 100) if number.unit == "%" else number


def _rounds_to(given: Number, wanted: Number) -> bool:
    """Neither 0.04 for 0.0 nor 0.05 for 0.1 is near, though each rounds to it."""
    gap = abs(given.value - wanted.value)
    return gap <= wanted.step / 2 and gap < abs(wanted.value) / 2


def _approximates(short: Number, long: Number) -> bool:
    """Whether they are equal, but for how a float prints or where an endless decimal was cut."""
    gap = abs(short.value - long.value)
    if not gap:
        return True
    if long.digits >= FLOAT_DIGITS:
        if gap <= min(abs(long.value) / 10 ** (FLOAT_DIGITS - 1), Fraction(1, 10**6)):
            return True
        if _is_float32_of(long.value, short.value):
            return True
    return gap <= short.error and not _has_short_decimal(long.value)


def _has_short_decimal(value: Fraction) -> bool:
    nearest = Decimal(value.numerator) / Decimal(value.denominator)
    return value.denominator == 1 or Fraction(f"{nearest:.{SHORT_DIGITS - 1}e}") == value


def _is_float32_of(printed: Fraction, meant: Fraction) -> bool:
    if max(abs(printed), abs(meant)) > 10**37:
        return False
    (narrowed,) = struct.unpack("f", struct.pack("f", float(meant)))
    return bool(narrowed) and narrowed == float(printed)
