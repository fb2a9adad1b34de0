"""The keywords of `simulate` and `sweep`, with their types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from fedrobust._util.errors import require_choice
from fedrobust.settings import DEVICES, PRECISIONS, SCALINGS

if TYPE_CHECKING:
    from fedrobust.aggregators.sampling import Sampler
    from fedrobust.algorithms.base import LocalAlgorithm
    from fedrobust.metrics.base import Metric
    from fedrobust.models.tasks import Task

Metrics: TypeAlias = "Sequence[Metric | Callable[..., Any] | str] | None"


class Options(TypedDict, total=False):
    """The fields of `RunOptions` and of `fedrobust.settings.Settings`, which describe them."""

    loss: Callable[..., Any] | str | None
    task: "Task | str | None"
    metrics: Metrics
    transform: Callable[..., Any] | str | None
    attacks: Sequence[str]
    scaling: str
    workers: int | None
    device: str
    precision: str
    ray_address: str | None
    tensorboard: bool
    save_examples: bool
    progress: bool

    rounds: int
    users_per_round: int | None
    sampler: "Sampler | str"
    local_epochs: int
    batch_size: int
    local_optimizer: str
    lr: float
    lr_schedule: str
    momentum: float
    weight_decay: float
    proximal_mu: float
    clip_norm: float | None
    max_local_steps: int | None
    augment: float
    crop: int
    flip: float
    objective: str | None
    algorithm: "LocalAlgorithm | str | None"
    finetune_epochs: int
    finetune_lr: float | None
    clip_updates: float | None
    combine: str | None
    server_optimizer: str
    server_lr: float | None
    server_lr_schedule: str
    server_momentum: float
    buffers: str
    average_last: float
    user_dropout: float
    stragglers: float
    corrupt: str | None
    dp_epsilon: float | None
    dp_noise: float | None
    dp_delta: float | None
    dp_clip: float
    split: str
    test_fraction: float | None
    validation_fraction: float
    evaluate_every: int | None
    patience: int | None
    stop_on: str


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What all the runs of one call share.

    Attributes:
        loss: `loss(outputs, targets)`, `"file.py:name"`, or a class in `torch.nn` by name.
        task: Your own `Task`, or `"file.py:Name"`. By default, the one for the data's labels.
        metrics: What to measure of each user: names, `Metric`s or functions. The first leads.
        transform: `transform(inputs)` or `transform(inputs, targets)`, or `"file.py:name"`. It is
            seeded, and returns a training batch as it was given, with other values.
        attacks: Attacks to score the test users under, such as `"fgsm:epsilon=0.1"`.
        scaling: `"standard"` also scales arrays for your own model, `"imagenet"` scales 8-bit
            images as most pretrained models expect, and `"none"` scales nothing.
        workers: Ray actors, or 0 for this process. By default it depends on the job's size.
        device: `"cpu"`, `"cuda"`, or `"auto"` for a GPU if there is one.
        precision: Of the operands of matrix products: `"auto"`, `"float32"` or `"bf16"`.
        ray_address: A running Ray cluster.
        tensorboard: Whether to write curves into the run folder.
        save_examples: Whether raw images of your own data may enter the run folder and the report.
        progress: Whether to show progress bars and what is being run.
    """

    loss: Callable[..., Any] | str | None = None
    task: "Task | str | None" = None
    metrics: Metrics = None
    transform: Callable[..., Any] | str | None = None
    attacks: Sequence[str] = ()
    scaling: str = "auto"
    workers: int | None = None
    device: str = "auto"
    precision: str = "auto"
    ray_address: str | None = None
    tensorboard: bool = False
    save_examples: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        require_choice("scaling", self.scaling, SCALINGS)
        require_choice("device", self.device, DEVICES)
        require_choice("precision", self.precision, PRECISIONS)
        attacks = [self.attacks] if isinstance(self.attacks, str) else self.attacks or ()
        object.__setattr__(self, "attacks", tuple(attacks))
        if self.metrics is not None and not isinstance(self.metrics, list | tuple):
            object.__setattr__(self, "metrics", [self.metrics])


def separate(keywords: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """Return the options among these keywords, and the rest, which should be settings."""
    names = {field.name for field in fields(RunOptions)}
    options = RunOptions(**{key: value for key, value in keywords.items() if key in names})
    return options, {key: value for key, value in keywords.items() if key not in names}
