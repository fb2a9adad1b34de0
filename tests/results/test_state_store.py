"""The store against a dictionary, through spills, checkpoints and crashes."""

import sqlite3
import tempfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrobust.errors import InputError, WriteError
from fedrobust.results import state_store
from fedrobust.results.state_store import StateStore, prune

USERS = 4
EVENTS = st.sampled_from(["train", "train", "checkpoint", "crash", "crash while saving", "extend"])


def contents(store):
    states = {user: store.get(user) for user in range(USERS)}
    return {user: state["x"].item() for user, state in states.items() if state}


@settings(max_examples=60)
@given(st.lists(st.tuples(EVENTS, st.sets(st.integers(0, USERS - 1))), max_size=20))
def test_a_crash_returns_to_the_last_checkpoint_and_an_extension_keeps_its_start(events):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_store, "MAX_BYTES_IN_MEMORY", 20)
        path = Path(folder) / "states.sqlite"
        store, truth, round = StateStore(path), {}, 0
        checkpoint = earlier = None, {}, 0
        for number, (event, users) in enumerate(events):
            if event == "train":
                round += 1
                for user in users:
                    truth[user] = USERS * number + user
                    store.put(user, {"x": np.array(truth[user])}, round)
            elif event == "checkpoint":
                checkpoint = store.commit(), dict(truth), round
                prune(path, round, earlier[2])
            elif event == "extend":
                earlier = checkpoint
            else:
                if event == "crash while saving":
                    store.commit()
                if path.exists():  # as a run that diverges saves its last checkpoint again
                    prune(path, checkpoint[2], earlier[2])
                store, truth, round = (
                    StateStore(path, checkpoint[0]),
                    dict(checkpoint[1]),
                    checkpoint[2],
                )
            assert contents(store) == truth
        assert contents(StateStore(path, earlier[0])) == earlier[1]


def test_a_checkpoint_adds_only_those_who_trained_and_pruning_leaves_a_row_each(tmp_path):
    def rows():
        with closing(sqlite3.connect(tmp_path / "states")) as database:
            return sorted(database.execute("SELECT user, since FROM states"))

    store = StateStore(tmp_path / "states")
    for round, users in enumerate([(0, 1, 2), (1,)], start=1):
        for user in users:
            store.put(user, {"x": np.zeros(2)}, round)
        store.commit()
    assert rows() == [(0, 1), (1, 1), (1, 2), (2, 1)]
    prune(tmp_path / "states", 2)
    assert rows() == [(0, 1), (1, 2), (2, 1)]


def test_memory_stays_within_the_limit_without_a_folder(monkeypatch):
    monkeypatch.setattr(state_store, "MAX_BYTES_IN_MEMORY", 1 << 20)
    store = StateStore()
    tracemalloc.start()
    for user in range(200):
        store.put(user, {"x": np.full(1 << 13, user, np.float64)}, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20  # of 13 MB
    assert [store.get(user)["x"][-1] for user in range(200)] == list(range(200))


def test_an_older_checkpoint_is_refused_and_the_newer_one_stays_usable(tmp_path):
    store, saved = StateStore(tmp_path / "states"), []
    for round in (1, 2):
        store.put(0, {"x": np.array(round)}, round)
        saved.append(store.commit())
    prune(tmp_path / "states", 2)
    with pytest.raises(InputError, match="not its checkpoint's"):
        StateStore(tmp_path / "states", saved[0])
    assert contents(StateStore(tmp_path / "states", saved[1])) == {0: 2}


def saved_with_one_user(path):
    store = StateStore(path)
    store.put(0, {"x": np.zeros(1)}, 1)
    return store.commit()


def test_the_file_of_a_run_with_the_same_cohorts_is_refused(tmp_path):
    ours, _ = (saved_with_one_user(tmp_path / name) for name in ("ours", "theirs"))
    with pytest.raises(InputError, match="not its checkpoint's"):
        StateStore(tmp_path / "theirs", ours)


def test_damage_is_named_and_does_not_stop_a_run_that_starts_again(tmp_path):
    path = tmp_path / "states"
    saved = saved_with_one_user(path)
    path.write_bytes(path.read_bytes().replace(b'"dtype"', b"damaged"))
    with pytest.raises(InputError, match=r"cannot read .*states"):
        StateStore(path, saved).get(0)
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=r"cannot resume from .*states: file is not a database"):
        StateStore(path, saved)
    assert contents(StateStore(path, saved_with_one_user(path))) == {0: 0}
    with pytest.raises(WriteError, match=r"cannot write .*below a file"):
        saved_with_one_user(path / "below a file")
