"""What all the runs of a folder share, and a later command must match."""

import re
from typing import Any

from torch import nn

from fedrobust.data.federation import Federation
from fedrobust.fingerprints import fingerprint
from fedrobust.models.building import Model, name_of
from fedrobust.objectives.loss import LossFunction
from fedrobust.settings import MODELS


def identity(
    data: Federation, model: Model, module: nn.Module, loss: LossFunction | None
) -> dict[str, Any]:
    """`model` is what the user gave, and `module` is what it builds with seed 0."""
    layers = re.sub(r"0x[0-9a-f]+", "", repr(module))
    is_built_in = name_of(model) in MODELS
    return {
        "dataset": data.name,
        "data_fingerprint": data.fingerprint,
        "model": name_of(model),
        # A reference network's follows from the seed, but its last bits vary with the processor.
        "initial_model": None if is_built_in else fingerprint([layers, module.state_dict()]),
        "loss": loss and f"{name_of(loss)} {fingerprint(loss)}",
    }
