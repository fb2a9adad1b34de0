"""What becomes of a table's columns and rows: keys, units, dates and summaries."""

import json
import uuid
from dataclasses import asdict
from datetime import datetime, timedelta

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.data.schema import Schema
from fedrobust.data.tables.new_rows import new_rows

COUNT = 600
RANDOM = np.random.default_rng(0)
ROWS = np.arange(COUNT)
SHUFFLED = RANDOM.permutation(COUNT)
WEIGHTS = RANDOM.uniform(40, 120, COUNT).round(1)
BASE = {"site": [f"s{k // 60}" for k in ROWS], "x": WEIGHTS, "y": RANDOM.integers(2, size=COUNT)}


def load(columns, **options):
    return fr.load(BASE | columns, **{"user_column": "site", "target": "y"} | options)


def inputs(data):
    return [column.name for column in data.schema.columns]


def read(cells, **options):
    data = load({"it": list(cells)}, **options)
    return data.features[:, 1].astype(float) + data.schema.columns[1].origin


KEYS = {
    "patient_id": RANDOM.integers(10**6, size=COUNT),
    "PatientID": RANDOM.integers(12, size=COUNT),
    "MRN": [f"{k:08}" for k in RANDOM.integers(10**8, size=COUNT)],
    "encounter_nbr": RANDOM.integers(10**6, size=COUNT),
    "Unnamed: 0": ROWS,
    "index": RANDOM.integers(10**4, size=COUNT),
    "loan_number": SHUFFLED**2,
    "visitid": SHUFFLED**2,
    "visit_id": SHUFFLED + 0.1,
    "sorted": ROWS + 1000,
    "shuffled": 10.0 * SHUFFLED,
    "with gaps": RANDOM.integers(1, 5, COUNT).cumsum(),
    "from one at each site": np.concatenate([RANDOM.permutation(60) for _ in range(10)]),
    "over visits": ROWS // 4 + 500,
    "over visits to any site": SHUFFLED // 3,
    "token": [str(uuid.UUID(bytes=RANDOM.bytes(16))) for _ in ROWS],
    "who": [f"P-{k // 5:04}" for k in SHUFFLED],
    "contact": [f"p{k // 2}@example.org" for k in SHUFFLED],
    "social": [f"{100 + k}-{k % 90 + 10}-{5000 - k}" for k in SHUFFLED],
}


@pytest.mark.parametrize("name", KEYS)
def test_a_key_is_left_out_unless_it_is_kept(name):
    data = load({name: KEYS[name]})
    assert data.fingerprint == load({}).fingerprint
    assert any(line.startswith(f"{name}: left out") for line in data.schema.described())
    assert inputs(load({name: KEYS[name]}, keep=[name])) == ["x", name]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("count", [30, COUNT])
