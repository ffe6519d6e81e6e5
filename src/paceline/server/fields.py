"""The types that the schemas of all request bodies are made of."""

import logging
from collections.abc import Callable, Collection
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field

from paceline.utils.foreign_names import explain_foreign

_MAX_LOGGED_NAMES = 256

logger = logging.getLogger("paceline")
_logged_names: set[str] = set()

_Item = TypeVar("_Item")
# Validation stops at the first bad item. Otherwise a long list of bad items would build an error for each.
Items = Annotated[list[_Item], Field(fail_fast=True)]
# JSON has one type of number, so 20.0 is 20.
Integer = Annotated[
    int, BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value)
]
Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"],
    BeforeValidator(lambda role: role.strip().lower() if isinstance(role, str) else role),
]
FunctionName = Annotated[str, Field(min_length=1, max_length=256)]


class NestedObject(BaseModel):
    """An object inside a body. Unknown fields are ignored, because clients send whole response messages back."""

    model_config = ConfigDict(strict=True, extra="ignore")


def note_passed_over(kind: str, name: object) -> None:
    """Logs each name once. Clients choose the names, so their number and their length are bounded."""
    line = f"{kind} {str(name)[:64]!r}"
    if line not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(line)
        foreign = kind == "field" and explain_foreign("field", [str(name)])
        logger.warning("passing over the %s%s", line, f". {foreign}" if foreign else ", which Paceline does not have")


def stated_type(member: object) -> str | None:
    """The `type` of an object, before or after its validation."""
    stated = member.get("type") if isinstance(member, dict) else getattr(member, "type", None)
    return stated if isinstance(stated, str) else None


def only_of_types(kind: str, types: Collection[str]) -> Callable[[object], object]:
    """Returns a validator that leaves out the members of a list that state another type, such as hosted tools."""

    def is_kept(member: object) -> bool:
        if is_other := (stated := stated_type(member)) is not None and stated not in types:
            note_passed_over(f"{kind} of type", stated)
        return not is_other

    return lambda members: list(filter(is_kept, members)) if isinstance(members, list) else members


def by_type(**tags: str) -> Discriminator:
    """Chooses a union's member by `type`. Any type that is not named has the tag "Other".

    Tags are capitalized, which keeps them out of the path of a field in an error.
    """

    def tag_of(member: object) -> str:
        return tags.get(stated_type(member) or "", "Other")

    return Discriminator(tag_of)
