"""The pages of the manual, and the code, commands and links in them."""

import re
from dataclasses import dataclass
from pathlib import Path

from support.paths import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """A Python block begins with a comment that names its file."""
        return self.text.splitlines()[0].removeprefix("# ")


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    """The page with its fenced blocks blanked, so that line numbers hold."""
    return FENCE.sub(lambda block: "\n" * block[0].count("\n"), read(page))


def blocks(language=None, pages=PAGES):
    found = []
    for page in pages:
        text = read(page)
        for block in FENCE.finditer(text):
            if language in (None, block[1]):
                found.append(Snippet(page, _line_of(block, text), block[1], block[2]))
    return found


def inline_code():
    found = []
    for page in PAGES:
        text = prose(page)
        for span in re.finditer(r"`([^`]+)`", text):
            found.append(Snippet(page, _line_of(span, text), "inline", span[1]))
    return found


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def _line_of(match, text):
    return text.count("\n", 0, match.start()) + 1
