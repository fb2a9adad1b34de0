import psutil
import pytest

from fedrobust._util import memory


@pytest.mark.parametrize(
    ("memberships", "files", "limit"),
    [
        ("0::/", {"memory.max": 5000}, 5000),
        ("0::/pod/job", {"pod/memory.max": 5000, "pod/job/memory.max": "max"}, 5000),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 5000}, 5000),
        ("4:cpu,memory:/docker/unseen", {"memory/memory.limit_in_bytes": 5000}, 5000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/job", {"other/memory.max": 5000}, None),
        (None, {}, None),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, memberships, files, limit):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "cgroup")
    if memberships:
        memory.MEMBERSHIPS.write_text(memberships + "\n")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.usable_memory() == (limit or psutil.virtual_memory().total)
