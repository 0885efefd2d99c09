"""Finds the answer in a text, and strips the Markdown and LaTeX that only format it."""

import regex

MAX_DEPTH = 12
"""How deep braces and wrappers may nest. A bound keeps the time linear for a text that only repeats an
opening."""
MAX_MARKED = 4
"""Different marked answers in one text. Each takes time to compare."""
_GROUP = r"\{(?:\\.|[^{}\\])*+\}"
for _ in range(MAX_DEPTH):
    _GROUP = rf"\{{(?:\\.|[^{{}}\\]|{_GROUP})*+\}}"
_BRACED = rf"(?<braced>{_GROUP})"
_UNBRACED = r" +(?=[-\d\\]|\p{L}\b)(?<unbraced>(?:(?!\\boxed|\\[)\]])[^$\n])++)"
_BOX = regex.compile(rf"\\(?:boxed|fbox)(?:\s*{_BRACED}|{_UNBRACED})", regex.DOTALL)
_TAGGED = regex.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", regex.DOTALL)
_AFTER_HASHES = regex.compile(r"(?<!#)####[ \t]*([^#\s].*)\Z")
_LEAD_IN = regex.compile(r"(?i)\A\**(?:the\s+)?(?:final\s+)?answer\**(?:\s+is\b\s*:?|\s*:)(?:\*\*(?=\s))?")
_FONT = regex.compile(
    rf"\\(?:text(?:bf|it|rm|normal|tt)?|math(?:rm|bf|it)|mbox|emph|underline|boldsymbol)\s*{_BRACED}",
    regex.DOTALL,
)
_SPACING = regex.compile(r"(?<!\\)\\(?:[,;: ]|q?quad\b|displaystyle\b)|(?<=\S)~")
_WRAPPERS = (
    *((mark, mark) for mark in ("$$", "$", "***", "**", "*", "__", "_", "`", '"', "'")),
    (r"\(", r"\)"),
    (r"\[", r"\]"),
    ("\u201c", "\u201d"),
    ("\u300c", "\u300d"),
)
_NOT_A_DELIMITER = regex.compile(r"(?<=[\w)])\*+(?=[-\w(])|\\\$|(?<=\w)'(?=\w)")
"""A product, a dollar sign and an apostrophe."""
_IN_BRACKETS = regex.compile(r"(?:(?i:option|choice) )?(?|\((\p{L}|[\d.]+)\)|(\p{L})\)?)")
_FULL_STOPS = ".\u3002\u0964"


def marked_answers(text: str) -> list[str]:
    """The different answers that it marks: in boxes, else between tags, else after a closing `####`."""
    text = text.strip()
    found = [box["unbraced"] or box["braced"][1:-1] for box in _BOX.finditer(text)] if "\\" in text else []
    found = found or _TAGGED.findall(text) or _AFTER_HASHES.findall(text.rpartition("\n")[2])
    return list(dict.fromkeys(strip_markup(answer) for answer in found))


def given_answers(text: str) -> list[str]:
    """The marked answers, or else the whole text. All of them must be right, or guessing would score."""
    marked = marked_answers(text)
    if len(marked) > MAX_MARKED:
        return [""]
    return marked or [strip_markup(_LEAD_IN.sub("", strip_markup(text)))]


def true_answer(truth: str) -> str:
    """A truth may be a worked solution, and one with several boxes has several parts."""
    return ", ".join(marked_answers(truth)) or given_answers(truth)[0] or strip_markup(truth)


def strip_markup(text: str) -> str:
    """Without a full stop, and without quotes, emphasis or maths delimiters around the whole."""
    for _ in range(MAX_DEPTH):
        inner = _unwrapped(text.strip())
        if inner == text:
            break
        text = inner
    return text


def without_fonts(text: str) -> str:
    """LaTeX's fonts and spacing become plain spaces."""
    count = 1
    while count:
        text, count = _FONT.subn(lambda font: f" {font['braced'][1:-1]}", text)
    return " ".join(_SPACING.sub(" ", text).replace("\\!", "").split())


def _unwrapped(text: str) -> str:
    if len(text) > 1 and text[-1] in _FULL_STOPS and not text.endswith(("..", "\\right.")):
        return text[:-1]
    for opening, closing in _WRAPPERS:
        inner = text[len(opening) : -len(closing)]
        is_wrapped = inner and text.startswith(opening) and text.endswith(closing)
        if is_wrapped and closing not in _NOT_A_DELIMITER.sub("", inner):
            return inner
    font = _FONT.fullmatch(text)
    if font:
        return font["braced"][1:-1]
    bracketed = _IN_BRACKETS.fullmatch(text)
    if bracketed:
        return bracketed[1]
    return text
