import hashlib
import json
import time

import h5py
import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.data import cache, download, named
from tests.support.data import handwriting, idx, parquet_bytes
from tests.support.processes import data_host

ARRAYS = handwriting()
PARQUET = parquet_bytes(ARRAYS)


def save_in_every_form(folder):
    """LEAF and TFF put each writer's last images in a test file."""
    np.savez(folder / "data.npz", **ARRAYS)
    (folder / "data.PARQUET").write_bytes(PARQUET)
    (folder / "tff").mkdir()
    for side, part in (("train", slice(None, -2)), ("test", slice(-2, None))):
        (folder / "leaf" / side).mkdir(parents=True)
        with h5py.File(folder / f"tff/fed_emnist_{side}.h5", "w") as file:
            for number, name in enumerate(ARRAYS["writer_names"]):
                x, y = (
                    ARRAYS[key][ARRAYS["writer"] == number][part] for key in ("images", "labels")
                )
                file[f"examples/{name}/pixels"] = (x / 255).astype(np.float32)
                file[f"examples/{name}/label"] = y.astype(np.int32)
                theirs = {"x": (x / 255).reshape(-1, 784).tolist(), "y": y.tolist()}
                shard = {"users": [name], "num_samples": [len(y)], "user_data": {name: theirs}}
                (folder / f"leaf/{side}/{number}.json").write_text(json.dumps(shard))


def test_every_form_gives_the_same_writers(tmp_path):
    save_in_every_form(tmp_path)
    archive, *others = (
        fr.load(tmp_path / it) for it in ("data.npz", "data.PARQUET", "leaf", "tff")
    )
    assert [data.fingerprint for data in others] == [archive.fingerprint] * 3
    third = archive.features[archive.rows(np.array([3])), 0]
    assert np.array_equal(third, ARRAYS["images"][ARRAYS["writer"] == 3])


def test_a_conversion_is_cached_privately_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    (path := tmp_path / "data.parquet").write_bytes(PARQUET)
    first = fr.load(path)
    with monkeypatch.context() as patch:
        patch.setattr("fedrobust.data.array_files.read_parquet", None)
        again = fr.load(path)
    assert np.array_equal(again.features, first.features)
    assert again.select(np.arange(12)).fingerprint == again.fingerprint == first.fingerprint
    path.write_bytes(parquet_bytes(handwriting(5)))
    assert len(fr.load(path).users) == 5
    folder = download.cache_folder() / "converted"
    assert (len(list(folder.iterdir())), folder.stat().st_mode & 0o077) == (2, 0)


@pytest.mark.parametrize(
    "name", ["data.npz", "data.PARQUET", "leaf/train/3.json", "tff/fed_emnist_test.h5"]
)
@pytest.mark.parametrize("length", [0, 2000])
def test_an_empty_or_cut_file_is_named(tmp_path, name, length):
    save_in_every_form(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    with pytest.raises(fr.InputError, match=f"cannot read .*{name}"):
        fr.load(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.zeros(3)}, "no array 'images', only z"),
        ({"x": np.zeros(3)}, "no array 'y', only x"),
        (ARRAYS | {"writer": ARRAYS["writer"] - 1}, "positions in 'writer_names'"),
        (ARRAYS | {"writer_names": ARRAYS["writer_names"].astype(object)}, "allow_pickle=False"),
    ],
)
def test_a_wrong_archive_is_refused_and_never_unpickled(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(fr.InputError, match=message):
        fr.load(tmp_path / "data.npz")


@pytest.fixture
def load_from(monkeypatch):
    monkeypatch.setattr(named, "FEMNIST_SHA256", hashlib.sha256(PARQUET).hexdigest())
    monkeypatch.setattr(named, "WRITERS", 5)
    monkeypatch.setattr(named, "MIN_IMAGES", 12)

    def load(url):
        monkeypatch.setenv("FEDROBUST_FEMNIST_URL", url)
        return fr.load("femnist")

    return load


def test_femnist_is_downloaded_once_and_large_writers_are_drawn(load_from):
    with data_host(PARQUET) as (url, requests):
        first, second = load_from(url), load_from(url)
    assert len(requests) == 1
    assert (first.name, len(first.users), first.fingerprint) == ("femnist", 5, second.fingerprint)
    sizes = dict(zip(ARRAYS["writer_names"], np.bincount(ARRAYS["writer"]), strict=True))
    assert first.sizes.tolist() == [sizes[user] for user in first.users]
    assert first.sizes.min() >= 12 > min(sizes.values())


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ({"content": PARQUET[:-1] + b"?"}, "wrong checksum"),
        ({"content": PARQUET, "cut": 1000}, "broke off"),
        ({"content": b"", "status": 403}, "HTTP 403"),
    ],
)
def test_a_failed_download_leaves_nothing_in_the_cache(load_from, host, message):
    with data_host(**host) as (url, _), pytest.raises(fr.FedrobustError, match=message):
        load_from(url)
    assert not list(download.cache_folder().iterdir())


