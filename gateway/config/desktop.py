"""Reads the `mcpServers` JSON of desktop clients as backends."""

import difflib
import re
import shlex
import shutil
from typing import Any

from gateway.config.document import Document, DocumentError

_SECTIONS = ("mcpServers", "servers")
_TRANSPORTS = {"sse": "sse", "http": "auto", "streamable-http": "auto", "streamableHttp": "auto"}
_CLIENTS_OWN = ("autoApprove", "alwaysAllow", "description", "disabled", "transportType", "trust", "type")
"""Keys about the desktop client's own behaviour, which have no meaning for a gateway."""


def translate(document: Document, known_settings: set[str]) -> None:
    section = next((name for name in _SECTIONS if name in document.data), None)
    if section is None:
        return
    servers = document.data[section]
    if "backends" in document.data or not isinstance(servers, dict):
        raise DocumentError(
            document.line_of((section,)), f"'{section}' must be a mapping, in place of 'backends'"
        )
    backends = {}
    for title, server in servers.items():
        name = _slug(title)
        if not name:
            problem = f"the server '{title}' needs a title with an ASCII letter or digit"
            raise DocumentError(document.line_of((section, title)), problem)
        if name in backends:
            raise DocumentError(document.line_of((section, title)), f"two servers would be named '{name}'")
        if not isinstance(server, dict):
            backends[name] = server
        elif str(server.get("disabled")).lower() != "true":
            if re.fullmatch(r"\d{4,}", timeout := str(server.get("timeout"))):
                problem = f"clients differ on the unit of 'timeout'; write {timeout}ms or {timeout}s"
                raise DocumentError(document.line_of((section, title, "timeout")), problem)
            backends[name] = _backend(server)
    for location, line in list(document.lines.items()):
        if location[:1] == (section,):
            document.lines["backends", *map(_slug, location[1:2]), *location[2:]] = line
    # The rest of the file is the client's preferences; but a misspelt setting must not pass for one.
    kept = {
        key: value
        for key, value in document.data.items()
        if key != section and difflib.get_close_matches(key.lower(), known_settings, cutoff=0.75)
    }
    document.data = {**kept, "backends": backends}


def _slug(title: object) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", str(title)).strip("-_")[:40]


def _backend(server: dict[str, Any]) -> dict[str, Any]:
    backend = {key: value for key, value in server.items() if key not in _CLIENTS_OWN}
    for alias in ("serverUrl", "httpUrl"):
        if alias in backend:
            backend["url"] = backend.pop(alias)
    kind = str(server.get("type") or server.get("transportType"))
    if "url" in backend and kind in _TRANSPORTS:
        backend.setdefault("transport", _TRANSPORTS[kind])
    command, arguments = backend.get("command"), backend.get("args")
    if isinstance(command, str) and isinstance(arguments, list | None):
        # Here a command is a path, spaces and all; but some clients also take a whole command line.
        is_path = arguments or shutil.which(command)
        backend["command"] = shlex.join([command, *map(str, arguments or ())]) if is_path else command
        backend.pop("args", None)
    return backend
