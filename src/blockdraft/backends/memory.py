"""Refusing a model that cannot fit before any of it is loaded."""

from blockdraft.errors import BlockdraftError


def require_room(name: str, needed: int, available: int, where: str = "memory") -> None:
    if needed > available:
        raise BlockdraftError(
            f"{name} needs {needed / 1e9:.1f} GB of {where}, but {available / 1e9:.1f} GB is "
            "available; free some, or choose a smaller model"
        )
