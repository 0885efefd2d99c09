"""Takes known secrets out of free text, such as an error message that quotes a URL with its key."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from freewheel.key_shapes import looks_generated

HIDDEN = "(hidden)"
SHORTEST = 6
"""A shorter text would also be found where it means something else."""

_CREDENTIAL = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|(api|access|private)[-_]?(key|token)",
    re.IGNORECASE,
)
_MAYBE_CREDENTIAL = re.compile(r"(?<![A-Za-z])(?i:key|token|pass|pwd|pin|auth|pat)$|[a-z](Key|Token)$")
_OTHER_MEANING = re.compile(
    r"""
      ^secret (?![-_]? (access|api|key|token|pass|phrase|value|string|id)) [-_]? [a-z]  # a game's secret_word
    | (answer|question|prompt|text|label|input|output|target|sort|group|primary|foreign|cache) [-_]? key$
    | (^|[-_]) (bos|eos|pad|unk|sep|cls|mask|stop|start|end|special|think) [-_]? token$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"(sk-)?(ollama|lm-?studio|litellm|empty|dummy|unused|ignored|placeholder|anything|string|bearer|oauth2?"
    r"|(no|not|no-key)[-_ ](needed|required|used|set)|(dummy|fake|no)[-_]key)",
    re.IGNORECASE,
)
"""What people give a server that needs no key, or write where a key's type is meant."""
_URL_KEY = re.compile(r"""[?&](?:key|sig|signature)=([^\s&#"']+)""", re.IGNORECASE)
_URL_PATH = re.compile(r"https?://[^/\s]+(/\S+)")
_URL_PASSWORD = re.compile(r"://[^/\s:]*:(\S+)@")
_URL_USER = re.compile(r"://([^/\s:@]+):?@")
_URL_HOST = re.compile(r"(?<=[/@])[\w.-]+(:\d+)?(?=[/?#\s]|$)")
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?:(--[\w-]+)\s+|([\w-]+)=)["']?([^\s&"']+)""")
_OTHER_NAMED_VALUES = (
    re.compile(r"(?<=;) ?([\w-]+)=([^;]+)"),  # a connection string
    re.compile(r'"([\w-]+)"\s*:\s*"([^"]+)"'),  # JSON
    re.compile(r"\A([\w-]+): ((?:Bearer |Basic )?\S+)\Z"),  # a header
)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_SEPARATORS = re.compile(r"""[\s/?&#=:@,;"'()\[\]{}<>]+""")


class Secrets:
    """Secret values to find and hide in text, each also in its URL-encoded and JSON-escaped form."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self.add(values)

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            self._values |= {value, quote(value, safe="", errors="replace"), json.dumps(value)[1:-1]}
        if self._values:
            longest_first = sorted(self._values, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    @property
    def longest(self) -> int:
        """The bytes of the longest text that it looks for."""
        return max((len(value.encode(errors="replace")) for value in self._values), default=0)

    def including(self, values: Iterable[str]) -> "Secrets":
        both = Secrets()
        both._values = set(self._values)
        both.add(values)
        return both

    def joined_with(self, other: "Secrets") -> "Secrets":
        return self.including(other._values)

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [found.span() for found in self._pattern.finditer(text)] if self._pattern else []

    def found_in_json(self, text: str) -> list[str]:
        return sorted(value for value in self._values if json.dumps(value)[1:-1] in text)

    def hide(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text

    def hide_in_json(self, text: str) -> str:
        """In its keys and strings. A number may hold a password's digits by chance."""
        return _JSON_STRING.sub(lambda found: self.hide(found[0]), text)

    def hide_in(self, value: Any) -> Any:
        """In every string of a value that JSON can hold."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {key: self.hide_in(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide_in(child) for child in value]
        return self.hide(value) if isinstance(value, str) else value


def may_name_a_secret(name: str) -> bool:
    return bool(_CREDENTIAL.search(name) or _MAYBE_CREDENTIAL.search(name))


def secrets_in(name: str, text: str) -> set[str]:
    """The parts of a setting that could be a key or a password. Names, hosts and files' paths are not."""
    if os.path.isabs(text) and os.path.exists(text):
        return set()
    found = set(_labelled(name, text))
    is_prose = len(text.split()) > 3
    # The first match in each URL is its host, which an error has to be able to name.
    words = [_URL_HOST.sub("", word, count=1) if "://" in word else word for word in text.split()]
    for piece in _SEPARATORS.split(" ".join(words)):
        if _looks_random(piece) and len(piece) >= (16 if is_prose else 8):
            found.add(piece)
    return {secret for secret in found if len(secret) >= SHORTEST}


def secrets_in_environment() -> set[str]:
    """Most variables are harmless, so only those count whose name or form marks them as secret."""
    return {
        secret
        for name, text in os.environ.items()
        if not (os.path.isabs(text) and os.path.exists(text))
        for secret in _labelled(name, text)
        if len(secret) >= SHORTEST
    }


def without_credentials(value: Any, name: str = "") -> Any:
    """Settings with their keys and passwords hidden, so that changing one doesn't count as a change."""
    if isinstance(value, dict):
        return {key: without_credentials(child, str(key)) for key, child in value.items()}
    if isinstance(value, list):
        # In ["--api-key", "..."] the flag names the value that follows it.
        names = [word if str(word).startswith("--") and "=" not in word else name for word in ["", *value]]
        return [*map(without_credentials, value, names)]
    # An environment's `secret` alone may be what its agent has to find out.
    if isinstance(value, str) and name.lower() not in ("secret", "key"):
        return Secrets(filter(None, _labelled(name, value))).hide(value)
    return value


def redacted_url(url: str) -> str:
    """A URL that is safe to show: without its user, password and query."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def redacted_command(command: Sequence[str]) -> str:
    """A command that is safe to show: its program and its files, without the other arguments."""
    files = [word for word in command[1:] if os.path.isfile(word)]
    return " ".join([command[0], *map(os.path.basename, files)])


def _labelled(name: str, text: str) -> Iterator[str]:
    """What its name, or its place in a URL or a command, marks as a secret."""
    for password in _URL_PASSWORD.findall(text):
        yield from (password, unquote(password))
    yield from filter(_looks_random, _URL_USER.findall(text))  # with no password, the user is the token
    for key in _URL_KEY.findall(text):
        yield from (key, unquote(key))
    url = _URL_PATH.fullmatch(text)
    if url and re.search(r"(?<![a-z])(web)?hook", f"{name} {text}".lower()):
        yield url[1]  # whoever knows a webhook's path can post to it
        yield from filter(looks_generated, _SEPARATORS.split(url[1]))
    pairs = [(flag or key, value) for flag, key, value in _NAMED_VALUE.findall(text)]
    pairs += [pair for pattern in _OTHER_NAMED_VALUES for pair in pattern.findall(text)]
    for label, value in [(name, text), *pairs]:
        value = value.strip().removeprefix("Bearer ").removeprefix("Basic ")
        if _is_named_a_secret(label, value):
            yield from (value, unquote(value))


def _is_named_a_secret(name: str, value: str) -> bool:
    if not may_name_a_secret(name) or _is_placeholder(value):
        return False
    if _OTHER_MEANING.search(name):
        return looks_generated(value)
    if _CREDENTIAL.search(name):
        return True
    if name == "PWD" and os.path.isabs(value):  # the shell's working folder
        return False
    # A `key` that is one short word most often names a column.
    return not (name.lower().endswith("key") and re.fullmatch(r"[A-Za-z][a-z]{,8}", value))


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text))


def _looks_random(word: str) -> bool:
    is_marked = _CREDENTIAL.search(word) and not _is_a_label(word)
    return bool(is_marked) or looks_generated(word)


def _is_a_label(word: str) -> bool:
    return word.startswith("-") or bool(_CREDENTIAL.fullmatch(word))


KNOWN = Secrets(secrets_in_environment())
"""The secrets of this process's environment, and of every recipe that it has loaded."""
