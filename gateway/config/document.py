"""Reads YAML or JSON as plain text values, remembering the line of each.

No scalar is guessed at: `no`, `010` and `2025-06-18` stay as typed until a setting's type reads them.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

Location = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$(\$?)\{(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?\}")
_MAX_DEPTH = 20
_MAX_VALUES = 200_000
_HINTS = {
    "'\\t'": "use spaces, not tabs",
    "alias": 'put quotes around a value that starts with *, as in "*"',
    "but got '{'": 'inside [] or {}, put quotes around a variable, as in "${NAME}"',
    "mapping values are not allowed": "check the indentation, and put quotes around a value that holds ': '",
    "escape": "in double quotes a backslash must be doubled",
}


class DocumentError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass
class Document:
    data: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def line_of(self, location: Location) -> int:
        """The line of a setting or, if it is missing, of the nearest section around it."""
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)


def read(source: bytes) -> Document:
    if source.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        source = source.replace(b"\t", b" ")  # JSON may be indented with tabs; YAML may not
    try:
        root = yaml.compose(source, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        problem = " ".join(filter(None, (error.context, error.problem)))
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in problem), "")
        mark = error.problem_mark
        raise DocumentError(mark.line + 1 if mark else 1, f"not valid YAML: {problem}{hint}") from None
    except yaml.YAMLError:
        raise DocumentError(1, "not readable as text; save the file as UTF-8") from None
    except RecursionError:
        raise DocumentError(1, f"nested more than {_MAX_DEPTH} levels deep") from None
    document = Document()
    document.data = {} if root is None else _convert(root, (), document.lines)
    return document


def _convert(node: yaml.Node, location: Location, lines: dict[Location, int]) -> Any:
    line = lines.setdefault(location, node.start_mark.line + 1)
    if len(location) > _MAX_DEPTH or len(lines) > _MAX_VALUES:
        raise DocumentError(line, f"more than {_MAX_DEPTH} levels or {_MAX_VALUES} values")
    if isinstance(node, yaml.ScalarNode):
        return _VARIABLE.sub(lambda match: _variable(match, line), node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, (*location, index), lines) for index, item in enumerate(node.value)]
    own: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for key_node, value in node.value:
        key, key_line = key_node.value, key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise DocumentError(key_line, 'a key must be text; put quotes around a "${NAME}"')
        if key in own:
            raise DocumentError(
                key_line, f"'{key}' is given twice; it is also on line {lines[*location, key]}"
            )
        lines[*location, key] = key_line
        converted = _convert(value, (*location, key), lines)
        if key != "<<":
            own[key] = None if _is_null(value) else converted
            continue
        for base in converted if isinstance(converted, list) else [converted]:
            if not isinstance(base, dict):
                raise DocumentError(key_line, "'<<' merges only mappings")
            inherited = base | inherited
    return inherited | own


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("", "~", "null")


def _variable(match: re.Match[str], line: int) -> str:
    escaped, name, default = match.groups()
    if escaped:
        return match[0][1:]
    value = os.environ.get(name)
    if default is not None:
        return value or default
    if value is None:
        raise DocumentError(line, f"the environment variable {name} is not set")
    return value
