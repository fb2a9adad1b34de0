"""A generated stand-in for FEMNIST: typeset characters, distorted in each writer's own way."""

import string
from pathlib import Path

import matplotlib
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional

from fedrobust.data.federation import Federation

NAME = "generated-glyphs"
WRITERS = 600
MINORITY_SHARE = 0.15
CHARACTERS = string.digits + string.ascii_uppercase + string.ascii_lowercase
# Matplotlib ships these fonts.
MAJORITY_FONTS = ("DejaVuSans", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSans-Bold")
MINORITY_FONTS = ("STIXGeneralItalic", "STIXGeneralBolIta", "DejaVuSerif-Italic")
SIDE = 28


def generate_glyphs() -> Federation:
    """Return 600 writers. A minority write little, in cursive shapes that lean backwards."""
    random = np.random.default_rng(0)
    alphabets = {font: _typeset(font) for font in MAJORITY_FONTS + MINORITY_FONTS}
    images, labels, writers = [], [], []
    for writer in range(WRITERS):
        unusual = random.random() < MINORITY_SHARE
        size = int(np.clip(random.lognormal(np.log(60 if unusual else 140), 0.4), 20, 450))
        characters = random.choice(len(CHARACTERS), size, p=random.dirichlet(np.full(62, 2.0)))
        alphabet = alphabets[random.choice(MINORITY_FONTS if unusual else MAJORITY_FONTS)]
        slant = random.normal(-0.9 if unusual else 0.0, 0.15)
        images.append(_handwrite(alphabet[characters], slant, random))
        labels.append(characters)
        writers += [f"{NAME}-{writer:03}{'-unusual' if unusual else ''}"] * size
    return Federation.from_arrays(np.concatenate(images), np.concatenate(labels), writers, NAME)


def _typeset(font_name: str) -> torch.Tensor:
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{font_name}.ttf"), 20)
    glyphs = []
    for character in CHARACTERS:
        canvas = Image.new("L", (SIDE, SIDE))
        ImageDraw.Draw(canvas).text((SIDE / 2, SIDE / 2), character, 255, font, anchor="mm")
        glyphs.append(np.asarray(canvas))
    return torch.from_numpy(np.stack(glyphs))[:, None] / 255


def _handwrite(
    glyphs: torch.Tensor, slant: float, random: np.random.Generator
) -> NDArray[np.uint8]:
    def habit_plus_jitter(habit: float, jitter: float, *shape: int) -> torch.Tensor:
        noise = random.normal(0, habit, shape) + random.normal(0, jitter, (len(glyphs), *shape))
        return torch.from_numpy(noise).float()

    affine = torch.tensor([[1, slant, 0], [0, 1, 0]]) + habit_plus_jitter(0.07, 0.07, 2, 3)
    wobble = functional.interpolate(
        habit_plus_jitter(0.04, 0.05, 2, 5, 5), (SIDE, SIDE), mode="bilinear"
    )
    grid = functional.affine_grid(affine.float(), list(glyphs.shape), align_corners=False)
    ink = functional.grid_sample(glyphs, grid + wobble.permute(0, 2, 3, 1), align_corners=False)
    pen_pressure = random.uniform(0.6, 1.5)
    return (255 - 255 * (ink * pen_pressure).clamp(max=1)).to(torch.uint8).numpy()
