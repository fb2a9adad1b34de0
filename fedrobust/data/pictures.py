"""Encoded pictures, from files or as Hugging Face stores them, as bytes with channels first."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedrobust._util.errors import first_line
from fedrobust._util.indices import Indices
from fedrobust.data.columns import require_size
from fedrobust.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")
GREY_MODES = ("1", "L", "LA")


class Pictures:
    """Pictures of one size. They have one channel, until any of them shows colour.

    A source is a path or a parquet cell. `first` gives the size, unless all are cut to a `side`.
    """

    def __init__(self, count: int, first: Any, side: int | None = None) -> None:
        self._first, self._side = first, side
        picture = _opened(first)
        width, height = (side, side) if side else picture.size
        channels = 1 if picture.mode in GREY_MODES else 3
        require_size(count, count * channels * height * width)
        self._size = self._upright(first).size
        self.pixels = np.empty((count, *self.stacked([self.decode(first)]).shape[1:]), np.uint8)

    def decode(self, source: Any) -> Image.Image:
        picture = self._upright(source)
        if picture.size != self._size:
            other = self._first if isinstance(self._first, Path) else "another"
            raise InputError(
                f"the images differ in size: this is {picture.width}x{picture.height}, and "
                f"{other} is {self._size[0]}x{self._size[1]}; "
                "--image-size N (image_size=N) resizes and crops them all"
            )
        return picture

    def stacked(self, decoded: list[Image.Image]) -> NDArray[np.uint8]:
        """Return a batch, which has one channel unless it shows colour."""
        if any(picture.mode == "RGB" for picture in decoded):
            decoded = [it if it.mode == "RGB" else it.convert("RGB") for it in decoded]
        width, height = self._size
        content = np.frombuffer(b"".join(picture.tobytes() for picture in decoded), np.uint8)
        batch = np.moveaxis(content.reshape(len(decoded), height, width, -1), -1, 1)
        return batch[:, :1] if (batch[:, 1:] == batch[:, :1]).all() else batch

    def put(self, places: Indices | slice, batch: NDArray[np.uint8]) -> None:
        if batch.shape[1] > self.pixels.shape[1]:
            require_size(len(self.pixels), 3 * self.pixels.size)
            self.pixels = self.pixels.repeat(3, axis=1)
        self.pixels[places] = batch

    def _upright(self, source: Any) -> Image.Image:
        picture, side = _opened(source), self._side
        if not side:
            return _loaded(picture)
        picture.draft(None, (2 * side, 2 * side))  # a JPEG decodes much faster at a smaller size
        return ImageOps.fit(_loaded(picture), (side, side), Image.Resampling.BICUBIC)


def _opened(source: Any) -> Image.Image:
    content: bytes | None
    if isinstance(source, Path):
        # Given a path, Pillow maps a plain TIFF into memory, and garbles one that is turned.
        content = source.read_bytes()
    elif not (content := source.get("bytes") if isinstance(source, dict) else source):
        raise InputError("an image has no `bytes`; the file must hold the images, not their paths")
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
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
        picture.load()
        if "exif" in picture.info:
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
