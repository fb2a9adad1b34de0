"""The Python examples of the manual run, and so do those of the first release's."""

import numpy as np
import pytest

import fedrobust as fr
from tests.support.files import PAGES, ROOT, python_examples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path", "glyphs_generated_once")]


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """So that no example starts Ray by default, which only takes longer here."""
    monkeypatch.setattr("fedrobust.runtime.placement.usable_cores", lambda: 1)


@pytest.fixture(scope="module")
def glyphs(glyphs):
    """Fewer writers to score. A round trains as many as ever."""
    return glyphs.select(np.arange(100))


def every(pages):
    chosen = [page for page in pages if python_examples(page.read_text(encoding="utf-8"))]
    assert chosen
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def run_examples(page):
    names = {}
    for example in python_examples(page.read_text(encoding="utf-8")):
        exec(example, names)
    if isinstance(names.get("result"), fr.Result):
        assert names["result"].summary["mean_error"] < 0.5


@every(PAGES)
def test_todays_examples_run(page):
    run_examples(page)


@every(sorted(ROOT.glob("tests/format1/examples/*.txt")))
def test_the_first_releases_examples_still_run(page):
    run_examples(page)
