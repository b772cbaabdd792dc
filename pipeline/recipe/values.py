"""The kinds of value that a recipe holds, and the spellings that each accepts."""

import re
from decimal import Decimal
from enum import IntEnum, auto
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

_COUNT = r"^([0-9][0-9_]*(?:\.[0-9]+)?(?:[eE]\+?[0-9]{1,2})?) ?([kKMBT]?)$"
_SUFFIXES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Decides(IntEnum):
    """What a setting decides, which says who must compare it. Each level implies those before it."""

    NOTHING = auto()
    """Where a run is kept, how it is described, and what one process may do alone."""
    COMMUNICATION = auto()
    """It may change between launches, but a launch's processes must agree on it."""
    RESULTS = auto()
    """Runs that differ in it aren't repeats of each other. It may still change between launches."""
    INDIRECTLY = auto()
    """It makes the run by way of what it leads to, such as tokens or a length, and that is what is compared."""
    RUN = auto()
    """With another value it is another run."""
    MODEL = auto()
    """What given weights compute, or what their optimizer's state means. Even a branch keeps it."""


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
    decides: ClassVar[Decides] = Decides.INDIRECTLY
    """The mark of the keys that aren't annotated with one."""

    @classmethod
    def mark(cls, key: str) -> Decides:
        """Of a dotted key below this section. What lies inside a key's value has that key's mark."""
        name, _, rest = key.partition(".")
        if (field := cls.model_fields.get(name)) is None:
            return cls.decides
        if rest and isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            return field.annotation.mark(rest)
        return next((each for each in field.metadata if isinstance(each, Decides)), cls.decides)

    def marked(self, *marks: Decides) -> dict[str, Any]:
        """The JSON values of the settings that have one of `marks`, by dotted key."""
        found: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            kind = type(self).model_fields[name].annotation
            if isinstance(kind, type) and issubclass(kind, Settings):
                found |= {f"{name}.{key}": each for key, each in getattr(self, name).marked(*marks).items()}
            elif self.mark(name) in marks:
                found[name] = value
        return found


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _count(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_a_boolean(value)
    if not (match := re.match(_COUNT, value)):
        raise ValueError(f"should be a whole number such as 4096, 1e6, 500K, 10M or 2.5B, not {value!r}")
    return Decimal(match[1]) * _SUFFIXES[match[2]]


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path | dict) else value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _expand_home(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def name_or_import(*names: str) -> Any:
    """A validator for a key that takes one of our own `names`, or the user's `module:name`."""

    def check(value: str) -> str:
        if value not in names and not re.fullmatch(r"\w+(\.\w+)*:\w+", value):
            ours = f"{', '.join(names)} or " if names else ""
            raise ValueError(f"should be {ours}your own module:name, such as my_module:Name, not {value!r}")
        return value

    return AfterValidator(check)


def _count_schema(minimum: int) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": "integer", "minimum": minimum}, {"type": "string", "pattern": _COUNT}]})


Count = Annotated[int, Field(ge=1), BeforeValidator(_count), _count_schema(1)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_count), _count_schema(0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_boolean)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_boolean)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_boolean)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_text), AfterValidator(_expand_home)]
Texts = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
Locations = Annotated[list[Location], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
