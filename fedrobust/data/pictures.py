"""Encoded pictures, from files or as Hugging Face stores them, as bytes with channels first."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedrobust._util.errors import first_line
from fedrobust.data.federation import Indices, require_size
from fedrobust.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")
GREY_MODES = ("1", "L", "LA")


class Pictures:
    """Pictures of one size. They have one channel, until any of them shows colour.

    A source is a path or a parquet cell. `first` gives the size, unless all are cut to a `side`.
    """

    def __init__(self, count: int, first: Any, side: int | None = None) -> None:
        self._first, self._side = first, side
        with _opened(first) as picture:
            width, height = (side, side) if side else picture.size
            channels = 1 if picture.mode in GREY_MODES else 3
            require_size(count, count * channels * height * width)
        self._size = width, height = self._upright(first).size
        self.bytes_each = 3 * width * height
        self.pixels = np.empty((count, *self._batch(self.decode(first)).shape[1:]), np.uint8)

    def decode(self, source: Any) -> bytes:
        """Return a picture's pixels as RGB."""
        picture = self._upright(source)
        if picture.size != self._size:
            other = self._first if isinstance(self._first, Path) else "another"
            raise InputError(
                f"the images differ in size: this is {picture.width}x{picture.height}, and "
                f"{other} is {self._size[0]}x{self._size[1]}; "
                "--image-size N (image_size=N) resizes and crops them all"
            )
        return (picture if picture.mode == "RGB" else picture.convert("RGB")).tobytes()

    def put(self, places: Indices | slice, decoded: bytes) -> None:
        """Store pictures, given one after another."""
        batch = self._batch(decoded)
        if batch.shape[1] > self.pixels.shape[1]:
            require_size(len(self.pixels), 3 * self.pixels.size)
            self.pixels = self.pixels.repeat(3, axis=1)
        self.pixels[places] = batch

    def _batch(self, decoded: bytes) -> NDArray[np.uint8]:
        width, height = self._size
        rgb = np.frombuffer(decoded, np.uint8).reshape(-1, height, width, 3)
        batch = np.ascontiguousarray(np.moveaxis(rgb, -1, 1))
        return batch[:, :1] if (batch[:, 1:] == batch[:, :1]).all() else batch

    def _upright(self, source: Any) -> Image.Image:
        with _opened(source) as opened:
            if self._side:
                # A JPEG decodes much faster at a fraction of its size.
                opened.draft(None, (2 * self._side, 2 * self._side))
            picture = _loaded(opened)
        if self._side:
            return ImageOps.fit(picture, (self._side, self._side), Image.Resampling.BICUBIC)
        return picture


def _opened(source: Any) -> Image.Image:
    if not isinstance(source, Path):
        content = source.get("bytes") if isinstance(source, dict) else source
        if not content:
            raise InputError(
                "an image has no `bytes`; the file must hold the images, not their paths"
            )
        source = io.BytesIO(content)
    try:
        return Image.open(source, formats=FORMATS)
    except UnidentifiedImageError:
        raise InputError(f"an image is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InputError(str(error)) from None


def _loaded(picture: Image.Image) -> Image.Image:
    """Return it turned as its camera says, in grey or RGB, unless that would lose its content."""
    if picture.mode.startswith(("I", "F")):
        raise InputError("it has an image of more than 8 bits a channel; save them with 8")
    # A camera's further frames (MPO) are previews.
    if picture.format != "MPO" and getattr(picture, "is_animated", False):
        raise InputError("an image has several frames or pages; save each as an image of its own")
    try:
        ImageOps.exif_transpose(picture, in_place=True)
    except (OSError, SyntaxError) as error:  # Pillow's error for a broken chunk
        raise InputError(f"an image is damaged or cut short ({first_line(error)})") from None
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        layers = np.asarray(picture).reshape(-1, 4)
        varies = (layers != layers[0]).any(axis=0)
        if varies[3] and not varies[:3].any():
            raise InputError("an image is drawn in transparency alone; give it a background")
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
