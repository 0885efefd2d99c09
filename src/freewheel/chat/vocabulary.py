"""A tokenizer that can tell a template's markup from text that only looks like it."""

import json
import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

# A Unicode noncharacter. Put inside a marker's text, it stops that text from matching the marker.
BREAK = "\ufdd0"
_ESCAPED = re.compile(f"{BREAK}(?:{BREAK}|\ufdd1)")
_SPELLED_OUT = re.compile(r"\\ufdd0\\u(fdd[01])")
"""An escape, as Python's `repr` and ASCII-only JSON write it."""


class Vocabulary:
    """Escape text before it goes into a template; `encode` then gives it ordinary tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._marker_free: Tokenizer | None = None
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        # Qwen's <tool_response> and <think> are markers too, though they aren't flagged as special.
        self._markers = self.special | {
            token.content: index
            for index, token in added.items()
            if re.fullmatch(r"[<\[].+[>\]]", token.content)
        }
        self._any_marker = _alternatives(self._markers)
        self._special_marker = _alternatives(self.special)

    def has_marker(self, text: str) -> bool:
        return text in self._markers

    def escape(self, text: str, *, special_only: bool = False) -> str:
        """Keep `text` from forming markers. An assistant's text may form those that aren't special."""
        pattern = self._special_marker if special_only else self._any_marker
        text = text.replace(BREAK, BREAK * 2)
        text = text.replace("\\ufdd", f"\\{BREAK}\ufdd1ufdd")  # or `restore_escapes` might take it for one
        while pattern.search(text):
            text = pattern.sub(lambda found: f"{found[0][0]}{BREAK}\ufdd1{found[0][1:]}", text)
        return text

    def encode(self, text: str) -> list[int]:
        if BREAK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        tokens: list[int] = []
        for index, part in enumerate(self._any_marker.split(text)):  # text and markers alternate
            if index % 2:
                tokens.append(self._markers[part])
            else:
                part = _ESCAPED.sub(lambda found: BREAK if found[0] == BREAK * 2 else "", part)
                tokens += self._without_markers().encode(part, add_special_tokens=False).ids
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def _without_markers(self) -> Tokenizer:
        if self._marker_free is None:
            definition = json.loads(self._tokenizer.to_str())
            definition["added_tokens"] = []
            self._marker_free = Tokenizer.from_str(json.dumps(definition))
        return self._marker_free


def restore_escapes(rendered: str) -> str:
    """A template that prints a list or an object as Python does spells out the escapes in its strings."""
    return _SPELLED_OUT.sub(lambda found: BREAK + chr(int(found[1], 16)), rendered)


def _alternatives(markers: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((marker for marker in markers if len(marker) > 1), key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first)) or "(?!)"  # with no markers, nothing matches
    return re.compile(f"({pattern})")
