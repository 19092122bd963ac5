"""Takes each request to the public port through the checks at the door, and on to its frontend."""

import asyncio
import contextlib
from collections.abc import Awaitable

from aiohttp import web

from gateway.auth import Gate
from gateway.cluster import Elsewhere
from gateway.exchange import ANONYMOUS
from gateway.exchange.route import Route
from gateway.frontends.dispatch import Dispatcher, refuse
from gateway.frontends.front import NotFound, Stopping
from gateway.frontends.http import event_streams
from gateway.frontends.http.body import read_body
from gateway.frontends.http.forwarding import Forward, ForwardedCall, OwnerLost
from gateway.frontends.http.guard import Guard, preflight_headers
from gateway.frontends.http.outlet import HttpOutlet
from gateway.frontends.legacy.session import StreamReplaced
from gateway.frontends.quota import Running
from gateway.frontends.visit import Reply, Visit
from gateway.protocol import headers, jsonrpc, names, revisions, sse
from gateway.protocol.errors import BadRequest, Denied, RpcError

_ENDPOINTS = ("mcp", "sse")
_WATCH_PATIENCE = 1.0


class HttpHandler:
    guard: Guard
    gate: Gate

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._front = dispatcher.front
        self._event_streams = event_streams.EventStreams(dispatcher)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        outlet, identity = HttpOutlet(request, self._front.limits), ANONYMOUS
        if not self._front.keeps_connections:  # said beforehand, so that no request meets the close
            outlet.headers["Connection"] = "close"
        try:
            try:
                outlet.headers |= self.guard.check(request)
                if request.method == "OPTIONS":
                    return await outlet.finish(Reply((), 204, preflight_headers(request)))
                route = self._route_of(request.path)
                if route is None:
                    return await self._serve_other_path(request, outlet)
                identity = await self.gate.identify(request, route)
                sent = request.headers
                visit = Visit(
                    route, identity, "http", outlet, sent.get(headers.SESSION), sent, outlet.headers
                )
                answer = await self._serve_here_or_elsewhere(request, visit, outlet)
            except Exception as error:
                answer = refuse(error, "http", identity)
            return await outlet.finish(answer)
        finally:
            outlet.close()

    def _route_of(self, path: str) -> Route | None:
        endpoint, _, name = path.strip("/").partition("/")
        return self._front.route(name) if endpoint in _ENDPOINTS else None

    async def _serve_other_path(self, request: web.BaseRequest, outlet: HttpOutlet) -> web.StreamResponse:
        response = await self.gate.serve(request, self._front.routes)
        if response is None:
            error = NotFound("There is nothing at this path; MCP is served at /mcp")
            return await outlet.finish(Reply([jsonrpc.error_response(None, error)], error.status))
        response.headers.update(outlet.headers)
        return response

    async def _serve_here_or_elsewhere(
        self, request: web.BaseRequest, visit: Visit, outlet: HttpOutlet
    ) -> Reply:
        body = await read_body(request, self._front.limits)
        while True:
            outlet.keep_alive()
            try:
                return await self._serve(request, visit, outlet, body)
            except Elsewhere as elsewhere:
                outlet.keep_quiet()
                if reply := await self._forward(elsewhere.owner, request, visit, outlet, body):
                    return reply

    async def _forward(
        self, owner: str, request: web.BaseRequest, visit: Visit, outlet: HttpOutlet, body: bytes
    ) -> Reply | None:
        front = self._front
        assert front.node.peers
        is_stream = request.method == "GET" or request.headers.get(headers.METHOD) == names.LISTEN
        try:
            front.admit_forward()
            with (Running if is_stream else ForwardedCall)(front.forwards, visit.identity):
                return await Forward(front.node.peers, request, body, outlet).to(owner)
        except RpcError as error:
            if is_stream and isinstance(error, Stopping | OwnerLost):
                return Reply()  # the stream closes, and the client opens another
            return self._dispatcher.failed_forward(visit, body, error)

    def _serve(
        self, request: web.BaseRequest, visit: Visit, outlet: HttpOutlet, body: bytes
    ) -> Awaitable[Reply]:
        dispatcher, method = self._dispatcher, request.method
        if method == "POST":
            if request.query_string and (pipe := request.query.get(event_streams.PARAMETER)):
                return self._event_streams.post(visit, pipe, body)
            return dispatcher.reply_to(visit, dispatcher.parse(body))
        if request.headers.get(headers.VERSION) not in revisions.MODERN:
            if method == "GET" and visit.session_id:
                return self._hold_stream(visit, outlet)
            if method == "GET" and "text/event-stream" in request.headers.get("Accept", ""):
                return self._event_streams.hold(visit, outlet, request.rel_url.raw_path)
            if method == "DELETE" and visit.session_id:
                return self._end_session(visit)
        raise BadRequest("MCP requests are sent here by POST", status=405, headers={"Allow": "POST"})

    async def _end_session(self, visit: Visit) -> Reply:
        legacy = self._dispatcher.legacy
        await legacy.sessions.end(await legacy.session_of(visit))
        return Reply((), 204)

    async def _hold_stream(self, visit: Visit, outlet: HttpOutlet) -> Reply:
        session = await self._dispatcher.legacy.session_of(visit)
        self._front.admit_new_work()
        outlet.is_open = True  # whatever it says it accepts, a GET can be for nothing else
        # However it ends, the client's cue is the same: the stream closes, and it opens another.
        with (
            contextlib.suppress(StreamReplaced, Stopping, Denied),
            self._dispatcher.legacy.streaming(visit, session) as heard,
        ):
            await asyncio.wait([heard], timeout=_WATCH_PATIENCE)
            outlet.write(sse.KEEP_ALIVE)
            await asyncio.Future()
        return Reply()
