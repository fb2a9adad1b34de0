"""A trained model together with all that it needs to answer for raw rows or images."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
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
from fedrobust.data.fields import Field, Fields, packed
from fedrobust.data.labels import CLASSIFICATION, MULTILABEL, REGRESSION, SEQUENCE
from fedrobust.data.scaling import Scaling
from fedrobust.data.schema import Schema
from fedrobust.errors import InputError
from fedrobust.models.building import Model, as_in_format_1, build_model
from fedrobust.models.checks import unscaled
from fedrobust.models.constants import state_to_save, unshared
from fedrobust.models.copying import copied
from fedrobust.models.loss import with_batch_axis
from fedrobust.models.tasks import Called, Task, task_for
from fedrobust.results.checkpoint import require_format
from fedrobust.settings import MODELS

EXAMPLES_PER_PASS = 1024
INPUTS_PER_PASS = 1 << 22
TOKENS_PER_PASS = 1 << 12
MAX_SAMPLE_OUTPUTS = 16


@dataclass(frozen=True)
class ModelSignature:
    """What a model takes and gives. No `classes` means regression.

    `threshold` is where a classifier with a single output, or one for each label, tips to class 1.
    `own_task` names the user's class of task, if there was one.
    """

    shape: tuple[int, ...]
    classes: int
    pixels: bool = False
    tokens: bool = False
    threshold: float = 0.0
    schema: Schema | None = None
    task: str = CLASSIFICATION
    target_shape: tuple[int, ...] = ()
    fields: Fields = ()
    vocabulary: int = 0
    own_task: str | None = None

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> Self:
        fields = (
            Field(name, tuple(shape), dtype) for name, shape, dtype in facts.get("fields", ())
        )
        read = {
            "shape": tuple(facts["shape"]),
            "schema": facts["schema"] and Schema.from_json(facts["schema"]),
            "task": facts.get("task", CLASSIFICATION if facts["classes"] else REGRESSION),
            "target_shape": tuple(facts.get("target_shape", ())),
            "fields": tuple(fields),
        }
        return cls(**facts | read)

    def fitted(self, scaling: Scaling) -> Self:
        return replace(self, schema=self.schema and self.schema.keeping(scaling.factor != 0))


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Runs a trained model on data in the form that it was loaded from.

    Attributes:
        scaling: Turns stored features into the model's inputs.
    """

    _module: nn.Module
    scaling: Scaling
    signature: ModelSignature
    _task: Task

    @cached_property
    def model(self) -> nn.Module:
        """The trained module, on the CPU and in evaluation mode."""
        return unshared(self._module)

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        """Return the model's `state_dict`, without a frozen backbone."""
        return state_to_save(self._module)

    def predict(self, raw: Any) -> NDArray[Any]:
        """Return each example's class, by its name in a table, or its target in the data's units.

        Args:
            raw: For a table, a file, a data frame, columns by name, or a list of dicts. Otherwise
                an array with one example a row, or a dict of them.
        """
        signature, answers = self.signature, []
        for outputs in self._outputs(raw):
            tipped = outputs - signature.threshold if signature.threshold else outputs
            answers.append(self._task.predictions(tipped).numpy())
        predictions = np.concatenate(answers)
        if signature.task == REGRESSION:
            unit, origin = self.scaling.target
            return predictions * unit + origin
        if signature.task == MULTILABEL:
            return predictions.astype(np.int64)
        has_names = signature.schema and signature.task == CLASSIFICATION
        return np.array(signature.schema.classes)[predictions] if has_names else predictions  # type: ignore[union-attr]

    def outputs(self, raw: Any) -> torch.Tensor:
        """Return what the model itself gives, such as logits."""
        return torch.cat(list(self._outputs(raw)))

    def sample_outputs(self) -> list[float] | None:
        """Return the outputs for a fixed, made-up batch, by which to know this model again."""
        shape = (2, *self.signature.shape)
        wave = torch.arange(math.prod(shape)).sin().view(shape)
        # It may change itself as it runs, or take only inputs of a certain kind.
        with suppress(Exception), torch.no_grad():
            model = Called(copied(self._module), self._task, self.signature.fields)
            outputs = model((wave > 0).long() if self.signature.tokens else wave)
            return outputs.flatten()[:MAX_SAMPLE_OUTPUTS].nan_to_num(0, 0, 0).tolist()
        return None

    @torch.no_grad()
    def _outputs(self, raw: Any) -> Iterator[torch.Tensor]:
        signature, features = self.signature, self._features(raw)
        # Once `model` has been handed out, its owner's changes to it count.
        model = Called(vars(self).get("model", self._module), self._task, signature.fields)
        budget = TOKENS_PER_PASS if signature.task == SEQUENCE else INPUTS_PER_PASS
        step = min(EXAMPLES_PER_PASS, 2 + budget // math.prod(signature.shape))
        for first in range(0, max(len(features), 1), step):
            part = features[first : first + step]
            inputs = unscaled(part) if signature.tokens else torch.from_numpy(self.scaling(part))
            yield with_batch_axis(model(inputs), len(part))

    def _features(self, raw: Any) -> NDArray[Any]:
        if self.signature.schema:
            from fedrobust.data.tables.new_rows import new_rows

            return new_rows(raw, self.signature.schema)
        if fields := self.signature.fields:
            names = [field.name for field in fields]
            if not (isinstance(raw, Mapping) and set(names) <= set(raw)):
                raise InputError(f"expected a dict of arrays, with the keys {', '.join(names)}")
            raw, _ = packed({name: np.asarray(raw[name]) for name in names})
        features, shape = np.asarray(raw), self.signature.shape
        if self.signature.tokens and len(fields) < 2:
            features = features.astype(np.int64)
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
    task: Task | str | None = None,
) -> Predictor:
    """Load a finished run's model from its run folder.

    Args:
        strategy: Which run, as in the table, if the folder has several.
        seed: Likewise.
        model: Your own module or factory, as given for the run. No code is taken from the folder,
            and nor is a frozen backbone.
        task: Your own task, if the run had one.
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
    if is_without_model(runs[0]):
        raise InputError(f"{runs[0]['strategy']} is a baseline that leaves no model")
    files = root / runs[0]["folder"]
    saved = read_json(files / "interface.json")
    signature = ModelSignature.from_json(saved["interface"])
    if signature.own_task and task is None:
        raise InputError(f"this run used your own task, {signature.own_task}; pass it as task=")
    given = summary["model"] if model is None else model
    outputs = signature.classes or math.prod(signature.target_shape)
    facts = {"vocabulary": signature.vocabulary, "task": signature.task}
    module = build_model(given, signature.shape, outputs, seed=0, **facts)
    module.eval()  # as it was saved: a layer may fold its weights together in this mode
    try:
        tensors = load_file(files / "model.safetensors")
        module = module if "1.bias" in tensors else as_in_format_1(module, given)
        module.load_state_dict(_frozen_parameters(module) | tensors)
        scaling = Scaling.of(**load_file(files / "scaling.safetensors"))
    except (RuntimeError, SafetensorError, OSError) as error:
        detail = first_line(error) if isinstance(error, OSError) else " ".join(str(error).split())
        raise InputError(f"cannot load the model in {files}: {detail}") from error
    module.eval()
    predictor = Predictor(module, scaling, signature, task_for(signature.task, task))
    if wanted := saved.get("sample_outputs"):
        found, margin = predictor.sample_outputs() or [], 1e-2 * max(map(abs, wanted)) + 1e-4
        if len(found) != len(wanted) or not np.allclose(found, wanted, rtol=0, atol=margin):
            raise InputError(
                f"with the weights in {files}, this model gives other outputs than the run's did: "
                "its code or its frozen backbone differs, or something that its state_dict lacks"
            )
    return predictor


def is_without_model(summary: Mapping[str, Any]) -> bool:
    """Whether a run is one of the baselines that train no shared model."""
    return summary["aggregator"].partition(":")[0] in ("local", "constant")


def _frozen_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict(keep_vars=True)
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, nn.Parameter) and not value.requires_grad
    }
