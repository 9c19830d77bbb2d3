"""What a program can rely on, as plain data. It also runs on release 0.1.0, for `surface.json`."""

import inspect
from operator import attrgetter
from types import SimpleNamespace

import typer
from torch import nn

import overlap
import overlap.errors
from overlap.cli.app import app
from overlap.config import Config


def signatures(names):
    """For each dotted name: its parameters as [name, kind, default], or None if it is no call."""
    with overlap.Runtime(device="cpu") as runtime:
        roots = SimpleNamespace(
            overlap=overlap, runtime=runtime, moe=overlap.MoE(8, 8, 2, 1, runtime)
        )
        return {name: _parameters(attrgetter(name)(roots)) for name in names}


def _parameters(thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return None
    parameters = inspect.signature(thing.forward if isinstance(thing, nn.Module) else thing)
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in parameters.parameters.values()
    ]


def flags():
    """Of each command."""
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for one in command.params for flag in one.opts if flag.startswith("-"))
        for name, command in commands.items()
    }


def keys():
    """Each YAML key's default, and the words that it takes."""
    schema, defaults = Config.model_json_schema(), Config().model_dump(mode="json")

    def words(part):
        if isinstance(part, list):
            return [word for one in part for word in words(one)]
        if not isinstance(part, dict):
            return []
        own = [*part.get("enum", []), *([part["const"]] if "const" in part else [])]
        return own + words([part.get("anyOf"), part.get("items")])

    return {
        f"{section}.{key}": [defaults[section][key], words(part)]
        for section, field in Config.model_fields.items()
        if section != "sweep"
        for key, part in schema["$defs"][field.annotation.__name__]["properties"].items()
    }
