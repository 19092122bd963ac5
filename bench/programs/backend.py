"""The server behind every proxy, as cheap as can be. Usage: backend.py [PORT [JWKS]]; stdio without a port.

    /legacy   2025-11-25, with sessions and a GET stream; replies are SSE, as the official SDKs' are
    /modern   2026-07-28; replies are JSON
    /jwks     the given key set

`?tools=N` sets the length of the tool list, and `?large=N` the size of the large result.
"""

import asyncio
import base64
import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Mapping
from typing import Any

import uvloop
from aiohttp import web
from msgspec.json import decode, encode

Json = dict[str, Any]

TOOLS = 20
LARGE = 4 * 2**20
_ABOUT = {"name": "bench", "version": "1"}
_CAPABILITIES = {"tools": {"listChanged": True}}
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any text."}}}
_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


@functools.cache
def image(size: int) -> str:
    return base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()


@functools.cache
def tools(count: int) -> list[Json]:
    names = ["echo", "large", "ask", *(f"tool_{n}" for n in range(3, count))]
    return [{"name": name, "description": "Does one thing. " * 12, "inputSchema": _SCHEMA} for name in names]


def text_result(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}]}


def respond(request: Json, modern: bool = False, query: Mapping[str, str] = {}) -> Json:
    cache_hints = {"ttlMs": 60_000, "cacheScope": "private"} if modern else {}
    match request["method"], request.get("params"):
        case "tools/call", {"name": "echo", "arguments": {"text": text}}:
            result = text_result(text)
        case "tools/call", {"name": "large"}:
            data = image(int(query.get("large", LARGE)))
            result = {"content": [{"type": "image", "mimeType": "image/png", "data": data}]}
        case "tools/list", _:
            result = {"tools": tools(int(query.get("tools", TOOLS))), **cache_hints}
        case "server/discover", _ if modern:
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **cache_hints}
        case "initialize", _ if not modern:
            result = {"protocolVersion": "2025-11-25", "capabilities": _CAPABILITIES, "serverInfo": _ABOUT}
        case "ping", _ if not modern:
            result = {}
        case _:
            return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "Not found"}}
    if modern:
        result |= {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": _ABOUT}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def event(message: Json) -> bytes:
    return b"event: message\ndata: %b\n\n" % encode(message)


class HttpServer:
    def __init__(self, jwks: str) -> None:
        self._jwks = jwks
        self._numbers = itertools.count()
        self._sessions: set[str] = set()
        self._answers: dict[int, asyncio.Future[Json]] = {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        match request.path, request.method:
            case "/legacy", "POST":
                return await self._legacy(request, decode(await request.read()))
            case "/legacy", "GET":
                stream = web.StreamResponse(headers=_STREAM)
                await stream.prepare(request)
                return await asyncio.Future[web.StreamResponse]()
            case "/legacy", "DELETE":
                self._sessions.discard(request.headers["Mcp-Session-Id"])
                return web.Response()
            case "/modern", "POST":
                reply = respond(decode(await request.read()), True, request.query)
                return web.Response(body=encode(reply), content_type="application/json")
            case "/jwks", "GET":
                return web.Response(text=self._jwks, content_type="application/json")
        return web.Response(status=404)

    async def _legacy(self, request: web.BaseRequest, message: Json) -> web.StreamResponse:
        session, method = request.headers.get("Mcp-Session-Id", ""), message.get("method")
        if method == "initialize":
            self._sessions.add(session := f"{next(self._numbers):032x}")
        if session not in self._sessions:
            return web.Response(status=404 if session else 400, text="No valid session")
        if method is None and (answer := self._answers.get(message["id"])):
            answer.set_result(message)
        if method is None or "id" not in message:
            return web.Response(status=202)
        if method == "tools/call" and message["params"]["name"] == "ask":
            return await self._ask(request, message)
        body = event(respond(message, False, request.query))
        return web.Response(body=body, headers={**_STREAM, "Mcp-Session-Id": session})

    async def _ask(self, request: web.BaseRequest, call: Json) -> web.StreamResponse:
        """Puts the argument to the user, and returns the answer."""
        number, stream = next(self._numbers), web.StreamResponse(headers=_STREAM)
        params = {"message": call["params"]["arguments"]["text"], "requestedSchema": _SCHEMA}
        question = {"jsonrpc": "2.0", "id": number, "method": "elicitation/create", "params": params}
        self._answers[number] = answer = asyncio.Future[Json]()
        try:
            await stream.prepare(request)
            await stream.write(event(question))
            text = (await answer).get("result", {}).get("content", {}).get("text", "no answer")
            await stream.write_eof(event({"jsonrpc": "2.0", "id": call["id"], "result": text_result(text)}))
        finally:
            del self._answers[number]
        return stream


async def serve_http(port: str, jwks: str = "") -> None:
    server = web.Server(HttpServer(jwks).handle, access_log=None, handler_cancellation=True)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", int(port), backlog=1024)
    await listener.serve_forever()


def serve_stdio() -> None:
    for line in sys.stdin.buffer:
        if "id" in (message := decode(line)):
            sys.stdout.buffer.write(encode(respond(message)) + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve_http(*sys.argv[1:])) if sys.argv[1:] else serve_stdio()