def test_a_silent_host_is_given_up_on(load_from, monkeypatch):
    monkeypatch.setattr(download, "SECONDS_TO_START", 0.2)
    started = time.monotonic()
    with data_host(PARQUET, stall=True) as (url, _), pytest.raises(download.UnreachableError):
        load_from(url)
    assert time.monotonic() - started < download.SECONDS_OF_SILENCE


def test_generated_glyphs_have_unequal_writers_and_a_small_minority(glyphs):
    data = fr.load("glyphs")
    unusual = np.char.endswith(data.users, "unusual")
    assert (len(data.users), data.classes, data.example_shape) == (600, 62, (1, 28, 28))
    assert 0.1 < unusual.mean() < 0.2
    assert data.sizes[unusual].mean() < data.sizes[~unusual].mean() / 2
    assert data.fingerprint == glyphs.fingerprint


def test_real_writers_load_whole(real_writers):
    data = fr.load(real_writers)
    assert (len(data.users), len(data.labels), data.classes) == (1730, 391_892, 62)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_sets_download_once_or_come_from_a_folder(name, tmp_path, monkeypatch):
    parts = [
        ARRAYS[key][rows] for rows in (slice(150), slice(150, None)) for key in ("images", "labels")
    ]
    files = dict(zip(named.IDX_FILES, map(idx, parts), strict=True))
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    with data_host(files) as (url, requests):
        monkeypatch.setenv(f"FEDROBUST_{name.upper().replace('-', '_')}_URL", url)
        with pytest.raises(fr.FedrobustError, match=r"train-images.* has the wrong checksum"):
            fr.load(name)
        checksums = [hashlib.sha256(content).hexdigest() for content in files.values()]
        monkeypatch.setitem(named.PUBLISHED, name, ("", named.IDX_FILES, checksums))
        default, dealt = fr.load(name), fr.load(name, partition="iid:users=1")
    assert len(requests) == 1 + 4
    assert (default.name, len(default.users)) == (name, 100)
    assert np.array_equal(dealt.features[:, 0], ARRAYS["images"])
    assert fr.load(tmp_path).fingerprint == default.fingerprint


def test_adult_by_name_has_the_published_checksums_and_equals_a_local_copy(real_adult, monkeypatch):
    with data_host({name: (real_adult / name).read_bytes() for name in named.ADULT_FILES}) as (
        url,
        _,
    ):
        monkeypatch.setenv("FEDROBUST_ADULT_URL", url)
        data = fr.load("adult")
    assert (len(data.users), len(data.labels), data.labels.sum()) == (42, 48_842, 11_687)
    assert data.schema.classes == ("<=50K", ">50K")
    assert data.fingerprint == fr.load(real_adult).fingerprint


def test_the_data_command_prints_sizes_and_skew_and_draws_them(tmp_path, capsys, in_tmp_path):
    labels, writers = [0, 0, 0, 1, 1, 1, 0, 1], [0, 0, 0, 1, 1, 1, 2, 2]
    np.savez("few.npz", images=ARRAYS["images"][:8], labels=labels, writer=writers)
    assert main(["data", "few.npz"]) == 0
    printed = capsys.readouterr().out
    for fact in ("3 users, 8 examples", "least 2", "most 3", "skew: mean 0.333"):
        assert fact in printed
    assert (tmp_path / "few-users.png").read_bytes().startswith(b"\x89PNG")
