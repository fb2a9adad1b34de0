"""LEAF, TFF, parquet and npz files beyond FEMNIST, and the splits that they come with."""

import hashlib
import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import fedrobust as fr
from fedrobust.data import cache, named, readers
from fedrobust.data.array_files import read_examples
from fedrobust.data.columns import SPLITS
from fedrobust.data.format1 import as_in_format_1
from tests.support.data import idx

COLOUR = np.random.default_rng(0).integers(256, size=(12, 6, 5, 3), dtype=np.uint8)


def write_leaf(path, users):
    path.parent.mkdir(exist_ok=True)
    examples = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    path.write_text(json.dumps({"user_data": examples}, default=np.ndarray.tolist))
    return path


def write_parquet(path, pictures, column="image", **columns):
    def cell(picture):
        picture.save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    path.parent.mkdir(exist_ok=True)
    columns = columns or {"label": [0] * len(pictures), "user": ["a"] * len(pictures)}
    parquet.write_table(pa.table({column: list(map(cell, pictures))} | columns), path)
    return path


def sides(data):
    return [SPLITS[position] for position in data.splits]


@pytest.mark.parametrize("shape", [(1,), (60,), (784,), (3, 4, 4)])
@pytest.mark.parametrize(("y", "classes"), [([1.0, 4.0, 2.0], 5), ([0.5, -2.0, 7.0], 0)])
def test_any_numeric_leaf_set_keeps_its_numbers(tmp_path, shape, y, classes):
    x = np.random.default_rng(0).random((3, *shape), np.float32)
    x[2] -= 1  # only the last user shows that these are not FEMNIST's pixels
    users = {"a": (x[:2], y[:2]), "b": ([], []), "c": (x[2:], y[2:])}
    data = fr.load(write_leaf(tmp_path / "set.json", users))
    assert np.array_equal(data.features, x)
    assert (data.labels.tolist(), data.classes, data.users.tolist()) == (y, classes, ["a", "c"])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (["to be or"], ["not"], "has text in x"),
        (["000001.jpg"], [1], "has file names in x"),
        (["to"], [" "], "another kind of x or y"),
        (["to", "b"], [" ", "e"], "texts of unequal length"),
        ([[["a", "b"], ["c"]]], [0], "has text in x"),
        ([[1, 2], [3]], [0, 1], "unequal length"),
        ([[1, None]], [0], "none missing"),
        ([[1, 2]], [0, 1], "1 examples but 2 labels"),
        ([[1, 2, 3]], [0], r"shape \(3,\)"),
    ],
)
def test_other_leaf_sets_are_refused_with_the_cause(tmp_path, x, y, message):
    with pytest.raises(fr.InputError, match=f"user b .*{message}"):
        fr.load(write_leaf(tmp_path / "set.json", {"a": ([[1, 2]], [0]), "b": (x, y)}))


