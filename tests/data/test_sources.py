import hashlib
import time

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.data import download, femnist
from tests.helpers import data_host, handwriting, parquet_bytes

ARRAYS = handwriting()
PARQUET = parquet_bytes(ARRAYS)


def test_npz_and_parquet_give_the_same_writers(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    (tmp_path / "b.PARQUET").write_bytes(PARQUET)
    archive, table = fr.load(tmp_path / "a.npz"), fr.load(str(tmp_path / "b.PARQUET"))
    assert archive.fingerprint == table.fingerprint
    third = archive.features[archive.rows(np.array([3])), 0]
    assert np.array_equal(third, ARRAYS["images"][ARRAYS["writer"] == 3])


@pytest.mark.parametrize("name", ["data.npz", "data.parquet"])
@pytest.mark.parametrize("length", [0, 2000])
def test_an_empty_or_cut_file_is_named(tmp_path, name, length):
    np.savez(tmp_path / "data.npz", **ARRAYS)
    (tmp_path / "data.parquet").write_bytes(PARQUET)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    with pytest.raises(fr.InputError, match=f"cannot read .*{name}"):
        fr.load(tmp_path / name)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(3)}, "no array 'images', only x"),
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
    monkeypatch.setattr(femnist, "SHA256", hashlib.sha256(PARQUET).hexdigest())
    monkeypatch.setattr(femnist, "WRITERS", 5)
    monkeypatch.setattr(femnist, "FEWEST_IMAGES", 12)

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
    monkeypatch.setattr(download, "SECONDS_TO_ANSWER", 0.2)
    started = time.monotonic()
    with data_host(PARQUET, stall=True) as (url, _), pytest.raises(download.UnreachableError):
        load_from(url)
    assert time.monotonic() - started < download.SECONDS_OF_SILENCE


def test_generated_glyphs_have_unequal_writers_and_a_small_minority():
    data = fr.load("glyphs")
    unusual = np.char.endswith(data.users, "unusual")
    assert (len(data.users), data.classes, data.example_shape) == (600, 62, (1, 28, 28))
    assert 0.1 < unusual.mean() < 0.2
    assert data.sizes[unusual].mean() < data.sizes[~unusual].mean() / 2
    assert data.fingerprint == fr.load("glyphs").fingerprint


def test_real_writers_load_whole(real_writers):
    data = fr.load(real_writers)
    assert (len(data.users), len(data.labels), data.classes) == (1730, 391_892, 62)
