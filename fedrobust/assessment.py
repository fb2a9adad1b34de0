"""What is measured of a finished model besides its error: under attack, and between groups."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedrobust.data.federation import Federation, Indices
from fedrobust.data.split import TEST, split_users
from fedrobust.objectives.catalog import parse_attack
from fedrobust.objectives.loss import Loss, predictions
from fedrobust.objectives.renyi import parity
from fedrobust.randomness import user_keys
from fedrobust.results.result import Result
from fedrobust.results.statistics import error_statistics
from fedrobust.runtime.placement import resolve_device
from fedrobust.settings import Settings
from fedrobust.training.examples import Examples
from fedrobust.training.path import own_generator

EXAMPLES_PER_PASS = {"cpu": 128, "cuda": 4096}


@dataclass(frozen=True)
class Assessment:
    """Adds to a result's summary and columns. It runs on the driver, on the test side."""

    data: Federation
    loss: Loss
    attacks: Sequence[str]
    device: str

    def __call__(self, result: Result) -> None:
        if not self.attacks and not (self.data.groups is not None and self.data.classes):
            return
        settings = Settings(**result.summary["settings"])
        side = split_users(self.data.sizes, settings)[TEST]
        rows, sizes = side.portion.rows(
            self.data, side.users, user_keys(self.data.users[side.users])
        )
        on_gpu = self.device == "cuda" and resolve_device("auto") == "cuda"
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        examples = Examples(self.data, device, result.interface.tokens)
        examples.rescale(result.scaling)
        model, loss = copy.deepcopy(result.model).to(device), self.loss.to(device)
        chunks = torch.from_numpy(rows).to(device).split(EXAMPLES_PER_PASS[device.type])

        if self.data.groups is not None and self.data.classes:
            with torch.no_grad():
                outputs = torch.cat([model(examples.inputs(chunk)) for chunk in chunks])
            classes = predictions(outputs, result.interface.threshold, False).cpu().numpy()
            result.summary["fairness"] = parity(classes, self.data.groups[rows])
        for text in self.attacks:
            attack, exposed = parse_attack(text), examples.exposed(model)
            with own_generator(device) as generator:
                generator.manual_seed(settings.seed)
                misses = [attack.errors(exposed, examples.batch(chunk, loss)) for chunk in chunks]
            _record(result, text, (torch.cat(misses) * examples.unit).cpu().numpy(), sizes)


def _record(result: Result, attack: str, misses: np.ndarray, sizes: Indices) -> None:
    errors = np.add.reduceat(misses.astype(np.float64), sizes.cumsum() - sizes) / sizes
    result.summary.setdefault("attacks", {})[attack] = error_statistics(errors)
    column = result.users[f"error under {attack}"] = np.full(len(result.users["user"]), np.nan)
    column[result.users["split"] == TEST] = errors
