"""Training against inputs that an adversary has changed by at most `epsilon` each."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust._util.errors import require_positive
from fedrobust.models.loss import class_scores
from fedrobust.objectives.attacks import Pgd
from fedrobust.objectives.base import Batch, Objective, eval_mode

# TRADES needs a nudge, because its divergence has no gradient at the clean input.
NUDGE = 0.002
NUMBERS_PER_ATTACK = {"cpu": 1 << 17, "cuda": 1 << 24}


@dataclass
class _Adversarial(Objective):
    epsilon: float = 0.3
    steps: int = 10
    step_size: float | None = None

    def __post_init__(self) -> None:
        _ = self.attack

    @property
    def attack(self) -> Pgd:
        return Pgd(self.epsilon, self.steps, self.step_size)


class FiniteMax(_Adversarial):
    """The worst loss among the clean input and one attack aimed at each wrong class.

    The attack on class j raises `logit[j] - logit[label]`. A maximum over finitely many losses is
    concave in its weights, which is what multi-step descent-ascent needs.

    Nouiehed, Sanjabi, Huang, Lee and Razaviyayn, "Solving a Class of Non-Convex Min-Max Games
    Using Iterative First Order Methods".
    """

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, labels = batch.inputs, batch.targets
        with eval_mode(model), torch.no_grad():
            classes = class_scores(model(inputs)).shape[1]
            worst, highest = inputs, batch.loss.each(model(inputs), labels)
            together = max(1, NUMBERS_PER_ATTACK[inputs.device.type] // inputs.numel())
            for shifts in torch.arange(1, classes, device=inputs.device).split(together):
                aims = ((labels + shifts[:, None]) % classes).flatten()
                for tried in self._aimed(model, batch, aims).split(len(inputs)):
                    losses = batch.loss.each(model(tried), labels)
                    worse = (losses > highest).view(-1, *[1] * (inputs.ndim - 1))
                    worst, highest = torch.where(worse, tried, worst), highest.maximum(losses)
        return batch.loss.of_batch(model(worst), labels)

    def _aimed(self, model: nn.Module, batch: Batch, aims: Tensor) -> Tensor:
        copies = len(aims) // len(batch.targets)
        pairs = torch.stack([aims, batch.targets.repeat(copies)], dim=1)

        def margins(inputs: Tensor) -> Tensor:
            aimed, right = class_scores(model(inputs)).gather(1, pairs).unbind(1)
            return aimed - right

        return self.attack.ascend(margins, torch.cat([batch.inputs] * copies), batch.pixels)


class PgdTraining(_Adversarial):
    """The loss after projected sign ascent from a random start.

    Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks".
    """

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = self.attack.perturbed(model, batch, at_random=True)
        return batch.loss.of_batch(model(inputs), batch.targets)


@dataclass
class Trades(_Adversarial):
    """The clean loss, plus `beta` times the most KL divergence that an attack finds.

    Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy".
    """

    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("beta", self.beta)

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        with eval_mode(model):
            fixed = model(batch.inputs).detach()
            noise = min(NUDGE, self.epsilon)
            inputs = self.attack.ascend(
                lambda it: _divergence(fixed, model(it)), batch.inputs, batch.pixels, noise
            )
        clean = model(batch.inputs)
        drift = _divergence(clean, model(inputs)).mean()
        return batch.loss.of_batch(clean, batch.targets) + self.beta * drift


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    before = class_scores(clean).log_softmax(dim=1)
    after = class_scores(attacked).log_softmax(dim=1)
    return functional.kl_div(after, before, reduction="none", log_target=True).sum(dim=1)
