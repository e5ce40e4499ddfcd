from types import SimpleNamespace

import psutil
import pytest

from blockdraft.backends import memory

V2 = {"memory.max": 900, "memory.current": 500, "memory.stat": "active_file 30\ninactive_file 70"}
V1 = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 500,
    "memory.stat": "inactive_file 1\ntotal_active_file 30\ntotal_inactive_file 70",
}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        (None, {}, 2000),
        ("0::/", {".": V2}, 500),
        ("0::/", {".": V2 | {"memory.max": "max"}}, 2000),
        ("0::/", {".": V2 | {"memory.max": 9000}}, 2000),
        ("0::/", {".": V2 | {"memory.current": 5000}}, 0),
        ("0::/pod/task", {"pod": V2, "pod/task": V2 | {"memory.max": "max"}}, 500),
        ("5:cpu:/x\n4:memory:/docker/a:b\n0::/", {"memory": V1}, 500),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_its_containers_leave(
    tmp_path, monkeypatch, membership, groups, expected
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2000))
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    if membership:
        (tmp_path / "membership").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    assert memory.available_memory() == expected
