"""Real MCP servers and other outside programs, as `tests/tools/install.sh` puts them in `.tools/`."""

import os
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
LOOPBACK = Path(__file__).with_name("loopback.cjs")
START_TIMEOUT = 60


def installed(path):
    """The full name of `path` in `.tools/`, such as "bin/helm"."""
    if not (TOOLS / path).exists():
        raise RuntimeError(f".tools/{path} is missing: `make tools` installs it")
    return str(TOOLS / path)


def node(*args):
    """The command that runs Node with the pinned npm packages within reach of `require`."""
    return ["env", f"NODE_PATH={installed('node/node_modules')}", installed("bin/node"), *map(str, args)]


def npm_program(name, *args):
    """The command that runs a program from the pinned npm packages, such as "mcp-server-memory"."""
    return node(installed(f"node/node_modules/.bin/{name}"), *args)


def python_mcp1(*args):
    """The command that runs Python with `mcp` 1.x."""
    return [installed("mcp1/bin/python"), *map(str, args)]


@contextmanager
def listening(command):
    """Runs a server that prints "listening on ORIGIN", as Node servers are made to, and yields the origin."""
    env = {**os.environ, "NODE_OPTIONS": f'--require "{LOOPBACK}"'}
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            yield _origin(server, Path(log.name))
        finally:
            server.kill()
            server.wait()


def _origin(server, log):
    deadline = time.monotonic() + START_TIMEOUT
    while not (found := re.search(r"listening on (http://\S+)\n", log.read_text())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{server.args} did not start:\n{log.read_text()}")
        time.sleep(0.02)
    return found[1]


@contextmanager
def everything(transport):
    """Runs server-everything on "http", "sse" or "stdio", and yields its settings as a backend."""
    if transport == "stdio":
        yield {"command": npm_program("mcp-server-everything", "stdio")}
        return
    mode, path = {"http": ("streamableHttp", "/mcp"), "sse": ("sse", "/sse")}[transport]
    with listening(npm_program("mcp-server-everything", mode)) as origin:
        yield {"url": origin + path}