def test_measurements_stay_however_distinct_whole_or_sorted(seed, count):
    random = np.random.default_rng(seed)
    measured = {
        "a": random.normal(size=count),
        "b": np.sort(random.integers(20, 90, count)),
        "c": np.sort(random.choice(10**6, count, replace=False)),
        "d": random.normal(3400, 500, count).round(),
        "e": random.integers(10**9, 2 * 10**9, count),
        "birth weight": 2500 + random.choice(2000, count, replace=False),
        "body_mass_index": random.integers(15, 60, count),
        "hour": np.arange(count) % 24,
        "paid": random.integers(5000, size=count),
        "patient": random.choice(["yes", "no"], count),
        "diagnosis": [
            f"{'EIJK'[k % 4]}{10 + k}" for k in random.integers(12 + count // 10, size=count)
        ],
    }
    table = {"site": np.arange(count) % 3, "y": np.arange(count) % 2} | measured
    assert inputs(fr.load(table, user_column="site", target="y")) == list(measured)


def test_every_column_is_accounted_for_and_the_account_is_saved():
    table = {"id": ROWS, "ward_id": ROWS % 3, "dose": [f"{w} mg" for w in WEIGHTS], "z": WEIGHTS}
    schema = load(table, ignore=["z"]).schema
    assert schema.described() == [
        "x: number",
        "ward_id: 3 categories",
        "dose: number in mg",
        "site: the user",
        "y: the target",
        "id: left out, as an identifier (--keep uses it)",
        "z: left out by --ignore",
    ]
    assert Schema.from_json(json.loads(json.dumps(asdict(schema)))) == schema


@pytest.mark.parametrize("form", ["{} kg", "{}kg/m2", "{} °C", "USD {}", "₹{}", "{} x10^9/L"])
def test_numbers_with_one_unit_are_numbers_also_in_the_target(form):
    cells = [form.format(weight) for weight in WEIGHTS]
    assert read(cells) == pytest.approx(WEIGHTS)
    assert load({"y": cells}).labels == pytest.approx(WEIGHTS)


def test_new_rows_in_another_unit_are_refused():
    schema = load({"x": [f"{weight} kg" for weight in WEIGHTS]}).schema
    assert new_rows({"x": ["70 kg"]}, schema) == new_rows({"x": [70]}, schema) == 70
    with pytest.raises(fr.InputError, match="is in 'lb', but the model was trained on 'kg'"):
        new_rows({"x": ["150 lb"]}, schema)


def test_spreadsheet_errors_are_missing_however_many():
    cells = [weight if weight > 110 else "#DIV/0!" for weight in WEIGHTS]
    assert read(cells) == pytest.approx(np.where(WEIGHTS > 110, WEIGHTS, np.nan), nan_ok=True)
    assert load({"y": ["#REF!", *["ill", "well"] * 299, "ill"]}).schema.classes == ("ill", "well")


UNREADABLE = {
    "<90": [w if w > 110 else "<90" for w in WEIGHTS],
    "<5": [k % 3 + 5 if k % 7 == 0 else "<5" for k in ROWS],
    "not done": [w if w > 110 else "not done" for w in WEIGHTS],
    "lb": [f"{w} {'kg' if k % 2 else 'lb'}" for k, w in enumerate(WEIGHTS)],
    "kg": [f"{w} kg" if k % 9 else w for k, w in enumerate(WEIGHTS)],
    "[0-9]/[0-9]": [f"{w + 60:.0f}/{w:.0f}" for w in WEIGHTS],
    "5'11": ["5'11", "6'1"] * 300,
    "€3": ["$2", "€3"] * 300,
    "0.5": ["12%", "0.5"] * 300,
    "pH": [f"pH {w / 10:.1f}" for w in WEIGHTS],
    "Jan-1": [f"Jan-{10 + k % 10}" for k in ROWS],
    "2012-13": [f"{2010 + k % 3}-{11 + k % 3}" for k in ROWS],
    "1/31/45": ["1/31/45", "1/31/99"] * 300,
    "1/31/2024": ["31/1/2024", "1/31/2024"] * 300,
    "59:30": ["59:30", "1:02:03"] * 300,
}


@pytest.mark.parametrize("column", ["it", "y"])
@pytest.mark.parametrize("value", UNREADABLE)
def test_amounts_and_dates_that_cannot_be_read_are_refused(value, column):
    shown = value if column == "it" else ""
    with pytest.raises(fr.InputError, match=f"(?=.*'{column}')(?=.*{shown})"):
        load({column: UNREADABLE[value]})


@pytest.mark.parametrize(
    "levels",
    [
        [f"{age}-{age + 4}" for age in range(0, 90, 5)],
        ["1st", "2nd", "3rd"],
        ["0", "1", "2", "3+"],
        ["<=50K", ">50K"],
        ["1A", "1B", "2A"],
        ["Good", "Average", "Poor"],
        ["Partial", "Subtotal", "Total"],
        ["May", "June"],
    ],
)
def test_categories_that_look_like_amounts_or_summaries_stay(levels):
    cells = [*np.random.default_rng(0).choice(levels, COUNT - 1), levels[1]]
    data = load({"it": cells, "y": cells}, task="classification")
    assert (data.schema.columns[1].width, data.classes) == (len(levels), len(levels))
    assert len(data.labels) == COUNT


MOMENTS = [
    datetime(2001, 1, 1) + timedelta(minutes=int(m)) for m in RANDOM.integers(10**7, size=COUNT)
]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%m/%Y", "%d%b%Y", "%d%b%Y:%H:%M:%S", "%d-%b-%y",
        "%B %d, %Y", "%b %Y", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%a, %d %b %Y",
        "%Y-%m-%d %H:%M:%S UTC",
    ],
)  # fmt: skip
@pytest.mark.parametrize("padded", [True, False])
def test_dates_equal_what_strptime_reads(form, padded):
    cells = [moment.strftime(form) for moment in MOMENTS]
    wanted = [(datetime.strptime(it, form) - datetime(1970, 1, 1)) / timedelta(1) for it in cells]
    if not padded and "%y" not in form:
        cells = [cell.replace("-0", "-").replace("/0", "/").removeprefix("0") for cell in cells]
    assert read(cells) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("form", ["%H:%M", "%H:%M:%S", "%I:%M %p"])
def test_times_of_day_are_hours(form):
    cells = [moment.strftime(form) for moment in MOMENTS]
    assert read(cells) == pytest.approx([it.hour + it.minute / 60 for it in MOMENTS])


def test_new_dates_are_read_in_the_order_of_the_training_table():
    schema = load({"x": ["31/01/2024", "01/01/2024"] * 300}).schema
    assert new_rows({"x": ["01/02/2024"]}, schema) == new_rows({"x": ["2024-02-01"]}, schema)


def test_close_moments_and_large_numbers_keep_their_differences():
    seconds = RANDOM.integers(3600, size=COUNT)
    cells = [str(datetime(2024, 3, 1, 10) + timedelta(seconds=int(it))) for it in seconds]
    data = load({"x": cells, "it": 1.7e9 + seconds})
    elapsed = (data.features - data.features[0]) * [86_400, 1]
    assert elapsed == pytest.approx(np.c_[seconds, seconds] - seconds[0], abs=0.01)
    assert np.array_equal(
        new_rows({"x": cells[:1], "it": [1.7e9 + seconds[0]]}, data.schema), data.features[:1]
    )


