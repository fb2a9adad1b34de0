"""One node's training and scoring of the users that it holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from fedrobust.data.federation import Federation, Indices
from fedrobust.data.scaling import Scaling
from fedrobust.models.state import ModelState
from fedrobust.randomness import round_keys, user_keys
from fedrobust.training.choice import choose_path
from fedrobust.training.examples import Examples
from fedrobust.training.path import CohortUpdate, TrainingPath, Workload
from fedrobust.training.schedule import shuffled_epochs


@dataclass(frozen=True)
class TrainerSetup:
    """What a node must know before its first message. The module's values are not used."""

    module: nn.Module
    batch_size: int
    largest_cohort: int
    device: str
    precision: str


class LocalWork(NamedTuple):
    """What the server asks of every user in one round."""

    seed: int
    round: int
    epochs: int
    lr: float


class Scores(NamedTuple):
    """Each user's mean loss and error rate."""

    losses: NDArray[np.float64]
    errors: NDArray[np.float64]


class Trainer:
    """Users are addressed by their position in the node's federation."""

    def __init__(self, federation: Federation, setup: TrainerSetup) -> None:
        self.federation = federation
        self._keys = user_keys(federation.users)
        on_gpu = setup.device == "cuda"
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        self._workload = Workload(
            setup.module,
            Examples(federation, device),
            min(setup.batch_size, int(federation.sizes.max())),
            setup.largest_cohort,
            setup.precision,
        )
        self._path: TrainingPath | None = None
        self._description = ""

    def prepare(self, scaling: Scaling) -> str:
        """Adopt the run's scaling, and say which path trains the model and why."""
        self._workload.examples.rescale(scaling)
        if self._path is None:
            with repeatable_float32():
                self._path, reasons = choose_path(self._workload)
            self._description = "; ".join([f"{self._path.name}, {self._path.precision}", *reasons])
        return self._description

    def train(
        self, state: ModelState, users: Indices, weights: NDArray[np.float64], work: LocalWork
    ) -> CohortUpdate:
        assert self._path, "prepare() comes first"
        schedule = shuffled_epochs(
            self.federation.offsets[users],
            self.federation.sizes[users],
            round_keys(self._keys[users], work.seed, work.round),
            epochs=work.epochs,
            batch_size=self._workload.batch_size,
            lr=work.lr,
        )
        with repeatable_float32():
            return self._path.train(state, schedule, weights)

    def score(self, state: ModelState, users: Indices) -> Scores:
        assert self._path, "prepare() comes first"
        examples = self._workload.examples
        rows = torch.from_numpy(self.federation.rows(users)).to(examples.device)
        labels = examples.labels[rows]
        outcomes = torch.empty(2, len(rows), device=examples.device)
        done = 0
        with repeatable_float32():
            for logits in self._path.logits(state, rows):
                chunk = slice(done, done := done + len(logits))
                outcomes[0, chunk] = functional.cross_entropy(
                    logits, labels[chunk], reduction="none"
                )
                outcomes[1, chunk] = logits.argmax(dim=1) != labels[chunk]
        losses, wrong = outcomes.cpu().numpy().astype(np.float64)
        wrong[np.isnan(losses)] = 1
        sizes = self.federation.sizes[users]
        starts = np.cumsum(sizes) - sizes
        return Scores(*(np.add.reduceat(values, starts) / sizes for values in (losses, wrong)))


@contextmanager
def repeatable_float32() -> Iterator[None]:
    """Keep cuDNN from rounding to TF32, as it does by default, and from varying between runs."""
    cudnn: Any = torch.backends.cudnn
    wanted = [
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cudnn.rnn, "fp32_precision", "ieee"),
    ]
    with ExitStack() as stack:
        for owner, name, value in wanted:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
