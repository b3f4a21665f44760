"""The bytes of an image file: their size from the header, and their pixels. Pillow is imported when first needed."""

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from prebake.errors import require

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 89_478_485  # above this, Pillow warns of a decompression bomb at every step of training
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
_PNG_ROTATIONS = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")  # the chunks that may hold one
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class UnusableImage(Exception):
    """An image cannot be used. The cause continues a sentence that begins with "the image"."""

    def __init__(self, cause: str, way_out: str = "Replace it, or remove the record") -> None:
        super().__init__(cause)
        self.way_out = way_out


def measure(data: bytes) -> tuple[int, int]:
    """The width and height of an image once it is upright. JPEG, PNG and WebP files are checked without decoding."""
    pil = require("PIL.Image", "vision")
    try:
        image = pil.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise pil.DecompressionBombError
        return _upright_size(image, data)
    except (UnusableImage, MemoryError):  # a fault of the machine is no fault of the image
        raise
    except pil.DecompressionBombError:
        raise UnusableImage(f"has more than {MOST_PIXELS:,} pixels", "Scale it down") from None
    except Exception as error:  # each of Pillow's readers fails in its own way
        if isinstance(error, pil.UnidentifiedImageError) and not is_image(data):
            raise UnusableImage("is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file", "Convert it") from None
        raise UnusableImage("is cut short or damaged") from None


def _upright_size(image: Any, data: bytes) -> tuple[int, int]:
    if image.format in ("JPEG", "MPO"):
        if data.find(b"\xff\xd9", image.fp.tell()) < 0:  # the header has been read, and with it any thumbnail
            raise UnusableImage("is cut short or damaged")
    elif image.format == "PNG" and all(data.find(key, image.fp.tell()) < 0 for key in _PNG_ROTATIONS):
        image.verify()
    elif image.format != "WEBP":
        return decode(data).size
    # PNG's own method would decode the file, in case a rotation stands behind the pixels.
    orientation = require("PIL.Image", "vision").Image.getexif(image).get(_ORIENTATION)
    width, height = image.size
    return (height, width) if orientation in _SIDEWAYS else (width, height)


def decode(data: bytes) -> "Image":
    """An image's first frame, turned as its EXIF data asks."""
    image: Image = require("PIL.Image", "vision").open(io.BytesIO(data), formats=FORMATS)
    require("PIL.ImageOps", "vision").exif_transpose(image, in_place=True)
    return _in_8_bits(image)


def _in_8_bits(image: "Image") -> "Image":
    """Converting a deeper image to RGB would clip it to white or black, so it is scaled by the range that it uses."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((limit for limit in usual if high <= limit), high)
    levels = ((values - low) * 255 / (white - low)).round().astype(np.uint8)
    scaled: Image = require("PIL.Image", "vision").fromarray(levels)
    return scaled


def is_image(data: bytes) -> bool:
    """Whether these bytes begin as an image file does."""
    return data.startswith(_SIGNATURES) or data[4:12] == b"ftypavif"


def encode(image: Any) -> bytes:
    """A Pillow image's own file. Once it has been decoded it may have been changed, so it then becomes a PNG file."""
    if getattr(image, "tile", None) and image.fp and image.format in (*FORMATS, "MPO") and not image.tell():
        position = image.fp.tell()
        image.fp.seek(0)
        data: bytes = image.fp.read()
        image.fp.seek(position)
        return data
    file = io.BytesIO()
    plain = image if image.mode in _PNG_MODES else _in_8_bits(image).convert("RGB")
    plain.save(file, "PNG", exif=image.getexif() or None)
    return file.getvalue()


def data_url(data: bytes) -> str:
    return "data:image;base64," + base64.b64encode(data).decode()


def thumbnail(data: bytes, side: int) -> str:
    """A small copy, as an address that a page can show."""
    image, file = decode(data).convert("RGBA"), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "WEBP")
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
