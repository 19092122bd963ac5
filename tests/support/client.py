"""Raw clients of every revision and transport, with one surface."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass, field

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from . import schema
from .gateway import COMMAND
from .wire import (
    LINE_LIMIT,
    META,
    MODERN,
    PATIENCE,
    ROOT,
    Background,
    RpcError,
    encode,
    eventually,
    modern_headers,
    present,
    rpc,
    sse_events,
    unbatched,
)


def can_be_asked(revision):
    """The capabilities of a client that takes every kind of question that its revision has."""
    capabilities = {"sampling": {}, "roots": {}}
    if revision >= "2025-06-18":
        capabilities["elicitation"] = {"form": {}, "url": {}} if revision >= "2025-11-25" else {}
    return capabilities


@dataclass
class Reply:
    """What came back for one message. Status, headers and body are those of the POST, if there was one."""

    status: int | None = None
    headers: CIMultiDict = field(default_factory=CIMultiDict)
    body: bytes = b""
    messages: list = field(default_factory=list)

    @property
    def responses(self):
        return [message for message in self.messages if "method" not in message]

    @property
    def message(self):
        assert len(self.responses) == 1, f"expected one response: {self}"
        return self.responses[0]

    @property
    def error(self):
        assert "error" in self.message, f"expected an error: {self.message}"
        return RpcError(**self.message["error"], status=self.status)

    @property
    def result(self):
        if "error" in self.message:
            raise self.error
        return self.message["result"]


class Client:
    """`call` and `request` see a request through, questions included; `send` makes a single exchange.

    Questions go to `answer`, which a test may replace with its own `async (method, params) -> result`.
    Cancelling a task that waits in any of them cancels the request as that revision and transport do.
    """

    def __init__(self, url, revision, *, name="kit", capabilities=None, headers=None, validate=True):
        self.url, self.revision, self.name = url, revision, name
        self.capabilities = can_be_asked(revision) if capabilities is None else capabilities
        self.headers = dict(headers or {})
        self.validate = validate
        self.timeout = PATIENCE
        self.notifications = []
        self.asks = []  # every question, as {"method": ..., "params": ...}
        self.initialized = None  # the result of `initialize`
        self._ids = itertools.count(1)
        self._background = Background()

    async def connect(self):
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
        )

    async def close(self):
        try:
            await self._background.close()
        finally:
            await self.http.close()

    async def initialize(self):
        info = {"name": self.name, "version": "1.0"}
        params = {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": info}
        self.initialized = await self.request("initialize", params)
        await self.notify("notifications/initialized")

    async def discover(self):
        """The server's capabilities and instructions, wherever this revision gets them."""
        return self.initialized or await self.request("server/discover")

    def message(self, method, params=None, *, id=None, meta=None):
        """A request as this client would send it."""
        meta = dict(meta or {})
        if self.revision == MODERN:
            meta = {
                META + "protocolVersion": MODERN,
                META + "clientInfo": {"name": self.name, "version": "1.0"},
                META + "clientCapabilities": self.capabilities,
            } | meta
        params = {**(params or {}), "_meta": meta} if meta else params
        return rpc(id=next(self._ids) if id is None else id, method=method, params=params)

    async def send(self, method, params=None, *, id=None, meta=None, headers=None):
        message = self.message(method, params, id=id, meta=meta)
        async with asyncio.timeout(self.timeout):
            try:
                return await self._exchange(message, headers)
            except asyncio.CancelledError:
                if self._cancels_by_message():
                    with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                        await self.notify("notifications/cancelled", {"requestId": message["id"]})
                raise

    async def request(self, method, params=None, **options):
        """The final result; raises RpcError."""
        result = (await self.send(method, params, **options)).result
        while result.get("resultType") == "input_required":
            retry = {**params, **await self.answers_to(result)}
            result = (await self.send(method, retry, **options)).result
        return result

    async def answers_to(self, input_required):
        """The fields that a retry adds to its params."""
        asks = input_required.get("inputRequests", {})
        answers = {key: await self._ask(ask) for key, ask in asks.items()}
        return present(inputResponses=answers or None, requestState=input_required.get("requestState"))

    async def call(self, tool, /, *, meta=None, **arguments):
        return await self.request("tools/call", {"name": tool, "arguments": arguments}, meta=meta)

    async def tool_names(self):
        return [tool["name"] for tool in (await self.request("tools/list"))["tools"]]

    async def notify(self, method, params=None):
        return await self._transmit(rpc(method=method, params=params))

    def start(self, coroutine):
        """Runs something in the background, until the client closes at the latest."""
        return self._background.spawn(coroutine)

    async def listen(self, **wanted):
        """Subscribes to what a `subscriptions/listen` filter names. A modern client returns its task."""
        if self.revision != MODERN:
            for uri in wanted.get("resourceSubscriptions", ()):
                await self.request("resources/subscribe", {"uri": uri})
            return None
        message = self.message("subscriptions/listen", {"notifications": wanted})
        listening = self.start(self._exchange(message, None))

        def acknowledged():
            acknowledgements = self.notified("notifications/subscriptions/acknowledged")
            return any(
                params["_meta"][META + "subscriptionId"] == message["id"] for params in acknowledgements
            )

        await eventually(lambda: acknowledged() or listening.done(), "subscriptions/listen is acknowledged")
        assert acknowledged(), listening.result()
        return listening

    def notified(self, method):
        """The params of each such notification so far."""
        return [message.get("params", {}) for message in self.notifications if message["method"] == method]

    async def wait_notified(self, method, count=1):
        await eventually(lambda: len(self.notified(method)) >= count, f"{count} x {method}")
        return self.notified(method)

    async def answer(self, method, params):
        """Answers "<client name>: <question>", so that a test can tell who answered what."""
        if method == "roots/list":
            return {"roots": [{"uri": f"file:///{self.name}"}]}
        if method == "sampling/createMessage":
            text = f"{self.name}: {params['messages'][0]['content']['text']}"
            return {"role": "assistant", "model": "kit", "content": {"type": "text", "text": text}}
        if params.get("mode") == "url":
            return {"action": "accept"}
        return {"action": "accept", "content": {"answer": f"{self.name}: {params['message']}"}}

    async def _ask(self, ask):
        self.asks.append(ask)
        return await self.answer(ask["method"], ask.get("params", {}))

    async def _respond(self, request):
        try:
            outcome = {"result": {} if request["method"] == "ping" else await self._ask(request)}
        except RpcError as error:
            outcome = {"error": error.as_json()}
        await self._transmit(rpc(id=request["id"], **outcome))

    def _receive(self, message, request=None):
        if self.validate:
            schema.check(f"client {self.name}", self.revision, message, request)
        if "method" in message and "id" not in message:
            self.notifications.append(message)
        elif "method" in message and self.revision == MODERN:
            schema.violations.append(f"a modern client was sent a request: {message}")
        elif "method" in message:
            self.start(self._respond(message))

    def _cancels_by_message(self):
        return True


