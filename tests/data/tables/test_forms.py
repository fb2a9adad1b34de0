"""One table in every form, folders of tables, and tables as format 1 read them."""

import gzip
import json
from datetime import date, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.data.columns import SPLITS
from fedrobust.data.schema import Schema
from fedrobust.data.tables.format1 import as_in_format_1
from fedrobust.data.tables.new_rows import new_rows

pytestmark = pytest.mark.usefixtures("no_kernels")

COLUMNS = {"user_column": "site", "target": "y"}
FRAME = pd.DataFrame(
    {
        "site": ["Genève", "São Paulo", "Århus"][k // 20],
        "dose": 1 + (37 * k % 59) / 8 + 0.001 * (k % 2 == 0),
        "ward": ["Émerg", "5 °C"][k % 2],
        "day": date(2024, 1, 1) + timedelta(7 * k % 200),
        "y": k % 3,
    }
    for k in range(60)
).round(3)
LINES = FRAME.astype({"day": str}).to_json(orient="records", lines=True)


def workbook(path, sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)
    return book


def rows_of(frame):
    return [frame.columns, *frame.itertuples(index=False)]


def merged(path):
    book = workbook(path, {"data": rows_of(FRAME)})
    for first in (2, 22, 42):
        book["data"].merge_cells(f"A{first}:A{first + 19}")
    book.save(path)


WRITERS = {
    "cp1252.csv": lambda path: FRAME.to_csv(path, encoding="cp1252", sep=";", decimal=","),
    "be.txt": lambda path: FRAME.to_csv(path, encoding="utf-16-be", sep="\t"),
    "t.csv.gz": FRAME.to_csv,
    "t.jsonl": lambda path: path.write_text(LINES),
    "t.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "lines.json": lambda path: path.write_text(LINES),
    "array.json": lambda path: FRAME.astype({"day": str}).to_json(path, orient="records", indent=2),
    "t.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    "notes.xlsx": lambda path: workbook(path, {"notes": [["a", "b"]], "data": rows_of(FRAME)}),
    "merged.xlsx": merged,
}


@pytest.fixture
def clean(tmp_path):
    FRAME.to_csv(tmp_path / "clean.csv", index=False)
    data = fr.load(tmp_path / "clean.csv", **COLUMNS)
    (tmp_path / "clean.csv").unlink()
    assert data.features[:, 0] == pytest.approx(FRAME["dose"])
    return data


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_file_loads_and_predicts_alike(clean, tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = fr.load(tmp_path / name, **COLUMNS)
    assert (data.fingerprint, data.name) == (clean.fingerprint, name.split(".")[0])
    assert np.array_equal(new_rows(tmp_path / name, clean.schema), clean.features)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index("site"),
        FRAME.reset_index(),
        FRAME.astype({"ward": "category", "day": "datetime64[ns]", "y": "Int64"}),
        FRAME.assign(day=pd.PeriodIndex(FRAME["day"], freq="D")),
        FRAME.to_dict("records"),
    ],
)
def test_a_table_in_memory_equals_the_file(clean, frame):
    assert fr.load(frame, **COLUMNS).fingerprint == clean.fingerprint


def test_a_workbooks_numbers_are_not_read_by_the_decimal_mark_of_its_text(tmp_path):
    rows = [["ab"[k % 2], 1.125 + k % 4 / 4, f"{k},5", k % 2] for k in range(8)]
    workbook(tmp_path / "t.xlsx", {"data": [["site", "typed", "text", "y"], *rows]})
    assert fr.load(tmp_path / "t.xlsx", **COLUMNS).features[0].tolist() == [1.125, 0.5]


def test_several_fitting_sheets_need_a_choice(clean, tmp_path, capsys):
    workbook(path := tmp_path / "t.xlsx", {"Old": rows_of(FRAME[:30]), "New": rows_of(FRAME)})
    with pytest.raises(fr.InputError, match="--sheet: Old, New"):
        fr.load(path, **COLUMNS)
    assert fr.load(path, sheet="new", **COLUMNS).fingerprint == clean.fingerprint
    flags = ["--user-column", "site", "--target", "y", "--sheet", "Old", "--keep", "dose"]
    assert main(["data", str(path), *flags, "--out", str(tmp_path / "users.png")]) == 0
    assert "ward: 2 categories" in capsys.readouterr().out
    assert {it.name for it in tmp_path.iterdir()} == {"t.xlsx", "users.png"}


