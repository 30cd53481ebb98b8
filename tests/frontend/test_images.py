import gzip
import io
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from outlast.frontend.images.decoding import file_bytes, open_image
from outlast.frontend.images.gemma4 import Gemma4ImageProcessor
from tests.support.checkpoints import IS_OLD_TRANSFORMERS
from tests.support.vision import noise, saved

COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0, 0, 0], [255, 255, 255], [128, 128, 128]]], np.uint8
)
UPRIGHT = Image.fromarray(COLOURS.repeat(32, 0).repeat(32, 1))


def patches(source):
    """The colour in the middle of each square."""
    image = open_image(source)
    assert (image.mode, image.size) == ("RGB", UPRIGHT.size)
    return np.asarray(image)[16::32, 16::32].astype(int)


FILES = {
    **{kind: saved(UPRIGHT, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")},
    "CMYK JPEG": saved(UPRIGHT.convert("CMYK"), "JPEG"),
    "progressive JPEG": saved(UPRIGHT, "JPEG", progressive=True),
    "palette PNG": saved(UPRIGHT.quantize(6)),
    "animated GIF": saved(UPRIGHT, "GIF", save_all=True, append_images=[noise(96, 64)]),
    "broken EXIF": saved(UPRIGHT, "PNG", exif=b"Exif\0\0nonsense"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_shows_the_same_colours(name):
    for source in (FILES[name], Image.open(io.BytesIO(FILES[name]))):
        assert abs(patches(source) - COLOURS).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    undone, exif = UPRIGHT.copy(), Image.Exif()
    undone.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif[0x0112] = orientation
    data = saved(ImageOps.exif_transpose(undone), kind, exif=exif)
    (loaded := Image.open(io.BytesIO(data))).load()
    for source in (data, loaded, loaded):  # twice, since the caller's own must not be turned
        assert abs(patches(source) - COLOURS).max() <= 4


def test_transparency_lies_on_white():
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 9, 9, 9])
    cases = [
        (saved(palette, transparency=0), [255, 9]),
        (saved(palette, transparency=bytes([128, 255])), [127, 9]),
        (saved(palette, "GIF", transparency=0, optimize=False), [255, 9]),
        (saved(Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 191]]], np.uint8))), [255, 64]),
        (saved(Image.fromarray(np.array([[[0, 0], [50, 255]]], np.uint8))), [255, 50]),
        (saved(Image.fromarray(np.array([[7, 25700]], np.uint16)), transparency=7), [255, 100]),
    ]
    assert [np.asarray(open_image(data))[0, :, 1].tolist() for data, _ in cases] == [seen for _, seen in cases]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(("values", "seen"), [([0, 32896, 65535], [0, 128, 255]), ([0, 100, 255], [0, 0, 1])])
def test_sixteen_bit_grey_is_scaled(kind, values, seen):
    data = saved(Image.fromarray(np.array([values], np.uint16)), kind)
    assert np.asarray(open_image(data))[0, :, 0].tolist() == seen


def test_arrays():
    values = np.asarray(UPRIGHT)
    for form in (values, values.transpose(2, 0, 1), values / 255, values.astype(np.float32), values.astype(int)):
        assert (patches(form) == COLOURS).all()
    assert (patches(values[:, :, 0]) == COLOURS[:, :, :1]).all()


@pytest.mark.parametrize("white", [1, 255])
def test_floats_that_overshoot_are_clipped(white):
    values = np.array([[-0.02, 0.2, 1.03]]) * white
    assert np.asarray(open_image(values))[0, :, 0].tolist() == [0, 51, 255]


def claiming(width, height):
    """A PNG of a hundred bytes."""
    data = saved(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((saved(noise(96, 64), kind)[:-400], "cut short") for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")),
        (b"", "is not a JPEG"),
        (b"<html>Not found</html>", "is not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not a JPEG"),
        (claiming(10_000, 10_000), "10,000 x 10,000 pixels"),
        (claiming(60_000, 60_000), "more than the limit of 67,108,864 pixels"),
        (np.zeros((0, 5, 3), np.uint8), "5 x 0 pixels"),
        (np.zeros((5, 5, 7)), "not of height, width and channels"),
        (np.full((5, 5), np.nan), "values from nan"),
        (np.array([[-1.0, 1.0]]), "values from -1 to 1"),
        (np.array([[0.0, 2.5]]), "values from 0 to 2.5"),
        ("cat.png", "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused_with_the_cause(source, message):
    with pytest.raises(ValueError, match=message):
        open_image(source)


def test_a_callers_unread_image_stays_unread(tmp_path):
    (path := tmp_path / "wrong-name.txt").write_bytes(FILES["JPEG"])
    with Image.open(path) as image:
        assert file_bytes(image) == file_bytes(path) == FILES["JPEG"]
        assert image.tile
        image.thumbnail((9, 9))
        assert file_bytes(image) is None


def test_an_image_opened_from_a_compressed_file(tmp_path):
    (path := tmp_path / "image.png.gz").write_bytes(gzip.compress(FILES["PNG"]))
    with gzip.open(path) as file, Image.open(file) as image:
        assert (patches(file_bytes(image) or image) == COLOURS).all()


@pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="it has no image processor for Gemma 4")
@pytest.mark.parametrize("size", [(640, 480), (1, 1), (48, 48), (7, 1400), (2000, 10), (900, 13), (333, 77), (120, 84)])
@pytest.mark.parametrize("tokens", [70, 280])
def test_gemma_4_resizes_as_transformers_does(size, tokens):
    image = noise(*size)
    [ours] = Gemma4ImageProcessor()([image], side=12, max_soft_tokens=tokens)["pixel_values"]
    theirs = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=tokens, do_rescale=False)
    result = theirs(images=[image], input_data_format="channels_last")
    columns, rows = result["image_position_ids"][0].max(0) + 1
    patches = result["pixel_values"][0][: rows * columns].reshape(rows, columns, 4, 4, 3)
    assert np.array_equal(ours, patches.transpose(4, 0, 2, 1, 3).reshape(3, 4 * rows, 4 * columns))


def test_gemma_4_finds_its_settings_within_those_of_the_whole_processor(tmp_path):
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_soft_tokens": 560, "size": null}}')
    assert Gemma4ImageProcessor.from_pretrained(tmp_path).max_soft_tokens == 560
