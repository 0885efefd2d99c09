"""An image as it passes between the parts of a run, and the tokens that stand for it in a trace.

In a trace, an image is a run of ids that no vocabulary has: one even id, and then an odd one over and over.
Both come from the image's hash, so whatever compares tokens, as both prefix caches do, tells images apart.
The model reads a marker, and not pixels, at the run's first position. So two images would be confused only
if both ids were equal, which is 60 bits.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

Content: TypeAlias = str | list[dict[str, Any]]
"""A checked message's content: text, or OpenAI's list of parts if there is an image among them."""

FIRST_IMAGE_TOKEN = 2**24
_ID_PAIRS = (2**31 - FIRST_IMAGE_TOKEN) // 2
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_IN_USE: "WeakValueDictionary[str, Image]" = WeakValueDictionary()
_BY_URL: "WeakValueDictionary[str, Image]" = WeakValueDictionary()
"""A history is rendered many times, and each of its images should be decoded and hashed only once."""


@dataclass(frozen=True)
class Image:
    """The bytes of an image file, named by their hash."""

    digest: str
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> "Image":
        """Equal bytes give one object, so a group's episodes share it, and a batch is sent one copy."""
        digest = hashlib.sha256(data).hexdigest()
        return _IN_USE.setdefault(digest, cls(digest, data))

    @classmethod
    def from_url(cls, url: str) -> "Image":
        """From a `data:` URL. Raises ValueError if its base64 is damaged."""
        image = _BY_URL.get(url)
        if image is None:
            _, _, encoded = url.partition(",")
            image = cls.of(base64.b64decode(encoded))
            _BY_URL[url] = image
        return image

    @property
    def url(self) -> str:
        return f"data:image/{file_format(self.data)};base64,{base64.b64encode(self.data).decode()}"

    @property
    def ids(self) -> tuple[int, int]:
        """The first token of its run, and the one that fills the rest."""
        first = int(self.digest[:16], 16) % _ID_PAIRS
        second = int(self.digest[16:32], 16) % _ID_PAIRS
        return FIRST_IMAGE_TOKEN + 2 * first, FIRST_IMAGE_TOKEN + 2 * second + 1

    def tokens(self, count: int) -> list[int]:
        first, rest = self.ids
        return [first] + [rest] * (count - 1)

    def as_part(self) -> dict[str, Any]:
        """As a part of a message's content, in OpenAI's format."""
        return {"type": "image_url", "image_url": {"url": self.url}}


class ImageSpan(NamedTuple):
    """The positions of one image's tokens, the markers at its ends included."""

    image: Image
    start: int
    end: int


def file_format(data: bytes) -> str | None:
    """Which of the formats that Freewheel takes a file begins like, as the end of its media type."""
    signature = _SIGNATURE.match(data)
    return signature.lastgroup if signature else None


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """In order, from messages that have been checked."""
    images: list[Image] = []
    for message in messages:
        if isinstance(message.get("content"), list):
            urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
            images += map(Image.from_url, urls)
    return images


def text_of(content: Content) -> str:
    """For whatever reads only text. Each image is written as `[image]`."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "[image]") for part in content)
