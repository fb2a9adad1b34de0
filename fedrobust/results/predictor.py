"""A trained model together with all that it needs to answer for raw rows or images."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from fedrobust._util.errors import first_line
from fedrobust._util.files import read_json
from fedrobust.data.scaling import Scaling
from fedrobust.data.schema import Schema
from fedrobust.errors import InputError
from fedrobust.models.building import Model, as_in_format_1, build_model
from fedrobust.models.copying import copied
from fedrobust.models.loss import predictions, with_batch_axis
from fedrobust.results.checkpoint import require_format
from fedrobust.settings import MODELS

EXAMPLES_PER_PASS = 1024
MAX_SAMPLE_OUTPUTS = 16


@dataclass(frozen=True)
class ModelSignature:
    """What a model takes and gives. No `classes` means regression.

    `threshold` is where a classifier with a single output tips to class 1.
    """

    shape: tuple[int, ...]
    classes: int
    pixels: bool = False
    tokens: bool = False
    threshold: float = 0.0
    schema: Schema | None = None

    def fitted(self, scaling: Scaling) -> Self:
        return replace(self, schema=self.schema and self.schema.keeping(scaling.factor != 0))


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Runs a trained model on data in the form that it was loaded from.

    Attributes:
        model: The trained module, on the CPU and in evaluation mode.
        scaling: Turns stored features into the model's inputs.
    """

    model: nn.Module
    scaling: Scaling
    signature: ModelSignature

    def predict(self, raw: Any) -> NDArray[Any]:
        """Return each example's class, by its name in a table, or its target in the data's units.

        Args:
            raw: For a table, a file, a data frame, columns by name, or a list of dicts. Otherwise
                an array with one example a row.
        """
        signature = self.signature
        answers = predictions(self.outputs(raw), signature.threshold, not signature.classes).numpy()
        if not signature.classes:
            unit, origin = self.scaling.target
            return answers * unit + origin
        return np.array(signature.schema.classes)[answers] if signature.schema else answers

    @torch.no_grad()
    def outputs(self, raw: Any) -> torch.Tensor:
        """Return what the model itself gives, such as logits."""
        features = self._features(raw)
        inputs = features.astype(np.int64) if self.signature.tokens else self.scaling(features)
        batches = torch.from_numpy(inputs).split(EXAMPLES_PER_PASS)
        return torch.cat([with_batch_axis(self.model(batch), len(batch)) for batch in batches])

    def sample_outputs(self) -> list[float] | None:
        """Return the outputs for a fixed, made-up batch, by which to know this model again."""
        shape = (2, *self.signature.shape)
        wave = torch.arange(math.prod(shape)).sin().view(shape)
        # It may change itself as it runs, or take only inputs of a certain kind.
        with suppress(Exception), torch.no_grad():
            outputs = copied(self.model)((wave > 0).long() if self.signature.tokens else wave)
            return outputs.flatten()[:MAX_SAMPLE_OUTPUTS].nan_to_num(0, 0, 0).tolist()
        return None

    def _features(self, raw: Any) -> NDArray[Any]:
        if self.signature.schema:
            from fedrobust.data.tables.new_rows import new_rows

            return new_rows(raw, self.signature.schema)
        features, shape = np.asarray(raw), self.signature.shape
        if (1, *features.shape[1:]) == shape:
            features = features[:, None]
        elif len(shape) == 3 and shape != features.shape[1:] == (*shape[1:], shape[0]):
            features = np.ascontiguousarray(np.moveaxis(features, -1, 1))
        if features.shape[1:] != shape:
            raise InputError(f"expected examples of shape {shape}, one a row; got {features.shape}")
        if not np.isfinite(features).all():
            raise InputError("the examples have a NaN or infinite feature")
        if self.signature.pixels and features.dtype.kind == "f" and features.max() <= 1:
            raise InputError("the model takes pixels from 0 to 255; multiply these by 255")
        return features


def load_model(
    folder: str | PathLike[str],
    strategy: str | None = None,
    seed: int | None = None,
    *,
    model: Model | None = None,
) -> Predictor:
    """Load a finished run's model from its run folder.

    Args:
        strategy: Which run, as in the table, if the folder has several.
        seed: Likewise.
        model: Your own module or factory, as given for the run. No code is taken from the folder.
    """
    root = Path(folder).expanduser()
    summary = read_json(root / "summary.json")
    require_format(root, summary.get("format"))
    runs = [
        run
        for run in summary["runs"]
        if strategy in (None, run["strategy"]) and seed in (None, run["seed"])
    ]
    if len(runs) != 1:
        held = "; ".join(f"{run['strategy']}, seed {run['seed']}" for run in summary["runs"])
        raise InputError(f"name one run by strategy= and seed=; {root} has: {held or 'none'}")
    if model is None and summary["model"] not in MODELS:
        raise InputError(f"this run used your own model, {summary['model']}; pass it as model=")
    files = root / runs[0]["folder"]
    saved = read_json(files / "interface.json")
    facts = saved["interface"]
    schema = facts["schema"] and Schema.from_json(facts["schema"])
    signature = ModelSignature(**facts | {"shape": tuple(facts["shape"]), "schema": schema})
    given = summary["model"] if model is None else model
    module = build_model(given, signature.shape, signature.classes or 1, seed=0)
    module.eval()  # as it was saved: a layer may fold its weights together in this mode
    try:
        tensors = load_file(files / "model.safetensors")
        module = module if "1.bias" in tensors else as_in_format_1(module, given)
        module.load_state_dict(tensors)
        scaling = Scaling.of(**load_file(files / "scaling.safetensors"))
    except (RuntimeError, SafetensorError, OSError) as error:
        detail = first_line(error) if isinstance(error, OSError) else " ".join(str(error).split())
        raise InputError(f"cannot load the model in {files}: {detail}") from error
    module.eval()
    predictor = Predictor(module, scaling, signature)
    if wanted := saved.get("sample_outputs"):
        found, margin = predictor.sample_outputs() or [], 1e-2 * max(map(abs, wanted)) + 1e-4
        if len(found) != len(wanted) or not np.allclose(found, wanted, rtol=0, atol=margin):
            raise InputError(
                f"with the weights in {files}, this model gives other outputs than the run's did: "
                "its code differs, or something that its state_dict lacks, such as a random tensor"
            )
    return predictor
