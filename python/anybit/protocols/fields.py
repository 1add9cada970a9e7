"""How a request's JSON is read: null is not given, and no field that matters is passed over."""

import re
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from anybit.system.durations import seconds_in

T = TypeVar("T")
Count = Annotated[int, Field(ge=0, lt=2**31)]
#: It is refused at its first bad item. pydantic would make an error for each.
Items = Annotated[list[T], Field(fail_fast=True)]
_MOST_FIELDS = 256
#: Other servers take limits and constraints inside these.
_HOLDERS = """extra_body generation_config nvext options output_config parameters sampling_params
    text""".split()  # noqa: SIM905


def _refuse_if_set(value: Any) -> Any:
    if value:
        raise ValueError("anybit does not support this")
    return value


#: A field that would change the answer, and so must not be ignored.
Unsupported = Annotated[Any, AfterValidator(_refuse_if_set)]


def also(name: str, *others: str) -> Any:
    """A field that other servers know by other names."""
    return Field(None, validation_alias=AliasChoices(name, *others))


def _letters(name: str) -> str:
    return re.sub("[ _-]", "", name.lower())


def _is_slip(given: str, meant: str) -> bool:
    """Whether a letter is missing, added, wrong or out of its place."""
    if abs(len(given) - len(meant)) > 1 or len(given) < 4 or given.startswith("min"):
        return False
    shuffled = len(given) > 4 and sorted(given) == sorted(meant)
    return shuffled or SequenceMatcher(None, given, meant).ratio() > 0.82


@cache
def _spellings(kind: type["Fields"]) -> dict[str, str]:
    """By each name that a field goes by, the first of them."""
    found: dict[str, str] = {}
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        names = list(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
        found |= dict.fromkeys(names, names[0])
    return found


@lru_cache(4096)
def _objection(kind: type["Fields"], name: str, is_set: bool) -> str | None:
    """Why a field of this name, which `kind` does not have, cannot be ignored. One that is false,
    0 or empty is not set."""
    for spelling, field in _spellings(kind).items():
        if field in kind.binding and _is_slip(_letters(name), _letters(spelling)):
            return f"anybit does not know this field; did you mean {spelling}?"
    if is_set and kind.refused and re.fullmatch(kind.refused, _letters(name)):
        return "anybit does not support this here, and it would change the answer"
    return None


class Fields(BaseModel):
    """A JSON object. Its unknown fields are ignored, but for those that the next two describe."""

    model_config = ConfigDict(allow_inf_nan=False)

    #: Its limits and constraints. A name that is nearly one of theirs is refused.
    binding: ClassVar[tuple[str, ...]] = ()
    #: A pattern for other servers' names that are refused, in lower case and without underscores.
    refused: ClassVar[str] = ""

    @classmethod
    def _check_unknown(cls, name: str, value: Any) -> None:
        if reason := _objection(cls, name[:80], bool(value)):
            raise ValueError(f"{name:.80}: {reason}")
        if name == "format" and (value == "json" or isinstance(value, dict)):
            raise ValueError("format: anybit does not support this here; use response_format")
        holds = isinstance(value, dict) and _letters(name) in map(_letters, _HOLDERS)
        if holds and (reason := cls.misplaced(value)):
            raise ValueError(f"{name}.{reason}")

    @classmethod
    def misplaced(cls, fields: dict[str, Any]) -> str | None:
        """Names one of `fields`, which stand elsewhere, that would have changed this request."""
        for name, value in list(fields.items())[:_MOST_FIELDS]:
            if value is not None and name in _spellings(cls):
                return f"{name}: anybit reads this only among the request's own fields"
            if value and (name == "format" or _objection(cls, name[:80], True)):
                return f"{name:.80}: anybit does not support this here"
        return None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"it has {len(given):,} fields, and the limit is {_MOST_FIELDS}")
        given = {name: value for name, value in given.items() if value is not None}
        known, first = _spellings(cls), dict[str, str]()
        for name, value in given.items():
            if name not in known:
                if cls.binding:
                    cls._check_unknown(name, value)
            elif given[other := first.setdefault(known[name], name)] != value and other != name:
                raise ValueError(f"{other} and {name} are one field, and have different values")
        return given


class ForModel(Fields):
    """A request's body."""

    #: That of the model that it means if it names none.
    task: ClassVar[str] = "generation"

    model: str | None = None
    #: The seconds for which the model then stays loaded. Under 0 is for ever.
    keep_alive: Annotated[float, BeforeValidator(seconds_in)] | None = None
