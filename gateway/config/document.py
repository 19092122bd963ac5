"""Reads YAML or JSON as plain text values, remembering the line of each.

No scalar is guessed at: `no`, `010` and `2025-06-18` stay as typed until a setting's type reads them.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

Location = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$(\$?)\{(?:(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?\})?")
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|//.*\n)*\{")
_STRING_OR_COMMENT = re.compile(rb"""("(?:\\.|[^"\\\n])*")|(?<![^\s\xbf])//.*""")
_HOW_TO_WRITE_A_VARIABLE = "write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${"
_NO_BREAK_SPACE = "a no-break space stands where a plain space belongs"
_MAX_DEPTH = 20
_MAX_VALUES = 200_000
_HINTS = {
    "'\\t'": "use spaces, not tabs",
    "'`'": "remove the ``` lines",
    "alias": 'put quotes around a value that starts with *, as in "*"',
    "but got '{'": 'inside [] or {}, put quotes around a variable, as in "${NAME}"',
    "mapping values are not allowed": "check the indentation, and put quotes around a value that holds ': '",
    "escape": "in double quotes a backslash must be doubled",
}
_NOT_AS_MEANT = {
    re.compile(r"\A\xa0|\A[\w-]+:\xa0"): _NO_BREAK_SPACE,
    re.compile(r"\A[\u2018\u201c].*[\u2019\u201d]\Z"): "curly quotes are not quotes; use straight ones",
    re.compile(r"\A(Bearer )?\$[A-Z][A-Z0-9_]+\Z"): _HOW_TO_WRITE_A_VARIABLE,
}
"""Unquoted text that is valid YAML, but surely not what its writer meant."""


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
    if _JSON.match(source):  # editors' JSON has tabs and // comments, which YAML forbids
        source = _STRING_OR_COMMENT.sub(rb"\1", source).replace(b"\t", b" ")
    try:
        root = yaml.compose(source, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        problem = " ".join(filter(None, (error.context, error.problem)))
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in problem), "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        for number, text in enumerate(source.splitlines()[:line], 1):
            if re.match(rb" *(?:[\w-]+:)?\xc2\xa0", text):
                raise DocumentError(number, _NO_BREAK_SPACE) from None
        raise DocumentError(line, f"not valid YAML: {problem}{hint}") from None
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
    if node.tag.startswith("!"):
        raise DocumentError(line, "YAML tags are not read; put quotes around a value that starts with !")
    if isinstance(node, yaml.ScalarNode):
        line = node.start_mark.line + 1
        return _VARIABLE.sub(lambda match: _variable(match, line), _text(node))
    if isinstance(node, yaml.SequenceNode):
        return [_convert(item, (*location, index), lines) for index, item in enumerate(node.value)]
    own: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for key_node, value in node.value:
        key_line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise DocumentError(key_line, 'a key must be text; put quotes around a "${NAME}"')
        key = _text(key_node)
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


def _text(node: yaml.ScalarNode) -> str:
    text: str = node.value
    line = node.start_mark.line + 1
    if "\0" in text:
        raise DocumentError(line, "a value cannot hold a NUL character")
    for sign, problem in _NOT_AS_MEANT.items():
        if not node.style and sign.search(text):
            raise DocumentError(line, problem)
    # JSON escapes an emoji as two surrogates, which PyYAML leaves apart.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("", "~", "null")


def _variable(match: re.Match[str], line: int) -> str:
    escaped, name, default = match.groups()
    if escaped:
        return match[0][1:]
    if not name:
        raise DocumentError(line, _HOW_TO_WRITE_A_VARIABLE)
    value = os.environ.get(name)
    if default is not None:
        return value or default
    if value is None:
        raise DocumentError(line, f"the environment variable {name} is not set")
    return value
