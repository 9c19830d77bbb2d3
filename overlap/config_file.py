"""Reads a config from YAML and from `key=value` overrides.

Scalars stay text until the config's own types interpret them. YAML 1.1's guesses would make a
string of `3e-4`, a boolean of `off` and 8 of `010`.
"""

import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from overlap.config import Config
from overlap.config_errors import SettingError
from overlap.errors import ConfigError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 20
MAX_SWEEP_POINTS = 4096

_YAML = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _YAML + name for name in ("str", "int", "float", "bool", "null", "timestamp", "seq", "map")
}
#: The docs write `none`, and Python prints `None`.
_NOTHING = ("null", "none", "~")
#: What word processors and input methods put in place of quotes, a minus and a colon.
_LOOKALIKES = "\u201c\u201e\u2018\u2212\uff1a"
_COMMENT_OR_QUOTE = re.compile(r"""(?<![^ \t])#|["']""")

KeyPath = tuple[str, ...]


class _Reader:
    """Turns one YAML text into plain values, and remembers where each key was written."""

    def __init__(self, name: str, *, numbered: bool = True) -> None:
        self._name, self._numbered = name, numbered
        self._values = 0
        self._visits: dict[yaml.Node, int] = {}
        self.origins: dict[KeyPath, str] = {}

    def read(self, text: str) -> Any:
        self._check_characters(text)
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position)
            raise ConfigError(f"{self._place(line)}: {error.reason}; is it a text file?") from None
        except RecursionError:
            raise ConfigError(f"{self._name}: nested more than {MAX_DEPTH} deep") from None
        except (ValueError, OverflowError):
            raise ConfigError(f"{self._name}: a \\U escape names no character") from None
        if root is None:
            return None
        values = self._convert(root, (), 0)
        if isinstance(root, yaml.MappingNode):
            # A top-level key that only holds an anchor for use elsewhere is no setting.
            for key, node in root.value:
                anchors = self._visits[node] > 1 and node.start_mark.index > key.start_mark.index
                if anchors and key.value not in Config.model_fields:
                    values.pop(key.value, None)
        return values

    def _place(self, line: int) -> str:
        return f"{self._name}:{line + 1}" if self._numbered else self._name

    def _error(self, node: yaml.Node, path: KeyPath, problem: str) -> ConfigError:
        key = ".".join(path[:3]) + ": " if path else ""
        return ConfigError(f"{self._place(node.start_mark.line)}: {key}{problem}")

    def _check_characters(self, text: str) -> None:
        """YAML would take these for part of a word, and the error would make no sense."""
        for number, line in enumerate(text.split("\n")):
            for one in _COMMENT_OR_QUOTE.split(line, maxsplit=1)[0].rstrip():
                if one in _LOOKALIKES or (one != " " and unicodedata.category(one) in ("Zs", "Cf")):
                    raise ConfigError(
                        f"{self._place(number)}: this line has a {unicodedata.name(one).lower()}, "
                        "as pasted text often does; retype it, or put a file name in plain quotes"
                    )

    def _check_commas(self, node: yaml.CollectionNode, path: KeyPath) -> None:
        """Inside brackets YAML cuts `0,5` and `1,024` in two. `[1,2,4]` is a list all the same."""
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else itertools.chain(*node.value)
        pairs = list(itertools.pairwise(items))
        tight = [(a, b) for a, b in pairs if b.start_mark.index == a.end_mark.index + 1]
        for a, b in tight:
            if not (isinstance(a, yaml.ScalarNode) and isinstance(b, yaml.ScalarNode)):
                continue
            number = f"{a.value},{b.value}"
            if not re.fullmatch(r"\d+,\d[\d.eE+-]*", number):
                continue
            if not is_list or len(tight) < len(pairs) or re.match(r"0\d", b.value):
                advice = "write numbers as 0.5 or 1024, and a space after each comma"
                raise self._error(a, path, f"{number} may be one value or two; {advice}")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> ConfigError:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[number : number + 1])
        problem = " ".join(filter(None, (error.context, error.problem)))
        if "escape" in problem:
            problem = "a backslash in double quotes starts an escape; use single quotes"
        elif "\t" in line:
            key = line.strip().partition(":")[0]
            problem = f"{key}: " * bool(key) + "YAML does not allow a tab here; use spaces"
        return ConfigError(f"{self._place(number)}: {problem}")

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        self._visits[node] = self._visits.get(node, 0) + 1
        if self._values > MAX_VALUES:
            raise self._error(node, path, f"the file expands to more than {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise self._error(node, path, f"nested more than {MAX_DEPTH} deep")
        if node.tag not in _PLAIN_TAGS:
            raise self._error(node, path, f"the tag {node.tag} is not allowed")
        if isinstance(node, yaml.CollectionNode) and node.flow_style:
            self._check_commas(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, path, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        assert isinstance(node, yaml.ScalarNode)
        nothing = node.tag == _YAML + "null" or (not node.style and node.value.lower() in _NOTHING)
        return None if nothing else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merges = [value for key, value in node.value if key.tag == _YAML + "merge"]
        for merge in merges:
            # Of merged mappings the first wins, and the mapping's own keys win over all.
            for part in reversed(merge.value) if isinstance(merge, yaml.SequenceNode) else [merge]:
                if not isinstance(part, yaml.MappingNode):
                    raise self._error(part, path, "<< needs a section to merge")
                values.update(self._convert(part, path, depth + 1))
        lines: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == _YAML + "merge":
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, path, "a key must be a name")
            here = (*path, key.value)
            if key.value in lines:
                raise self._error(key, here, f"repeats the key of line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
            self.origins[here] = self._place(key.start_mark.line)
            values[key.value] = self._convert(value, here, depth + 1)
        return values


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a config file may have {MAX_FILE_BYTES} bytes at most")
    try:
        # YAML tells its encodings apart as JSON does: by a byte-order mark, or by the zeros.
        text = content.decode(json.detect_encoding(content))
        return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        problem = f"this is not {error.encoding.upper()}; save the file as UTF-8"
        raise ConfigError(f"{path}:{line}: {problem}") from None


def _argument(key: str, text: str) -> Any:
    """The value of a `key=value`. Only in brackets or quotes is it YAML: a file name may hold #."""
    if not text:  # as an unset shell variable leaves it
        raise ConfigError(f"command line: {key}: has no value; give one, or null for none")
    if text[0] + text[-1] in ("[]", "{}", '""', "''"):
        return _Reader(f"command line: {key}", numbered=False).read(text)
    return None if text.lower() in _NOTHING else text


def load(
    path: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    base: Mapping[str, Any] | None = None,
) -> Config:
    """Read a config. Raises a `ConfigError` of one line that says where the fault is.

    The sections of `base` take the place of the file's.
    """
    reader = _Reader(str(path))
    values = None if path is None else reader.read(_decode(Path(path)))
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path}:1: expected sections such as model: and runtime:")
    values = {name: {} if section is None else section for name, section in (values or {}).items()}
    values, origins = values | dict(base or {}), reader.origins

    for override in overrides:
        key, equals, text = override.partition("=")
        section, _, name = key.strip().partition(".")
        if not (equals and section):
            raise ConfigError(f"command line: expected key=value, not {override!r}")
        value = _argument(key.strip(), text.strip())
        changes = {name: value} if name else value
        # `train={steps: 7}` keeps the section's other keys. A sweep is replaced as a whole.
        if not isinstance(changes, dict) or (section, name) == ("sweep", ""):
            values[section] = {} if value is None else value
            origins = {at: place for at, place in origins.items() if at[0] != section}
        elif isinstance(values.setdefault(section, {}), dict):
            for name, value in changes.items():
                values[section][name] = value
                origins[section, name] = "command line"
                # Setting a key by hand takes it out of the file's sweep.
                if isinstance(values.get("sweep"), dict):
                    values["sweep"].pop(f"{section}.{name}", None)

    try:
        config = Config.parse(values)
        for _ in sweep_points(config):
            pass
    except SettingError as error:
        prefixes = (error.path[:length] for length in range(len(error.path), 0, -1))
        origin = next((origins[prefix] for prefix in prefixes if prefix in origins), "command line")
        raise ConfigError(f"{origin}: {error}") from None
    return config


def sweep_points(config: Config) -> Iterator[tuple[dict[str, Any], Config]]:
    """Each combination of the `sweep:` section, with its config. Without one, the config alone."""
    for key, choices in config.sweep.items():
        if not choices or key.count(".") != 1 or key.startswith("sweep."):
            raise SettingError(("sweep", key), "expected section.key: [one or more values]")
    count = math.prod(map(len, config.sweep.values()))
    if count > MAX_SWEEP_POINTS:
        raise SettingError(("sweep",), f"has {count} points; the limit is {MAX_SWEEP_POINTS}")
    base = config.model_copy(update={"sweep": {}})
    for choice in itertools.product(*config.sweep.values()):
        point = dict(zip(config.sweep, choice, strict=True))
        try:
            yield point, base.updated(point)
        except SettingError as error:
            raise SettingError(("sweep", ".".join(error.path)), error.problem) from None


def dump(config: Config, only: Sequence[str] | None = None) -> str:
    """YAML that loads as the same config, or has `only` some of its sections."""
    values = config.model_dump(mode="json", include=None if only is None else set(only))
    return yaml.safe_dump(values, sort_keys=False)
