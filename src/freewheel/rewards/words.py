"""Text in any script as words, without what a reader would not count as a difference."""

import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import regex

from freewheel.extras import import_extra

SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207a\u207b"
_EXPONENT = regex.compile(rf"(?<=\d)[{SUPERSCRIPTS}]+")
_VULGAR_FRACTION = regex.compile(r"(?<=\d)(?=\p{Decomposition_Type=Fraction})")
_FOREIGN_DIGIT = regex.compile(r"[^\D0-9]")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_ASCII_MARKS = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
        **dict.fromkeys("\u2018\u2019\u02bc\u2032", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        "\u0640": "",  # it only stretches an Arabic word
        "\u2044": "/",
        "\u066a": "%",
        "\u066b": ".",
        "\u066c": ",",
    }
)
_SYNONYMS = {"&": "and", "<=": "\u2264", ">=": "\u2265", "!=": "\u2260", "\u266f": "#", ".": "."}
_WORD = regex.compile(
    r"""
      (?:(?<![\w.)]|\d\ )-)?                 # a sign, which a hyphen after a word or a number is not
      (?: \d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)? | \d+(?:\.\d+)* | (?<![\w.])\.\d+ )
    | (?<=\d\ ?) (?:--?|[/:]) (?=\ ?\d)      # 3-4, 3/4 and 3:4 differ
    | (?:\p{L}\.){2,} (?:\p{L}(?!\p{L}))?    # U.S.A.
    | \p{L}[\p{L}\p{M}]* (?:'(?!s\b)\p{L}[\p{L}\p{M}]*)*
    | (?<=\b\p{L}{1,2}) (?: \# | -(?![\w-]|\ ?\w) )  # C#, and the blood group O-
    | (?<=\b(?:ab?|[bo])) -(?=\ ) | (?<=(?:^|\ )\p{L}) \*(?=$|\ )  # O- blood, and the grade A*
    | (?<![^\s(]) \. (?=\p{L})               # .NET
    | [<>!]= | [%&] | (?![`|])[\p{S}\p{No}\p{Nl}]
    """,
    regex.VERBOSE,
)
_AFTER_THE_LETTER_A = "and or major minor sharp flat plus minus positive negative".split()
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_NEEDS_SEGMENTING = regex.compile(rf"[{_UNSPACED}]")
# Korean has spaces, but a particle is written as part of the word before it.
_JOINED_RUN = regex.compile(rf"[{_UNSPACED}\p{{Hangul}}]+")
_LATIN_ACCENT = regex.compile(r"(?<=\p{Latin})\p{M}+")
_VOWEL_POINT = regex.compile(r"[\u064b-\u0652\u0670\u05b0-\u05bd\u05c1\u05c2\u05c7]")
_GREEK_ACCENT = regex.compile(r"(?<=\p{Greek}\p{M}*)[\u0300\u0301\u0313\u0314\u0342]")


def normalize(text: str) -> str:
    """Unicode's NFKC form with ASCII digits and signs, in which 10² has not become 102."""
    if text.isascii():
        return text
    text = _INVISIBLE.sub("", text)
    text = _EXPONENT.sub(r"^\g<0>", text)
    text = _VULGAR_FRACTION.sub(" ", text)
    text = unicodedata.normalize("NFKC", text).translate(_ASCII_MARKS)
    return _FOREIGN_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)


def with_shared_marks(one: str, other: str) -> list[str]:
    """Both texts, without the marks that one leaves out by custom.

    Arabic and Hebrew are mostly written without vowel marks, and Greek capitals without accents.
    """
    texts = [unicodedata.normalize("NFD", text) for text in (one, other)]
    if not all(map(_VOWEL_POINT.search, texts)):
        texts = [_VOWEL_POINT.sub("", text) for text in texts]
    if any(text.isupper() and not _GREEK_ACCENT.search(text) for text in texts):
        texts = [_GREEK_ACCENT.sub("", text) for text in texts]
    return texts


def spelling(text: str) -> str:
    """The text with its words run together, since writers differ on spaces and hyphens."""
    return regex.sub(r"(?<!\d) | (?![\d.])", "", " ".join(_without_articles(_tokens(text))))


def words(text: str) -> list[str]:
    """Without case, articles, or punctuation that carries no meaning."""
    return [word for token in _without_articles(_tokens(text)) for word in _segmented(token)]


def contains_answer(passage: str, truth: str) -> bool:
    """Whether the truth's words appear in the passage, in order and next to each other."""
    passage, truth = with_shared_marks(passage, truth)
    wanted = " ".join(_without_articles(_tokens(truth)))
    if not wanted:
        return False
    before = "" if _NEEDS_SEGMENTING.match(wanted[0]) else rf"(?<![^ {_UNSPACED}])"
    after = "" if _JOINED_RUN.match(wanted[-1]) else rf"(?![^ {_UNSPACED}\p{{Hangul}}])"
    found = regex.search(before + regex.escape(wanted) + after, " ".join(_without_articles(_tokens(passage))))
    return found is not None


def search_terms(text: str, *, indexing: bool) -> list[str]:
    """Words without Latin accents. Where word ends are uncertain, pairs of characters are terms too."""
    if not text.isascii():
        text = _LATIN_ACCENT.sub("", unicodedata.normalize("NFD", normalize(text)))
        text = unicodedata.normalize("NFC", text)
    terms = regex.findall(r"\w+", text.casefold())
    if not _JOINED_RUN.search(text):
        return terms
    terms = [word for term in terms for word in _segmented(term)]
    for run in _JOINED_RUN.findall(text):
        characters = regex.findall(r"\X", run)
        terms += [first + second for first, second in pairwise(characters)]
        terms += characters if indexing else []  # for a query of one character
    return terms


def _tokens(text: str) -> list[str]:
    folded = normalize(text).casefold().replace("i\u0307", "i")  # Turkish İ folds to an i with a second dot
    return [_canonical(token) for token in _WORD.findall(unicodedata.normalize("NFC", folded))]


def _canonical(token: str) -> str:
    if token[-1].isdecimal():
        number = regex.sub(r"^(-?)\.", r"\g<1>0.", token.replace(",", ""))
        # 1998.0 is 1998 and July 04 is July 4, but Python 3.10 is not 3.1, and 007 is not 7.
        return regex.sub(r"^0(?=\d$)|(?<=^-?\d+)\.0+$", "", number)
    return _SYNONYMS.get(token) or token.replace(".", "").replace("'", "").replace("--", "-")


def _without_articles(tokens: list[str]) -> list[str]:
    """An `a` is one only before a word at the start: elsewhere it may be a choice, a grade or a vitamin."""
    kept = [token for token in tokens[:-1] if token not in ("the", "an")] + tokens[-1:]
    starts_with_a = kept[:1] == ["a"] and len(kept) > 1
    if starts_with_a and len(kept[1]) > 1 and kept[1] not in _AFTER_THE_LETTER_A:
        return kept[1:]
    return kept


def _segmented(token: str) -> Iterator[str]:
    if _NEEDS_SEGMENTING.search(token):
        breakers = import_extra(
            "icu4py.breakers", "search", "Finding the words of a script that has no spaces"
        )
        yield from breakers.WordBreaker(token, "")
    else:
        yield token
