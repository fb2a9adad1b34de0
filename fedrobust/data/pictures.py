"""Encoded pictures, as Hugging Face stores them, decoded into bytes with channels first."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from fedrobust.data.federation import Indices, require_size
from fedrobust.errors import InputError

FORMATS = ("PNG", "JPEG", "BMP", "WEBP")


class Pictures:
    """Pictures of one size. They have one channel, until any of them shows colour."""

    def __init__(self, count: int) -> None:
        self.pixels: NDArray[np.uint8] = np.empty((count, 0, 0, 0), np.uint8)
        self._size: tuple[int, int] | None = None

    def put(self, places: Indices, cells: list[Any]) -> None:
        decoded = [self._decode(cell) for cell in cells]
        if any(picture.mode == "RGB" for picture in decoded):
            decoded = [picture.convert("RGB") for picture in decoded]
        width, height = decoded[0].size
        content = np.frombuffer(b"".join(picture.tobytes() for picture in decoded), np.uint8)
        batch = np.moveaxis(content.reshape(len(decoded), height, width, -1), -1, 1)
        if (batch[:, 1:] == batch[:, :1]).all():
            batch = batch[:, :1]
        if batch.shape[1] > self.pixels.shape[1]:
            require_size(len(self.pixels), 3 * self.pixels.size)
            self.pixels = self.pixels.repeat(3, axis=1)
        self.pixels[places] = batch

    def _decode(self, cell: Any) -> Image.Image:
        picture = _opened(cell)
        if self._size is None:
            self._size, count = picture.size, len(self.pixels)
            require_size(count, count * picture.height * picture.width)
            self.pixels = np.empty((count, 1, picture.height, picture.width), np.uint8)
        if picture.size != self._size:
            raise InputError(
                f"its images differ in size: {self._size} and {picture.size}; resize them to one"
            )
        if picture.mode.startswith(("I", "F")):
            raise InputError("it has an image of more than 8 bits a channel; save them with 8")
        if picture.has_transparency_data:
            layers = np.asarray(picture.convert("RGBA")).reshape(-1, 4)
            varies = (layers != layers[0]).any(axis=0)
            if varies[3] and not varies[:3].any():
                raise InputError("an image is drawn in transparency alone; give it a background")
        return picture if picture.mode == "L" else picture.convert("RGB")


def _opened(cell: Any) -> Image.Image:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not content:
        raise InputError("an image has no `bytes`; the file must hold the images, not their paths")
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise InputError(f"an image is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InputError(str(error)) from None
