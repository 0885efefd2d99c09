"""The last prompt of each conversation, which a worker holds so that it is sent only what has changed."""

from array import array
from dataclasses import replace
from typing import NamedTuple

from freewheel.engines.protocol import Request
from freewheel.image import Image


class Continuation(NamedTuple):
    """Says that a request's `prompt` lacks its beginning."""

    conversation: int
    shared: int
    """How many tokens of the conversation's last prompt come first."""


class HeldPrompts:
    """The worker's side. Requests must be restored in the order in which they were sent."""

    def __init__(self) -> None:
        self._prompts: dict[int, array[int]] = {}
        self._images: dict[int, list[Image]] = {}

    def __len__(self) -> int:
        return len(self._prompts)

    def restore(self, request: Request, continuation: Continuation | None) -> Request:
        """The request with its whole prompt, and the images of its conversation so far."""
        if continuation is None:
            return request
        prompt = array("i", request.prompt)
        if continuation.shared:
            prompt = self._prompts[continuation.conversation][: continuation.shared] + prompt
        self._prompts[continuation.conversation] = prompt
        images = [*self._images.get(continuation.conversation, ()), *request.images]
        self._images[continuation.conversation] = images
        return replace(request, prompt=prompt, images=images)

    def forget(self, conversation: int) -> None:
        del self._prompts[conversation]
        del self._images[conversation]
