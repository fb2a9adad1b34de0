"""What all the runs of a folder share, and a later command must match."""

import re
from typing import Any

from torch import nn

from fedrobust._util.code_fingerprints import code_fingerprint
from fedrobust._util.fingerprints import fingerprint
from fedrobust.data.federation import Federation
from fedrobust.models.building import Model, factory_of, is_built_in, name_of, seeded_initialization
from fedrobust.models.loss import LossFunction


def identity(
    data: Federation, model: Model, module: nn.Module, loss: LossFunction | None
) -> dict[str, Any]:
    """`model` is what the user gave, and `module` is what it builds with seed 0."""
    layers = re.sub(r"0x[0-9a-f]+", "", repr(module))
    built_in = is_built_in(model)
    return {
        "dataset": data.name,
        "data_fingerprint": data.fingerprint,
        "model": name_of(model),
        # A reference network's follows from the seed, but its last bits vary with the processor.
        "initial_model": None if built_in else fingerprint([layers, module.state_dict()]),
        "loss": loss and f"{name_of(loss)} {fingerprint(loss)}",
        "model_code": None if built_in else model_code(model, module),
        "loss_code": code_fingerprint(loss),
    }


def own_code(value: object) -> str | None:
    """Cover a user's task, metric or transform: its name, its values and its code."""
    if value is None:
        return None
    return f"{name_of(value)} {fingerprint(value)} {code_fingerprint(value)}"


def model_code(model: Model, module: nn.Module) -> str | None:
    """Cover the factory too: not all that it chooses shows in the module's layers."""
    with seeded_initialization(0):  # a file may draw constants as it runs
        factory = factory_of(model) if isinstance(model, str) else model
        return code_fingerprint([module, None if isinstance(factory, nn.Module) else factory])
