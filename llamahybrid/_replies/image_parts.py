"""The images in a chat's messages: from `image_url` parts to pixels, and to their places in the prompt."""

from __future__ import annotations

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamahybrid._engine.images import MEDIA_MARKER, Pixels
from llamahybrid._replies.image_download import download

MOST_BYTES, MOST_PIXELS = 64 << 20, 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# A template may reorder messages, so each image's marker carries its number.
NUMBERED = re.compile(rf"{MEDIA_MARKER}(\d+){MEDIA_MARKER}")


def has_images(messages: Any) -> bool:
    listed = messages if isinstance(messages, Sequence) else ()
    return any(_is_image(part) for message in listed for part in _parts(message))


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def with_markers(messages: Sequence[Any]) -> tuple[list[Any], list[Pixels]]:
    """The messages with a marker in the place of each image, and the images."""
    marked, images = list(messages), list[Pixels]()
    for index, message in enumerate(marked):
        parts = list(_parts(message))
        for number, part in enumerate(parts):
            if _is_image(part):
                marker = f"{MEDIA_MARKER}{len(images)}{MEDIA_MARKER}"
                parts[number] = {"type": "media_marker", "text": marker}
                marked[index] = {**message, "content": parts}
                images.append(_read(part.get("image_url"), f"messages[{index}].content[{number}]"))
    return marked, images


def in_order(prompt: str, images: Sequence[Pixels]) -> tuple[str, list[Pixels]]:
    """The rendered prompt with one plain marker for each image, and the images as it has them."""
    numbers = [int(number) for number in NUMBERED.findall(prompt)]
    if set(numbers) != set(range(len(images))):
        raise ValueError("the model's chat template leaves out a message that has an image")
    return NUMBERED.sub(MEDIA_MARKER, prompt), [images[number] for number in numbers]


def _read(given: Any, place: str) -> Pixels:
    source = given.get("url") if isinstance(given, Mapping) else given
    try:
        return decoded(_data_of(source))
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot read the image of {place}: {error}") from error


def _data_of(source: Any) -> bytes:
    """A string never names a file, as programs pass on messages from their own users."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, os.PathLike):
        return file_data(Path(source))
    scheme, _, rest = source.partition(":") if isinstance(source, str) else ("", "", "")
    if scheme.lower() in ("http", "https"):
        return download(source, MOST_BYTES + 1)
    kind, _, encoded = rest.partition(",")
    if scheme.lower() != "data" or not kind.lower().endswith(";base64"):
        raise ValueError(
            "its url must be a base64 data URL, an http or https URL, bytes, or a file's pathlib.Path"
        )
    try:
        return base64.b64decode("".join(encoded.split()) + "==")
    except binascii.Error as error:
        raise ValueError(f"its base64 is damaged: {error}") from None


def file_data(path: Path) -> bytes:
    """Enough of it to tell that it is too large."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with path.open("rb") as file:
        return file.read(MOST_BYTES + 1)


def media_type(data: bytes) -> str | None:
    """None if it is no image."""
    from PIL import Image  # slow to import

    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            return image.get_format_mimetype()
    except Image.DecompressionBombError as error:
        raise ValueError(f"it has more than {MOST_PIXELS:,} pixels") from error
    except OSError:
        return None


def decoded(data: bytes) -> Pixels:
    """As a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps  # slow to import

    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
    if not media_type(data):
        raise ValueError(f"it is none of {', '.join(FORMATS)}")
    with Image.open(io.BytesIO(data), formats=FORMATS) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        try:
            image = ImageOps.exif_transpose(stored)
        except SyntaxError as error:  # Pillow's word for some damage
            raise ValueError(f"it is damaged: {error}") from None
    if image.mode.startswith("I;16"):  # a conversion would clip it
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return Pixels(*image.size, image.convert("RGB").tobytes())