class HttpClient(Client):
    """Streamable HTTP. A legacy client holds a GET stream, unless `get_stream` is false."""

    def __init__(self, url, revision, *, get_stream=True, **options):
        super().__init__(url, revision, **options)
        self.session_id = None
        self._wants_stream = get_stream

    async def initialize(self):
        await super().initialize()
        if self._wants_stream:
            await self.open_stream()

    def _headers(self, body=None, overrides=None):
        headers = CIMultiDict({"Accept": "application/json, text/event-stream"})
        if body is not None:
            headers["Content-Type"] = "application/json"
        if self.revision == MODERN:
            with contextlib.suppress(KeyError, TypeError, AttributeError):  # a body malformed on purpose
                headers.update(modern_headers(body))
        elif self.initialized and self.revision >= "2025-06-18":
            headers["MCP-Protocol-Version"] = self.initialized["protocolVersion"]
        headers.update({"Mcp-Session-Id": self.session_id})
        headers.update(self.headers)
        headers.update(overrides or {})
        return {name: value for name, value in headers.items() if value is not None}

    async def post(self, body, headers=None):
        """POSTs anything: a message, a batch or bytes. A header set to None is left out."""
        requests = {repr(m.get("id")): m for m in unbatched(body) if isinstance(m, dict)}
        async with self.http.post(
            self.url, data=encode(body), headers=self._headers(body, headers)
        ) as response:
            reply = Reply(response.status, response.headers)
            self.session_id = self.session_id or response.headers.get("Mcp-Session-Id")

            def receive(data):
                for message in unbatched(json.loads(data)):
                    if "jsonrpc" in message:
                        self._receive(message, requests.get(repr(message.get("id"))))
                        reply.messages.append(message)

            if response.content_type == "text/event-stream":
                async for _, data in sse_events(response):
                    receive(data)
            else:
                reply.body = await response.read()
                if reply.body and response.content_type == "application/json":
                    receive(reply.body)
        return reply

    _transmit = post

    async def _exchange(self, message, headers):
        reply = await self.post(message, headers)
        for response in reply.responses:
            if "result" in response or response.get("id") is not None:
                assert repr(response["id"]) == repr(message["id"]), f"{response} does not answer {message}"
        return reply

    async def open_stream(self, headers=None):
        """Opens the GET stream. Returns the task that reads it, or None if there is none to be had."""
        response = await self.http.get(
            self.url, headers=self._headers(None, {"Accept": "text/event-stream", **(headers or {})})
        )
        if response.status != 200:
            response.close()
            return None

        async def read():
            with contextlib.closing(response), contextlib.suppress(aiohttp.ClientError):
                async for _, data in sse_events(response):
                    self._receive(json.loads(data))

        return self.start(read())

    async def delete(self):
        """Ends the session, and returns the HTTP status."""
        async with self.http.delete(self.url, headers=self._headers()) as response:
            return response.status

    def _cancels_by_message(self):
        return self.revision != MODERN


