"""How much memory is free, and refusing a model that cannot fit before any of it is loaded."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from blockdraft.errors import BlockdraftError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves unnamed: the files of the limit and of the usage, and the
# prefix of the statistics that count a group's descendants too.
_LAYOUTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_memory() -> int:
    """Bytes of main memory that this process could still use."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """What is left under the limit of this process's group, and of each group around it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in _LAYOUTS:
            continue
        *files, prefix = _LAYOUTS[controller]
        own = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
                limit, usage = (int((folder / file).read_text()) for file in files)
                # Usage includes cached files, which the kernel gives up when memory is needed.
                stats = (folder / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stats, re.MULTILINE)
                yield limit - usage + sum(map(int, cached))


def require_room(name: str, needed: int, available: int, where: str = "memory") -> None:
    if needed > available:
        raise BlockdraftError(
            f"{name} needs {needed / 1e9:.1f} GB of {where}, but {available / 1e9:.1f} GB is "
            "available; free some, or choose a smaller model"
        )
