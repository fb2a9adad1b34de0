"""A run's state, and its file: a flat set of named arrays, so that it needs no pickle."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrobust._util.arrays import Arrays, ModelState, joined, section
from fedrobust._util.errors import first_line
from fedrobust._util.files import atomic_write
from fedrobust.data.scaling import Scaling
from fedrobust.errors import InputError

FORMAT = 2


class ServerState(NamedTuple):
    """What the server keeps between rounds.

    Attributes:
        rule: The rule's `state`, or under privacy the threshold.
        optimizer: The server optimiser's moments.
        tally: Each user's rounds and total weight.
        sampler: The sampler's `state`.
        algorithm: The local algorithm's means, and which of the stored users' states apply.
    """

    rule: Arrays
    optimizer: Arrays
    tally: Arrays
    sampler: Arrays
    algorithm: Arrays


class MonitorState(NamedTuple):
    """The sum of the models that are being averaged, and the best validated model so far."""

    sum: Arrays
    best: Arrays


class Failure(NamedTuple):
    """A run that diverged or raised an exception."""

    strategy: str
    seed: int
    error: str


@dataclass
class Ending:
    """What a finished run ends with. `attacks` holds test users' errors under each attack."""

    summary: dict[str, Any]
    model: ModelState
    scaling: Scaling
    users: Arrays
    weights: Arrays
    attacks: Arrays = field(default_factory=dict)


@dataclass
class RunState:
    """All that a run's later rounds and its result depend on. By default, a run not yet begun.

    Attributes:
        server: None for a strategy whose state cannot be saved.
        ending: Set once the run is finished.
        failure: Set if it diverged, as it would again.
        failed_rounds: The number of rounds that it was to have then.
        earlier: The finished run that this one extends, until this one is finished too.
    """

    model: ModelState | None = None
    server: ServerState | None = None
    monitor: MonitorState = field(default_factory=lambda: MonitorState({}, {}))
    history: Arrays = field(default_factory=dict)
    ending: Ending | None = None
    failure: Failure | None = None
    failed_rounds: int = 0
    earlier: "RunState | None" = None

    @property
    def rounds_done(self) -> int:
        return len(self.history.get("round", ()))


def write_checkpoint(path: Path, state: RunState) -> None:
    arrays: dict[str, Any] = _to_arrays(state) | {"format": np.array(FORMAT)}
    with atomic_write(path) as scratch:
        np.savez(scratch, **arrays)


def read_checkpoint(path: Path) -> RunState:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        require_format(path, arrays.pop("format").item())
        return _from_arrays(arrays)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"cannot resume from {path}: {first_line(error)}") from error


def require_format(path: Path, found: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {found}, and this release reads 1 to {FORMAT}")


def _to_arrays(state: RunState) -> Arrays:
    arrays = joined(history=state.history, monitor=joined(**state.monitor._asdict()))
    if state.model:
        arrays |= joined(model=state.model._asdict())
    if state.server:
        arrays |= joined(strategy=joined(**state.server._asdict()))
    if ending := state.ending:
        arrays["summary"] = _as_json(ending.summary)
        arrays |= joined(final=ending.model._asdict(), scaling=ending.scaling._asdict())
        arrays |= joined(users=ending.users, weights=ending.weights, attacks=ending.attacks)
    if state.failure:
        arrays["failure"] = _as_json(state.failure._asdict())
        arrays["failed_rounds"] = np.array(state.failed_rounds)
    if state.earlier:
        arrays |= joined(earlier=_to_arrays(state.earlier))
    return arrays


def _from_arrays(arrays: Arrays) -> RunState:
    monitor = section(arrays, "monitor")
    state = RunState(
        monitor=MonitorState._make(section(monitor, name) for name in MonitorState._fields),
        history=section(arrays, "history"),
    )
    if model := section(arrays, "model"):
        state.model = ModelState(**model)
    if server := section(arrays, "strategy"):
        state.server = ServerState._make(section(server, name) for name in ServerState._fields)
    if "summary" in arrays:
        state.ending = Ending(
            json.loads(arrays["summary"].item()),
            ModelState(**section(arrays, "final")),
            Scaling(**section(arrays, "scaling")),
            section(arrays, "users"),
            section(arrays, "weights"),
            section(arrays, "attacks"),
        )
    if "failure" in arrays:
        state.failure = Failure(**json.loads(arrays["failure"].item()))
        state.failed_rounds = int(arrays.get("failed_rounds", 0))
    if earlier := section(arrays, "earlier"):
        state.earlier = _from_arrays(earlier)
    return state


def _as_json(facts: Mapping[str, Any]) -> NDArray[np.bytes_]:
    return np.array(json.dumps(facts).encode())