def test_the_task_settles_a_leaf_sets_whole_numbers_and_is_not_cached_over(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    path = write_leaf(tmp_path / "set.json", {"a": ([[1], [2]], [1999, 2004])})
    for task in ("regression", "classification"):
        assert read_examples([path], "set", task=task).task == task
    with pytest.raises(fr.InputError, match="pass task="):
        fr.load(path)


def test_a_split_follows_its_rows_through_the_cache_partitions_and_selections(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    for number, (folder, users) in enumerate({"train": "cab", "val": "bd", "test": "ea"}.items()):
        write_leaf(tmp_path / folder / "0.json", {u: ([[number]] * 2, [0, 1]) for u in users})
    first = fr.load(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("fedrobust.data.array_files.read_shards", None)
        cached, dealt = fr.load(tmp_path), fr.load(tmp_path, partition="iid:users=3")
    for data in (first, cached, dealt, first.select(np.array([1, 4]))):
        assert data.splits.dtype == np.int8
        assert data.splits.tolist() == data.features[:, 0].tolist()
    assert fr.load(tmp_path / "train").splits is None
    (tmp_path / "val/0.json").unlink()
    assert as_in_format_1(first).fingerprint == fr.load(tmp_path).fingerprint


def test_a_cache_entry_from_before_splits_were_kept_is_made_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    paths = [write_leaf(tmp_path / it / "0.json", {it: ([[1]], [0])}) for it in ("train", "test")]
    key = hashlib.sha256(repr([path.resolve() for path in paths]).encode()).hexdigest()[:24]
    stats = [path.stat() for path in paths]
    stamp = repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    cache.cached(key, stamp, "old", lambda: fr.Federation.from_arrays([[9]], [0], ["stale"]))
    assert sides(fr.load(tmp_path)) == ["test", "train"]


def test_idx_and_npz_files_keep_their_split(tmp_path):
    images, labels = COLOUR[..., 0], np.arange(12)
    parts = (images[:9], labels[:9], images[9:], labels[9:])
    for name, part in zip(named.IDX_FILES, parts, strict=True):
        (tmp_path / name).write_bytes(idx(part))
    np.savez(tmp_path / "a.npz", images=images, labels=labels, writer=-labels, is_test=labels > 8)
    for source in (tmp_path, tmp_path / "a.npz"):
        data = fr.load(source, partition="iid:users=3")
        assert sides(data) == ["test" if label > 8 else "train" for label in data.labels]


def test_from_arrays_takes_a_split_which_leaves_the_fingerprint_alone():
    arrays = [[1], [2], [3]], [0, 1, 0], ["b", "a", "b"]
    data = fr.Federation.from_arrays(*arrays, split=["test", "validation", "train"])
    assert sides(data) == ["validation", "test", "train"]
    assert data.fingerprint == fr.Federation.from_arrays(*arrays).fingerprint
    for split, message in ((["test"], "each of the 3"), (["test", None, "x"], "row 1 has split")):
        with pytest.raises(fr.InputError, match=message):
            fr.Federation.from_arrays(*arrays, split=split)


def test_no_example_of_a_folder_counts_twice(tmp_path):
    pixels = np.random.default_rng(0).random((6, 28, 28), np.float32)
    files = {"train": [0, 1, 2, 3], "test": [4, 5], "digitsonly_train": [1], "digitsonly_test": [5]}
    for name, rows in files.items():
        with h5py.File(tmp_path / f"fed_emnist_{name}.h5", "w") as file:
            file["examples/a/pixels"], file["examples/a/label"] = pixels[rows], rows
    data = fr.load(tmp_path)
    assert (data.labels.tolist(), sides(data)) == ([0, 1, 2, 3, 4, 5], ["train"] * 4 + ["test"] * 2)
    (tmp_path / "fed_emnist_digitsonly_train.h5").rename(tmp_path / "sample_train.h5")
    with pytest.raises(fr.InputError, match=r"sample_train\.h5 repeats the examples of user a"):
        fr.load(tmp_path)
    (tmp_path / "sample_train.h5").rename(tmp_path / "extra.h5")
    with pytest.raises(fr.InputError, match=r"extra\.h5 is beside the files of a split"):
        fr.load(tmp_path)


def test_pfllibs_folder_is_refused_for_its_pickles(tmp_path):
    (tmp_path / "config.json").write_text('{"num_clients": 1}')
    for side in ("train", "test"):
        (tmp_path / side).mkdir()
        np.savez_compressed(tmp_path / side / "0.npz", data={"x": [[1]], "y": [0]})
    with pytest.raises(fr.InputError, match=r"0\.npz: its array 'data' is pickled"):
        fr.load(tmp_path)


def test_an_archives_images_keep_their_axis_order(tmp_path):
    np.savez(tmp_path / "a.npz", images=COLOUR, labels=np.arange(12), writer=[0] * 12)
    assert np.array_equal(fr.load(tmp_path / "a.npz").features, COLOUR)


@pytest.mark.parametrize("form", ["data/{}-00000-of-00001.parquet", "{}/0.parquet", "{}.parquet"])
def test_a_folder_of_colour_parquet_files(tmp_path, form):
    for side, rows in (("train", range(9)), ("test", range(9, 12))):
        pictures = [Image.fromarray(COLOUR[row]) for row in rows]
        write_parquet(tmp_path / form.format(side), pictures, "img", fine_label=list(rows))
    (tmp_path / "dataset_info.json").write_text("{}")
    data = fr.load(tmp_path, partition="iid:users=3")
    assert np.array_equal(data.features, COLOUR[data.labels].transpose(0, 3, 1, 2))
    assert sorted(data.labels) == list(range(12))
    assert sides(data) == ["test" if label > 8 else "train" for label in data.labels]


def test_a_parquet_files_columns_can_be_named(tmp_path):
    pictures = [Image.fromarray(it) for it in COLOUR[:2]]
    paths = [write_parquet(tmp_path / "a.parquet", pictures, site=["y", "x"], mass=[0.5, 2])]
    data = read_examples(paths, "a", user_column="site", target=3)
    assert (data.users.tolist(), data.labels.tolist()) == (["x", "y"], [2, 0.5])
    with pytest.raises(fr.InputError, match="--target; it has image, site, mass"):
        read_examples(paths, "a")
    with pytest.raises(fr.InputError, match="make users with --partition"):
        read_examples(paths, "a", target="mass", needs_users=True)


@pytest.mark.parametrize("batch", [1, 2, 100])
def test_mixed_modes_become_colour_only_if_some_picture_has_it(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(readers, "ROWS_PER_BATCH", batch)
    modes = ("L", "1", "LA", "RGB", "P", "RGBA", "L")
    pictures = [Image.fromarray(it).convert(mode) for it, mode in zip(COLOUR, modes, strict=False)]
    data = fr.load(write_parquet(tmp_path / "mixed.parquet", pictures))
    assert np.array_equal(np.moveaxis(data.features, 1, -1), [it.convert("RGB") for it in pictures])

    greys = [it.convert("L") for it in pictures]
    grey = fr.load(write_parquet(tmp_path / "grey.parquet", [it.convert("RGB") for it in greys]))
    assert np.array_equal(grey.features, np.array(greys)[:, None])
    assert as_in_format_1(data).fingerprint == grey.fingerprint


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (COLOUR[0, :4], "differ in size"),
        (COLOUR[0, ..., 0].astype(np.uint16) * 200, "more than 8 bits"),
        (np.dstack([0 * COLOUR[0], COLOUR[0, ..., 0]]), "transparency alone"),
    ],
)
def test_pictures_that_would_lose_their_content_are_refused(tmp_path, monkeypatch, pixels, message):
    monkeypatch.setattr(readers, "ROWS_PER_BATCH", 1)
    pictures = [Image.fromarray(COLOUR[0]), Image.fromarray(pixels)]
    with pytest.raises(fr.InputError, match=message):
        fr.load(write_parquet(tmp_path / "a.parquet", pictures))


def test_validation_stands_in_for_a_missing_test_side_which_format_1_did_not_read():
    data = fr.Federation.from_arrays([[1], [2]], [0, 1], ["a", "b"], split=["Train", "val"])
    assert sides(data) == ["train", "test"]
    assert as_in_format_1(data).users.tolist() == ["a"]
