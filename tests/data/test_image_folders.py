"""Folders of pictures, as people lay them out and as their computers litter them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedrobust as fr
from fedrobust.data import cache, decoding, pictures
from fedrobust.data.columns import SPLITS

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PIXELS = np.random.default_rng(0).integers(256, size=(120, 6, 5, 3), dtype=np.uint8)
ONE_USER = "iid:users=1"


def save(name, pixels=PIXELS[0], **options):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def save_all(*names):
    return [save(name, pixels) for name, pixels in zip(names, PIXELS, strict=False)]


def numbers(data):
    """Which of `PIXELS` each row is."""
    known = list(map(bytes, PIXELS.transpose(0, 3, 1, 2)))
    return [known.index(bytes(row)) for row in data.features]


@pytest.mark.parametrize(
    "layout",
    [
        "{user}/{label}",
        "{split}/{user}/{label}",
        "{user}/{split}/{label}",
        "wrapper/seg_{split}/{user}/{label}",
    ],
)
def test_each_image_keeps_its_user_class_and_split(layout):
    facts = [
        ("zoe", "train", "train"), ("al", "Train", "train"), ("al", "cat", "validation"),
        ("zoe", "dog", "test"), ("dev", "dog", "train"), ("al", "cat", "test"),
    ]  # fmt: skip
    folders = [layout.format(user=user, label=label, split=split) for user, label, split in facts]
    save_all(*(f"{folder}/{number}.png" for number, folder in enumerate(folders)))
    data = fr.load("set")
    users, labels, splits = zip(*(facts[number] for number in numbers(data)), strict=True)
    assert sorted(numbers(data)) == list(range(6))
    assert tuple(data.users.repeat(data.sizes)) == users
    assert data.labels.tolist() == [["cat", "dog", "train"].index(it.lower()) for it in labels]
    if "split" in layout:
        assert tuple(SPLITS[number] for number in data.splits) == splits
    else:
        assert data.splits is None


def test_without_users_images_are_dealt_and_numbered_classes_keep_their_number():
    save_all(*(f"{('2', '10', '07')[number % 3]}/{number}.png" for number in range(120)))
    data = fr.load("set")
    assert (len(data.users), data.public) == (100, False)
    assert data.labels.tolist() == [(2, 10, 7)[number % 3] for number in numbers(data)]


def test_stray_files_are_skipped_and_what_might_be_data_is_reported(capsys):
    save_all("cat/a.PNG", "cat/b.Bmp", "license/c.tiff", "preview.png", "cat/.checkpoints/c.png")
    strays = (".DS_Store", "cat/Thumbs.db", "cat/._a.png", "__MACOSX/cat/a.png", "cat/README.md")
    for name in (*strays, "cat/d.heic", "classes.json", "labels.csv"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text("{}")
    assert numbers(fr.load("set", partition=ONE_USER)) == [0, 1, 2]
    said = capsys.readouterr().err
    assert all(fact in said for fact in ("preview.png", "d.heic", "0 cat, 1 license"))
    assert said.count("Left out 1 ") == 2


def test_tables_with_figures_beside_them_stay_tables():
    save_all("plots/a.png", "drafts/b.png")
    Path("set/rows.csv").write_text("site,x,y\na,0.5,0\nb,1.5,1\n")
    assert fr.load("set", user_column="site", target="y").example_shape == (1,)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "a folder for each of two classes"),
        (["train/a.png", "test/b.png"], "a folder for each of two classes"),
        (["train/cat/a.png", "train/dog/a.png", "test/b.png"], r"b\.png and .* different depths"),
        (["train/cat/a.png", "test/dog/a.png", "extra/dog/a.png"], "not one for each split"),
        (["a_train/cat/a.png", "b_train/dog/a.png"], "not one for each split"),
        (["a/b/cat/a.png", "c/d/dog/a.png"], "too many levels"),
    ],
)
def test_a_layout_that_could_be_misread_is_refused(names, message):
    save_all(*names)
    with pytest.raises(fr.InputError, match=message):
        fr.load("set", partition=ONE_USER)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_photo_is_turned_as_its_camera_says_and_grey_has_one_channel(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    grey = PIXELS[0, ..., 0]
    save(f"a/a.{suffix}", np.rot90(grey), exif=exif, lossless=True)
    save("b/b.png", np.dstack([grey] * 3))
    assert np.array_equal(fr.load("set", partition=ONE_USER).features, [[grey], [grey]])


def test_sizes_must_agree_unless_the_short_side_is_resized_and_the_centre_cropped():
    wide = np.zeros((40, 120, 3), np.uint8)
    wide[:20, 20:100], wide[20:, 20:100] = (200, 0, 0), (0, 0, 200)
    save("a/wide.png", wide)
    save("b/tall.JPG", wide.transpose(1, 0, 2).repeat(2, 0).repeat(2, 1), quality=100)
    with pytest.raises(fr.InputError, match=r"tall\.JPG.* 80x240.*wide\.png is 120x40.*image-size"):
        fr.load("set", partition=ONE_USER)
    first, second = fr.load("set", partition=ONE_USER, image_size=8).features
    assert (first[:, :2].T == (200, 0, 0)).all()
    assert (first[:, 6:].T == (0, 0, 200)).all()
    assert np.abs(second[:, :, [0, 7]].transpose(0, 2, 1) - 1.0 * first[:, [0, 7]]).max() < 8


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "webp", "bmp", "tif", "ppm"])
@pytest.mark.parametrize("share", [0, 0.05, 0.7])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cut_image_is_named_in_one_line(suffix, share):
    large = PIXELS.reshape(60, 60, 3)
    save("a/a.png", large)
    content = (path := save(f"b/b.{suffix}", large)).read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(fr.InputError, match=rf"^cannot read set/b/b\.{suffix}: .*$"):
        fr.load("set", partition=ONE_USER)


def test_a_stack_of_pages_is_not_cut_to_its_first():
    save("a/a.png")
    save("b/b.tif", save_all=True, append_images=[Image.fromarray(PIXELS[1])])
    with pytest.raises(fr.InputError, match="several frames or pages"):
        fr.load("set", partition=ONE_USER)


def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch):
    save_all("a/a.png", "b/b.png")
    monkeypatch.setattr(pictures, "_loaded", None)
    with pytest.raises(fr.InputError, match="half of this machine's memory"):
        fr.load("set", partition=ONE_USER, image_size=10**7)


def test_the_cache_notices_changed_moved_and_new_files_and_is_not_dealt_over(monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    save_all("u/a/0.png", "u/b/1.png", "v/a/2.png", "v/b/3.png")
    fr.load("set")
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode_files", None)
        assert numbers(fr.load("set", partition="iid:users=4")) != [0, 1, 2, 3]
        assert numbers(fr.load("set")) == [0, 1, 2, 3]
    save("u/a/0.png", PIXELS[9])
    assert numbers(fr.load("set")) == [9, 1, 2, 3]
    Path("set/v").rename("set/w")
    assert fr.load("set").users.tolist() == ["u", "w"]
    save("w/b/4.png", PIXELS[4])
    assert numbers(fr.load("set")) == [9, 1, 2, 3, 4]
    assert fr.load("set", image_size=2).example_shape == (3, 2, 2)
    assert len(list(Path("cache/converted").iterdir())) == 2


@pytest.mark.slow
def test_a_helper_decodes_its_share_and_its_bad_file_is_named(monkeypatch):
    monkeypatch.setattr(decoding, "MIN_BYTES_FOR_HELPERS", 0)
    monkeypatch.setattr(decoding, "MAX_FILES_PER_BATCH", 2)
    monkeypatch.setattr(decoding.os, "cpu_count", lambda: 2)
    paths = save_all(*(f"{number // 4}/{number}.png" for number in range(7)))
    here, decode = [], decoding._decoded
    monkeypatch.setattr(decoding, "_decoded", lambda *it: here.extend(it[1]) or decode(*it))
    assert numbers(fr.load("set", partition=ONE_USER)) == list(range(7))
    assert here == [paths[number] for number in (0, 1, 4, 5)]
    paths[3].write_bytes(b"?")
    with pytest.raises(fr.InputError, match=r"3\.png: an image is damaged"):
        fr.load("set", partition=ONE_USER)
