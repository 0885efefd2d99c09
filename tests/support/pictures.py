"""Pictures of noise, in the forms in which users send them."""

import base64
import io

import numpy as np
import PIL.Image


def picture(seed, width=24, height=24):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1"))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def part_of(data):
    return url_part(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def text_part(text):
    return {"type": "text", "text": text}
