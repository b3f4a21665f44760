"""Images drawn for the tests."""

import io
import random

from PIL import Image, ImageDraw


def draw(width, height, seed=0, mode="RGB"):
    """Some coloured shapes, which differ with the seed and with any rotation."""
    rng, image = random.Random(seed), Image.new("RGBA", (width, height), (200, 220, 255, 0))
    for _ in range(6):
        x, y = rng.randrange(width), rng.randrange(height)
        ImageDraw.Draw(image).ellipse((x, y, x + width // 2, y + height // 3), (*rng.choices(range(256), k=3), 255))
    return image.convert(mode)


def saved(image, form="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()
