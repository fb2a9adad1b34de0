"""What is measured of a finished model besides its error: under attack, and between groups."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedrobust._util.arrays import Arrays
from fedrobust._util.randomness import user_keys
from fedrobust.data.federation import Federation
from fedrobust.data.split import TEST, split_data
from fedrobust.metrics.summary import error_statistics
from fedrobust.models.copying import copied_with
from fedrobust.models.heads import WithLogits
from fedrobust.models.loss import predictions
from fedrobust.objectives.base import Batch
from fedrobust.objectives.catalog import parse_attack
from fedrobust.objectives.renyi import parity
from fedrobust.results.result import Result
from fedrobust.runtime.gpus import local_gpus
from fedrobust.settings import Settings
from fedrobust.training.examples import Examples, torch_device
from fedrobust.training.paths.base import own_generator
from fedrobust.training.trainer import TrainerSetup, user_means

EXAMPLES_PER_PASS = {"cpu": 128, "cuda": 4096}


@dataclass
class Assessment:
    """Adds to a result's summary and columns. It runs on the driver, on the test split."""

    data: Federation
    setup: TrainerSetup
    attacks: Sequence[str]

    def include(self, attacks: Iterable[str]) -> None:
        self.attacks = list(dict.fromkeys([*attacks, *self.attacks]))

    def __call__(self, result: Result, known: Arrays) -> Arrays:
        """Return test users' errors under each attack, given those that are known already."""
        errors = dict(known)
        if self._has_groups or set(self.attacks) - set(known):
            self._measure(result, errors)
        for attack in self.attacks:
            result.summary.setdefault("attacks", {})[attack] = error_statistics(errors[attack])
            column = np.full(len(result.users["user"]), np.nan)
            column[result.users["split"] == TEST] = errors[attack]
            result.users[f"error under {attack}"] = column
        return errors

    @property
    def _has_groups(self) -> bool:
        return self.data.groups is not None and self.data.classes > 0

    def _measure(self, result: Result, errors: Arrays) -> None:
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
        module.to(device).eval()
        own = module.module if isinstance(module, WithLogits) else module
        own.load_state_dict(result.model.state_dict())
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
            errors[text] = user_means(values, sizes, loss.counts(data.labels[rows]))
