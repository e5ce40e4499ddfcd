"""Reading a body's fields. One that could change the answer is either applied or rejected."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, model_validator

from blockdraft.serving.errors import ApiError

T = TypeVar("T")
# Describing every fault of a long list would take seconds and gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]
Turns = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=4096)]
Toolbox = Annotated[list[T], Field(fail_fast=True, max_length=1024)]
ByType = Field(discriminator="type")

_OTHER_MEMBER = ("string_type", "list_type", "dict_type", "int_type", "model_attributes_type")


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    HARMLESS: ClassVar[frozenset[str]] = frozenset()  # Known, and without effect on the answer.
    # What other servers obey and this one cannot, each with the values that turn it off.
    LACKING: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        """Null selects the default, in any field."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}

    def unknown_fields(self) -> Iterator[str]:
        """The unknown field names, at any depth. An unsupported feature is an error."""
        for name, value in (self.model_extra or {}).items():
            if name not in self.LACKING:
                yield from [name] * (name not in self.HARMLESS)
            elif value not in self.LACKING[name]:
                raise self._lacks(name)
        for value in vars(self).values():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Fields):
                    yield from inner.unknown_fields()
                elif not isinstance(inner, BaseModel):
                    break  # Not a million token ids, one by one.

    def _lacks(self, name: str) -> ApiError:
        return ApiError(400, f"{name} is not supported; drop it", name)


def agreed(settings: Mapping[str, T | None]) -> T | None:
    """The value of fields that say the same thing, if any of them is given."""
    given = [(name, value) for name, value in settings.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise ApiError(400, f"{name} contradicts {given[0][0]}; drop one", given[0][0])
    return given[0][1] if given else None


def refusal(error: RequestValidationError) -> ApiError:
    # Of a union's members, the one whose type matched has the most to say.
    fault = min(error.errors(), key=lambda x: (x["type"] in _OTHER_MEMBER, -len(x["loc"])))
    if fault["type"] == "json_invalid" or len(fault["loc"]) == 1:
        return ApiError(400, "the body must be a JSON object")
    # A location also names the member of each union that was tried, such as list[Part].
    names = [str(x)[:40] for x in fault["loc"][1:] if not re.search(r"[\[-]|^(str|int)$", str(x))]
    param = ".".join(names)
    if fault["type"] == "union_tag_invalid":
        kind, known = fault["ctx"]["tag"][:40], fault["ctx"]["expected_tags"]
        return ApiError(400, f"{param} is a {kind}, which is not supported; use {known}", param)
    return ApiError(400, f"{param} is wrong: {fault['msg']}", param)
