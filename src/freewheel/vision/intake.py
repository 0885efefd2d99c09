"""Checks an image where it enters a run, so that no engine or trainer ever meets one that it can't read.

An image comes as its own bytes. Nothing here reads a path or fetches an address, whoever names one.
"""

import io
import sys
import warnings
from typing import Any

from freewheel.errors import InputError
from freewheel.extras import import_extra
from freewheel.image import Image

MAX_BYTES = 20 * 10**6
MAX_PIXELS = 40 * 10**6
MAX_ASPECT_RATIO = 100
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow knows many more, and opens some by running another program."""
_EXIF_ORIENTATION = 0x0112
_HOW_TO_SEND = (
    "Freewheel reads no file and fetches no address that a message names. "
    'Send "data:image/png;base64,...", or from an environment a PIL image'
)


def is_image_part(value: Any) -> bool:
    """Whether it is meant as an image: a PIL image, or a part in OpenAI's or in transformers' format."""
    return _is_picture(value) or (isinstance(value, dict) and value.get("type") in ("image_url", "image"))


def holds_pixels(value: Any) -> bool:
    """Whether it is an image itself, and not JSON that only names one."""
    if not is_image_part(value):
        return False
    source = _source_of(value)
    return _is_picture(source) or isinstance(source, bytes) or _is_data_url(source)


def read_image(part: Any) -> Image:
    """An upright, opaque image within the limits. Raises ValueError, which ends a sentence, if it is bad."""
    if not holds_pixels(part):
        raise ValueError(f"it holds no image. {_HOW_TO_SEND}")
    source = _source_of(part)
    try:
        image = _from_picture(source) if _is_picture(source) else _from_file(_bytes_of(source))
    except InputError as error:  # Pillow is missing
        raise ValueError(str(error).rstrip(".")) from None
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers fail in many ways on a damaged file
        raise ValueError(f"it is damaged ({error})") from None
    _check_bytes(len(image.data))
    return image


def open_picture(image: Image) -> Any:
    """As a PIL image. Only its header is read until its pixels are needed."""
    return _pillow("Image").open(io.BytesIO(image.data), formats=FORMATS)


def _source_of(part: Any) -> Any:
    if _is_picture(part):
        return part
    source = part.get("image_url") or part.get("image") or part.get("url")
    return source.get("url") if isinstance(source, dict) else source


def _is_picture(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever made a PIL image has imported it
    return pillow is not None and isinstance(value, pillow.Image)


def _is_data_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:") and ";base64," in value[:100]


def _bytes_of(source: str | bytes) -> Image:
    if isinstance(source, bytes):
        _check_bytes(len(source))
        return Image.of(source)
    _check_bytes(len(source) * 3 // 4 - 100)
    try:
        return Image.from_url(source)
    except ValueError:
        raise ValueError("its base64 is damaged") from None


def _from_file(image: Image) -> Image:
    """The file itself if it needs no change, so that it isn't compressed a second time."""
    pillow = _pillow("Image")
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            picture = open_picture(image)
    except pillow.UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file") from None
    except pillow.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels. Scale it down") from None
    _check_size(picture)
    picture.load()
    is_upright = picture.getexif().get(_EXIF_ORIENTATION, 1) == 1
    is_plain = picture.mode in ("RGB", "L", "P") and not picture.has_transparency_data
    if is_upright and is_plain and not getattr(picture, "is_animated", False):
        return image
    return _from_picture(picture)


def _from_picture(picture: Any) -> Image:
    _check_size(picture)
    upright = _pillow("ImageOps").exif_transpose(picture)
    if upright.mode.startswith("I;16"):  # converting would clip it to white
        upright = upright.convert("I").point(lambda value: value / 257)
    opaque = _pillow("Image").new("RGB", upright.size, "white")
    if upright.has_transparency_data:
        translucent = upright.convert("RGBA")
        opaque.paste(translucent, mask=translucent)
    else:
        opaque.paste(upright.convert("RGB"))
    file = io.BytesIO()
    if picture.format in ("JPEG", "MPO"):  # a photograph would be many times larger as a PNG
        opaque.save(file, "JPEG", quality=95)
    else:
        opaque.save(file, "PNG", compress_level=3)
    return Image.of(file.getvalue())


def _check_size(picture: Any) -> None:
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels, and the limit is {MAX_PIXELS:,}. Scale it down")
    if not width * height or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it has {width} by {height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times "
            "the other. Crop or pad it"
        )


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 10**6} MB. Scale it down")


def _pillow(module: str) -> Any:
    return import_extra(f"PIL.{module}", "vision", "An image")
