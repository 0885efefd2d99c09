"""Where a sequence's images are."""

from collections.abc import Collection, Sequence

import numpy as np

from freewheel.image import FIRST_IMAGE_TOKEN, Image, ImageSpan


def find_spans(tokens: Sequence[int] | np.ndarray, images: Collection[Image]) -> list[ImageSpan]:
    """In order. `images` must hold all that the tokens stand for, and may hold more."""
    if not images:
        return []
    ids = np.asarray(tokens)
    is_image = ids >= FIRST_IMAGE_TOKEN
    continues = is_image & (ids % 2 == 1)
    breaks = np.append(np.flatnonzero(~continues), len(ids))
    by_ids = {image.ids: image for image in images}
    spans = []
    for start in np.flatnonzero(is_image & ~continues).tolist():
        end = int(breaks[np.searchsorted(breaks, start, "right")])
        spans.append(ImageSpan(by_ids[int(ids[start]), int(ids[start + 1])], start, end))
    return spans


def past_image(position: int, spans: Sequence[ImageSpan]) -> int:
    """The first place from `position` on at which a pass can end without cutting an image in two."""
    return next((span.end for span in spans if span.start < position < span.end), position)
