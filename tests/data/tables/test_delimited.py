import csv
import datetime
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import fedrobust as fr
from fedrobust.cli import main
from fedrobust.data.named import ADULT_HEADER
from tests.support.runs import flat, quietly, read_csv

pytestmark = pytest.mark.usefixtures("no_kernels")

HEADER = ["Hospital", "Age", "Blood pressure", "Ward", "Admitted", "Outcome"]
COLUMNS = {"user_column": "hospital", "target": "outcome"}


def patients(count=240):
    random = np.random.default_rng(0)
    for number in range(count):
        age, ward = int(random.integers(20, 90)), random.choice(["Surgery", "Care, long", "Émerg"])
        pressure = None if number % 9 == 4 else round(random.normal(1200, 150), 1)
        day = datetime.date(2024, 1, 1) + datetime.timedelta(int(random.integers(300)))
        hospital = ["007", "7", "NA", "St Mary", "=1+1", "b", "c", "d"][number % 8]
        yield [hospital, age, pressure, str(ward), day, "ill" if age > 55 else "well"]


ROWS = list(patients())


def text(rows=ROWS, header=HEADER, number=str, **dialect):
    cells = [[number(it) if isinstance(it, float) else it for it in row] for row in rows]
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows(
        [header, *cells][not header :]
    )
    return file.getvalue()


def edited(row, column, value):
    return [
        [value if (r, c) == (row, column) else it for c, it in enumerate(cells)]
        for r, cells in enumerate(ROWS)
    ]


