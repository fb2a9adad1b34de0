"""The scaling of pixels that a pretrained model expects, as far as its library says."""

import sys
from typing import Any

from torch import nn

from fedrobust._util.errors import first_line
from fedrobust.errors import InputError

# Each channel's mean and standard deviation, for pixels from 0 to 1.
Normalization = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def expected_normalization(module: nn.Module) -> Normalization | None:
    """Ask the first part that is a model of timm, Hugging Face or torchvision."""
    for part in module.modules():
        if (config := vars(part).get("pretrained_cfg")) and "mean" in config:
            return tuple(config["mean"]), tuple(config["std"])
        takes_pixels = getattr(type(part), "main_input_name", None) == "pixel_values"
        if takes_pixels and (name := vars(part).get("name_or_path")):
            return _of_image_processor(name)
        if type(part).__module__.startswith("torchvision.models"):
            return IMAGENET
    return None


def _of_image_processor(name: str) -> Normalization:
    transformers: Any = sys.modules["transformers"]  # the model's own library
    try:
        config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        return tuple(config["image_mean"]), tuple(config["image_std"])
    except (OSError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot tell how {name} expects its images scaled ({first_line(error)}); pass "
            "scaling='imagenet', or images that are floats and already scaled"
        ) from error
