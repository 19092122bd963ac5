"""What the kit's clients and servers have in common."""

import asyncio
import base64
import inspect
import json
import re
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODERN = "2026-07-28"
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
REVISIONS = (*LEGACY, MODERN)
META = "io.modelcontextprotocol/"
TASKS = META + "tasks"
PATIENCE = 15  # seconds; only a failing test waits this long
LINE_LIMIT = 1 << 28
NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}


class RpcError(Exception):
    """A JSON-RPC error: raised by a client that got one, or by a handler that wants to send one."""

    def __init__(self, code, message, data=None, status=None):
        super().__init__(f"{code}: {message}")
        self.code, self.message, self.data, self.status = code, message, data, status

    def as_json(self):
        return {"code": self.code, "message": self.message} | present(data=self.data)


def present(**fields):
    return {name: value for name, value in fields.items() if value is not None}


def rpc(**fields):
    return {"jsonrpc": "2.0"} | present(**fields)


def encode(message):
    """Bytes pass as they are, so that a test can send what is not JSON."""
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def unbatched(body):
    return body if isinstance(body, list) else [body]


def text_result(text, **fields):
    return {"content": [{"type": "text", "text": text}], **fields}


def text_of(result):
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def header_value(value):
    text = value if isinstance(value, str) else json.dumps(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def modern_headers(message):
    """The headers that mirror a modern request's body."""
    method, params = message["method"], message.get("params", {})
    version = params.get("_meta", {}).get(META + "protocolVersion", MODERN)
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
    if NAMED_BY.get(method) in params:
        headers["Mcp-Name"] = header_value(params[NAMED_BY[method]])
    return headers


async def sse_events(response):
    """Yields (event, data) for each event of a stream that has data."""
    event, data = "message", []
    while line := await response.content.readline(max_line_length=LINE_LIMIT):
        name, value = re.fullmatch(r"([^:]*):? ?(.*)", line.decode().rstrip("\r\n"), re.DOTALL).groups()
        if name == "event":
            event = value
        elif name == "data":
            data.append(value)
        elif not line.strip():
            if any(data):
                yield event, "\n".join(data)
            event, data = "message", []


async def eventually(condition, what=None, timeout=PATIENCE):
    """Waits until `condition`, plain or async, gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"never happened: {what or inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.01)


class Background:
    """Owns tasks: ends them together, and reports the first that failed."""

    def __init__(self):
        self._tasks = set()

    def spawn(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(
            lambda _: (task.cancelled() or not task.exception()) and self._tasks.discard(task)
        )
        return task

    async def close(self):
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
