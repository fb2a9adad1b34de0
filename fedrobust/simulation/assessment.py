"""What is measured of a finished model besides its error: under attack, and between groups."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedrobust._util.arrays import Arrays, ModelState
from fedrobust._util.randomness import user_keys
from fedrobust.data.federation import Federation
from fedrobust.data.labels import CLASSIFICATION
from fedrobust.data.split import TEST, split_data
from fedrobust.metrics.summary import error_statistics
from fedrobust.models.copying import copied_with
from fedrobust.models.loss import predictions
from fedrobust.models.state import write_state
from fedrobust.objectives.base import Batch
from fedrobust.objectives.catalog import parse_attack
from fedrobust.objectives.renyi import parity
from fedrobust.results.result import Result
from fedrobust.runtime.gpus import local_gpus
from fedrobust.settings import Settings
from fedrobust.training.examples import Examples, torch_device
from fedrobust.training.paths.base import EXAMPLES_PER_PASS, own_generator
from fedrobust.training.scoring import user_sums
from fedrobust.training.trainer import TrainerSetup


@dataclass
class Assessment:
    """Adds to a result's summary and columns. It runs on the driver, on the test split."""

    data: Federation
    setup: TrainerSetup
    attacks: Sequence[str]

    def include(self, attacks: Iterable[str]) -> None:
        self.attacks = list(dict.fromkeys([*attacks, *self.attacks]))

    def __call__(self, result: Result, state: ModelState, known: Arrays) -> Arrays:
        """Return test users' errors under each attack, given those that are known already."""
        errors, users = dict(known), len(result.users["user"])
        if not result.has_trained_model:
            return errors
        if self._has_groups or set(self.attacks) - set(known):
            self._measure(result, state, errors)
        for attack in self.attacks:
            result.summary.setdefault("attacks", {})[attack] = error_statistics(errors[attack])
            column = np.full(users, np.nan)
            column[result.users["split"] == TEST] = errors[attack]
            result.users[f"error under {attack}"] = column
        return errors

    @property
    def _has_groups(self) -> bool:
        return self.data.groups is not None and self.data.task == CLASSIFICATION

    def _measure(self, result: Result, state: ModelState, errors: Arrays) -> None:
        data, settings = self.data, Settings(**result.summary["settings"])
        split = split_data(data, settings)[TEST]
        rows, sizes = split.example_range.rows(
            data, split.users, user_keys(data.users[split.users])
        )
        device = torch_device(self.setup.device == "cuda" and local_gpus().usable > 0)
        matched = self.setup.model
        examples = Examples(data, device, matched.tokens, matched.scaling.inputs)
        examples.rescale(result.scaling)
        # As the nodes have it: perhaps with its probabilities turned into logits.
        module, loss = copied_with(matched.module, matched.loss)
        module.to(device).train()
        write_state(module, state)
        module.eval()
        model, loss = examples.exposed(module), loss.to(device)

        def batches() -> Iterator[Batch]:
            chunks = torch.from_numpy(rows).to(device).split(EXAMPLES_PER_PASS[device.type])
            return (examples.batch(chunk, loss) for chunk in chunks)

        if data.groups is not None and self._has_groups:
            with torch.no_grad():
                outputs = torch.cat([model(batch.inputs) for batch in batches()])
            classes = predictions(outputs, loss.threshold, False).cpu().numpy()
            result.summary["fairness"] = parity(classes, data.groups[rows])
        for text in set(self.attacks) - set(errors):
            with own_generator(device) as generator:
                generator.manual_seed(settings.seed)
                misses = torch.cat([parse_attack(text).errors(model, it) for it in batches()])
            values = (misses * examples.unit).double().cpu().numpy()
            counted = loss.counts(data.labels[rows])
            errors[text] = user_sums(values * counted, sizes) / user_sums(counted, sizes)
