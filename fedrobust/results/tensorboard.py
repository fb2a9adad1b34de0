"""Curves for TensorBoard, written whenever a checkpoint is."""

import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedrobust._util.arrays import Arrays
from fedrobust.errors import InputError

# A point costs as much as a fast round, so such rounds are thinned out.
POINTS_PER_SECOND = 5


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise InputError("TensorBoard is not installed; install this package's tensorboard extra")


def log_rounds(folder: Path, history: Arrays, first_round: int) -> None:
    """Append the rounds from `first_round` on to the folder's event file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    rows = {name: column[first_round - 1 :] for name, column in history.items()}
    rounds, ends = rows.pop("round"), rows["seconds"].cumsum()
    if not len(rounds):
        return
    due = np.diff(np.floor(ends * POINTS_PER_SECOND), append=np.inf) > 0
    evaluated = [np.isfinite(column) for name, column in rows.items() if name.endswith("p90_error")]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "events.out.tfevents.fedrobust").open("ab") as file:
        writer, start = RecordWriter(file), time.time() - ends[-1]
        for row in np.flatnonzero(np.any([due, *evaluated], axis=0)):
            values = [
                Summary.Value(tag=name, simple_value=column[row])
                for name, column in rows.items()
                if np.isfinite(column[row])
            ]
            event = Event(
                wall_time=start + ends[row], step=rounds[row], summary=Summary(value=values)
            )
            writer.write(event.SerializeToString())
