"""Prepares mathematical text for math-verify, and tells it from prose, which would be read as a product."""

import unicodedata

import regex

from freewheel.rewards.markup import without_fonts
from freewheel.rewards.units import counted_noun, known_unit
from freewheel.rewards.words import SUPERSCRIPTS, normalize

_COMMANDS = dict(
    zip(
        "\u00d7 \u00b7 \u22c5 ÷ ± ∞ ≤ <= ≥ >= ≠ \u222a ∈ π \u03b1 β θ λ μ ω".split(),
        "times cdot cdot div pm infty le le ge ge ne cup in pi alpha beta theta lambda mu omega".split(),
        strict=True,
    )
)
_FUNCTIONS = "pi sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp".split()
_REWRITES = {
    r"\*\*": "^",
    r"\\varnothing|\u2205": r"\\emptyset",
    "°": r"^{\\circ}",
    r"√\s*(\d+(?:\.\d+)?|\w)": r"\\sqrt{\1}",
    r"(?:√|(?<![\\a-zA-Z])sqrt)\s*(\(((?:[^()]++|(?1))*)\))": r"\\sqrt{\2}",
    r"\^\s*(\(((?:[^()]++|(?1))*)\))": r"^{\2}",
    r"\^\s*(-?\d+(?:\.\d+)?)": r"^{\1}",
    rf"(?<![\\a-zA-Z{{])({'|'.join(_FUNCTIONS)})(?![a-zA-Z])": r"\\\1",
}
_MATHS_WORDS = {"and", "inf", "infinity", "sqrt", *_FUNCTIONS}
_VARIABLES = ("abc", "xyz", "mn", "pq", "rs", "uv")
"""Letters that are more often a product than a word."""
_LONE_WORD = regex.compile(r"(?<=^|\s|^\(|\s\()[\p{L}\p{M}]+(?=$|[\s,.;:]|\)(?:$|\s))")
_NAMED = regex.compile(
    r"(?:(?<name>\\?\p{L}+(?:_\{?\w+\}?)?(?:\([\w, ]*\))?)|[-+*/^(). \d]+)"
    r" ?(?:=|\\approx|≈) ?(?<value>[^=]+)"
)
_VALUE_THEN_WORDS = regex.compile(r"(.*?(?:[\d})]|\\pi)) (\p{L}[\p{L} /.]*(?:\^\{?[23]\}?)?)")
_OPERATOR = regex.compile(
    r"""[*/()\[\]{}|] | (?<!\p{Lu})- | -(?!\d) | (?<=\d|\)|\b\p{L}) ['"!] (?!\p{L})""", regex.VERBOSE
)
"""The hyphen of a name such as B-52 is not an operator."""
_IGNORED_IN_FORMULA = regex.compile(r"\\left|\\right|[\s$.]|(?<=\d),(?=\d)|(?<=-)-(?=\d)")


def as_latex(text: str) -> str:
    with_exponents = regex.sub(
        f"[{SUPERSCRIPTS}]+", lambda run: f"^{{{unicodedata.normalize('NFKC', run[0])}}}", text
    )
    text = without_fonts(normalize(with_exponents))
    for symbol, command in _COMMANDS.items():
        text = text.replace(symbol, f"\\{command} ")
    for pattern, replacement in _REWRITES.items():
        count = 1
        while count:
            text, count = regex.subn(pattern, replacement, text)
    return text.strip()


def split_name(text: str) -> tuple[str, str]:
    """The x and the 5 of `x = 5`. A sum before the sign, as in `6 * 7 = 42`, has no name."""
    match = _NAMED.fullmatch(without_fonts(text))
    return (match["name"] or "", match["value"]) if match else ("", text)


def split_unit(text: str) -> tuple[str, str]:
    """An expression as LaTeX, and the unit after it. A lone letter is a unit only in a text font."""
    latex = as_latex(text)
    match = _VALUE_THEN_WORDS.fullmatch(latex)
    if not match:
        return latex, ""
    is_letter = regex.fullmatch(r"\p{L}(\^.*)?", match[2])
    if is_letter and not regex.search(r"\\(text|mathrm|mbox)", text):
        return latex, ""
    unit = known_unit(match[2]) or (is_prose(match[2]) and counted_noun(match[2]))
    return (match[1], unit) if unit else (latex, "")


def is_prose(latex: str) -> bool:
    if regex.fullmatch(r"[\p{L}\p{M}]{2}", latex):
        return not _is_product(latex)
    return any(_is_word(word) for word in _LONE_WORD.findall(latex))


def operators_agree(one: str, other: str) -> bool:
    """Prose may lose its punctuation. In a text with no words, such as `-x` or `[1,2]`, each mark counts."""
    texts = [normalize(text).replace("''", '"') for text in (one, other)]
    if not any(map(_is_formula, texts)):
        return True
    return len({_IGNORED_IN_FORMULA.sub("", text.casefold()) for text in texts}) == 1


def _is_formula(text: str) -> bool:
    letters = regex.findall(r"(?<![\\\p{L}])[\p{L}\p{M}]+", text)
    return _OPERATOR.search(text) is not None and not any(map(_is_word, letters))


def _is_word(letters: str) -> bool:
    if not regex.fullmatch(r"[\p{Latin}\p{Greek}]+", letters):
        return True
    has_vowel = regex.search(r"(?i)[aeiouy]|[^a-z]", letters) is not None
    return len(letters) > 2 and has_vowel and letters.lower() not in _MATHS_WORDS and not _is_product(letters)


def _is_product(letters: str) -> bool:
    return any(set(letters) <= set(family) for family in _VARIABLES)