@pytest.fixture
def load(tmp_path):
    def load(content, name="patients.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return fr.load(tmp_path / name, **COLUMNS | options)

    return load


def test_a_table_becomes_these_features(load):
    data = load(text())
    assert data.users.tolist() == ["007", "7", "=1+1", "NA", "St Mary", "b", "c", "d"]
    assert data.schema.classes == ("ill", "well")
    for row, features, label in zip(ROWS[::8], data.features, data.labels, strict=False):
        _, age, pressure, ward, day, outcome = row
        wards = [ward == name for name in ("Care, long", "Surgery", "Émerg")]
        days = (day - datetime.date(1970, 1, 1)).days
        wanted = [age, pressure or np.nan, pressure is None, *wards, days]
        assert features == pytest.approx(np.array(wanted, float), nan_ok=True)
        assert label == (outcome == "well")


def german(value):
    return f"{value:,.1f}".translate(str.maketrans(",.", ".,"))


SAVINGS = {
    "semicolons and decimal commas": text(
        number=lambda it: str(it).replace(".", ","), delimiter=";"
    ),
    "thousands with points": text(number=german, delimiter=";"),
    "thousands with commas": text(number="${:,.1f}".format),
    "tabs": text(delimiter="\t"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + text(),
    "Windows line ends": text().replace("\n", "\r\n"),
    "empty rows": "\n" + text().replace("\nb,", "\n\n,,,,,\n  \nb,") + "\n\n",
    "title": 'Patients, "2024"\n\n' + text(),
    "padded title": "sep=;\nPatients;;;;;\n;;;;;\n" + text(delimiter=";"),
    "letter case": text(header=[f" {name.upper()} " for name in HEADER]).replace(
        "Surgery", "SURGERY", 5
    ),
    "index column": text([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "row of units": text([["", "years", "mmHg", "", "date", ""], *ROWS]),
    "two files joined": text(ROWS[:100]) + text(ROWS[100:]),
    "Windows code page": text().encode("cp1252"),
    "UTF-16": text(delimiter="\t").encode("utf-16"),
    "UTF-16 without a mark": text().encode("utf-16-le"),
    "R's row names": text([[n + 1, *row] for n, row in enumerate(ROWS)]),
    "R's write.table": text(
        [[str(n + 1), *row] for n, row in enumerate(ROWS)], delimiter=" ", quoting=csv.QUOTE_ALL
    ),
    "separator after each row": text([[*row, ""] for row in ROWS]),
    "space after each separator": text(delimiter="\t")
    .replace("Care, long", '"Care, long"')
    .replace("\t", ", "),
    "no-break space in an id": text().replace("St Mary", "St\xa0Mary", 3),
    "footer": text() + "\nSource: the registry, 2024\n(240 rows)\n",
    "spreadsheet errors": text().replace(",,", ",#DIV/0!,"),
    "markers of missing": text().replace(",,", ", ?,", 5).replace(",,", ",N/A,"),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_equals_the_clean_one(load, saving):
    assert load(SAVINGS[saving]).fingerprint == load(text()).fingerprint


@pytest.mark.parametrize("header", [HEADER, None])
@pytest.mark.parametrize("title", ["", "Patients\n", "Patients,,,,,\n"])
def test_columns_by_position_with_or_without_a_header(load, header, title):
    data = load(title + text(header=header), user_column=1, target="6")
    assert data.fingerprint == load(text()).fingerprint


def test_parquet_equals_csv(load):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    parquet.write_table(pa.table(columns), file := io.BytesIO())
    assert load(file.getvalue(), "patients.parquet").fingerprint == load(text()).fingerprint


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        (text([]), {}, "no rows"),
        (text()[:-20], {}, "cut short"),
        (text().encode("cp1252"), {"encoding": "utf-8"}, "not utf-8 text; name its --encoding"),
        (text(), {"encoding": "klingon"}, "unknown encoding"),
        (text(), {"sheet": "one"}, "not a workbook"),
        (text().replace("\nb,", "\nstray\nb,", 1), {}, "a row has 1 cells.*stray"),
        (
            text(
                [[n, *it[:2], 5, it[5]] for n, it in enumerate(ROWS)],
                ["id", "hospital", "kg", "outcome"],
            ),
            {},
            "separator not in quotes",
        ),
        (text([[f"p{n}", *it] for n, it in enumerate(ROWS)]), {}, "is a separator.*row names"),
        (text() + "St M", {}, "cut short"),
        (text()[:-2], {}, "is it .* cut short"),
        (text(delimiter="\t").replace("\till\n", '\t"ill\n', 1), {}, "quote that is not closed"),
        (
            text([[*row[:5], n % 3 + 0.5 if n else "none?"] for n, row in enumerate(ROWS)]),
            {},
            "'none\\?'",
        ),
        (text([[*it[:4], f"{it[4]:%d-%b}", it[5]] for it in ROWS]), {}, "write them as 2024-12-31"),
        (text(), {"target": "death"}, "no column 'death'; its columns are: Hospital, Age"),
        (text(header=None), {}, "no header with a column 'hospital'"),
        (text(), {"target": "Hospital"}, "both the user and the target"),
        (text(header=[*HEADER[:2], "Age", *HEADER[3:]]), {}, "both called 'Age'"),
        (text(edited(6, 1, "4O")), {}, "column 'Age' holds numbers, but row 7 has '4O'"),
        (text([[*ROWS[0][:5], ""], *edited(6, 1, "4O")]), {}, "row 8 has '4O'"),
        (text(edited(6, 3, "?")), {"sensitive": "ward"}, "missing in 1 rows"),
        (text(edited(6, 2, "inf")), {}, "column 'Blood pressure' .*row 7"),
        (text(edited(6, 2, "1e99")), {}, "infinite number in row 7"),
        (text(edited(6, 4, "soon")), {}, "'soon' in column 'Admitted' is not a date"),
        (
            text([[*it[:4], f"{it[4].month}/2/2024", it[5]] for it in ROWS]),
            {},
            "order of day and month",
        ),
        (text(number="{:,.0f}".format), {}, "may have decimals or thousands"),
        (text().replace("St Mary", "Total"), {}, "30 rows have the user 'Total'"),
        (text([[*row[:5], n % 15] for n, row in enumerate(ROWS)]), {}, "say which with --task"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_table_names_the_file_and_the_cause(load, content, options, message):
    with pytest.raises(fr.InputError, match=f"patients.csv: .*{message}"):
        load(content, **options)


def test_options_settle_what_is_ambiguous(load):
    grouped = text(number="{:,.0f}".format)
    assert np.nanmean(load(grouped, decimal=".").features[:, 1]) == pytest.approx(1200, abs=30)
    data = load(text(edited(6, 1, "4O")), categorical=["age"], ignore=["admitted", 3])
    assert [(it.name, it.kind) for it in data.schema.columns] == [
        ("Age", "category"),
        ("Ward", "category"),
    ]


def test_new_rows_are_read_with_the_same_decimal_mark_and_codes(load, tmp_path):
    rows = [[it[0], f"1.{it[1]}0", f"0{it[1] % 3}", it[5]] for it in ROWS]
    content = text(rows, ["hospital", "dose", "code", "outcome"], delimiter=";")
    result = quietly(load(content, decimal=",", categorical=["code"]), "mlp")
    typed = {"dose": [1000 + 10 * it[1] for it in ROWS], "code": [it[1] % 3 for it in ROWS]}
    assert result.outputs(tmp_path / "patients.csv").equal(result.outputs(typed))


def test_rows_without_a_user_or_a_target_are_left_out_aloud(load, capsys):
    rows = edited(3, 0, "")
    rows[5][5] = "?"
    assert len(load(text(rows)).labels) == 238
    assert "Left out 2 rows" in capsys.readouterr().err


def test_free_text_is_learned_from_its_words(load):
    notes = [
        [row[0], f"patient {n}\nseems, on the whole, {row[5]}", row[5]]
        for n, row in enumerate(ROWS)
    ]
    data = load(text(notes, ["hospital", "note", "outcome"]))
    result = quietly(data, "linear", rounds=20, lr=1)
    assert result.summary["mean_error"] < 0.02  # a few numbers share a bucket with a word
    assert result.predict({"note": ["Quite ILL.", "doing well"]}).tolist() == ["ill", "well"]


@pytest.mark.usefixtures("no_report")
def test_nothing_is_fitted_on_test_users(load, tmp_path):
    first = quietly(load(text()), "mlp")
    unseen = first.users["user"][first.users["split"] == "test"]

    def run(name, factor):
        rows = [
            [it[0], factor * it[1], it[2], name, *it[4:]] if it[0] in unseen else it for it in ROWS
        ]
        return quietly(load(text(rows)), "mlp", out=tmp_path / name)

    second, third = run("secret", 1), run("sealed", 9)
    assert np.array_equal(flat(second.model), flat(third.model))
    assert all(map(np.array_equal, second.scaling, third.scaling))
    assert not np.array_equal(second.users["loss"], third.users["loss"])
    saved = next(tmp_path.glob("secret/runs/*/interface.json")).read_text()
    assert "surgery" in saved
    assert "secret" not in saved

    trained = np.array([it[1:3] for it in ROWS if it[0] not in unseen], float)
    assert first.scaling.factor[:2] == pytest.approx(1 / np.nanstd(trained, axis=0))
    assert first.scaling([[*np.nanmean(trained, axis=0), 0, 0, 0, 0, 0]])[0, :2] == pytest.approx(
        0, abs=1e-5
    )


FACTORY = """
from torch import nn

def build(features, outputs):
    return nn.Sequential(nn.Linear(features, 16), nn.Tanh(), nn.Linear(16, outputs))
"""


@pytest.mark.parametrize("target", ["outcome", "cost"])
def test_from_a_csv_and_a_module_to_predictions_on_new_rows(capsys, target, in_tmp_path):
    rows = [[*it[:5], it[5] if target == "outcome" else 5e4 + 100.5 * it[1]] for it in ROWS]
    Path("p.csv").write_text(text(rows, [*HEADER[:5], target]))
    Path("mine.py").write_text(FACTORY)
    flags = f"--data p.csv --user-column hospital --target {target} --model mine.py:build --out o"
    assert (
        main(["run", *flags.split(), "--split", "users", "--strategy", "fedavg", "superquantile"])
        == 0
    )
    assert ("mean absolute error" in capsys.readouterr().out) == (target == "cost")

    with pytest.raises(fr.InputError, match="name one run"):
        fr.load_model("o")
    with pytest.raises(fr.InputError, match="pass it as model="):
        fr.load_model("o", "fedavg")
    model = fr.load_model("o", "fedavg", model="mine.py:build")
    Path("new.csv").write_text(
        text([it[4:0:-1] for it in ROWS], HEADER[4:0:-1], german, delimiter=";")
    )
    answers, truth = model.predict("new.csv"), np.array([row[5] for row in rows])
    errors = np.abs(answers - truth) if target == "cost" else answers != truth
    assert errors.mean() < (200 if target == "cost" else 0.1)
    assert float(read_csv("o/users.csv")[0]["error"]) == pytest.approx(errors[::8].mean(), rel=1e-3)
    as_dicts = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    assert np.array_equal(model.predict(as_dicts), answers)
    assert len(model.predict(as_dicts[4] | {"Ward": "never seen"})) == 1
    with pytest.raises(fr.InputError, match="no column 'Age'"):
        model.predict({"Ward": ["Surgery"]})


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_adult_without_a_header_and_as_a_spreadsheet_saves_it(real_adult, tmp_path):
    raw = real_adult / "adult.data"
    rows = [line.split(", ") for line in raw.read_text().splitlines() if line]
    saved = "\ufeffCensus;\n" + text(rows, [name.title() for name in ADULT_HEADER], delimiter=";")
    (tmp_path / "saved.csv").write_bytes(saved.replace("\n", "\r\n").encode())
    (tmp_path / "renamed.csv").write_bytes(raw.read_bytes())
    columns = {"user_column": "native_country", "target": "income"}
    assert (
        fr.load(raw, **columns).fingerprint
        == fr.load(tmp_path / "saved.csv", **columns).fingerprint
        == fr.load(tmp_path / "renamed.csv", user_column=14, target=15).fingerprint
    )
    flags = ["--strategy", "fedavg", "--rounds", "20", "--seed", "1", "--out", str(tmp_path / "o")]
    assert main(["run", "--data", str(raw), "--workers", "0", *flags]) == 0
    assert json.loads((tmp_path / "o/summary.json").read_text())["runs"][0]["mean_error"] < 0.25
    assert len(fr.load_model(tmp_path / "o").predict(real_adult / "adult.test")) == 16_281
