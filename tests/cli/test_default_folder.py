"""The folder of a command without --out."""

from pathlib import Path

from fedrobust.cli.default_folder import named_or_new_folder


def test_commands_of_one_second_get_folders_of_their_own(monkeypatch, in_tmp_path):
    monkeypatch.setattr("time.strftime", lambda _: "now")
    with named_or_new_folder(None) as first, named_or_new_folder(None) as second:
        assert (first.name, second.name) == ("now", "now-2")
        (second / "result").touch()
    assert list(Path("runs").iterdir()) == [second]
