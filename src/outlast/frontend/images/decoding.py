"""Opens an image as a person would see it: upright, in RGB, and on white where it is transparent."""

import contextlib
import io
import os
from typing import Any, NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from outlast.common import checks
from outlast.common.errors import InvalidInputError

MAX_PIXELS = 1 << 26
MAX_FILE_BYTES = 256 << 20
_MAX_ASPECT = 200  # Qwen's processor refuses more, and CLIP's would enlarge such an image to gigabytes
_OVERSHOOT = 1.25  # resampling leaves values a little past black and white
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow knows more, some of which start other programs


def _refuse(why: str) -> NoReturn:
    raise InvalidInputError(f"The image {why}.", "image")


def file_bytes(source: object) -> bytes | None:
    """Returns the bytes of an image that is still encoded. Decoding a lazy PIL image would keep its pixels alive."""
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return read_file(source)
    lazy: Any = source
    if isinstance(source, Image.Image) and source.format in _FORMATS and getattr(source, "tile", None):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if source.tell() == 0 and not lazy.decoderconfig:
                if isinstance(lazy.fp, io.BytesIO):
                    return lazy.fp.getvalue()
                if isinstance(lazy.fp.raw, io.FileIO):  # a decompressing file has a descriptor too
                    return os.pread(lazy.fp.fileno(), min(os.fstat(lazy.fp.fileno()).st_size, MAX_FILE_BYTES), 0)
    return None


def is_image(path: os.PathLike[str]) -> bool:
    with contextlib.suppress(Exception), Image.open(os.fspath(path), formats=_FORMATS):
        return True
    return False


def read_file(path: os.PathLike[str], max_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        if not os.path.isfile(path):  # a pipe or a device would never end
            _refuse(f"{os.fspath(path)!r} {'is not a file' if os.path.exists(path) else 'does not exist'}")
        if os.path.getsize(path) > max_bytes:
            _refuse(f"{os.fspath(path)!r} is larger than the limit of {max_bytes:,} bytes")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        _refuse(f"{os.fspath(path)!r} cannot be read: {error.strerror}")


def open_image(source: object) -> Image.Image:
    """Decodes a file's bytes, a PIL image or an array, without modifying the caller's object."""
    try:
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else _as_image(source)
        _check_size(*image.size)
        image.load()
        orientation = _orientation(image)
        image = _in_rgb(image)
    except InvalidInputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        _refuse(f"has more than the limit of {MAX_PIXELS:,} pixels")
    except UnidentifiedImageError:
        _refuse("is not a JPEG, PNG, WebP, GIF, BMP or TIFF file, or its beginning is damaged")
    except Exception as error:  # each of Pillow's decoders raises its own exceptions
        _refuse(f"is cut short, damaged or closed: {error}")
    image.info = {}  # exif_transpose rewrites the metadata, which fails if any of it is broken
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    longest = _MAX_ASPECT * min(image.size)
    return image.resize((min(image.width, longest), min(image.height, longest)))


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        _refuse(f"has {width:,} x {height:,} pixels, and must have from 1 to {MAX_PIXELS:,}")


def _as_image(source: object) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if not hasattr(source, "__array__"):
        checks.refuse("image", "a PIL image, an array, a file's bytes or a pathlib.Path", source)
    values = np.asarray(source)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)  # channels came first
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or values.shape[2:] not in [(), (1,), (3,), (4,)]:
        _refuse(f"is an array of {values.dtype} {list(np.asarray(source).shape)}, not of height, width and channels")
    _check_size(values.shape[1], values.shape[0])
    return _from_values(values[:, :, 0] if values.shape[2:] == (1,) else values)


def _from_values(values: Any) -> Image.Image:
    """Converts an array to 8 bits. White is 255 in uint8, 65535 in uint16, and otherwise inferred from the maximum."""
    if values.dtype != np.uint8:
        least, most = float(values.min()), float(values.max())
        is_16_bit = most > 255 * _OVERSHOOT or (values.dtype.kind, values.dtype.itemsize) == ("u", 2)
        white = 65535 if is_16_bit else 1 if most <= _OVERSHOOT and values.dtype.kind in "bf" else 255
        is_unclear = values.dtype.kind == "f" and _OVERSHOOT < most < 8  # as likely too bright as nearly black
        if is_unclear or not white * (1 - _OVERSHOOT) <= least <= most <= white * _OVERSHOOT:
            _refuse(f"has values from {least:g} to {most:g}, where black is 0 and white is 1, 255 or 65535")
        values = np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(values)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # viewers show an image whose EXIF is broken
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
        values = np.asarray(image)
        if isinstance(clear := image.info.get("transparency"), int):
            values = np.where(values == clear, 65535, values)
        image = _from_values(values.astype(np.uint16) if image.format == "PNG" else values)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
