import io
import sys

from fedrobust.cli import guarded


def test_a_letter_that_the_output_cannot_encode_is_escaped(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, "cp1252", write_through=True))
    assert guarded(lambda: print("ε=3", end="")) == 0
    assert pipe.getvalue() == rb"\u03b5=3"
