"""What to say of a wrong setting."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any, get_args

from pydantic import BaseModel

from overlap.errors import ConfigError


class SettingError(ConfigError):
    """A wrong setting, with the path to its key."""

    def __init__(self, path: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(path)}: {problem}")
        self.path, self.problem = path, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.problem)


class Conflict(ValueError):
    """A value that is wrong only beside another."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` was most likely meant to be."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def not_one_of(given: object, choices: Collection[str]) -> str:
    """What to say of a value that is none of the choices."""
    meant = nearest(str(given), choices)
    return f"{given!r} is not one of {', '.join(choices)}; did you mean {meant}?"


def _sections(root: type[BaseModel]) -> dict[str, type[BaseModel]]:
    kinds = {name: field.annotation for name, field in root.model_fields.items()}
    return {
        name: kind
        for name, kind in kinds.items()
        if isinstance(kind, type) and not get_args(kind) and issubclass(kind, BaseModel)
    }


def explain(root: type[BaseModel], error: Any) -> SettingError:
    """One of pydantic's errors for `root`, in our words."""
    path = tuple(part for part in error["loc"] if isinstance(part, str))
    value, context = error["input"], error.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, Conflict):
        return SettingError((*path, cause.key), str(cause))
    if error["type"] == "extra_forbidden":
        sections = _sections(root)
        owner = sections[path[0]] if len(path) > 1 else root
        homes = [name for name, kind in sections.items() if path[-1] in kind.model_fields]
        meant = f"{homes[0]}.{path[-1]}" if homes else nearest(path[-1], owner.model_fields)
        return SettingError(path, f"unknown key; did you mean {meant}?")
    if value is None:
        return SettingError(path, "has no value; give one, or leave the key out for its default")
    if error["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return SettingError(path, not_one_of(value, choices))
    if error["type"] in ("model_type", "dict_type"):
        return SettingError(path, f"must be a section of keys and values, not {value!r:.60}")
    problem = str(cause) if cause else error["msg"].replace("Input should", "must")
    return SettingError(path, f"{problem.split(', unable')[0]}, not {value!r:.60}")