def test_a_named_encoding_also_serves_new_rows(tmp_path):
    frame = FRAME.assign(site=["a", "b"] * 30, ward=["Plzeň", "Győr"] * 30)
    frame.to_csv(tmp_path / "t.csv", encoding="cp1250")
    frame.to_csv(tmp_path / "unicode.csv")
    schema = fr.load(tmp_path / "t.csv", encoding="windows-1250", **COLUMNS).schema
    assert schema.columns[1].categories == ("győr", "plzeň")
    for name in ("t.csv", "unicode.csv"):
        assert np.array_equal(new_rows(tmp_path / name, schema), new_rows(frame, schema))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", LINES[:-9].encode(), "line 60 is not JSON"),
        ("t.jsonl", b"[1, 2]", "record 1 is not an object"),
        ("t.jsonl", b"[" * 10**5, "nested too deeply"),
        ("t.xlsx", b"site,y", "not a whole workbook"),
        ("t.csv.gz", gzip.compress(FRAME.to_csv().encode())[:-30], "ended before"),
        ("t.csv.gz", gzip.compress(b"a,b\n" * 10**6), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_huge_file_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("fedrobust.data.tables.text.usable_memory", lambda: 10**7)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fr.InputError, match=f"{name}: .*{message}"):
        fr.load(tmp_path / name, **COLUMNS)


def save(frame, path):
    path.parent.mkdir(exist_ok=True)
    frame.to_csv(path, index=False)


@pytest.mark.parametrize("pattern", ["{}.csv", "{}/data.csv"])
def test_each_file_in_a_folder_is_a_site(clean, tmp_path, pattern):
    for number, (site, rows) in enumerate(FRAME.groupby("site")):
        rows = rows.drop(columns="site").iloc[:, :: -1 if number else 1]
        total = pd.DataFrame([{"dose": 9.5, "ward": "Total", "y": 19}])
        save(pd.concat([rows, total]), tmp_path / pattern.format(site))
    (tmp_path / "README.txt").write_text("About these files")
    (tmp_path / "metadata.json").write_text('{"year": 2024}')
    assert fr.load(tmp_path, target="y").fingerprint == clean.fingerprint
    save(FRAME[["dose", "y"]], tmp_path / pattern.format("west"))
    with pytest.raises(fr.InputError, match=r"west.*no column 'ward'"):
        fr.load(tmp_path, target="y")


@pytest.mark.parametrize(
    "pattern", ["{split}/{site}.csv", "{site}/{split}.csv", "{site}_{split}.csv", "{split}.csv"]
)
def test_a_folders_split_is_kept_and_never_becomes_sites(tmp_path, pattern):
    splits = np.array(SPLITS)[FRAME["y"]]  # so that a row's label tells its split
    paths = [pattern.format(site=a, split=b) for a, b in zip(FRAME["site"], splits, strict=True)]
    for path, rows in FRAME.groupby(np.array(paths)):
        save(rows, tmp_path / path)
    if "site" in pattern:
        data = fr.load(tmp_path, target="y", ignore=["site"])
    else:
        with pytest.raises(fr.InputError, match="--user-column"):
            fr.load(tmp_path, target="y")
        data = fr.load(tmp_path, **COLUMNS)
    assert data.users.tolist() == ["Genève", "São Paulo", "Århus"]
    assert np.array_equal(data.splits, data.labels)


def test_a_site_is_not_a_split_and_a_stray_file_is_not_a_site(tmp_path):
    for name in ("Val d'Or", "north"):
        save(FRAME, tmp_path / f"{name}.csv")
    data = fr.load(tmp_path, target="y")
    assert (data.users.tolist(), data.splits) == (["Val d'Or", "north"], None)
    save(FRAME, tmp_path / "train.csv")
    with pytest.raises(fr.InputError, match="move it out of the folder"):
        fr.load(tmp_path, target="y")


def test_adult_keeps_its_split(real_adult):
    assert np.bincount(fr.load(real_adult).splits).tolist() == [32_561, 0, 16_281]


OLD_CELLS = {
    "clean": lambda k: f"2024-{1 + k % 12:02}-01",
    "counter": lambda k: k,
    "unit": lambda k: f"{k % 37}.5 kg",
    "loose date": lambda k: f"2024-{1 + k % 9}-24",
    "time": lambda k: f"18:{k % 7}5".replace("65", "59"),
    "one hour": lambda k: f"2024-03-01 10:{k % 60:02}:00",
    "errors": lambda k: "#DIV/0!" if k % 4 else k % 5,
}
# From fedrobust 0.1.0.
OLD_FINGERPRINTS = {
    "clean": ("f90385643376569e", "2f7c34426bbc4175"),
    "counter": ("4592656989605617", "dba5e1efd827b311"),
    "unit": ("90e5df1f11bacd67", "3989bfe6637d112f"),
    "loose date": ("c132d15b400fc12d", "3d54a57c2bd38f52"),
    "time": ("309c1eae8b3e68de", "386babe3fb13667f"),
    "one hour": ("2bd28e6265f70542", "25674a29a6ebb073"),
    "errors": ("4296f7437f8198dd", "66632931c0b52132"),
}