def with_rows(table, added):
    rows = [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    for position, row in sorted(added, key=lambda it: -it[0]):
        rows.insert(position, dict.fromkeys(table) | {"x": 80.5, "y": 0.4} | row)
    return rows


WARDS = {"n": ROWS, "ward": RANDOM.choice(["a", "b"], COUNT)} | BASE
SUMMARIES = {
    "average": [(COUNT, {"site": "Average"})],
    "on top": [(0, {"site": "TOTAL:"})],
    "margins": [(COUNT, {"site": "All"})],
    "everywhere": [(COUNT, {"site": "All hospitals"})],
    "statistics": [(COUNT, {"site": label}) for label in ("Max", "Min", "Std dev", "Mean")],
    "subtotals": [(60 * k + 60, {"site": "Subtotal"}) for k in range(10)],
    "a spreadsheet's subtotals": [(60 * k + 60, {"site": f"s{k} Total"}) for k in range(10)],
    "in another column": [(60 * k + 60, {"site": f"s{k}", "ward": "Total"}) for k in range(10)],
    "among row numbers": [(0, {"n": "Mean", "site": "All"})],
    "qualified": [(COUNT, {"site": "Total (n = 600)"})],
}


@pytest.mark.parametrize("case", SUMMARIES)
def test_summary_rows_are_left_out_aloud(case, capsys):
    data = fr.load(with_rows(WARDS, SUMMARIES[case]), user_column="site", target="y")
    assert "Left out summary rows" in capsys.readouterr().err
    assert data.fingerprint == fr.load(WARDS, user_column="site", target="y").fingerprint


@pytest.mark.parametrize(
    "last", [{"x": WEIGHTS.sum(), "y": BASE["y"].sum()}, {"x": None, "y": "Source: our registry"}]
)
def test_sums_without_a_label_and_footnotes_are_not_classes(last):
    options = {"target": "y", "partition": "iid:users=2"}
    data = fr.load(with_rows(BASE, [(COUNT, last)]), **options)
    assert data.fingerprint == fr.load(BASE, **options).fingerprint


@pytest.mark.parametrize("name", ["Max", "Total Care Clinic", "Meander"])
def test_users_with_names_like_summaries_stay(name):
    data = load({"site": [name if site == "s9" else site for site in BASE["site"]]})
    assert data.sizes[data.users.tolist().index(name)] == 60


@pytest.mark.parametrize(
    ("column", "name"),
    [("site", "Mean Street"), ("site", "All Saints"), ("ward", "Average"), ("ward", "Total a")],
)
def test_a_last_row_with_a_name_like_a_summary_and_an_ordinary_class_stays(column, name):
    last = {"n": COUNT, "ward": "a", "site": "s9", "y": 1, column: name}
    data = fr.load(with_rows(WARDS, [(COUNT, last)]), user_column="site", target="y")
    assert len(data.labels) == COUNT + 1


FEATURES = {
    "day": ROWS,
    "Jahr": 1960 + ROWS % 60,
    "cycle": ROWS % 60,
    "stay": SHUFFLED % 47,
    "phone_calls": SHUFFLED % 47,
    "icd": [f"C{100 + k % 47}" for k in SHUFFLED],
    "covid": SHUFFLED**2,
    "copy number": SHUFFLED**2,
    "valid": ROWS % 2,
    "test": ROWS % 2,
    "transport": ["train", "bus", "car"] * 200,
}


@pytest.mark.parametrize("name", FEATURES)
def test_features_that_resemble_a_key_or_a_split_stay(name):
    data = load({name: FEATURES[name]})
    assert (inputs(data), data.splits) == (["x", name], None)


@pytest.mark.parametrize(
    ("name", "cells", "sides"),
    [
        ("split", ["train", "validation", "test"], [0, 1, 2]),
        ("Subset", ["Test", "Training", "dev"], [2, 0, 1]),
        ("fold", ["train", "val"], [0, 2]),
        ("is_test", [True, False], [2, 0]),
        ("IsTrain", [1, 0], [0, 2]),
    ],
)
def test_a_column_with_a_split_is_the_split_and_no_input(name, cells, sides):
    table = {"site": SHUFFLED % 7, "x": WEIGHTS, "y": ROWS % len(cells)}  # a label tells its side
    column = {name: np.resize(cells, COUNT)}
    data = load(table | column)
    assert np.array_equal(data.splits, np.array(sides)[data.labels])
    assert data.fingerprint == load(table).fingerprint
    kept = load(table | column, keep=[name])
    assert (inputs(kept), kept.splits) == (["x", name], None)


def test_a_split_that_is_unclear_is_refused():
    with pytest.raises(fr.InputError, match="'split' holds a split, but some rows have ''"):
        load({"split": ["train", "test", None] * 200})
    with pytest.raises(fr.InputError, match=r"several columns hold a split \(a, b\)"):
        load({"a": ["train", "test"] * 300, "b": ["test", "train"] * 300})
