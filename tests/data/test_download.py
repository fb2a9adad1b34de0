"""Busy, slow and absent hosts, all on loopback."""

import hashlib
import re
import time

import pytest

import fedrobust as fr
from fedrobust.data import download, named
from fedrobust.data.default import femnist_or_stand_in
from tests.support.data import handwriting, parquet_bytes
from tests.support.processes import data_host, free_port, http_host

PARQUET = parquet_bytes(handwriting())


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(named, "FEMNIST_SHA256", hashlib.sha256(PARQUET).hexdigest())
    monkeypatch.setattr(named, "MIN_IMAGES", 1)
    monkeypatch.setattr(download, "SECONDS_OF_BACKOFF", 0)
    glyphs = fr.Federation.from_arrays([[0]], [0], [0], "generated-glyphs")
    monkeypatch.setattr("fedrobust.data.glyphs.generate_glyphs", lambda: glyphs)


@pytest.fixture
def default_data(offline, monkeypatch):
    def load(url):
        monkeypatch.setattr(named, "FEMNIST_URL", url)
        return femnist_or_stand_in({})

    return load


@pytest.mark.parametrize(
    ("trouble", "pause"),
    [
        ((429, {"Retry-After": "1"}, b""), 1),
        ((503, {}, b""), 0),
        ((200, {"Content-Length": len(PARQUET)}, PARQUET[:100]), 0),
    ],
)
def test_passing_trouble_is_waited_out(default_data, trouble, pause):
    def answer(_, earlier):
        return trouble if earlier < 2 else (200, {}, PARQUET)

    with http_host(answer) as (url, times):
        assert default_data(url).name == "femnist"
    assert times[-1] - times[-2] >= pause


def test_redirects_may_take_longer_than_the_first_answer(default_data, monkeypatch):
    def answer(path, earlier):
        time.sleep(0.6 if earlier > 1 else 0)
        hop = int(path[1:] or 0)
        return (302, {"Location": f"/{hop + 1}"}, b"") if hop < 2 else (200, {}, PARQUET)

    monkeypatch.setattr(download, "SECONDS_TO_ANSWER", 1)
    with http_host(answer) as (url, _):
        assert default_data(url).name == "femnist"


def test_a_set_that_was_named_is_waited_for_longer(offline, monkeypatch):
    def answer(*_):
        time.sleep(0.3)
        return 200, {}, PARQUET

    monkeypatch.setattr(download, "SECONDS_TO_ANSWER", 0.05)
    with http_host(answer) as (url, _):
        monkeypatch.setattr(named, "FEMNIST_URL", url)
        assert femnist_or_stand_in({}).name == "generated-glyphs"
        assert fr.load("femnist").name == "femnist"


def test_the_default_falls_back_at_once_when_waiting_is_no_use(default_data):
    started = time.monotonic()
    assert default_data(f"http://127.0.0.1:{free_port()}/").name == "generated-glyphs"
    with http_host(lambda *_: (429, {"Retry-After": "3600"}, b"")) as (url, _):
        assert default_data(url).name == "generated-glyphs"
    assert time.monotonic() - started < download.SECONDS_TO_ANSWER


def test_a_mirror_may_be_a_file_and_is_never_replaced_by_glyphs(tmp_path, monkeypatch):
    path = tmp_path / "my copy.parquet"
    with data_host(b"", status=503) as (url, _):
        for mirror in (url, path.as_uri()):
            monkeypatch.setenv("FEDROBUST_FEMNIST_URL", mirror)
            with pytest.raises(fr.FedrobustError, match=re.escape(mirror)):
                femnist_or_stand_in({})
    path.write_bytes(PARQUET)
    assert femnist_or_stand_in({}).name == "femnist"


def test_femnists_address_is_as_fixed_as_its_checksum():
    assert re.search("/resolve/[0-9a-f]{40}/", named.FEMNIST_URL)
