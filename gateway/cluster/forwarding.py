"""Passes a request, as its client sent it, to the process that can serve it, and the response back.

The body is held back until the owner answers `100 Continue`, so a failure before that provably ran nothing.
"""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from gateway.cluster.peers import HOPS, MISDIRECTED, Peers, end_to_end
from gateway.protocol import jsonrpc, sse
from gateway.protocol.errors import Interrupted, Unavailable
from gateway.telemetry import metrics

MAX_HOPS = 3


class OwnerLost(Interrupted):
    outcome = "lost"

    def __init__(self) -> None:
        super().__init__(
            "The call was lost: the gateway process that held it stopped answering. "
            "It may have run, and was not sent again."
        )


async def forward(
    peers: Peers, address: str, request: web.BaseRequest, body: bytes
) -> web.StreamResponse | None:
    attempts = 2 if request.get(HOPS, 0) < MAX_HOPS else 0  # the first may meet a stale connection
    for _ in range(attempts):
        if not await peers.is_alive(address):
            break
        response = await _Attempt(peers, request, body).run(address)
        if response is not None:
            return response
    if attempts and not await peers.is_alive(address):
        metrics.FORWARDS.labels("gone").inc()
        return None
    metrics.FORWARDS.labels("refused").inc()
    raise Unavailable(
        "No process of the gateway took this request, so it did not run. Try again.",
        headers={"Retry-After": "1"},
    )


class _Attempt:
    def __init__(self, peers: Peers, request: web.BaseRequest, body: bytes) -> None:
        self._peers = peers
        self._request = request
        self._body = body
        self._sent = False
        self._stream: web.StreamResponse | None = None

    async def run(self, address: str) -> web.StreamResponse | None:
        """None if nothing ran. Without a body the request is a GET or a DELETE, which may be repeated."""
        try:
            async with self._peers.send(
                address, self._request, self._held_back() if self._body else None
            ) as reply:
                if reply.status != MISDIRECTED:
                    return await self._relay(reply)
        except (aiohttp.ClientError, TimeoutError):
            pass
        self._peers.doubt(address)
        if self._stream is None and not self._sent:
            return None
        metrics.FORWARDS.labels("lost").inc()
        if self._stream is None:
            raise OwnerLost
        parsed = jsonrpc.parse(self._body) if self._body else []
        for message in parsed if isinstance(parsed, list) else [parsed]:
            if message.method and message.id:
                await self._write(self._stream, sse.frame(jsonrpc.error_response(message.id, OwnerLost())))
        return self._stream

    async def _held_back(self) -> AsyncIterator[bytes]:
        self._sent = True
        yield self._body

    async def _relay(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        headers = end_to_end(reply.headers)
        if reply.content_type != "text/event-stream":
            whole = await reply.read()
            metrics.FORWARDS.labels("delivered").inc()
            return web.Response(status=reply.status, headers=headers, body=whole)
        metrics.FORWARDS.labels("delivered").inc()
        self._stream = web.StreamResponse(status=reply.status, headers=headers)
        await self._write(self._stream, b"")
        async for events in _whole_events(reply.content):
            await self._write(self._stream, events)
        return self._stream

    async def _write(self, stream: web.StreamResponse, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._peers.limits.write_timeout):
                await stream.prepare(self._request)
                await stream.write(data)
        except (ConnectionError, TimeoutError):
            if self._request.transport:
                self._request.transport.abort()
            raise asyncio.CancelledError from None  # as aiohttp ends the handler of a client that has left


async def _whole_events(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Never half an event, so that an error can follow whatever came before a break."""
    pending = bytearray()
    async for chunk in stream.iter_any():
        searched = max(len(pending) - 1, 0)
        pending += chunk
        if (end := pending.rfind(b"\n\n", searched)) >= 0:
            yield bytes(pending[: end + 2])
            del pending[: end + 2]
