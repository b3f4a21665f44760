"""Sizes from headers, against Pillow's own decoding."""

import io
import struct
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from prebake.images import pictures
from tests.images.drawing import draw, saved


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF"])
@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
def test_the_size_is_that_of_the_upright_image(form, orientation):
    data = saved(draw(40, 24), form, orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert pictures.measure(data) == upright.size
    assert pictures.decode(data).tobytes() == upright.tobytes()
    assert pictures.is_image(data)


@pytest.mark.parametrize("form, orientation", [("JPEG", 6), ("JPEG", None), ("PNG", None), ("PNG", 6), ("WEBP", 8)])
def test_no_pixel_is_decoded(form, orientation, monkeypatch):
    data = saved(draw(40, 24), form, orientation)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert pictures.measure(data) == ((24, 40) if orientation else (40, 24))


@pytest.mark.parametrize(
    "form, options",
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("PNG", {}),
        ("PNG", {"orientation": 6}),
        ("WEBP", {}),
        ("GIF", {}),
    ],
)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.95])
def test_a_cut_file_is_found(form, options, share):
    data = saved(draw(200, 200), form, **options)
    with pytest.raises(pictures.UnusableImage, match="cut short"):
        pictures.measure(data[: int(share * len(data))])


def test_a_thumbnail_does_not_hide_a_cut_and_a_trailer_is_no_damage():
    data = saved(draw(200, 200), comment=saved(draw(8, 8)))
    assert pictures.measure(data + b"a motion photo's video") == (200, 200)
    with pytest.raises(pictures.UnusableImage, match="cut short"):
        pictures.measure(data[:-500])


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [9_500, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    data = saved(draw(8, 8), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(pictures.UnusableImage, match="more than 89,478,485 pixels"):
        pictures.measure(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_an_opened_image_keeps_its_file_unless_it_may_have_changed():
    data = saved(draw(40, 24), orientation=6)
    image = Image.open(io.BytesIO(data))
    assert pictures.encode(image) == data
    image.putpixel((0, 0), (1, 2, 3))
    assert pictures.decode(pictures.encode(image)).tobytes() == ImageOps.exif_transpose(image).tobytes()


@pytest.mark.parametrize(
    ("form", "dtype", "white"), [("PNG", "uint16", 65535), ("TIFF", "float32", 1), ("TIFF", "int32", 65535)]
)
def test_deep_images_keep_their_shades(form, dtype, white):
    shades = np.array([[0, 51, 102], [153, 204, 255]])
    image = Image.fromarray((shades / 255 * white).astype(dtype))
    image.save(file := io.BytesIO(), form)
    for data in (file.getvalue(), pictures.encode(image)):
        assert np.asarray(pictures.decode(data).convert("RGB"))[..., 0].tolist() == shades.tolist()


def test_a_lack_of_memory_is_not_called_damage(monkeypatch):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "BMP")
    monkeypatch.setattr(ImageFile.ImageFile, "load", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        pictures.measure(file.getvalue())
