"""Random affine jitter of images, applied in bulk before a path trains on them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from fedrobust._util.randomness import Keys, fold_in, uniform
from fedrobust.data.federation import Federation, Indices, concatenated_ranges
from fedrobust.training.examples import Examples
from fedrobust.training.schedule import Schedule

STAGED_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
PIXELS_PER_WARP = {"cpu": 1 << 17, "cuda": 1 << 26}


class Augmenter:
    """Holds warped copies of some users' batches in `staged`, which a path reads as its data."""

    def __init__(self, source: Examples, max_rows_of_a_user: int) -> None:
        self._source = source
        pixels = source.factor.numel()
        self._capacity = max(STAGED_BYTES[source.device.type] // (4 * pixels), max_rows_of_a_user)
        self._chunk = 1 + PIXELS_PER_WARP[source.device.type] // pixels
        # Real examples at first, because a path is checked on them.
        rows = source.sample(self._capacity)
        features, labels = source.inputs(rows).cpu().numpy(), source.labels[rows].cpu().numpy()
        everyone = Federation(features, labels, np.zeros(1), np.array([0, len(rows)]), "")
        self.staged = Examples(everyone, source.device)
        self.staged.units, self.staged.are_pixels = source.units, source.are_pixels
        self.staged.groups = None if source.groups is None else source.groups[rows]
        grid = functional.affine_grid(torch.eye(2, 3)[None], [1, *source.shape], False)
        self._points = functional.pad(grid.view(-1, 2), (0, 1), value=1).to(source.device)

    def stage(
        self, schedule: Schedule, keys: Keys, strength: float
    ) -> Iterator[tuple[slice, Schedule]]:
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
            self._warp(schedule.rows[batches][real], image_keys, strength)
            rows = (counts.cumsum() - counts)[:, None] + np.where(real, columns, 0)
            steps, their_keys = schedule.steps[users], schedule.keys[users]
            yield users, replace(schedule, rows=rows, counts=counts, steps=steps, keys=their_keys)

    def _warp(self, rows: Indices, keys: Keys, strength: float) -> None:
        """Add uniform noise with this standard deviation to each entry of the identity map."""
        noise = (uniform(fold_in(keys[:, None], np.arange(6))) - 0.5) * strength * 12**0.5
        device = self._source.device
        maps = torch.from_numpy(np.eye(3, 2) + noise.reshape(-1, 3, 2)).float().to(device)
        sources = torch.from_numpy(rows).to(device)
        self.staged.labels[: len(rows)] = self._source.targets(sources)
        if self.staged.groups is not None and self._source.groups is not None:
            self.staged.groups[: len(rows)] = self._source.groups[sources]
        staged = self.staged.features[: len(rows)]
        chunks = sources.split(self._chunk), maps.split(self._chunk), staged.split(self._chunk)
        for part, its_maps, target in zip(*chunks, strict=True):
            grid = (self._points @ its_maps).view(len(part), *target.shape[2:], 2)
            images = self._source.inputs(part)
            target[:] = functional.grid_sample(images, grid, "bilinear", "border", False)
