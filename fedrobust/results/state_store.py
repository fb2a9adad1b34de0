"""What a local algorithm keeps of each user: in memory up to a limit, and beyond that in SQLite.

A row is a user's state `since` some round, the first after a checkpoint. So the rows that a
checkpoint needs are never written again, and the next one adds only the users who have trained.
"""

import secrets
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedrobust._util.arrays import Arrays
from fedrobust.errors import FedrobustError, InputError, WriteError

MAX_BYTES_IN_MEMORY = 2 << 30
# SQLite takes a billion bytes in a row, and the arrays' names need a few.
MAX_BYTES_OF_A_STATE = 999_000_000

_SET_UP = """
    PRAGMA page_size = 65536;
    PRAGMA secure_delete = OFF;
    CREATE TABLE IF NOT EXISTS states (user, since, state, PRIMARY KEY (user, since));
"""
_LATEST = "SELECT state FROM states WHERE user = ? ORDER BY since DESC LIMIT 1"
_PRUNE = """
    DELETE FROM states AS old WHERE EXISTS (
        SELECT 1 FROM states AS new
        WHERE new.user = old.user AND old.since < new.since AND new.since <= :round
        AND (:earlier < old.since OR new.since <= :earlier)
    )
"""


class StateStore:
    """Without a `path`, SQLite spills into a temporary file, which goes with the process.

    `saved` is what `commit` returned for the checkpoint that the run resumes from.
    """

    def __init__(self, path: Path | None = None, saved: Arrays | None = None) -> None:
        self._path = path
        self._in_memory: dict[int, Arrays] = {}
        self._unwritten: set[int] = set()
        self._bytes = 0
        self._round = int(saved["round"]) if saved else 0
        self._since = 0  # of the states put since the last commit, once there are any
        self._users: set[int] = set()
        self._newest = 0  # the greatest `since` on disk
        # Runs that are compared draw the same users, so only this tells their files apart.
        self._run = int(saved["run"]) if saved else 1 + secrets.randbits(30)
        if path and not saved:  # SQLite discards the journal of a file that is gone
            with _reported(WriteError, f"cannot write {path}"):
                path.unlink(missing_ok=True)
        elif path and path.exists():
            self._go_back(saved)
        else:
            self._require_match(saved)

    def get(self, user: int) -> Arrays:
        """Return an empty state for a user who has none yet. It must not be changed in place."""
        if user in self._in_memory or user not in self._users:
            return self._in_memory.get(user, {})
        with _reported(InputError, f"cannot read {self._name}"):
            return load(self._database.execute(_LATEST, [user]).fetchone()[0])

    def put(self, user: int, state: Arrays, round: int) -> None:
        if user not in self._in_memory:
            self._bytes += sum(values.nbytes for values in state.values())
        self._in_memory[user], self._round, self._since = state, round, self._since or round
        self._users.add(user)
        self._unwritten.add(user)
        if self._bytes > MAX_BYTES_IN_MEMORY:
            self._write()
            self._in_memory, self._bytes = {}, 0

    def commit(self) -> Arrays:
        """Put every state so far on disk for good, and return what a checkpoint must note."""
        self._write()
        self._since = 0
        return {name: np.array(number) for name, number in self._facts().items()}

    def _facts(self) -> dict[str, int]:
        return {
            "run": self._run,
            "round": self._round,
            "users": len(self._users),
            "newest": self._newest,
        }

    def _go_back(self, saved: Arrays | None) -> None:
        """Drop what was written after the checkpoint, unless the rest does not fit it."""
        with _reported(InputError, f"cannot resume from {self._path}"), self._database as database:
            database.execute("DELETE FROM states WHERE since > ?", [self._round])
            self._users = {user for (user,) in database.execute("SELECT user FROM states")}
            self._newest = database.execute("SELECT max(since) FROM states").fetchone()[0] or 0
            (self._run,) = database.execute("PRAGMA user_version").fetchone()
            self._require_match(saved)

    def _require_match(self, saved: Arrays | None) -> None:
        if saved and saved != self._facts():
            raise InputError(f"cannot resume: {self._path} is missing, or is not its checkpoint's")

    def _write(self) -> None:
        if not self._unwritten:
            return
        rows = ((it, self._since, save(self._in_memory[it])) for it in sorted(self._unwritten))
        with _reported(WriteError, f"cannot write {self._name}"), self._database as database:
            database.executemany("REPLACE INTO states VALUES (?, ?, ?)", rows)
        self._unwritten, self._newest = set(), self._since

    @property
    def _name(self) -> str:
        return str(self._path or "users' states in the temporary folder")

    @cached_property
    def _database(self) -> sqlite3.Connection:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        # Any thread may be the one that collects this object.
        database = sqlite3.connect(self._path or "", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.executescript(_SET_UP)
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            database.execute(f"PRAGMA user_version = {self._run}")
        return database


def prune(path: Path, round: int, earlier: int = 0) -> None:
    """Drop the states that were out of date by this round, but for those of the `earlier` one."""
    with _reported(WriteError, f"cannot write {path}"), closing(sqlite3.connect(path)) as database:
        database.executescript(_SET_UP)
        database.execute(_PRUNE, {"round": round, "earlier": earlier})
        database.commit()


@contextmanager
def _reported(kind: type[FedrobustError], problem: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, SafetensorError, OSError) as error:
        raise kind(f"{problem}: {error}") from error
