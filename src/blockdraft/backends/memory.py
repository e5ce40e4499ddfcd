"""Refusing a model that cannot fit before any of it is loaded."""

import os

from blockdraft.errors import BlockdraftError

_SWITCH = "BLOCKDRAFT_MEMORY_CHECK"  # A system may find more by compressing or swapping.


def require_room(name: str, needed: int, available: int, where: str = "memory") -> None:
    if needed > available and os.environ.get(_SWITCH) != "0":
        raise BlockdraftError(
            f"{name} needs {needed / 1e9:.1f} GB of {where}, but {available / 1e9:.1f} GB is "
            f"available; free some, choose a smaller model, or set {_SWITCH}=0 to try anyway"
        )
