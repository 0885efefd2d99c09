"""Puts the tokens of a conversation's images where its chat template has left room for them."""

from collections.abc import Callable, Sequence

from jinja2 import TemplateError

from freewheel.image import images_in
from freewheel.records import Message
from freewheel.vision.processor import ImageProcessor


class ImageTokens:
    """Given a reason in place of a processor, it refuses every image with that reason."""

    def __init__(self, processor: ImageProcessor | str) -> None:
        self._processor = processor
        self.placeholder = None if isinstance(processor, str) else processor.family.placeholder
        """What the template writes for an image."""

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """With each image as transformers' processors show one to a template: only its type."""
        shown = []
        for message in messages:
            if isinstance(message["content"], list):
                self._usable_processor()
                parts = [part if "text" in part else {"type": "image"} for part in message["content"]]
                message = message | {"content": parts}
            shown.append(message)
        return shown

    def encode(self, text: str, messages: Sequence[Message], encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens of `text`, which the template rendered from `messages`."""
        images = images_in(messages)
        if not images:
            return encode(text)
        processor = self._usable_processor()
        family = processor.family
        # One token holds each image's place, so that the text around it is split as the processor splits it.
        tokens = encode(
            text.replace(family.placeholder, family.padding + family.image_token + family.padding)
        )
        image_token = encode(family.image_token)[-1]
        if tokens.count(image_token) != len(images):
            raise TemplateError(
                f"there are {len(images)} images, and it shows {tokens.count(image_token)} of them"
            )
        remaining = iter(images)
        expanded = []
        for token in tokens:
            if token == image_token:
                image = next(remaining)
                expanded += image.tokens(len(encode(processor.markup(image))))
            else:
                expanded.append(token)
        return expanded

    def _usable_processor(self) -> ImageProcessor:
        if isinstance(self._processor, str):
            raise TemplateError(f"there is an image, and {self._processor}")
        return self._processor
