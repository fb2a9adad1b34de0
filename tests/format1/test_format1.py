"""Run folders of format 1 load, predict, report and resume, as they were made."""

import json
import shutil

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import main
from tests.format1.cases import CASES, COMMON, HERE
from tests.support.runs import read_csv

pytestmark = pytest.mark.usefixtures("no_kernels")

every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture
def folder(case, tmp_path):
    return shutil.copytree(HERE / "folders" / case.__name__, tmp_path / "copy")


def assert_same_users(ours, theirs):
    for found, wanted in zip(*(read_csv(it / "users.csv") for it in (ours, theirs)), strict=True):
        assert float(found.pop("loss")) == pytest.approx(float(wanted.pop("loss")), rel=1e-4)
        assert found == wanted


@every_case
def test_a_finished_run_predicts_as_it_did(case, folder):
    _, raw, options = case()
    own = None if isinstance(options["model"], str) else options["model"]
    outputs = fr.load_model(folder / "finished", model=own).outputs(raw).numpy()
    assert outputs == pytest.approx(np.load(folder / "outputs.npy"), abs=1e-5)


@pytest.mark.parametrize("case", CASES[1:2])
def test_a_finished_run_is_reported(folder):
    assert main(["report", str(folder / "finished")]) == 0
    (run,) = json.loads((folder / "finished/summary.json").read_text())["runs"]
    assert f"{100 * run['mean_error']:.2f}" in (folder / "finished/tables.md").read_text()


@every_case
@pytest.mark.parametrize(("state", "rounds"), [("interrupted", [4, 5, 6]), ("finished", [])])
def test_a_run_resumes_to_the_result_of_its_own_release(case, folder, state, rounds, no_report):
    (data, raw, options), seen = case(), []
    options |= COMMON | {"out": folder / state, "resume": True}
    result = fr.simulate(data, callbacks=[seen.append], **options)
    assert [report.round for report in seen] == rounds
    assert result.outputs(raw).numpy() == pytest.approx(np.load(folder / "outputs.npy"), abs=1e-5)
    assert_same_users(folder / state, HERE / "folders" / case.__name__ / "finished")
    # Its old defaults still hold after today's release has written to it.
    assert fr.simulate(data, **options | {"rounds": 7}).summary["settings"]["split"] == "users"


@pytest.mark.parametrize("case", CASES[:1])
@pytest.mark.parametrize(
    ("change", "message"),
    [({"split": "within"}, "split .* was users"), ({"scaling": "standard"}, "scaling was auto")],
)
def test_a_setting_that_the_folder_lacks_counts_as_its_old_default(case, folder, change, message):
    data, _, options = case()
    with pytest.raises(fr.InputError, match=message):
        fr.simulate(data, out=folder / "interrupted", resume=True, **COMMON | options | change)


@pytest.mark.parametrize("case", CASES[2:3])
def test_a_model_that_format_1_mishandled_is_pointed_out(case, folder, capsys, no_report):
    data, _, options = case()
    fr.simulate(data, out=folder / "interrupted", resume=True, **COMMON | options)
    assert "their scores may be wrong: its last layer" in capsys.readouterr().err
