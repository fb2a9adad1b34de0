"""Shakespeare, CIFAR-10 and heart disease: from a loopback host, and as local copies."""

import hashlib
import io
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedrobust as fr
from fedrobust.data import cifar, download, named
from fedrobust.data.tables.new_rows import new_rows
from fedrobust.data.text import ALPHABET, decode, encode
from tests.support.files import local_copy
from tests.support.processes import data_host

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RECORDS = np.random.default_rng(0).integers(10, size=(6, 20, 3073), dtype=np.uint8)
BATCHES = {name: part.tobytes() for name, part in zip(cifar.BATCHES, RECORDS, strict=True)}
PLAY = "A:\n" + "Long live the king!\n" * 75 + "\nB:\nAy.\n\nC:\n\nB:\nHear me:\nNo.\n"


@pytest.fixture
def by_name(monkeypatch):
    """Load a set from a host that is gone by the second time."""

    def load(name, files, own_checksums=True):
        if own_checksums:
            checksums = [hashlib.sha256(content).hexdigest() for content in files.values()]
            monkeypatch.setitem(named.PUBLISHED, name, (*named.PUBLISHED[name][:2], checksums))
        with data_host(files) as (url, _):
            monkeypatch.setenv(f"FEDROBUST_{name.upper()}_URL", url)
            data = fr.load(name)
        assert (data.name, data.public) == (name, True)
        assert fr.load(name).fingerprint == data.fingerprint
        return data

    return load


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def spoken(data):
    """Each role's text, from the first input and all the targets."""
    rows = {user: data.rows(np.array([at])) for at, user in enumerate(data.users)}
    return {
        user: decode(data.features[at[0], :1]) + decode(data.labels[at].ravel())
        for user, at in rows.items()
    }


def hospitals(folder):
    random = np.random.default_rng(0)
    Path(folder).mkdir()
    for name in named.HEART_FILES:
        frame = pd.DataFrame(random.integers(0, 3, (30, 14))).astype(object)
        frame[2] = random.integers(1, 5, 30)
        frame = frame.mask(random.random(frame.shape) < 0.03, "?")
        frame.to_csv(Path(folder, name), header=False, index=False)
    return Path(folder)


def as_flamby_does(folder):
    frames = [pd.read_csv(folder / name, header=None, na_values="?") for name in named.HEART_FILES]
    frames = [frame.drop(columns=[10, 11, 12]).dropna() for frame in frames]
    rows = pd.concat(frames)
    inputs = pd.get_dummies(rows.iloc[:, :-1], columns=[2, 6], drop_first=True)
    in_place = sorted(inputs, key=lambda name: str(name)[0])
    return inputs[in_place].to_numpy(np.float32), rows[13].to_numpy() > 0, list(map(len, frames))


@given(st.lists(st.integers(0, 130) | st.integers(0, 0x10FFFF)))
def test_the_alphabet_is_printable_ascii_and_newline_and_one_token_for_the_rest(codes):
    text = "".join(map(chr, codes))
    kept = "".join(it if " " <= it <= "~" or it == "\n" else "\ufffd" for it in text)
    assert decode(encode(text)) == kept
    assert len(set(ALPHABET)) == 97


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.integers(1, 170)), min_size=3, max_size=6))
def test_windows_hold_each_roles_text_once_and_targets_are_one_ahead(speeches):
    expected, play = {}, ""
    for number, (role, length) in enumerate(speeches):
        line = (f"{role}{number}xyz" * 40)[:length] + "\n"
        expected[role] = expected.get(role, "") + line
        play += f"{role}:\n{line}\n"
    Path("play.txt").write_text(play)
    data = fr.load("play.txt", min_examples=1)
    assert (data.task, data.example_shape, spoken(data)) == ("sequence", (80,), expected)
    inputs = decode(data.features[data.labels != -100])
    assert inputs == "".join(expected[role][:-1] for role in data.users)
    assert data.sizes.tolist() == [(len(expected[role]) + 78) // 80 for role in data.users]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r\n")]
)
def test_small_roles_are_left_out_unless_min_examples_is_given(encoding, newline):
    Path("PLAY.TXT").write_bytes((PLAY + "\n[Exeunt]\n").replace("\n", newline).encode(encoding))
    assert spoken(fr.load("PLAY.TXT")) == {"A": "Long live the king!\n" * 75}
    assert spoken(fr.load("PLAY.TXT", min_examples=1))["B"] == "Ay.\nHear me:\nNo.\n"
    with pytest.raises(fr.InputError, match="is sequence, not regression"):
        fr.load("PLAY.TXT", task="regression")