def old_table(case):
    rows = "".join(f"s{k % 6},{k % 11}.25,{OLD_CELLS[case](k)},{k % 2}\n" for k in range(90))
    return "site,x,it,y\n" + rows + ("Average,5.5,44,1\n" if case == "counter" else "")


@pytest.mark.parametrize("partition", [None, "iid:users=4"])
@pytest.mark.parametrize("case", OLD_CELLS)
def test_format_1_gets_the_table_that_it_fingerprinted(tmp_path, case, partition):
    (tmp_path / "t.csv").write_text(old_table(case))
    data = fr.load(tmp_path / "t.csv", partition=partition, **COLUMNS)
    recorded = OLD_FINGERPRINTS[case][bool(partition)]
    assert as_in_format_1(data).fingerprint.startswith(recorded)
    assert data.fingerprint.startswith(recorded) == (case == "clean")
    assert as_in_format_1(data.select([1, 2])).users.tolist() == data.users[1:3].tolist()


def test_a_format_1_schema_encodes_as_it_did():
    saved = """{"classes": [0, 1], "header": [], "decimal": ".", "columns": [
        {"name": "id", "kind": "number", "categories": [], "gaps": false},
        {"name": "day", "kind": "date", "categories": [], "gaps": true},
        {"name": "at", "kind": "category", "categories": ["#div/0!", "18:35"], "gaps": false}]}"""
    rows = {"id": [7, 8], "day": ["1970-01-03", ""], "at": ["18:35", "#DIV/0!"]}
    features = new_rows(rows, Schema.from_json(json.loads(saved)))
    np.testing.assert_array_equal(features, [[7, 2, 0, 0, 1], [8, np.nan, 1, 1, 0]])


def test_a_frames_categorical_numbers_are_codes_and_its_durations_are_hours():
    hours = np.arange(60) * 700.5 - 2000
    codes = pd.Categorical(np.arange(60) % 12)
    frame = FRAME.assign(dose=pd.to_timedelta(hours, "h"), ward=codes, y=codes)
    data = fr.load(frame, ignore=pd.Index(["day"]), **COLUMNS)
    assert data.features[:, 0] == pytest.approx(hours)
    assert (data.schema.columns[1].width, data.classes) == (12, 12)


def test_a_record_array_is_a_table_and_several_frames_are_not(clean):
    records = FRAME.to_records(index=False)
    assert fr.load(records, **COLUMNS).fingerprint == clean.fingerprint
    with pytest.raises(fr.InputError, match="join them in one"):
        fr.load({"north": FRAME, "south": FRAME}, target="y")


def test_from_arrays_takes_the_columns_of_a_frame():
    frame = FRAME.convert_dtypes()
    x = pd.get_dummies(frame[["dose", "ward"]])
    data = fr.Federation.from_arrays(x, frame["y"].astype(object), frame[["site"]])
    assert data.features == pytest.approx(x.to_numpy(float))
    assert data.labels.tolist() == FRAME["y"].tolist()
    with pytest.raises(fr.InputError, match="row 1 has no user"):
        fr.Federation.from_arrays(x, frame["y"], frame["site"].where(frame["y"] != 1))


def test_validation_files_stand_in_for_a_missing_test_side(tmp_path):
    save(FRAME[FRAME["y"] == 0], tmp_path / "train.csv")
    save(FRAME[FRAME["y"] > 0], tmp_path / "val.csv")
    data = fr.load(tmp_path, **COLUMNS)
    assert np.array_equal(data.splits, np.where(data.labels, SPLITS.index("test"), 0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("site", ["£3", "€5", "ÅÄÖ", "é", "5 °C", "µg"])
def test_a_few_signs_or_letters_are_read_as_written(tmp_path, encoding, site):
    FRAME[["dose", "y"]].assign(site=site).to_csv(tmp_path / "t.csv", encoding=encoding)
    assert fr.load(tmp_path / "t.csv", **COLUMNS).users.tolist() == [site]
