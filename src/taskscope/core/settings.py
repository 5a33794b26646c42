"""The base of every group of settings: frozen, picklable, and strict about keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from taskscope.core.errors import InputError, unknown_name


class Settings(BaseModel):
    """Bad values raise `InputError`. Keys may be in any letter case."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(" ".join(_describe(problem) for problem in error.errors())) from None

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        by_key = {str(key).lower(): value for key, value in values.items()}
        if len(by_key) < len(values):
            raise InputError(f"A setting is given twice, in different letter case, among {', '.join(values)}.")
        for key in by_key:
            if key not in cls.model_fields:
                raise unknown_name("setting", key, cls.model_fields)
        return by_key


def _describe(problem: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"The setting {name} is missing: add it."
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
        return f"In {name}: {cause}" if name else cause
    return f"{name} is {problem['input']!r}, but {problem['msg'].replace('Input should', 'it should', 1)}."
