"""Tells a unit after a number, which an answer may leave out, from words that change the number."""

from functools import cache
from itertools import product

import regex
from babel.units import format_unit

MAX_CHARACTERS = 40
_SPELLINGS = """
% percent per_cent pct, ° deg degree, °c celsius degree_celsius, °f fahrenheit degree_fahrenheit, rad radian,
$ usd dollar доллар доллара долларов 美元, € eur euro евро,
 £ gbp, ¥ jpy cny yen yuan 円 元, ₹ inr rs rupee, ¢ cent,
₽ rub ruble rouble \u0440\u0443\u0431 рубль рубля рублей, ₩ krw 원, ' arcminute, " '' arcsecond,
mm millimeter millimetre мм, cm centimeter centimetre см, m meter metre м, km kilometer kilometre км 千米,
\u03bcm micrometer micrometre micron, nm nanometer nanometre, in inch inches, ft foot feet, yd yard, mi mile,
mg milligram, g gram, kg kilogram кг 千克, lb pound, oz ounce, ml milliliter millilitre, l liter litre,
ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year 年 년,
km/h kph kmh, mph mi/h, Hz hertz, kHz, MHz, GHz, N newton, J joule, kJ, eV, W watt, kW kilowatt 千瓦, kWh,
V volt,
A amp ampere, K kelvin, Ω ohm, Pa pascal, kPa, mol mole, kB, MB, GB, TB, th st nd rd"""
UNITS = {
    spelling.replace("_", " ").casefold(): group.split()[0]
    for group in _SPELLINGS.split(",")
    for spelling in group.split()
}
"""Maps each usual spelling of a unit, in the singular, to its canonical one."""
_SYMBOL = regex.compile(r"[n\u03bcmckMGT](?:[mgslLNJWVAΩ]|Hz|Pa|eV|Wh|mol)|[kMGT]i?[bB]|Nm")
"""A prefix and a unit, in which case counts: mW and MW, Mb and MB."""
_LETTER_UNITS = "mgshlLNJWVAKΩ"  # any other lone letter is a variable, or as in 5 M a multiple
_LANGUAGES = "ar bn de el es fa fr he hi id it ja ko nl pl pt ru sv th tr uk vi zh zh_Hant".split()
_TRANSLATED = [
    f"{kind}-{unit}"
    for kind, units in {
        "length": "millimeter centimeter meter kilometer",
        "mass": "gram kilogram",
        "volume": "milliliter liter",
        "duration": "second minute hour day week month year",
        "angle": "degree",
        "concentr": "percent",
        "power": "watt",
        "electric": "volt ampere ohm",
    }.items()
    for unit in units.split()
]
_PLURAL = regex.compile(
    r"\p{Latin}{2,}[^\Wsui]s|people|children|(wo)?men|teeth|mice|geese|sheep|fish|deer|cattle|dice"
)
_MEASURED = regex.compile(
    r"[个個人岁歳度只隻本张張条條件辆輛位名次块塊枚匹台冊명개](?:(?![多半几幾余餘以左或不没错錯到至])\p{Han}){0,4}"
)
"""A measure word and its noun, with nothing such as 多 (more than) or 半 (and a half)."""
_POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cubed": "^3"}
_POWER = regex.compile(
    r"(?i)(?<word>square|sq|cubic)\.? (?<base>.+)|(?<base>.+?) ?(?<word>squared|cubed|\^?[23])"
)
_NO_UNIT = regex.compile(
    r"""
      or|and|to|not|no|over|under|above|below|than|more|less|fewer|plus|minus|by|at|of|max(imum)?|minimum|maybe
    | squared|cubed|factorial|pi|sqrt|root|sin|cos|tan|log|ln|exp|bce?|am|pm
    | dozens?|hundred\w*|thousand\w*|tausend\w*
    | lakhs?|crores?|mil|mill[eao]|mio|mln|mn|bn|mrd|(m|b|tr|quadr)il+[ijh]?[oóaãõ]\w*
    | juta|ribu|miliar|triệu|nghìn|bin|mila|duizend|tusen|tysi\w+
    | negative|alpha|beta|gamma|delta|epsilon|theta|lambda|sigma|omega|phi|rho|tau|abc|xyz
    | grand|halves|half|quarters?|tens|moins|menos|más|perhaps|always|sometimes|thereabouts|\w+wards
    | (third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?|\w+(teen|tie)ths?
    """,
    regex.VERBOSE,
)


def known_unit(text: str) -> str | None:
    """The canonical spelling of a usual unit, or of a power or quotient of such units."""
    if len(text) > MAX_CHARACTERS:
        return None
    text = regex.sub(r"[{}]|\.$", "", text).strip()
    if regex.fullmatch(r"[\p{Latin}\p{Greek}]", text) and text not in _LETTER_UNITS:
        return None
    if _SYMBOL.fullmatch(text):
        return text.replace("L", "l")
    folded = regex.sub(r"(?<=°) ", "", text.casefold())
    for spelling in (folded, regex.sub(r"(?<=\p{L}{2})s\b", "", folded)):
        if spelling in UNITS:
            return UNITS[spelling]
    quotient = regex.fullmatch(r"(?i)(.+?)(?: ?/ ?| per )(.+)", text)
    if quotient:
        numerator = known_unit(quotient[1])
        denominator = known_unit(quotient[2])
        return (
            numerator
            and denominator
            and UNITS.get(f"{numerator}/{denominator}", f"{numerator}/{denominator}")
        )
    power = _POWER.fullmatch(text)
    if power:
        base = known_unit(power["base"])
        return base and base + _POWERS.get(power["word"].casefold(), f"^{power['word'][-1]}")
    is_name = len(text) > 3 or not text.isascii()  # French an and Indonesian jam are English words too
    return _translations().get(folded) if is_name and text[:1].isalpha() else None


def symbols_agree(one: str, other: str) -> bool:
    """False if two units differ only in a case that matters, as mW and MW do."""
    after_numbers = [regex.findall(r"\d ?(\p{L}+)", text) for text in (one, other)]
    return not any(
        _SYMBOL.fullmatch(first) and _SYMBOL.fullmatch(second) and known_unit(first) != known_unit(second)
        for first, second in zip(*after_numbers, strict=False)
    )


def counted_noun(text: str) -> str | None:
    """What is counted, as in 12 apples. Only a plural or a measure word shows that it is a noun."""
    if _MEASURED.fullmatch(text):
        return text
    found = regex.fullmatch(r"(\p{Latin}{3,})(?:[ -](\p{Latin}{2,})){0,2}(?:\^\{?[23]\}?)?", text.casefold())
    words = [found[1], *found.captures(2)] if found else []
    if not found or not _PLURAL.fullmatch(words[-1]) or any(map(_NO_UNIT.fullmatch, words)):
        return None
    return regex.sub(r"s\b", "", found[0])


def units_agree(one: str, other: str) -> bool:
    """Either may be left out. Units are not converted, since a question asks for one."""
    return not one or not other or one == other or {one, other} == {"£", "lb"}


@cache
def _translations() -> dict[str, str]:
    """The names of units in Unicode's locale data. The counts bring out each language's plural forms."""
    names = {}
    for language, unit, count in product(_LANGUAGES, _TRANSLATED, (1, 3, 5, 11)):
        name = regex.sub(r"\d", "", format_unit(count, unit, "long", locale=language)).strip()
        names[name] = unit
    return {name.casefold(): UNITS[unit.partition("-")[2]] for name, unit in names.items()}