class ChannelClient(Client):
    """A client whose every message from the server arrives on one channel."""

    def __init__(self, url, revision, **options):
        super().__init__(url, revision, **options)
        self._waiting = {}

    async def _exchange(self, message, headers):
        response = asyncio.get_running_loop().create_future()
        self._waiting[message["id"]] = message, response
        reply = await self._transmit(message, headers)
        if reply.status in (None, 202):
            reply.messages.append(await response)
        return reply

    async def _read(self, channel):
        with contextlib.suppress(aiohttp.ClientError):
            async for data in channel:
                for message in unbatched(json.loads(data)):
                    answers = None if "method" in message else message.get("id")
                    request, response = self._waiting.pop(answers, (None, None))
                    self._receive(message, request)
                    if response and not response.done():
                        response.set_result(message)
        for _, response in self._waiting.values():
            if not response.done():
                response.set_exception(ConnectionError("the channel closed before the response"))


class SseClient(ChannelClient):
    """HTTP+SSE, the transport of 2024-11-05."""

    async def connect(self):
        await super().connect()
        self.stream = await self.http.get(self.url, headers={"Accept": "text/event-stream", **self.headers})
        self.stream.raise_for_status()
        events = sse_events(self.stream)
        event, endpoint = await anext(events)
        assert event == "endpoint"
        self.endpoint = URL(self.url).join(URL(endpoint))
        self.start(self._read(data async for _, data in events))

    async def _transmit(self, message, headers=None):
        headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        async with self.http.post(self.endpoint, data=encode(message), headers=headers) as response:
            reply = Reply(response.status, response.headers, await response.read())
        if reply.status != 202 and response.content_type == "application/json":
            reply.messages.append(json.loads(reply.body))
            self._receive(reply.messages[0], message)
        return reply


class StdioClient(ChannelClient):
    """stdio, through `eragate stdio URL`. A list in place of the URL is the command to launch."""

    async def connect(self):
        await super().connect()
        command = self.url if isinstance(self.url, list) else [*COMMAND, "stdio", self.url]
        pipe = asyncio.subprocess.PIPE
        self.process = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, stdin=pipe, stdout=pipe, limit=LINE_LIMIT
        )
        self.start(self._read(self.process.stdout))

    async def _transmit(self, message, headers=None):
        self.process.stdin.write(encode(message) + b"\n")
        await self.process.stdin.drain()
        return Reply()

    async def close(self):
        await super().close()
        self.process.stdin.close()
        try:
            await asyncio.wait_for(self.process.wait(), PATIENCE)
        except TimeoutError:
            self.process.kill()
            raise AssertionError("the command outlived its stdin") from None
