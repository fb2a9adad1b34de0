"""Random changes to training batches, made in bulk before a path trains on them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedrobust._util.errors import wrap_user_errors
from fedrobust._util.indices import Indices, concatenated_ranges
from fedrobust._util.randomness import Keys, fold_in, uniform
from fedrobust._util.seeding import seeded_globals
from fedrobust._util.specs import parse_spec
from fedrobust.data.federation import Federation
from fedrobust.data.fields import Fields
from fedrobust.errors import InputError
from fedrobust.models.tasks import named_inputs
from fedrobust.training.examples import Examples
from fedrobust.training.requests import Plan
from fedrobust.training.schedule import Schedule

STAGED_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
PIXELS_PER_PASS = {"cpu": 1 << 17, "cuda": 1 << 26}
# Which of an image's draws decide what.
WARP, CROP, FLIP = np.arange(6), np.arange(6, 8), 8


class Transform:
    """A user's function of a batch's inputs, or of its inputs and targets."""

    def __init__(self, given: Callable[..., Any] | str, fields: Fields) -> None:
        if isinstance(given, str):
            spec = parse_spec("transform", given, {}, files=True)
            is_class = isinstance(spec.factory, type)
            given = spec.build() if is_class else partial(spec.factory, **spec.values)
        if not callable(given):
            raise InputError(f"transform must be a function of a batch; got {given!r}")
        self.function, self._fields = given, fields
        parameters = inspect.signature(getattr(given, "forward", given)).parameters.values()
        required = [
            it for it in parameters if it.default is it.empty and it.kind < it.VAR_POSITIONAL
        ]
        self._takes_targets = len(required) > 1

    @torch.no_grad()
    def apply(self, inputs: Tensor, targets: Tensor) -> None:
        """Change a batch in place."""
        named = named_inputs(inputs.clone(), self._fields)
        given: Any = named if self._fields else named["x"]
        with wrap_user_errors("the transform"):
            if self._takes_targets:
                found, its_targets = self.function(given, targets.clone())
                targets.copy_(_like(its_targets, targets, "targets"))
            else:
                found = self.function(given)
        found = found if isinstance(found, Mapping) else {next(iter(named)): found}
        parts = [_like(found.get(name), values, "inputs") for name, values in named.items()]
        columns = [part.reshape(len(inputs), -1).to(inputs.dtype) for part in parts]
        inputs.copy_(torch.cat(columns, dim=1).view(inputs.shape))


class Augmenter:
    """Holds changed copies of some users' batches in `staged`, which a path reads as its data."""

    def __init__(
        self, source: Examples, max_rows_of_a_user: int, transform: Transform | None = None
    ) -> None:
        self._source, self._transform = source, transform
        pixels = source.factor.numel()
        self._capacity = max(STAGED_BYTES[source.device.type] // (4 * pixels), max_rows_of_a_user)
        self._chunk = 1 + PIXELS_PER_PASS[source.device.type] // pixels
        # Real examples at first, because a path is checked on them.
        rows = source.sample(self._capacity)
        features, labels = source.inputs(rows).cpu().numpy(), source.labels[rows].cpu().numpy()
        everyone = Federation(features, labels, np.zeros(1), np.array([0, len(rows)]), "")
        self.staged = Examples(everyone, source.device, source.are_tokens)
        self.staged.units, self.staged.are_pixels = source.units, source.are_pixels
        self.staged.groups = None if source.groups is None else source.groups[rows]

    def stage(self, schedule: Schedule, keys: Keys, plan: Plan) -> Iterator[tuple[slice, Schedule]]:
        """Yield runs of users, with their schedule over `staged`, which holds until the next."""
        sizes = np.add.reduceat(schedule.counts, schedule.first_batches)
        ends, bounds, first = sizes.cumsum(), np.r_[0, schedule.steps.cumsum()], 0
        while first < len(sizes):
            room = ends[first] - sizes[first] + self._capacity
            users = slice(first, int(np.searchsorted(ends, room, side="right")))
            first = users.stop
            batches = slice(bounds[users.start], bounds[users.stop])
            counts = schedule.counts[batches]
            columns = np.arange(schedule.rows.shape[1])
            real = columns < counts[:, None]
            counters = concatenated_ranges(np.zeros_like(sizes[users]), sizes[users])
            image_keys = fold_in(np.repeat(keys[users], sizes[users]), counters)
            self._fill(schedule.rows[batches][real], image_keys, plan)
            rows = (counts.cumsum() - counts)[:, None] + np.where(real, columns, 0)
            steps, their_keys = schedule.steps[users], schedule.keys[users]
            part = replace(schedule, rows=rows, counts=counts, steps=steps, keys=their_keys)
            part = replace(part, personal=schedule.personal.select(users))
            self._transform_batches(part, keys[users])
            yield users, part

    def _fill(self, rows: Indices, keys: Keys, plan: Plan) -> None:
        sources = torch.from_numpy(rows).to(self._source.device)
        self.staged.labels[: len(rows)] = self._source.targets(sources)
        if self.staged.groups is not None and self._source.groups is not None:
            self.staged.groups[: len(rows)] = self._source.groups[sources]
        staged = self.staged.features[: len(rows)]
        for first in range(0, len(rows), self._chunk):
            part = slice(first, first + self._chunk)
            images = self._source.inputs(sources[part])
            if plan.augment:
                images = warped(images, keys[part], plan.augment)
            if plan.crop:
                images = cropped(images, keys[part], plan.crop)
            if plan.flip:
                images = flipped(images, keys[part], plan.flip)
            staged[part] = images

    def _transform_batches(self, schedule: Schedule, keys: Keys) -> None:
        if not self._transform:
            return
        for first, steps, key in zip(schedule.first_batches, schedule.steps, keys, strict=True):
            with seeded_globals(int(key)):
                for batch in range(first, first + steps):
                    start = schedule.rows[batch, 0]
                    rows = slice(start, start + schedule.counts[batch])
                    self._transform.apply(self.staged.features[rows], self.staged.labels[rows])


def warped(images: Tensor, keys: Keys, strength: float) -> Tensor:
    """Add uniform noise with this standard deviation to each entry of the identity map."""
    noise = (uniform(fold_in(keys[:, None], WARP)) - 0.5) * strength * 12**0.5
    maps = torch.from_numpy(np.eye(3, 2) + noise.reshape(-1, 3, 2)).float().to(images.device)
    identity = torch.eye(2, 3, device=images.device)[None]
    points = functional.affine_grid(identity, [1, *images.shape[1:]], False).view(-1, 2)
    grid = (functional.pad(points, (0, 1), value=1) @ maps).view(-1, *images.shape[2:], 2)
    return functional.grid_sample(images, grid, "bilinear", "border", False)


def cropped(images: Tensor, keys: Keys, margin: int) -> Tensor:
    """Pad each side with zeros, which is about the mean colour, and cut the old size out."""
    corners = (uniform(fold_in(keys[:, None], CROP)) * (2 * margin + 1)).astype(np.int64)
    top, left = torch.from_numpy(corners).to(images.device).T
    windows = functional.pad(images, [margin] * 4)
    windows = windows.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


def flipped(images: Tensor, keys: Keys, chance: float) -> Tensor:
    chosen = torch.from_numpy(uniform(fold_in(keys, FLIP)) < chance).to(images.device)
    return torch.where(chosen[:, None, None, None], images.flip(3), images)


def _like(found: object, given: Tensor, what: str) -> Tensor:
    if not (torch.is_tensor(found) and (found.shape, found.dtype) == (given.shape, given.dtype)):
        is_tensor = torch.is_tensor(found)
        got = f"{tuple(found.shape)} of {found.dtype}" if is_tensor else type(found).__name__  # type: ignore[attr-defined]
        raise InputError(
            f"the transform must return its {what} as it got them, {tuple(given.shape)} of "
            f"{given.dtype}; it returned {got}"
        )
    return found
