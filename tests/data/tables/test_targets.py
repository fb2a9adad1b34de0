"""Several target columns, and a split column that the user names."""

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import main

TABLE = {
    "site": ["b", "a", "b", "a", "a", "b"],
    "dose": [0.5, 1.5, 2.5, 3.5, 4.5, 5.5],
    "cough": ["Yes", "no", "?", "yes", "No", "no"],
    "fever": [0, 1, 1, 1, 0, 0],
    "days": [3, 1, 2, 1, 3, 2],
    "ward": ["north", "south", "east"] * 2,
    "use": ["Train", "val", "train", "TEST", "train ", "test"],
}


def load(changes=None, **options):
    return fr.load(TABLE | (changes or {}), **{"user_column": "site", "target": "fever"} | options)


def test_two_valued_targets_are_labels_and_none_of_them_is_an_input():
    data = load(target=["fever", "COUGH"], ignore=["days", "ward"])
    assert (data.task, data.schema.classes) == ("multilabel", ("fever", "cough"))
    assert data.given_rows.tolist() == [1, 3, 4, 0, 5]
    assert data.features.tolist() == [[1.5], [3.5], [4.5], [0.5], [5.5]]
    assert data.labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(("task", "days"), [(None, [3, 1, 2, 1, 3, 2]), ("regression", [0, 5] * 3)])
def test_other_numbers_are_amounts(task, days):
    data = load({"days": days}, target=("days", 4), task=task)
    assert data.labels.dtype == np.float32
    assert np.array_equal(data.labels, np.c_[days, TABLE["fever"]][data.given_rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["fever", "ward"]}, "'ward' has 3 different words"),
        ({"target": ["fever", "days"], "task": "multilabel"}, "'days' has 3"),
        ({"target": ["fever", "days"], "task": "classification"}, "one --target column"),
        ({"target": ["fever", "site"]}, "both the user and the target"),
        ({"task": "multilabel"}, "several --target columns"),
        ({"task": "sequence"}, "no sequences"),
        ({"image_size": 8}, "no image size"),
        ({"split_column": "part"}, "no column 'part'"),
        ({"split_column": "site"}, "another role"),
        ({"split_column": "use", "keep": "use"}, "cannot be an input too"),
        ({"split_column": "ward"}, "'north' in row 1"),
        ({"split_column": "fold", "changes": {"fold": [0, 1] * 3}}, "a name such as is_test"),
        ({"split_column": "use", "changes": {"use": ["train", "test", ""] * 2}}, "'' in row 3"),
        ({"split_column": "use", "changes": {"use": ["train"] * 6}}, "only train rows"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message):
    with pytest.raises(fr.InputError, match=message):
        load(**options)


@pytest.mark.parametrize(
    ("name", "cells", "splits"),
    [
        ("other", ["test", "train", "dev"] * 2, [2, 0, 1] * 2),
        ("Test", [True, False, False] * 2, [2, 0, 0] * 2),
        ("for training", ["no", "yes"] * 3, [2, 0] * 3),
        ("is_val", [0, 1] * 3, [0, 2] * 3),
    ],
)
def test_the_named_split_wins_and_no_split_is_an_input(name, cells, splits):
    data = load({name: cells}, split_column=name)
    assert data.splits.tolist() == [splits[row] for row in data.given_rows]
    assert [column.name for column in data.schema.columns] == ["dose", "cough", "days", "ward"]


def test_the_flags_reach_the_reader(tmp_path, monkeypatch):
    rows = [TABLE, *zip(*TABLE.values(), strict=True)]
    (path := tmp_path / "a.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    shown = []
    monkeypatch.setattr("fedrobust.cli.overview.show", lambda data, _: shown.append(data))
    flags = "--user-column site --target fever cough --split-column use --min-examples 3"
    assert main(["data", str(path), *flags.split()]) == 0
    assert (shown[0].task, shown[0].splits.tolist()) == ("multilabel", [1, 2, 0])
