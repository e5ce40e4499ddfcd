"""Typed access to the values of a config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from blockdraft.errors import BlockdraftError
from blockdraft.files import read_json


def _is_index(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**31


def _is_positive(value: object) -> TypeGuard[float]:
    """It and its inverse must fit a float32."""
    return isinstance(value, int | float) and 1e-35 < value < 1e35


class Fields:
    """A config's values. Null counts as absent; a value without a default is required.

    If the values were translated, `spelling` gives errors the source's own word for a key.
    """

    def __init__(
        self, values: Mapping[str, Any], source: object, spelling: Mapping[str, str] | None = None
    ) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source, self.given, self._spelling = source, values, spelling or {}

    @classmethod
    def read(cls, path: Path) -> "Fields":
        return cls(read_json(path), path)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, wanted: str) -> BlockdraftError:
        found = f"is {self.values[key]!r:.60}" if key in self else "is missing"
        name = self._spelling.get(key, key)
        return BlockdraftError(f"{name} in {self.source} {found}; it must be {wanted}")

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int | None = None
    ) -> int:
        value = self.values.get(key, default)
        if not _is_index(value) or value < minimum:
            raise self.error(key, f"a whole number of at least {minimum}")
        if maximum and value > maximum:
            raise self.error(key, f"at most {maximum}")
        return value

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of non-negative integers, or a single one."""
        value = self.values.get(key, default)
        values: Any = value if isinstance(value, list | tuple) else [value]
        if not all(map(_is_index, values)):
            raise self.error(key, "a list of whole numbers")
        return tuple(values)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not _is_positive(value):
            raise self.error(key, "a positive number of ordinary size")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.values.get(key)
        if not (
            isinstance(values, list) and len(values) == count and all(map(_is_positive, values))
        ):
            raise self.error(key, f"a list of {count} positive numbers")
        return [*map(float, values)]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def choice(self, key: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value = self.values.get(key, default)
        if value not in choices:
            raise self.error(key, " or ".join(choices))
        return str(value)

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return value

    def nested(self, key: str) -> "Fields":
        return Fields(self.section(key), self.source)

    def overlaid(self, values: Mapping[str, Any]) -> "Fields":
        """These fields, with `values` taking precedence."""
        given = Fields(values, self.source).values
        return Fields({**self.given, **given}, self.source, self._spelling)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        """Here null differs from absence: it turns a default off."""
        return Fields({**defaults, **self.given}, self.source, self._spelling)
