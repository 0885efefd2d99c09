"""Reads whole numbers that are written in parts: `one hundred twenty`, `五十八`, `1万2000`, `2.5 million`."""

import unicodedata
from fractions import Fraction

import regex

_SCALE_WORDS = {
    1: "十",
    2: "hundred 百",
    3: "thousand 千 천",
    4: "万 萬 만",
    5: "lakh",
    6: "million",
    7: "crore",
    8: "亿 億 억",
    9: "billion",
    12: "trillion",
}
"""By their power of ten."""
_SCALES = {"dozen": 12} | {word: 10**power for power, words in _SCALE_WORDS.items() for word in words.split()}
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_HAN_ZEROS = "零\u3007"
_SMALL = regex.compile(
    r"(?:(?<tens>\L<tens>)(?:[- ](?<ones>\L<digits>))?|(?<ones>\L<ones>))(?=[ ,]|$)"
    rf"|(?<han>[{_HAN_ZEROS}一二两兩三四五六七八九])|(?=[十百千])",
    regex.IGNORECASE,
    tens=_TENS,
    digits=_ONES[1:10],
    ones=_ONES,
)
# 千米 and 千克 are the kilometre and the kilogram.
_SCALE = regex.compile(r" ?(?!千[米克瓦])(\L<scales>)(?!\p{Latin})", regex.IGNORECASE, scales=list(_SCALES))
_JOINER = regex.compile(rf"(?i) and | |[{_HAN_ZEROS}]|")
_DIGITS = regex.compile(r"\d{1,3}(?:,\d{3})+|\d+")


def small_number(text: str) -> tuple[int, str] | None:
    """The number under 100 that the text starts with in words, and the rest. 十八 starts with an unsaid 1."""
    match = _SMALL.match(text)
    if not match:
        return None
    if match["han"]:
        value = 2 if match["han"] in "两兩" else int(unicodedata.numeric(match["han"]))
    elif match[0]:
        tens = 10 * (2 + _TENS.index(match["tens"].casefold())) if match["tens"] else 0
        value = tens + _ONES.index((match["ones"] or "zero").casefold())
    else:
        value = 1
    return value, text[match.end() :]


def with_scales(first: Fraction, rest: str) -> tuple[Fraction, str] | None:
    """The number that `first` makes with the scales and lesser parts after it, and the text left over."""
    terms = [(first, 1)]  # each with the scale that it ends in
    while match := _SCALE.match(rest):
        scale = _SCALES[match[1].casefold()]
        count = Fraction(0)
        while terms and terms[-1][1] < scale:
            count += terms.pop()[0]
        if terms and not 0 < count * scale < terms[-1][1]:
            return None
        terms.append((count * scale, scale))
        rest = rest[match.end() :]
        part = _next_part(rest)
        if part:
            value, after = part
            # 一百二 is 120 in Chinese and 102 in Japanese.
            is_clipped = value < 10 < scale and not match[1].isascii() and rest[0] not in _HAN_ZEROS
            if value >= scale or (is_clipped and not _SCALE.match(after)):
                return None
            terms.append((Fraction(value), 1))
            rest = after
    return sum((value for value, _ in terms), Fraction(0)), rest


def _next_part(text: str) -> tuple[int, str] | None:
    text = _JOINER.sub("", text, count=1)
    digits = _DIGITS.match(text)
    if digits:
        return int(digits[0].replace(",", "")), text[digits.end() :]
    return small_number(text)