def test_shakespeare_by_name_equals_a_local_copy(by_name):
    Path("input.txt").write_text(PLAY)
    data = by_name("shakespeare", {"input.txt": PLAY.encode()})
    assert data.fingerprint == fr.load("input.txt").fingerprint


def test_the_real_shakespeare_has_the_published_checksum_and_114_roles(by_name):
    files = {"input.txt": local_copy("tinyshakespeare.txt").read_bytes()}
    data = by_name("shakespeare", files, own_checksums=False)
    assert (len(data.users), data.vocabulary, data.classes) == (114, 97, 97)


def test_cifar10_by_name_equals_its_archive_and_its_folder(by_name, tmp_path):
    members = {f"cifar-10-batches-bin/{name}": BATCHES[name] for name in reversed(BATCHES)}
    archive = tar(members | {"../readme.html": b"-"})
    data = by_name("cifar10", {named.CIFAR_ARCHIVE: archive})
    records = RECORDS.reshape(120, -1)
    place = {record[1:].tobytes(): row for row, record in enumerate(records)}
    rows = np.array([place[image.tobytes()] for image in data.features])
    assert (sorted(rows), data.example_shape) == (list(range(120)), (3, 32, 32))
    assert np.array_equal(data.labels, records[rows, 0])
    assert np.array_equal(data.splits, 2 * (rows >= 100))
    assert len(data.users) == 100
    assert not list(tmp_path.parent.glob("readme.html"))

    (download.cache_folder() / f"cifar10-{named.CIFAR_ARCHIVE}").rename("Copy.TAR.GZ")
    Path("cifar-10-batches-bin").mkdir()
    for name, content in members.items():
        Path(name).write_bytes(content)
    for source in ("CIFAR-10", "Copy.TAR.GZ", "cifar-10-batches-bin", "."):
        assert fr.load(source).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar({"cifar-10-batches-py/data_batch_1": b"\x80"}), "unpickling"),
        (tar({"train.bin": b"-"}), "no data_batch_1.bin"),
        (tar(BATCHES | {"test_batch.bin": b"\0" * 3000}), "test_batch.bin is cut short"),
        (tar(BATCHES | {"test_batch.bin": b"c" * 3073}), "label 99"),
        (tar(BATCHES)[:50_000], "cannot read"),
        (b"", "not a tar archive"),
    ],
    ids=range(6),
)
def test_another_archive_is_refused(content, message):
    Path("a.tar.gz").write_bytes(content)
    with pytest.raises(fr.InputError, match=message):
        fr.load("a.tar.gz")


def test_heart_is_prepared_as_flamby_does_and_new_rows_are_read_alike(by_name):
    folder = hospitals("uci")
    data = by_name("heart", {name: (folder / name).read_bytes() for name in named.HEART_FILES})
    inputs, ill, sizes = as_flamby_does(folder)
    assert np.array_equal(data.features, inputs)
    assert (data.labels.tolist(), data.sizes.tolist()) == (ill.tolist(), sizes)
    assert data.fingerprint == fr.load(folder).fingerprint
    again = new_rows(folder / "processed.cleveland.data", data.schema)
    assert set(map(bytes, inputs[: sizes[0]])) <= set(map(bytes, again))
    assert fr.load(folder, sensitive="sex").example_shape == (12,)
    assert fr.load(folder, target=14).classes == 3


def test_the_real_hospitals_have_the_published_checksums_and_740_rows(by_name):
    folder = local_copy("heart")
    files = {name: (folder / name).read_bytes() for name in named.HEART_FILES}
    data = by_name("heart", files, own_checksums=False)
    assert (data.sizes.tolist(), data.example_shape) == ([303, 261, 46, 130], (13,))
    assert np.array_equal(data.features, as_flamby_does(folder)[0])


def test_a_users_own_folder_is_not_replaced_by_the_set_of_its_name_but_a_run_folder_is():
    Path("heart").mkdir()
    Path("heart/a.csv").write_text("site,x,y\na,0.5,0\nb,1.5,1\n")
    data = fr.load("heart", user_column="site", target="y")
    assert (len(data.labels), data.public) == (2, False)
    Path("heart/runs").mkdir()
    with pytest.raises(download.UnreachableError, match="no-host"):
        fr.load("heart")
