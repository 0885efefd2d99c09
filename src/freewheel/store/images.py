"""The images of stored episodes. Each is kept once, and for as long as an episode refers to it."""

import re
from collections.abc import Collection
from contextlib import suppress

from freewheel.image import Image
from freewheel.store.episode_files.layout import read_text
from freewheel.store.episode_files.rows import Query, location_in, run_of

SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS images (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS image_uses (
    evaluation TEXT NOT NULL,  -- this and the next name a row of episodes
    id INTEGER NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (evaluation, id, digest)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS image_uses_by_digest ON image_uses (digest);
CREATE TRIGGER IF NOT EXISTS release_images AFTER DELETE ON episodes BEGIN
    DELETE FROM image_uses WHERE evaluation = old.evaluation AND id = old.id;
END;
CREATE TRIGGER IF NOT EXISTS delete_unused_image AFTER DELETE ON image_uses
WHEN NOT EXISTS (SELECT 1 FROM image_uses WHERE digest = old.digest) BEGIN
    DELETE FROM images WHERE digest = old.digest;
END;
COMMIT;
"""
_PREFIX = "stored-image:"
_DATA_URL = re.compile(r'"(data:image/[a-z]+;base64,[A-Za-z0-9+/=]+)"')
_REFERENCE = re.compile(f'"({_PREFIX}[0-9a-f]{{64}})"')


def take_out_images(details: str) -> tuple[str, set[Image]]:
    """An episode's JSON with a reference in place of each image's `data:` URL, and those images."""
    images = set()

    def reference(found: re.Match[str]) -> str:
        with suppress(ValueError):  # any text can look like such a URL
            image = Image.from_url(found[1])
            if image.url == found[1]:  # or it would not be read back as it was
                images.add(image)
                return f'"{_PREFIX}{image.digest}"'
        return found[0]

    return _DATA_URL.sub(reference, details), images


def add_images(query: Query, evaluation: str, id: int, images: Collection[Image]) -> None:
    for image in images:
        query("INSERT OR IGNORE INTO images VALUES (?, ?)", (image.digest, image.data))
        query("INSERT OR IGNORE INTO image_uses VALUES (?, ?, ?)", (evaluation, id, image.digest))


def image_urls(query: Query, evaluation: str, id: int, text: str) -> dict[str, str]:
    """The `data:` URL of each reference in `text`, which is JSON from that episode."""
    if not _REFERENCE.search(text):
        return {}
    rows = query(
        "SELECT digest, data FROM image_uses JOIN images USING (digest) WHERE evaluation = ? AND id = ?",
        (evaluation, id),
    )
    images = dict(map(tuple, rows))
    for (details,) in query("SELECT details FROM episodes WHERE evaluation = ? AND id = ?", (evaluation, id)):
        location = location_in(details)
        if location:
            images |= read_text(run_of(query), location).images
    return urls_of(images)


def urls_of(images: dict[str, bytes]) -> dict[str, str]:
    return {_PREFIX + digest: Image(digest, data).url for digest, data in images.items()}


def put_back_images(text: str, urls: dict[str, str]) -> str:
    return _REFERENCE.sub(lambda found: f'"{urls.get(found[1], found[1])}"', text) if urls else text
